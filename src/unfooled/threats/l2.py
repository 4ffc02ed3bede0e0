"""The L2 threat."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.threats.base import Query, Threat, Window
from unfooled.threats.geometry import TINY, Size, channel_signs, l2_norm, per_image, unblocked, uniform_noise, unit


class L2(Threat):
    """The Euclidean length of the change is at most the radius.

    Args:
        radius: ε, with pixels that run from 0 to 1, such as 0.5. An attack also takes one for each image, or None to
            seek the smallest change.

    Raises:
        InputError: A radius is negative, not finite, or over 10⁹.
    """

    measure = staticmethod(l2_norm)

    def in_words(self) -> str:
        return f"move the image by a Euclidean distance of up to {self.eps:.4g}, with pixels from 0 to 1"

    def dual(self, gradient: Tensor) -> Tensor:
        return l2_norm(gradient)

    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        change = x - origin
        scale = (self.radii / l2_norm(change).clamp_min(TINY)).clamp_max(1)
        return change.mul_(per_image(scale, x)).add_(origin).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        return torch.addcmul(x, unit(gradient), per_image(size, x))

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        return self.project(self.step(x, unblocked(x, gradient), size).clamp_(0, 1), origin)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return unit(uniform_noise(origin, generator)).mul_(per_image(self.radii, origin)).add_(origin).clamp_(0, 1)

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """A grid of bumps with random signs, as in Square Attack."""
        height, width = origin.shape[2:]
        side = max(min(height, width) // 5, 1)
        grid = torch.kron(channel_signs(origin, height // side, width // side, generator), _bump(side).to(origin))
        below, right = height % side, width % side
        change = F.pad(grid, (right // 2, right - right // 2, below // 2, below - below // 2))
        return self.project(self.step(origin, change, self.radii), origin)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor, query: Query) -> tuple[Tensor, Window]:
        """Empty one square, and spend what it held, and whatever clipping has left unused, on a bump in another."""
        x, filled, emptied = best.clone(), query.square(best, 0, odd=True), query.square(best, 1, odd=True)
        held = x[filled] - (clean := origin[filled])
        x[emptied], x[filled] = origin[emptied], clean
        free = (self.radii**2 - l2_norm(x - origin).square_()).clamp_min_(0).sqrt_()
        bump = _bump(held.shape[3]).to(x)
        held.div_(torch.linalg.vector_norm(held, dim=(2, 3), keepdim=True).clamp_min_(TINY))
        held.add_(unit(slope[filled]), alpha=math.sqrt(x.shape[1]))
        held.addcmul_(bump.T if query.number % 2 else bump, channel_signs(x, 1, 1, query.generator))
        fresh = unblocked(clean, held)
        x[filled] = torch.addcmul(clean, fresh, per_image(free / l2_norm(fresh).clamp_min_(1e-12), x)).clamp_(0, 1)
        return x, (slice(None),)


@cache
def _bump(side: int) -> Tensor:
    """Two peaks of opposite sign, one above the other, with an L2 norm of 1: the paper's η."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        ring = torch.maximum(down[:, None], across)
        levels = (1 / torch.arange(1, side + 2) ** 2)[: max(height, side) // 2 + 1].flip(0).cumsum(0).flip(0)
        shape = levels[ring]
        return shape / shape.norm().clamp_min(TINY)

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return both / both.norm()
