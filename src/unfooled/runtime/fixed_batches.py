"""Running a model that was written or exported for one batch size on batches of any size."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unfooled.runtime.copying import shallow_copy
from unfooled.runtime.outputs import rows_of

MOST_VALUES = 2**24  # in a batch that is tried only because an error message names its size
RESHAPES = {"view", "reshape", "_unsafe_view"}


def in_batches_of(size: int, model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """The model's output for `x`, from batches of exactly `size`. The last is filled up with its first image."""
    if missing := -len(x) % size:
        return in_batches_of(size, model, torch.cat([x, x[-1:].detach().expand(missing, *x.shape[1:])]))[: len(x)]
    return torch.cat([rows_of(model(batch.clone()), size) for batch in x.split(size)])


def named_sizes(error: BaseException, image: Tensor) -> list[int]:
    """The numbers in a model's error message, among which a batch size that it insists on nearly always is."""
    numbers = sorted({int(each) for each in re.findall(r"\b\d{1,4}\b", str(error.__cause__ or error))})
    return [size for size in numbers if size > 3 and size * image.numel() <= MOST_VALUES][:8]


def is_exported(module: nn.Module) -> bool:
    """Whether `module` comes from `torch.export`, and so checks the sizes of its input."""
    return isinstance(module, torch.fx.GraphModule) and "range_constraints" in vars(module)


class AnyBatch(nn.Module):
    """A copy of `net` that takes any multiple of its batch `size` at once. This is a guess, to be checked before use.

    The size is a constant in two kinds of operation: reshaping, and joining the batch to a token that was repeated.
    """

    def __init__(self, net: nn.Module, size: int) -> None:
        super().__init__()
        self.net, self.size, self.training = shallow_copy(net, {}), size, False
        for module in filter(is_exported, list(self.net.modules())):
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
            if "_guards_fn" in module._modules:
                module._modules["_guards_fn"] = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        multiple = -(-len(x) // self.size)

        def stretched(batch: Tensor) -> Any:
            with _Stretch(multiple):
                return self.net(batch)

        return in_batches_of(multiple * self.size, stretched if multiple > 1 else self.net, x)


class _Stretch(TorchFunctionMode):
    def __init__(self, multiple: int) -> None:
        super().__init__()
        self.multiple = multiple

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in RESHAPES and len(args) > 1 and not isinstance(args[1], torch.dtype):
            shape = [int(side) for side in (args[1] if isinstance(args[1], list | tuple) else args[1:])]
            return args[0].reshape(self._shape(args[0], shape))
        if name == "cat" and len(args[0]) > 1 and min(part.ndim for part in args[0]) > 2:
            rows = max(map(len, args[0]))
            parts = [
                p.repeat(self.multiple, *[1] * (p.ndim - 1)) if len(p) * self.multiple == rows else p for p in args[0]
            ]
            args = parts, *args[1:]
        return func(*args, **(kwargs or {}))

    def _shape(self, tensor: Tensor, shape: list[int]) -> list[int]:
        if not shape or shape[0] < 0 or not tensor.ndim:
            return shape
        if min(shape) < 0:
            too_short = shape[0] * self.multiple == len(tensor)
        else:
            too_short = math.prod(shape) * self.multiple == tensor.numel()
        return [shape[0] * self.multiple, *shape[1:]] if too_short else shape
