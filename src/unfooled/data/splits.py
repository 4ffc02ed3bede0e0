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
    """`pixels` is NCHW, as `uint8` or as floats in [0, 1]. Slicing a split gives a split.

    Pixels that were read from files or a Dataset stay on disk if they are many. Slicing `pixels` gives a tensor.
    """

    pixels: Pixels
    labels: Tensor

    @property
    def images(self) -> Tensor:
        """The images as floats in [0, 1]."""
        return as_floats(self.pixels[:]).to(self.labels.device, torch.float32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Split":
        return Split(selected(self.pixels, index), self.labels[index])

    def spread(self, count: int) -> "Split":
        """At most `count` images, evenly spaced: data is often sorted by class."""
        return self[torch.tensor(spaced(count, len(self)), dtype=torch.long)]

    def to(self, device: torch.device | str) -> "Split":
        """Pixels that are on disk stay there."""
        return Split(self.pixels.to(device) if isinstance(self.pixels, Tensor) else self.pixels, self.labels.to(device))


@dataclass(frozen=True)
class Data:
    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    augmentation: Augmentation = field(default_factory=Augmentation)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        _, channels, height, width = self.train.pixels.shape
        return channels, height, width

    def with_test_split(self) -> "Data":
        """This data or, if it has no test images, with every other validation image as one."""
        if len(self.test):
            return self
        if len(self.validation) < 2:
            raise InputError(f"{self.name} has too few images to hold some out for validation and others for a test.")
        return replace(self, validation=self.validation[::2], test=self.validation[1::2])

    @classmethod
    def from_tensors(
        cls, images: Any, labels: Any = None, classes: tuple[str, ...] | None = None, *, folder: Path | None = None
    ) -> "Data":
        """Your own training images. A fixed, random tenth is held out for validation; the test split is empty.

        A large Dataset is kept in a temporary file, in `folder` if one is given.
        """
        x, y = gathered(images, labels, folder)
        if len(x) < 2:
            raise InputError("Training needs at least 2 images: one to learn from and one to validate on.")
        classes = classes or tuple(map(str, range(int(y.max()) + 1)))
        require_classes(y, len(classes))
        everything = Split(x, y)[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
        held = max(1, len(x) // 10)
        return cls("custom", classes, everything[held:], everything[:held], everything[:0])
