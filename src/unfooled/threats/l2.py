"""The L2 threat."""

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.threats.base import Threat
from unfooled.threats.geometry import TINY, Size, channel_signs, l2_norm, per_image, unblocked, uniform_noise, unit
from unfooled.threats.queries import Query, Window


class L2(Threat):
    """The Euclidean length of the change is at most the radius.

    Args:
        radius: ε, with pixels that run from 0 to 1, such as 0.5. An attack also takes one for each image, or None to
            seek the smallest change.
        mask: What may change, as `Threat` describes it.

    Raises:
        InputError: A radius is negative, not finite or over 10⁹, or the mask can't be used.
    """

    takes_mask = True
    customary_radii = 2, 0.5, 3
    measure = staticmethod(l2_norm)

    @classmethod
    def l2_factor(cls, shape: Sequence[int]) -> float:
        return 1.0

    def in_words(self) -> str:
        return f"move the image by a Euclidean distance of up to {self.eps:.4g}, with pixels from 0 to 1"

    def dual(self, gradient: Tensor) -> Tensor:
        return l2_norm(self.masked(gradient))

    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        change = self.masked(x - origin)
        scale = (self.radii / l2_norm(change).clamp_min(TINY)).clamp_max(1)
        return change.mul_(per_image(scale, x)).add_(origin).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return torch.addcmul(x, unit(self.masked(gradient)), per_image(size, x))

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        return self.project(self.step(x, unblocked(x, gradient), size).clamp_(0, 1), origin)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = unit(self.masked(uniform_noise(origin, generator)))
        return noise.mul_(per_image(self.radii, origin)).add_(origin).clamp_(0, 1)

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """A grid of bumps with random signs, as in Square Attack."""
        height, width = origin.shape[2:]
        side = max(min(height, width) // 5, 1)
        grid = torch.kron(
            channel_signs(origin, height // side, width // side, generator), _bump(side, origin.device, origin.dtype)
        )
        below, right = height % side, width % side
        change = F.pad(grid, (right // 2, right - right // 2, below // 2, below - below // 2))
        return self.project(self.step(origin, change, self.radii), origin)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """Empty one square, and spend what it held, and whatever clipping has left unused, on a bump in another."""
        change, filled, emptied = best - origin, query.square(best, 0, odd=True), query.square(best, 1, odd=True)
        by_channel = partial(torch.linalg.vector_norm, dim=(2, 3), keepdim=True)
        before, bump = by_channel(change).square_(), _bump(change[filled].shape[3], best.device, best.dtype)
        fresh = change[filled] / by_channel(change[filled]).clamp_min_(TINY)
        change[emptied], change[filled] = 0, 0
        if slope is not None:
            fresh.add_(unit(slope[filled]), alpha=math.sqrt(best.shape[1]))
        fresh.addcmul_(bump.T if query.number % 2 else bump, channel_signs(best, 1, 1, query.generator))
        unused = (per_image(self.radii, best) ** 2 - before.sum(1, keepdim=True)).clamp_min_(0) / best.shape[1]
        free = (before - by_channel(change).square_() + unused).clamp_min_(0)
        if slope is None:  # each channel keeps its share
            change[filled] = fresh.mul_(free.sqrt_() / by_channel(fresh).clamp_min_(1e-12))
        else:  # the channels share what is free, and spend none of it on leaving [0, 1]
            fresh = unblocked(origin[filled], fresh)
            change[filled] = fresh.mul_(per_image(free.sum((1, 2, 3)).sqrt_() / l2_norm(fresh).clamp_min_(1e-12), best))
        return self.masked(change).add_(origin).clamp_(0, 1), (slice(None),)


@cache
def _bump(side: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Two peaks of opposite sign, one above the other, with an L2 norm of 1: the paper's η."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        ring = torch.maximum(down[:, None], across)
        levels = (1 / torch.arange(1, side + 2) ** 2)[: max(height, side) // 2 + 1].flip(0).cumsum(0).flip(0)
        shape = levels[ring]
        return shape / shape.norm().clamp_min(TINY)

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return (both / both.norm()).to(device, dtype)
