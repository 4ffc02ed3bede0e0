"""A faster backward pass, on CPUs, for a convolution that reads an image.

With 1 or 3 input channels the usual kernel leaves most of each vector register empty, and in a small network it
takes a third of all the time. Here the same gradient comes from a forward convolution whose output channels are
the pixels of a small tile, which fills the registers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def channels_last(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the strides of a tensor with one channel, from which a layout is inferred."""
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)


class FirstConv(nn.Conv2d):
    """It takes over the weights, settings and hooks of `conv`, and is still a `Conv2d` to any code that asks."""

    def __init__(self, conv: nn.Conv2d) -> None:
        vars(self).update(vars(conv))
        self.step, self.edge = conv.stride[0], int(conv.padding[0])
        self.tile = max(4 if conv.in_channels == 1 else 2, self.step)
        self._kernels: dict[int, Tensor] = {}

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        square = all(len(set(pair)) == 1 for pair in (conv.stride, conv.padding, conv.kernel_size))
        plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros" and square
        return (
            plain
            and conv.weight.dtype == torch.float32
            and conv.in_channels <= 3
            and conv.stride[0] in (1, 2)
            and int(conv.padding[0]) < conv.kernel_size[0]
        )

    def forward(self, x: Tensor) -> Tensor:
        return _Convolution.apply(x, self)

    def input_gradient(self, error: Tensor, height: int, width: int) -> Tensor:
        jump, ahead = self.tile // self.step, (self.tile - 1 + self.edge) // self.step
        overhang = (
            jump * (-(-n // self.tile) - 1) + ahead + 1 - m
            for n, m in zip((height, width), error.shape[2:], strict=True)
        )
        behind = max((self.weight.shape[2] - 1 - self.edge) // self.step, *overhang)
        if behind not in self._kernels:
            self._kernels[behind] = self._kernel(behind, ahead)
        tiles = F.conv2d(
            error.float(), self._kernels[behind], stride=jump, padding=behind
        ).float()  # under autocast too
        count, _, down, across = tiles.shape
        # Each row of a tile moves as one wide number, which is several times faster than `pixel_shuffle`.
        wide = {2: torch.complex64, 4: torch.complex128}[self.tile]
        strips = tiles.permute(0, 2, 3, 1).contiguous().view(wide).view(count, down, across, -1, self.tile)
        pixels = strips.permute(0, 3, 1, 4, 2).reshape(count, -1, down * self.tile, across).contiguous()
        return pixels.view(torch.float32)[:, :, :height, :width]

    def _kernel(self, behind: int, ahead: int) -> Tensor:
        """Pixel r of a tile gets the error j places from the tile's own through weight r + padding - j * stride."""
        side = self.weight.shape[2]
        taps = torch.arange(self.tile)[:, None] + self.edge - torch.arange(-behind, ahead + 1) * self.step
        taps = taps.masked_fill((taps < 0) | (taps >= side), side)
        spread = F.pad(self.weight, (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[None, :, None, :]]
        return spread.permute(1, 2, 3, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FirstConv) -> Tensor:
        ctx.layer, ctx.size = layer, x.shape[2:]
        return F.conv2d(channels_last(x), layer.weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(error, *ctx.size), None
