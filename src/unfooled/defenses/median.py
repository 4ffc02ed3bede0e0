"""The median filter."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.errors import InputError

SIZES = (2, 3, 5, 7)


def require_window(size: object) -> None:
    if type(size) is not int or size not in SIZES:
        raise InputError(f"The median's size must be one of {', '.join(map(str, SIZES))}, not {size!r}.")


def median(images: Tensor, size: int = 2) -> Tensor:
    """Replace each pixel by the median of a square window. The edges are repeated, and gradients pass through.

    A 2 × 2 window reaches right and down, and its median is the mean of the two middle values.

    Args:
        images: A batch of float images, NCHW.
        size: The side of the window: 2, 3, 5 or 7.

    Returns:
        The filtered images, in the same shape.

    Raises:
        InputError: The size is none of those.
    """
    require_window(size)
    padded = F.pad(images, [(size - 1) // 2, size // 2] * 2, "replicate")
    if size > 2:
        return padded.unfold(2, size, 1).unfold(3, size, 1).flatten(4).median(4).values
    low, high = (end(padded[..., :-1], padded[..., 1:]) for end in (torch.minimum, torch.maximum))
    return (torch.maximum(low[:, :, :-1], low[:, :, 1:]) + torch.minimum(high[:, :, :-1], high[:, :, 1:])) / 2
