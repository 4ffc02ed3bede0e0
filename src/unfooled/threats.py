"""Threats: how far an attacker may move an image, and each norm's geometry.

Every method takes batches, with the images along the first axis. `origin` is the clean images.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from unfooled.errors import InputError, require_size

TINY = 1e-30
Size = float | Tensor  # one value for all images, or one for each


def per_image(values: Size, like: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts over `like`."""
    if not isinstance(values, Tensor):  # copying a number to a GPU would wait for all that is under way there
        return like.new_full((1,) * like.ndim, values)
    return values.to(like).view(-1, *[1] * (like.ndim - 1))


def room(x: Tensor, direction: Tensor) -> Tensor:
    """How far each pixel can move along the sign of `direction` before it leaves [0, 1]."""
    sign = direction.sign()
    return sign.clamp_min(0).addcmul_(sign, x, value=-1)


def unblocked(x: Tensor, direction: Tensor) -> Tensor:
    """`direction` without the pixels that it would push out of [0, 1] at once."""
    return room(x, direction).sign_().mul_(direction)


def unit(vectors: Tensor) -> Tensor:
    """Scale each image's vector to an L2 norm of 1; zero stays zero."""
    length = L2.measure(vectors)
    if not ((length > 1e-15) & (length < 1e15)).all():  # the squares may have left the range of floats
        vectors = vectors / per_image(Linf.measure(vectors).clamp_min(torch.finfo(vectors.dtype).tiny), vectors)
        length = L2.measure(vectors)
    return vectors / per_image(length.clamp_min(TINY), vectors)


@dataclass(frozen=True)
class Threat(ABC):
    """All images in [0, 1] within `radius` of the clean one. Without a radius, attacks seek the smallest change."""

    radius: float | None = None

    norm: ClassVar[str]
    symbol: ClassVar[str]
    largest_radius: ClassVar[float] = 1e9  # beyond any image's size, and its square still fits in a float
    separable: ClassVar[bool] = False  # each pixel has a limit of its own, and so may have its own step size

    def __post_init__(self) -> None:
        if self.radius is not None:
            require_size("The radius", self.radius, zero=True, most=Threat.largest_radius)
            object.__setattr__(self, "radius", float(self.radius))

    def __str__(self) -> str:
        return self.symbol if self.radius is None else f"{self.symbol} {self.spell(self.radius)}"

    @classmethod
    def spell(cls, radius: float) -> str:
        """A radius as people write it."""
        return f"{radius:.4g}"

    @property
    def eps(self) -> float:
        """The radius, for code that can't do without one."""
        if self.radius is None:
            raise InputError(f"This needs a threat with a radius, such as {type(self).__name__}(0.1).")
        return self.radius

    def scaled(self, factor: float) -> Self:
        """The same threat with `factor` times the radius, or the largest radius that its norm allows."""
        return replace(self, radius=min(self.eps * factor, self.largest_radius))

    @staticmethod
    @abstractmethod
    def measure(change: Tensor) -> Tensor:
        """The norm of each image's change."""

    @staticmethod
    @abstractmethod
    def dual(gradient: Tensor) -> Tensor:
        """The dual norm: the most that a linear function with this gradient gains from a change of norm 1."""

    @abstractmethod
    def project(self, x: Tensor, origin: Tensor, radius: Size | None = None) -> Tensor:
        """Bring `x` into the threat and into [0, 1]. `radius` takes the place of the threat's own."""

    @abstractmethod
    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        """Move `x` by `size` in the direction that climbs `gradient` fastest. The result is not projected."""

    def ascend(
        self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float, radius: Size | None = None
    ) -> Tensor:
        """A projected step that wastes neither its length nor the radius on leaving [0, 1].

        `done` is the share of the search that is over. `radius` takes the place of the threat's own.
        """
        return self.project(self.step(x, gradient, size), origin, radius)

    @abstractmethod
    def _noise(self, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        """A random change of norm at most 1."""

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A random point of the threat around each image."""
        return self._noise(origin, generator).mul_(self.eps).add_(origin).clamp_(0, 1)


def centred(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Uniform noise in [-1, 1]. Each 64-bit draw fills four pixels, since drawing is what costs time."""
    words = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device)
    shorts = words.random_(-(2**63), None, generator=generator).view(torch.int16)[: like.numel()]
    return shorts.view(like.shape).to(like.dtype).mul_(2**-15)


