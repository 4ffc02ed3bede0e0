"""A backward pass that sees past dead ReLUs. The forward pass, and so every answer, is unchanged.

A unit that is just off gives no gradient, although a small change would turn it on. Adversarial training on
MNIST-like images leaves most units like that. Here a ReLU's slope is sigmoid(z / w), and an attack lets w fall to 0.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

RELUS = {F.relu, torch.relu, Tensor.relu}
RELUS_IN_PLACE = {torch.relu_, Tensor.relu_}
CLAMPS = {torch.clamp, torch.clamp_min, torch.clip, Tensor.clamp, Tensor.clamp_min, Tensor.clip}


def spread(z: Tensor) -> Tensor:
    """The standard deviation of a layer's inputs, from a few images."""
    return z.detach()[:: max(1, len(z) // 4)].std().clamp_min(1e-12)


class _SoftReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, width: float, in_place: bool) -> Tensor:
        ctx.save_for_backward((z * (1 / (width * spread(z)))).sigmoid_())
        if in_place:
            ctx.mark_dirty(z)
            return z.relu_()
        return z.relu()

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * error, None, None


class Smoothed(TorchFunctionMode):
    """`model` with soft slopes. `width` is w, as a share of the spread of each layer's inputs."""

    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.width = model, 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.width <= 0 or not x.requires_grad:
            return self.model(x)
        with self:
            return self.model(x)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rectifies = func in RELUS or func in RELUS_IN_PLACE or (func in CLAMPS and _only_from_zero(args, kwargs))
        if rectifies and args and args[0].requires_grad and args[0].ndim > 1 and torch.is_grad_enabled():
            return _SoftReLU.apply(args[0], self.width, func in RELUS_IN_PLACE or kwargs.get("inplace", False))
        return func(*args, **kwargs)


def _only_from_zero(args: Any, kwargs: dict[str, Any]) -> bool:
    bounds = [*args[1:], *kwargs.values()]
    return len(bounds) == 1 and "max" not in kwargs and not isinstance(bounds[0], Tensor) and bounds[0] == 0
