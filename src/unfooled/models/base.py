"""What our architectures share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from unfooled.errors import InputError, require_count

LARGEST_SIDE, MOST_CHANNELS = 4096, 1024


def require_shape(shape: Sequence[int], least_side: int = 1) -> None:
    """Require the (channels, height, width) of images that a model can be said to take."""
    if len(shape) != 3 or min(shape[1:]) < least_side:
        least = f"at least {least_side} × {least_side}"
        raise InputError(f"shape must be (channels, height, width), {least}, not {tuple(shape)}.")
    require_count("The number of channels", shape[0], most=MOST_CHANNELS)
    for side in shape[1:]:
        require_count("Each side of the images", side, most=LARGEST_SIDE)
    require_count("The number of values in an image", math.prod(shape), most=4 * LARGEST_SIDE**2)


class Normalize(nn.Module):
    """Subtract a mean and divide by a spread, one of each per channel. Both are saved with the model."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Architecture(nn.Module):
    """A network that a checkpoint can build again from its name and settings. It runs its children in order."""

    name: ClassVar[str]

    def __init__(self, shape: Sequence[int], classes: int, **sizes: int) -> None:
        super().__init__()
        require_shape(shape, least_side=4)
        require_count("classes", classes, 2)
        for name, size in sizes.items():
            require_count(name, size)
        self.shape = tuple(shape)
        self._settings: dict[str, Any] = {"shape": list(shape), "classes": classes, **sizes}
        mean, std = (0.13, 0.31) if shape[0] == 1 else (0.47, 0.25)  # of MNIST, and of photographs
        self.normalize = Normalize([mean] * shape[0], [std] * shape[0])

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that build this network again. One that is an attribute too may have been changed since."""
        current = {name: vars(self).get(name, value) for name, value in self._settings.items()}
        return current | {"shape": list(self.shape)}

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x
