"""The L1 threat."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.threats.base import Threat
from unfooled.threats.geometry import (
    TINY,
    Size,
    descending_order,
    l1_norm,
    linf_norm,
    per_image,
    room,
    sorted_rows,
    uniform_noise,
)
from unfooled.threats.queries import Query, Window


class L1(Threat):
    """The changes of all pixels add up to at most the radius.

    Args:
        radius: ε, with pixels that run from 0 to 1, such as 12. An attack also takes one for each image, or None to
            seek the smallest change.
        mask: What may change, as `Threat` describes it.

    Raises:
        InputError: A radius is negative, not finite or over 10⁹, or the mask can't be used.
    """

    sparse, takes_mask, first_step = True, True, 1.0
    path_length = 10.0  # most of each step is projected away
    customary_radii = 10, 12, 75
    measure = staticmethod(l1_norm)

    @classmethod
    def l2_factor(cls, shape: Sequence[int]) -> float:
        return 1.0

    def in_words(self) -> str:
        return f"make changes to pixels, which run from 0 to 1, that add up to {self.eps:.4g}"

    def dual(self, gradient: Tensor) -> Tensor:
        return linf_norm(self.masked(gradient))

    def project(self, x: Tensor, origin: Tensor, cap: float = 1.0) -> Tensor:
        """The nearest point of the ball within [0, 1]: every change shrinks by one threshold, then is clipped.

        With a `cap`, it is the nearest point at which no pixel changes by more than that.
        """
        change = self.masked(x - origin)
        return self._shrunk(change, origin, room(origin, change).clamp_max_(cap))

    def clip(self, x: Tensor, origin: Tensor) -> Tensor:
        return self._shrunk(self.masked(x - origin), origin, None)

    def _shrunk(self, change: Tensor, origin: Tensor, space: Tensor | None) -> Tensor:
        """Each change less the smallest threshold t at which all, held within their `space`, add up to the radius.

        That sum is piecewise linear in t, so go down its knots. The last bit of each says if a pixel begins to move.
        """
        wanted, limit = change.abs().flatten(1), per_image(self.radii, change).view(-1, 1)
        if space is None:
            knots = sorted_rows(wanted)
            slopes = torch.arange(1, knots.shape[1] + 1, dtype=knots.dtype, device=knots.device).expand_as(knots)
        else:
            whole = torch.int32 if wanted.dtype == torch.float32 else torch.int64
            ends = (wanted - space.flatten(1)).clamp_min_(0).view(whole) & -2
            bits = sorted_rows(torch.cat([wanted.view(whole) | 1, ends], 1))
            knots, slopes = (bits & -2).view(wanted.dtype), (bits & 1).to(wanted.dtype).mul_(2).sub_(1).cumsum_(1)
        sums = F.pad((knots[:, :-1] - knots[:, 1:]).mul_(slopes[:, :-1]).cumsum_(1), (1, 0))
        last = torch.searchsorted(sums, limit.expand(len(sums), 1).contiguous(), right=True).sub_(1).clamp_min_(0)
        threshold = knots.gather(1, last) - (limit - sums.gather(1, last)) / slopes.gather(1, last).clamp_min(TINY)
        kept = (wanted - threshold.clamp_min_(0)).clamp_min_(0)
        kept = kept if space is None else kept.clamp_max_(space.flatten(1))
        kept.mul_((limit / kept.sum(1, keepdim=True).clamp_min_(TINY)).clamp_max_(1))  # against rounding
        return torch.addcmul(origin, kept.view(change.shape), change.sign()).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size, spread: Size = 1.0) -> Tensor:
        """Spend `size` on the steepest pixels, each as far as [0, 1] lets it go, and on at least `spread` of them."""
        budget, spread = per_image(size, x).view(-1, 1), per_image(spread, x).view(-1, 1)
        pixels, space = _steepest_first(x, self.masked(gradient))
        offered = space.clamp_max_(budget / spread)
        moves = (budget - offered.cumsum(1)).add_(offered).clamp_max_(offered).clamp_min_(0)
        return torch.addcmul(x, torch.empty_like(moves).scatter_(1, pixels, moves).view(x.shape), gradient.sign())

    def shortest_change(self, x: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        pixels, space = _steepest_first(x, self.masked(gradient))
        worth = gradient.flatten(1).gather(1, pixels).abs_()
        needed = (gain[:, None] - (worth * space).cumsum_(1)).addcmul_(worth, space).clamp_min_(0)
        moves = needed.div_(worth.clamp_min_(TINY)).clamp_max_(space)
        return torch.empty_like(moves).scatter_(1, pixels, moves).view(x.shape).mul_(gradient.sign())

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        """The step is spread over somewhat fewer pixels than have changed so far (Croce and Hein 2021).

        Early steps stay wide whatever has changed, so that a search does not commit to its first few pixels.
        """
        widest = (8 * per_image(size, x).flatten()).clamp_min(12)
        spread = (l1_norm((x - origin).sign_()) / 1.5).clamp(widest * math.exp(-10 * done), widest).clamp_min(1)
        return self.project(self.step(x, gradient, size, spread), origin)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = self.masked(uniform_noise(origin, generator)).pow_(31)  # few pixels, as in the examples that succeed
        noise.div_(per_image(l1_norm(noise).clamp_min(TINY), noise))
        return noise.mul_(per_image(self.radii, origin)).add_(origin).clamp_(0, 1)

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        return origin

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """Push one random value to the far end of [0, 1], and project."""
        x = best.flatten(1)
        if self.mask is None:
            spots = torch.randint(x.shape[1], (len(x), 1), generator=query.generator, device=x.device)
        else:
            spots = self.masked(uniform_noise(best, query.generator).abs_()).flatten(1).argmax(1, keepdim=True)
        return self.project(x.scatter(1, spots, 1 - x.gather(1, spots).round()).view_as(best), origin), (slice(None),)


def _steepest_first(x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels in the order of their gradient's size, and how far [0, 1] lets each follow it."""
    pixels = descending_order(gradient.abs().flatten(1))
    return pixels, room(x, gradient).flatten(1).gather(1, pixels)
