"""Named data sets, with their official test splits, and readers for a user's own images."""

from unfooled.data.augmentation import Augmentation
from unfooled.data.catalogue import NAMES, load
from unfooled.data.classes import read_classes
from unfooled.data.masks import read_mask
from unfooled.data.own import Pictures, classes_in, read, read_files, read_images, read_splits, relabelled
from unfooled.data.splits import Data, Split

__all__ = ["NAMES", "Augmentation", "Data", "Split", "load", "read_mask"]
__all__ += ["Pictures", "classes_in", "read", "read_classes", "read_files", "read_images", "read_splits", "relabelled"]
