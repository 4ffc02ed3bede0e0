"""The L∞ threat."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unfooled.errors import InputError, require_size
from unfooled.threats.base import Threat
from unfooled.threats.geometry import TINY, Size, channel_signs, l1_norm, linf_norm, per_image, uniform_noise
from unfooled.threats.queries import Query, Window


class Linf(Threat):
    """No pixel changes by more than the radius.

    Args:
        radius: ε, with pixels that run from 0 to 1, such as 8 / 255. An attack also takes one for each image, or None
            to seek the smallest change.
        mask: What may change, as `Threat` describes it.

    Raises:
        InputError: A radius is negative, not finite or over 1, or the mask can't be used.
    """

    symbol, largest_radius, separable, takes_mask, minimum_norm_step = "L∞", 1, True, True, 10.0
    customary_radii = 0.3, 8 / 255, 4 / 255
    measure = staticmethod(linf_norm)

    def _require_radius(self, radius: float) -> None:
        require_size("The radius", radius, zero=True, most=Threat.largest_radius)
        if radius > self.largest_radius:
            raise InputError(
                f"An L∞ radius of {radius:g} is more than the whole range of a pixel, which is [0, 1]. "
                f"Did you mean {radius:g}/255?"
            )

    @classmethod
    def spell(cls, radius: float) -> str:
        levels = round(radius * 255, 3)
        exact = abs(radius * 255 - levels) < 1e-6 and abs(round(radius, 5) - radius) > 1e-12
        return f"{levels:g}/255" if exact else super().spell(radius)

    @classmethod
    def spell_roughly(cls, radius: float) -> str:
        return f"{radius * 255:.3g}/255" if radius > 0 and cls.unit(radius) < 1 else super().spell_roughly(radius)

    @classmethod
    def unit(cls, radius: float) -> float:
        return 1 / 255 if radius < 0.1 else 1.0

    @classmethod
    def l2_factor(cls, shape: Sequence[int]) -> float:
        return math.sqrt(math.prod(shape))

    def in_words(self) -> str:
        return f"change each pixel by up to {self.eps * 100:.3g}% of its range"

    def dual(self, gradient: Tensor) -> Tensor:
        return l1_norm(self.masked(gradient))

    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        radius = per_image(self.radii, x) if isinstance(self.radii, Tensor) else self.radii
        # `clamp` between two tensors is slower than this on a CPU.
        return self.confined((origin - radius).clamp_min_(x).clamp_max_(origin + radius).clamp_(0, 1), origin)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return self.masked(gradient).sign().mul_(per_image(size, x) if isinstance(size, Tensor) else size).add_(x)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return (
            self.masked(uniform_noise(origin, generator)).mul_(per_image(self.radii, origin)).add_(origin).clamp_(0, 1)
        )

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """Vertical stripes, as in Square Attack."""
        return self.confined(self._corner(origin, channel_signs(origin, 1, origin.shape[3], generator)), origin)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """A square with a random sign for each channel, except where the slope is well above its mean size there."""
        x, window = best.clone(), query.square(best)
        origin, push = origin[window], channel_signs(x, 1, 1, query.generator)
        slope = torch.zeros_like(push) if slope is None else slope[window]
        push.mul_(slope.abs().mean((1, 2, 3), True).mul_(1.5).add_(TINY))
        # A square that is already there would waste the query, so it gets the opposite signs.
        same = (self._corner(origin, (slope + push).sign_()) == x[window]).flatten(1).all(1)
        x[window] = self._corner(origin, torch.addcmul(slope, push, per_image(1 - 2 * same, x)).sign_())
        return self.confined(x, best), window

    def _corner(self, origin: Tensor, signs: Tensor) -> Tensor:
        return torch.addcmul(origin, signs, per_image(self.radii, origin)).clamp_(0, 1)