class Linf(Threat):
    """No pixel changes by more than the radius."""

    norm, symbol = "linf", "L∞"
    largest_radius, separable = 1, True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and self.radius > self.largest_radius:
            raise InputError(
                f"An L∞ radius of {self.radius:g} is more than the whole range of a pixel, which is [0, 1]. "
                f"Did you mean {self.radius:g}/255?"
            )

    @classmethod
    def spell(cls, radius: float) -> str:
        levels = round(radius * 255, 2)
        exact = abs(radius * 255 - levels) < 1e-6 and round(radius, 5) != radius
        return f"{levels:g}/255" if exact else super().spell(radius)

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return change.abs().flatten(1).amax(1)

    @staticmethod
    def dual(gradient: Tensor) -> Tensor:
        return L1.measure(gradient)

    def project(self, x: Tensor, origin: Tensor, radius: Size | None = None) -> Tensor:
        radius = self.eps if radius is None else per_image(radius, x)
        # `clamp` between two tensors is slower than this on a CPU.
        return (origin - radius).clamp_min_(x).clamp_max_(origin + radius).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return gradient.sign().mul_(per_image(size, x)).add_(x)

    def _noise(self, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        return centred(origin, generator)


class L2(Threat):
    """The change's Euclidean length is at most the radius."""

    norm, symbol = "l2", "L2"

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change, dim=tuple(range(1, change.ndim)))

    @staticmethod
    def dual(gradient: Tensor) -> Tensor:
        return L2.measure(gradient)

    def project(self, x: Tensor, origin: Tensor, radius: Size | None = None) -> Tensor:
        change = x - origin
        scale = ((self.eps if radius is None else radius) / self.measure(change).clamp_min(TINY)).clamp_max(1)
        return change.mul_(per_image(scale, x)).add_(origin).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return torch.addcmul(x, unit(gradient), per_image(size, x))

    def ascend(
        self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float, radius: Size | None = None
    ) -> Tensor:
        return self.project(self.step(x, unblocked(x, gradient), size).clamp_(0, 1), origin, radius)

    def _noise(self, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        return unit(centred(origin, generator))


class L1(Threat):
    """The changes of all pixels add up to at most the radius."""

    norm, symbol = "l1", "L1"

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return change.abs().flatten(1).sum(1)

    @staticmethod
    def dual(gradient: Tensor) -> Tensor:
        return Linf.measure(gradient)

    def project(self, x: Tensor, origin: Tensor, radius: Size | None = None, cap: float | None = None) -> Tensor:
        """The nearest point of the ball within [0, 1]: every change shrinks by one threshold, then is clipped.

        With a `cap`, it is the nearest point at which no pixel changes by more than that.
        """
        change = x - origin
        limit = per_image(self.eps if radius is None else radius, x).view(-1, 1)
        space = room(origin, change).flatten(1)
        kept = _shrink(change.abs().flatten(1), space if cap is None else space.clamp_max_(cap), limit)
        return torch.addcmul(origin, kept.view(x.shape), change.sign_()).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size, spread: Size = 1.0) -> Tensor:
        """Spend `size` on the steepest pixels, each as far as [0, 1] lets it go, and on at least `spread` of them."""
        budget, spread = per_image(size, x).view(-1, 1), per_image(spread, x).view(-1, 1)
        space = room(x, gradient).flatten(1)
        worth = space.sign().mul_(gradient.flatten(1)).abs_()
        count = int(max(3 * budget.max(), 1.5 * spread.max())) + 8
        while True:
            top, pixels = worth.topk(min(count, worth.shape[1]), dim=1)
            offered = torch.minimum(space.gather(1, pixels), budget / spread)
            left = budget - offered.cumsum(1)
            if count >= worth.shape[1] or ((left[:, -1] <= 0) | (top[:, -1] == 0)).all():
                break
            count *= 4
        moves = torch.minimum(left + offered, offered).clamp_min_(0)
        return torch.addcmul(x, torch.zeros_like(worth).scatter_(1, pixels, moves).view(x.shape), gradient.sign())

    def ascend(
        self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float, radius: Size | None = None
    ) -> Tensor:
        """The step is spread over somewhat fewer pixels than have changed so far (Croce and Hein 2021).

        Early steps stay wide whatever has changed, so that a search does not commit to its first few pixels.
        """
        widest = (8 * per_image(size, x).flatten()).clamp_min(12)
        changed = self.measure((x - origin).sign_())
        spread = (changed / 1.5).clamp(widest * math.exp(-10 * done), widest).clamp_min(1)
        return self.project(self.step(x, gradient, size, spread), origin, radius)

    def _noise(self, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        noise = centred(origin, generator).pow_(31)  # few pixels, as in the examples that succeed
        return noise.div_(per_image(self.measure(noise).clamp_min(TINY), noise))


def _shrink(wanted: Tensor, space: Tensor, limit: Tensor) -> Tensor:
    """clamp(wanted - t, 0, space) for the smallest t ≥ 0 at which each row adds up to at most `limit`."""
    kept, total = (_by_sorting if wanted.is_cuda else _by_newton)(wanted, space, limit)
    return kept.mul_((limit / total.clamp_min(TINY)).clamp_max(1))


def _cut(wanted: Tensor, space: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    kept = torch.minimum((wanted - threshold).clamp_min_(0), space)
    return kept, kept.sum(1, keepdim=True)


def _by_sorting(wanted: Tensor, space: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """The sum is piecewise linear in t, so go down its knots. A GPU sorts quickly, and is never waited for."""
    knots, order = torch.cat([wanted, wanted - space], 1).sort(1, descending=True)
    slopes = ((order < wanted.shape[1]) * 2 - 1).cumsum(1)
    sums = (slopes.roll(1, 1) * (knots.roll(1, 1) - knots)).cumsum(1)
    last = ((sums <= limit).sum(1, keepdim=True) - 1).clamp_min_(0)
    threshold = knots.gather(1, last) - (limit - sums.gather(1, last)) / slopes.gather(1, last).clamp_min(1)
    return _cut(wanted, space, threshold.clamp_min_(0))


def _by_newton(wanted: Tensor, space: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """A few cheap passes, kept inside a bracket. On a CPU, sorting would cost more than a small network does."""
    threshold = torch.zeros_like(wanted[:, :1])
    low, high = threshold, wanted.amax(1, keepdim=True)
    for _ in range(40):
        kept, total = _cut(wanted, space, threshold)
        excess = total - limit
        settled = (excess.abs() <= 1e-4 * limit) | ((excess < 0) & (threshold == 0)) | (limit == 0)
        if settled.all():
            break
        low, high = torch.where(excess > 0, threshold, low), torch.where(excess > 0, high, threshold)
        slope = (space - kept).mul_(kept).sign_().sum(1, keepdim=True)
        newton = threshold + excess / slope
        inside = (newton > low) & (newton < high)
        threshold = torch.where(settled, threshold, torch.where(inside, newton, (low + high) / 2))
    return kept, total


NORMS: dict[str, type[Threat]] = {kind.norm: kind for kind in (Linf, L2, L1)}


def require_threat(threat: object) -> Threat:
    if not isinstance(threat, Threat):
        raise InputError(f"The threat must be a value such as uf.Linf(8 / 255) or uf.L2(0.5), not {threat!r}.")
    return threat
