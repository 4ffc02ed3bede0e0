"""Finding a model's elementwise nonlinearities as it runs, by how they behave and not by their names.

An operation is elementwise if mixing two inputs element by element mixes their outputs in the same way. A run of such
operations on one tensor, as in `x * sigmoid(1.7 * x)`, is a `Chain`: a function of that tensor that can be evaluated
again at other values.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from unfooled.runtime.seeding import seeded_torch

MOST_OPERATIONS = 24  # in one chain


class Kind(Enum):
    NOT_ELEMENTWISE = auto()
    AFFINE = auto()
    RECTIFIER = auto()  # an activation that gives max(z, 0)
    ACTIVATION = auto()  # nonlinear, finite everywhere, and growing no faster than a low power
    OTHER = auto()  # such as exp, log or a comparison; it may yet be a part of an activation


@dataclass(frozen=True, eq=False)
class Chain:
    """`function(*arguments, **options)`, where each `Chain` among the arguments stands for its own value.

    The chain without a function is the input itself. Chains with equal `signature`s compute the same function, up to
    the values of their constant tensors.
    """

    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    signature: Hashable = None
    length: int = 0
    in_place: bool = False

    def __call__(self, z: Tensor, known: dict[Chain, Tensor] | None = None) -> Tensor:
        """The chain's value at `z`, which is left as it is."""
        if self.function is None:
            return z
        known = {} if known is None else known
        if self not in known:
            values = [each(z, known) if isinstance(each, Chain) else each for each in self.arguments]
            if self.in_place:
                values[0] = values[0].clone()
            known[self] = self.function(*values, **dict(self.options))
        return known[self]


INPUT = Chain()


def classify(chain: Chain, z: Tensor) -> tuple[Kind, bool]:
    """Try `chain` on random tensors like `z`. Return its kind, and whether it changes its first argument."""
    with torch.no_grad(), seeded_torch(0, z.device):
        first, second = 3 * torch.randn(2, min(len(z), 2), *z.shape[1:], dtype=z.dtype, device=z.device)
        first.view(-1)[::7] = 0  # the pole of 1 / x
        mask, changed, aliased = torch.rand_like(first) < 0.5, False, False

        def run(x: Tensor) -> Any:
            nonlocal changed, aliased
            values = [each(x).clone() if isinstance(each, Chain) else _copied(each) for each in chain.arguments]
            versions = [each._version for each in values if isinstance(each, Tensor)]
            result = chain.function(*values, **dict(chain.options))  # type: ignore[misc]
            changed |= versions != [each._version for each in values if isinstance(each, Tensor)]
            aliased |= not changed and _share_memory(result, values[0])
            return result

        try:
            a, b, mixed = run(first), run(second), run(torch.where(mask, first, second))
            if not (isinstance(a, Tensor) and a.shape == first.shape and _close(mixed, torch.where(mask, a, b))):
                return Kind.NOT_ELEMENTWISE, False
            middle, far, far_middle = run((first + second) / 2), run(20 * first), run(10 * first + second / 2)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, ValueError, TypeError, IndexError, AssertionError:  # it needs its own batch, or values
            return Kind.NOT_ELEMENTWISE, False
        if changed and not isinstance(chain.arguments[0], Chain):
            return Kind.NOT_ELEMENTWISE, False
        if aliased or not (a.is_floating_point() and (1e4 * a.abs().max() - far.abs().max()).nan_to_num(-1, -1) >= 0):
            return Kind.OTHER, changed
        affine = _close(middle, (a + b) / 2) & _close(far_middle, (far + b) / 2)
        rectifies = ((a == first.relu()) & (far == (20 * first).relu())).all()
        return Kind.AFFINE if affine else Kind.RECTIFIER if rectifies else Kind.ACTIVATION, changed


def _copied(argument: Any) -> Any:
    return argument.detach().clone() if isinstance(argument, Tensor) else argument


def _close(first: Tensor, second: Tensor) -> Tensor:
    if not first.is_floating_point():
        return (first == second).all()
    rounding, size = 8 * torch.finfo(first.dtype).eps, second.nan_to_num(0, 0, 0).abs()
    near = (first - second).abs() <= rounding * (size + 10 * size.median())
    return (near | (first == second) | (first.isnan() & second.isnan())).all()


def _share_memory(first: Any, second: Any) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.data_ptr() == second.data_ptr()
