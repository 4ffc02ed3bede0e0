"""Labelled images, on one device or on disk."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unfooled.data.augmentation import Augmentation
from unfooled.errors import InputError
from unfooled.runtime.inputs import gathered, require_classes
from unfooled.runtime.storage import Pixels, as_floats, selected


def spaced(count: int, total: int) -> list[int]:
    """At most `count` evenly spaced indices below `total`."""
    return [n * total // min(count, total) for n in range(min(count, total))]


@dataclass(frozen=True)
class Split:
    """Images with their labels. Indexing with a slice or a tensor gives another `Split`.

    Attributes:
        pixels: The images, NCHW, as `uint8` or as floats in [0, 1]. If many were read from files or a Dataset, they
            stay on disk, and slicing `pixels` reads them as a tensor.
        labels: The class index of each image.
    """

    pixels: Pixels
    labels: Tensor

    @property
    def images(self) -> Tensor:
        """All the images as float32 in [0, 1], on the device of the labels."""
        return as_floats(self.pixels[:]).to(self.labels.device, torch.float32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> Split:
        return Split(selected(self.pixels, index), self.labels[index])

    def spread(self, count: int) -> Split:
        """Take images at even intervals, which covers all classes even if the data is sorted by class.

        Args:
            count: The most images to take.

        Returns:
            Those images with their labels.
        """
        return self[torch.tensor(spaced(count, len(self)), dtype=torch.long)]

    def to(self, device: torch.device | str) -> Split:
        """Move the split to a device. Pixels that are on disk stay there.

        Args:
            device: The device.

        Returns:
            A split on that device.
        """
        return Split(self.pixels.to(device) if isinstance(self.pixels, Tensor) else self.pixels, self.labels.to(device))


@dataclass(frozen=True)
class Data:
    """A data set with its three splits.

    Attributes:
        name: Its name, or the path that it was read from.
        classes: The names of the classes, in the order of their indices.
        train: The images to train on.
        validation: The images on which epochs and settings are compared.
        test: The images for the final figures. There may be none.
        augmentation: The random changes that suit these images in training.
    """

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    augmentation: Augmentation = field(default_factory=Augmentation)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of the images."""
        _, channels, height, width = self.train.pixels.shape
        return channels, height, width

    def with_test_split(self) -> Data:
        """Make sure that there are test images.

        Returns:
            This data if it has test images, or else a copy in which every other validation image has become one.

        Raises:
            InputError: There are no test images, and fewer than two validation images.
        """
        if len(self.test):
            return self
        if len(self.validation) < 2:
            raise InputError(f"{self.name} has too few images to hold some out for validation and others for a test.")
        return replace(self, validation=self.validation[::2], test=self.validation[1::2])

    @classmethod
    def from_tensors(
        cls, images: Any, labels: Any = None, classes: tuple[str, ...] | None = None, *, folder: Path | None = None
    ) -> Data:
        """Make a data set of your own training images. A fixed, random tenth is held out for validation.

        Args:
            images: A tensor or array, NCHW, as `uint8` or as floats in [0, 1]; or a Dataset or DataLoader.
            labels: The class index of each image, unless `images` brings its own.
            classes: The names of the classes. By default they are the numbers up to the highest label.
            folder: Where a large Dataset is kept, in a temporary file. By default it is the system's temporary folder.

        Returns:
            The data, with no test images and no augmentation.

        Raises:
            InputError: The images or labels can't be used, or there are fewer than two images.
        """
        x, y = gathered(images, labels, folder)
        if len(x) < 2:
            raise InputError("Training needs at least 2 images: one to learn from and one to validate on.")
        classes = classes or tuple(map(str, range(int(y.max()) + 1)))
        require_classes(y, len(classes))
        everything = Split(x, y)[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
        held = max(1, len(x) // 10)
        return cls("custom", classes, everything[held:], everything[:held], everything[:0])
