"""The L1 threat."""

import math

import torch
from torch import Tensor

from unfooled.threats.base import Query, Threat, Window
from unfooled.threats.geometry import TINY, Size, l1_norm, linf_norm, per_image, room, uniform_noise


class L1(Threat):
    """The changes of all pixels add up to at most the radius.

    Args:
        radius: ε, with pixels that run from 0 to 1, such as 12. An attack also takes one for each image, or None to
            seek the smallest change.

    Raises:
        InputError: A radius is negative, not finite, or over 10⁹.
    """

    sparse, first_step, minimum_norm_step = True, 1.0, 0.5
    path_length = 10.0  # most of each step is projected away
    measure = staticmethod(l1_norm)

    def in_words(self) -> str:
        return f"make changes to pixels, which run from 0 to 1, that add up to {self.eps:.4g}"

    def dual(self, gradient: Tensor) -> Tensor:
        return linf_norm(gradient)

    def project(self, x: Tensor, origin: Tensor, cap: float | None = None) -> Tensor:
        """The nearest point of the ball within [0, 1]: every change shrinks by one threshold, then is clipped.

        With a `cap`, it is the nearest point at which no pixel changes by more than that.
        """
        change, limit = x - origin, per_image(self.radii, x).view(-1, 1)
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

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        """The step is spread over somewhat fewer pixels than have changed so far (Croce and Hein 2021).

        Early steps stay wide whatever has changed, so that a search does not commit to its first few pixels.
        """
        widest = (8 * per_image(size, x).flatten()).clamp_min(12)
        spread = (l1_norm((x - origin).sign_()) / 1.5).clamp(widest * math.exp(-10 * done), widest).clamp_min(1)
        return self.project(self.step(x, gradient, size, spread), origin)

    def minimum_norm_ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor) -> Tensor:
        """A dense step would be almost wholly projected away."""
        spread = (l1_norm((x - origin).sign_()) / 1.5).clamp_(1, 64)
        return self.project(self.step(x, gradient, size, spread), origin)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = uniform_noise(origin, generator).pow_(31)  # few pixels, as in the examples that succeed
        noise.div_(per_image(l1_norm(noise).clamp_min(TINY), noise))
        return noise.mul_(per_image(self.radii, origin)).add_(origin).clamp_(0, 1)

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        return origin

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor, query: Query) -> tuple[Tensor, Window]:
        """Push one random value to the far end of [0, 1], and project."""
        x = best.flatten(1)
        spots = torch.randint(x.shape[1], (len(x), 1), generator=query.generator, device=x.device)
        return self.project(x.scatter(1, spots, 1 - x.gather(1, spots).round()).view_as(best), origin), (slice(None),)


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
