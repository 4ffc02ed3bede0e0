"""The union of several threats, which is what a list of them means."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from unfooled.errors import InputError
from unfooled.threats.base import Threat
from unfooled.threats.geometry import TINY, Size, best_of, l2_norm


@dataclass(frozen=True, eq=False, repr=False)
class Union(Threat):
    """The attacker may choose one of the `parts` for each image. Sizes are in radii of the part that suits them best.

    Attacks and the audit search in each part in turn. Only training that takes one step at a time uses `step` and
    `ascend`, which choose the part that gains most to first order.
    """

    radius: Size | None = 1.0
    parts: tuple[Threat, ...] = field(kw_only=True)

    symbol = "union"

    def __str__(self) -> str:
        return " or ".join(map(str, self.parts))

    def in_words(self) -> str:
        return ", or ".join(part.in_words() for part in self.parts)

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.parts

    @property
    def eps(self) -> float:
        for part in self.parts:
            _ = part.eps  # which refuses a radius for each image
        return 1.0

    def _each(self, change: Callable[[Threat], Threat]) -> Self:
        return replace(self, parts=tuple(map(change, self.parts)))

    def scaled(self, factor: float) -> Self:
        return self._each(lambda part: part.scaled(factor))

    def for_images(self, count: int, like: Tensor) -> Self:
        return self._each(lambda part: part.for_images(count, like))

    def select(self, index: Tensor | slice) -> Self:
        return self._each(lambda part: part.select(index))

    def measure(self, change: Tensor) -> Tensor:
        def in_radii(part: Threat) -> Tensor:
            outside = (part.masked(change) != change).flatten(1).any(1)
            radii = part.radii.to(change) if isinstance(part.radii, Tensor) else part.radii
            return (part.measure(change) / (radii + TINY)).masked_fill(outside, math.inf)

        return torch.stack(list(map(in_radii, self.parts))).amin(0)

    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        return best_of([part.project(x, origin) for part in self.parts], lambda each: -l2_norm(each - x))

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return _steepest([part.step(x, gradient, size * part.radii) for part in self.parts], gradient)

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        points = [p.ascend(p.project(x, origin), gradient, size * p.radii, origin, done) for p in self.parts]
        return _steepest(points, gradient)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        points = [part.sample(origin, generator) for part in self.parts]
        return best_of(points, lambda _: torch.rand(len(origin), generator=generator, device=origin.device))

    def round(self, x: Tensor, origin: Tensor) -> Tensor:
        return best_of([part.round(part.project(x, origin), origin) for part in self.parts], lambda y: -l2_norm(y - x))


def _steepest(points: Sequence[Tensor], gradient: Tensor) -> Tensor:
    return best_of(points, lambda each: (each.clamp(0, 1) * gradient).flatten(1).sum(1, dtype=torch.float64))


def check_step_size(threat: Threat, step_size: float | None) -> None:
    """Refuse a step size that was given for a union, whose parts measure steps in different norms."""
    if len(threat.members) > 1 and step_size:
        raise InputError("One step_size can't suit several threats. Leave it out, and each gets its own.")


def require_threat(threat: object) -> Threat:
    """Check that a value is a threat, or a list of threats.

    Args:
        threat: What a caller gave.

    Returns:
        That threat, or the union of those in the list.

    Raises:
        InputError: It is something else, such as a bare radius, or one of several threats has no radius.
    """
    if isinstance(threat, list | tuple) and threat:
        parts = tuple(member for each in threat for member in require_threat(each).members)
        if len(parts) > 1 and any(part.radius is None for part in parts):
            raise InputError(
                "In a list of threats, each needs a radius. The smallest change is sought in one at a time."
            )
        return Union(parts=parts) if len(parts) > 1 else parts[0]
    if not isinstance(threat, Threat):
        raise InputError(f"The threat must be a value such as uf.Linf(8 / 255) or uf.L2(0.5), not {threat!r}.")
    return threat
