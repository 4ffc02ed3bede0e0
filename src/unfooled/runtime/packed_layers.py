"""Linear layers and convolutions that run on oneDNN, on a CPU, with weights that are laid out for it only once.

PyTorch lays a convolution's weights out anew in every call, and leaves matrix products to a library that reaches less
than half of the speed of some processors. The operators here are those of its compiler, and are tried before use.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.seeding import seeded_torch

ONEDNN: Any = torch.ops.mkldnn
FEWEST_WEIGHTS = 2**14  # a smaller layer gains less than the call from Python costs
Map = Callable[[Tensor, Tensor | None], Tensor]  # from an input and a bias


class _Affine(torch.autograd.Function):
    """A linear map plus a bias. Its backward pass is the adjoint map, and so can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, apply: Map, adjoint: Map) -> Tensor:
        ctx.maps = adjoint, apply
        return apply(x, bias)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        found = _Affine.apply(error, None, *ctx.maps) if torch.is_grad_enabled() else ctx.maps[0](error, None)
        return found, None, None, None


def _product(weight: Tensor) -> Map:
    packed = ONEDNN._reorder_linear_weight(weight.contiguous(), 256)
    return lambda x, bias: ONEDNN._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")


def _convolution(conv: nn.Conv2d, size: torch.Size) -> tuple[Map, Map]:
    rest, weight = (conv.stride, conv.dilation, 1), conv.weight
    spans = zip(size, map(int, conv.padding), conv.dilation, conv.kernel_size, conv.stride, strict=True)
    steps, extra = zip(*(divmod(n + 2 * p - d * (k - 1) - 1, s) for n, p, d, k, s in spans), strict=True)
    given, error = (16, conv.in_channels, *size), (16, conv.out_channels, *(n + 1 for n in steps))
    forth = ONEDNN._reorder_convolution_weight(weight, conv.padding, *rest, given)
    back = ONEDNN._reorder_convolution_transpose_weight(weight, conv.padding, extra, *rest, error)

    def run(operator: Any, packed: Tensor, *paddings: object) -> Map:
        layout = torch.channels_last
        return lambda x, bias: operator(
            x.contiguous(memory_format=layout), packed, bias, *paddings, *rest, "none", [], ""
        )

    transposed = ONEDNN._convolution_transpose_pointwise
    return run(ONEDNN._convolution_pointwise, forth, conv.padding), run(transposed, back, conv.padding, extra)


def pack(layer: nn.Linear | nn.Conv2d) -> None:
    """Give a private copy of a layer a faster `forward`, if it is of a kind that gains. Its weights must not change."""
    plain = isinstance(layer, nn.Linear) or (layer.groups == 1 and layer.padding_mode == "zeros")
    if not plain or isinstance(getattr(layer, "padding", None), str) or layer.weight.numel() < FEWEST_WEIGHTS:
        return
    if type(layer.weight) is not Tensor or layer.weight.dtype != torch.float32 or not _works():
        return
    _replace_forward(layer)


def _replace_forward(layer: Any) -> None:
    twin, linear = copy.copy(layer), isinstance(layer, nn.Linear)  # with the usual `forward`, and no cycle to collect

    @cache
    def maps(size: torch.Size) -> tuple[Map, Map]:
        return (_product(twin.weight), _product(twin.weight.T)) if linear else _convolution(twin, size)

    def forward(x: Tensor) -> Tensor:
        fits = x.shape[-1:] == twin.weight.shape[1:] if linear else x.ndim == 4 and x.shape[1] == twin.in_channels
        if not (fits and x.dtype == torch.float32 and x.ndim > 1 and x.numel()) or torch.is_autocast_enabled("cpu"):
            return twin.forward(x)
        return _Affine.apply(x, twin.bias, *maps(x.shape[:0] if linear else x.shape[2:]))

    vars(layer)["forward"] = forward


@cache
def _works() -> bool:
    """Whether this build of PyTorch has the operators, and they give its usual results in both directions."""
    with (
        model_may_fail(),
        seeded_torch(0, torch.device("cpu")),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        errors = []
        for layer in nn.Linear(8, 5), nn.Conv2d(6, 4, 3, 2, 1):
            x, results = torch.rand(2, 6, 8, 8, requires_grad=True), []
            for _ in range(2):
                output = layer.requires_grad_(False)(x)
                results.append(torch.cat([output.flatten(), torch.autograd.grad(output, x, output)[0].flatten()]))
                _replace_forward(layer)
            errors.append(results[0] - results[1])
        return bool(torch.cat(errors).abs().max() < 1e-4)
    return False
