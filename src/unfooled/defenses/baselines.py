"""The input transformations that Dean and Sarkar discuss. None is a real defence; they are there to compare with."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.data.pictures import through_jpeg
from unfooled.errors import InputError, require_count, require_size
from unfooled.gradients import stand_ins
from unfooled.gradients.stand_ins import with_gradient_of
from unfooled.models import Wrapper
from unfooled.runtime.outputs import scores_of

MEDIAN_SIZES = (2, 3, 5, 7)


def require_window(size: object) -> None:
    if type(size) is not int or size not in MEDIAN_SIZES:
        raise InputError(f"The median's size must be one of {', '.join(map(str, MEDIAN_SIZES))}, not {size!r}.")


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
    return stand_ins.median(images, size)


class Filtered(Wrapper, ABC):
    """The base class of defences that filter each image before the network sees it. A subclass defines `filter`.

    Args:
        net: The network to defend. It is not copied.
    """

    @abstractmethod
    def filter(self, x: Tensor) -> Tensor:
        """Filter a batch of images.

        Args:
            x: Images in [0, 1].

        Returns:
            The images that the network sees.
        """

    def forward(self, x: Tensor) -> Tensor:
        return scores_of(self.net(self.filter(x)), len(x))

    def attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {"through the filter": self.forward, "bare network": self.net}


class MedianFilter(Filtered):
    """A defence that replaces each pixel by the median of a square window.

    Args:
        net: The network to defend. It is not copied.
        size: The side of the window: 2, 3, 5 or 7.

    Raises:
        InputError: The size is none of those.
    """

    name = "median"

    def __init__(self, net: nn.Module, size: int = 2) -> None:
        super().__init__(net)
        require_window(size)
        self.size = size

    def filter(self, x: Tensor) -> Tensor:
        return median(x, self.size)


class BitDepth(Filtered):
    """A defence that rounds each value to a few bits (Xu et al. 2018). Its backward pass skips the rounding.

    Args:
        net: The network to defend. It is not copied.
        bits: The number of bits, from 1 to 8.

    Raises:
        InputError: The number of bits is out of range.
    """

    name = "bit-depth"

    def __init__(self, net: nn.Module, bits: int = 4) -> None:
        super().__init__(net)
        require_count("bits", bits, most=8)
        self.bits = bits

    def filter(self, x: Tensor) -> Tensor:
        levels = 2**self.bits - 1
        return with_gradient_of((x * levels).round() / levels, x)


class JPEG(Filtered):
    """A defence that compresses each image (Das et al. 2018). Its backward pass skips the compression.

    Pillow does the compression, on the CPU.

    Args:
        net: The network to defend. It is not copied.
        quality: The JPEG quality, from 1 to 100.

    Raises:
        InputError: The quality is out of range or, in a call, the images are neither grey nor RGB.
    """

    name = "jpeg"

    def __init__(self, net: nn.Module, quality: int = 75) -> None:
        super().__init__(net)
        require_count("quality", quality, most=100)
        self.quality = quality

    def filter(self, x: Tensor) -> Tensor:
        return with_gradient_of(through_jpeg(x, self.quality), x)


class RandomResize(Filtered):
    """A defence that shrinks each image by a random factor, and puts it at a random place on a black background.

    Xie et al. 2018 enlarge the image instead, which works only with a network that takes any size.

    Args:
        net: The network to defend. It is not copied.
        least: The smallest factor, above 0 and at most 1. The largest is 1.

    Raises:
        InputError: The factor is out of range.
    """

    name = "random-resize"

    def __init__(self, net: nn.Module, least: float = 0.85) -> None:
        super().__init__(net)
        require_size("least", least, most=1)
        self.least = least

    def filter(self, x: Tensor) -> Tensor:
        size, right, down = torch.rand(3, len(x), dtype=x.dtype, device=x.device)
        zoom, zero = 1 / (self.least + (1 - self.least) * size), torch.zeros_like(size)
        rows = zoom, zero, (2 * right - 1) * (zoom - 1), zero, zoom, (2 * down - 1) * (zoom - 1)
        grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)
