"""Digits at random places on a 60 × 60 field, with or without clutter (Mnih et al. 2014)."""

from pathlib import Path

import torch
from torch import Tensor

from unfooled.data.digits import MNIST
from unfooled.data.splits import Split

FIELD, FRAGMENT = 60, 8


def read(root: Path, *, fragments: int) -> tuple[Split, Split]:
    train, test = MNIST.read(root)
    return scatter(train, fragments, seed=0), scatter(test, fragments, seed=1)


def scatter(digits: Split, fragments: int, seed: int) -> Split:
    """Place each digit, and `fragments` 8 × 8 pieces of other digits of the same split. The brighter pixel shows."""
    generator, count = torch.Generator().manual_seed(seed), len(digits)
    field = torch.zeros(count, FIELD, FIELD, dtype=torch.uint8)

    def random_windows(images: Tensor, side: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Every window of `images`, and a random one's place for each."""
        top, left = torch.randint(images.shape[1] - side + 1, (2, count), generator=generator)
        return images.unfold(1, side, 1).unfold(2, side, 1), (top, left)

    def paste(pieces: Tensor) -> None:
        windows, place = random_windows(field, pieces.shape[1])
        windows[torch.arange(count), *place] = torch.maximum(windows[torch.arange(count), *place], pieces)

    paste(digits.pixels[:][:, 0])
    for _ in range(fragments):
        windows, place = random_windows(digits.pixels[:][:, 0], FRAGMENT)
        paste(windows[torch.randint(count, (count,), generator=generator), *place])
    return Split(field[:, None], digits.labels)
