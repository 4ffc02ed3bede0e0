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
    """A layer that subtracts a mean and divides by a standard deviation. Both are saved with the model.

    Args:
        mean: One value for all channels, or one for each.
        std: The standard deviation, in the same form.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        normalised = (x - self.mean) / self.std
        return normalised.to(x.dtype) if x.dtype in (torch.float16, torch.bfloat16) else normalised


class Architecture(nn.Module):
    """The base class of this library's networks, which a checkpoint can build again from their name and settings.

    By default it runs its child modules in order. The first of them normalises the images.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.
        **sizes: Further settings to record, each a whole number of at least 1.

    Raises:
        InputError: The shape or a size is out of range.
    """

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
        """The arguments that build this network again, with the current value of any that is also an attribute."""
        current = {name: vars(self).get(name, value) for name, value in self._settings.items()}
        return current | {"shape": list(self.shape)}

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x
