"""Data sets, with their official test splits and a validation split held out of the training set."""

from unfooled.data.augmentation import Augmentation
from unfooled.data.catalogue import NAMES, load
from unfooled.data.pictures import read_images
from unfooled.data.splits import Data, Split

__all__ = ["NAMES", "Augmentation", "Data", "Split", "load", "read_images"]
