"""Labelled images, held whole on one device."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unfooled.data.augmentation import Augmentation
from unfooled.errors import InputError
from unfooled.inputs import as_images, as_labelled, require_classes


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


@dataclass(frozen=True)
class Split:
    """`pixels` is NCHW, as `uint8` or as floats in [0, 1]. Slicing a split gives a split."""

    pixels: Tensor
    labels: Tensor

    @property
    def images(self) -> Tensor:
        """The images as floats in [0, 1]."""
        return to_float(self.pixels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Split":
        return Split(self.pixels[index], self.labels[index])

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.pixels.to(device), self.labels.to(device))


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

    @classmethod
    def from_tensors(cls, images: Any, labels: Any = None, classes: tuple[str, ...] | None = None) -> "Data":
        """Your own training images. A fixed, random tenth is held out for validation; the test split is empty."""
        x, y = as_labelled(images, labels)
        if len(x) < 2:
            raise InputError("Training needs at least 2 images: one to learn from and one to validate on.")
        classes = classes or tuple(map(str, range(int(y.max()) + 1)))
        require_classes(y, len(classes))
        everything = Split(as_images(x), y)[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
        held = max(1, len(x) // 10)
        return cls("custom", classes, everything[held:], everything[:held], everything[:0])
