"""A smooth version of a model that makes hard choices: by `argmax`, `one_hot`, `topk` or `where`.

The index that such an operation gives is followed, together with a distribution over the indices that nearly won.
Wherever the model turns the index into values, it gets their mean under that distribution instead.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unfooled.runtime.outputs import scores_of

CHOICES = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}  # and whether the largest value wins
COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1, "lt": -1, "le": -1, "less": -1, "less_equal": -1}
CASTS = {"float", "double", "half", "to", "type", "type_as"}
FLOOR = 1e-9  # under a logarithm


class SoftChoices(TorchFunctionMode):
    """`model` with its choices softened. With `logarithm`, its scores are shares, and their logarithm is given.

    `count` is the number of choices that the last pass softened. The sharpness of each is fixed in the first pass.
    """

    def __init__(self, model: Callable[[Tensor], Any], *, logarithm: bool) -> None:
        super().__init__()
        self.model, self.logarithm, self.count, self._images = model, logarithm, 0, 0
        self._widths: dict[tuple[int, torch.Size], Tensor] = {}
        self._soft: dict[
            int, tuple[Tensor, Tensor]
        ] = {}  # by id: each index with its distribution, and likewise each mask

    def __call__(self, x: Tensor) -> Tensor:
        self.count, self._images = 0, len(x)
        try:
            with torch.enable_grad():  # which tensors come from the image is told by their gradients
                given = x if x.requires_grad else x.detach().requires_grad_().clone()
                with self:
                    scores = scores_of(self.model(given), len(x))
        finally:
            self._soft.clear()
        return (scores.clamp_min(0) + FLOOR).log() if self.logarithm else scores

    def _width(self, z: Tensor, spread: Callable[[Tensor], Tensor]) -> Tensor:
        if (site := (len(self._soft), z.shape[1:])) not in self._widths:
            self._widths[site] = spread(z.detach()).nan_to_num(1).clamp_min(1e-12)
        return self._widths[site]

    def _of(self, argument: Any) -> Tensor | None:
        return self._soft[id(argument)][1] if id(argument) in self._soft else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        if any(id(each) in self._soft for each in args):
            return self._used(name, args, result)
        z = args[0] if args else None
        if isinstance(z, Tensor) and z.requires_grad and z.ndim and len(z) == self._images:
            if name in CHOICES and z.ndim == 2:
                self._chosen(CHOICES[name] * z, result)
            elif name in COMPARISONS and len(args) == 2 and (z.ndim <= 2 or result.numel() == len(z)):
                difference = COMPARISONS[name] * (z - args[1])
                self._soft[id(result)] = (
                    result,
                    (difference / self._width(z, lambda _: difference.detach().abs().median() / 2)).sigmoid(),
                )
        return result

    def _chosen(self, z: Tensor, result: Any) -> None:
        """Note the distribution behind the indices in `result`, if they are columns of `z`."""
        index = result[1] if isinstance(result, tuple) else result
        if index.is_floating_point() or not index.ndim or len(index) != len(z) or index.max() >= z.shape[1]:
            return
        count = index[0].numel()
        if z.gather(1, index.view(len(z), -1)).mean() < z.mean():  # topk(largest=False)
            z = -z

        def spread(values: Tensor) -> Tensor:
            top = values.topk(min(2 * count, values.shape[1]), dim=1).values
            return (top[:, 0] - top[:, -1]).median() / 2

        shares = (z / self._width(z, spread)).softmax(1)
        self._soft[id(index)] = index, shares.view(len(z), *[1] * (index.ndim - 1), -1).expand(*index.shape, -1)

    def _used(self, name: str, args: Any, result: Any) -> Any:
        """The soft value of an operation on a choice, or its `result` as it is."""
        first, soft = self._of(args[0]), None
        if first is not None and args[0].dtype == torch.bool:
            if name == "where" and len(args) == 3 and result.is_floating_point():
                soft = first * args[1] + (1 - first) * args[2]
            elif name in CASTS and isinstance(result, Tensor) and result.is_floating_point():
                soft = first
            elif name in ("getitem", "view", "reshape", "unsqueeze") and result.numel() == first.numel():
                self._soft[id(result)] = result, first.reshape(result.shape)
        elif name == "mul" and (mask := self._of(args[1])) is not None and args[1].dtype == torch.bool:
            soft = args[0] * mask
        elif first is not None and name == "one_hot":
            soft = F.pad(first, (0, result.shape[-1] - first.shape[-1]))
        elif name == "getitem" and (shares := self._of(args[1])) is not None and args[1].dtype != torch.bool:
            table, one_each = args[0], shares.reshape(len(shares), -1, shares.shape[-1])[:, 0]
            if len(table) == shares.shape[-1] and (table.is_floating_point() or table.ndim == 1):
                values = table.reshape(len(table), -1) if table.is_floating_point() else F.one_hot(table)
                mean = (
                    (one_each @ values.to(shares))
                    .view(len(shares), *[1] * (args[1].ndim - 1), -1)
                    .expand(*args[1].shape, -1)
                )
                if table.is_floating_point():
                    soft = mean.reshape(result.shape)
                else:  # such as the labels of the nearest neighbours
                    self._soft[id(result)] = result, mean
        self.count += soft is not None
        return result if soft is None else soft.contiguous()
