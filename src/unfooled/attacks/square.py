"""Square Attack (Andriushchenko et al. 2020): random search over square patches, from scores alone."""

import math
from abc import abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from unfooled.attacks.bounded import BoundedAttack, BoundedRule
from unfooled.attacks.loop import Job, Rows, Rule
from unfooled.threats import L2, TINY, Linf, per_image, unblocked, unit

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the patch's area, in a run of 10,000 steps
Window = tuple[slice, ...]


@dataclass(frozen=True)
class Square(BoundedAttack):
    """`steps` counts queries per image. `patch` is the share of the image that the first patches cover."""

    name = "square"
    norms = (Linf, L2)

    steps: int = 5000
    patch: float = 0.8

    def begin(self, job: Job, rows: Rows) -> Rule:
        rule = self.rule(job)
        rows.x = rule.start(rows.origin)
        return rule

    def rule(self, job: Job) -> "_Corners | _Bumps":
        return (_Corners if isinstance(job.judge.threat, Linf) else _Bumps)(job, self)


class _Patches(BoundedRule):
    """All images try a patch in the same place, which makes a step a few slices. Each has its own signs.

    Unlike the paper's, they learn from every query, the rejected ones too: `rows.slope` is an estimate of the
    gradient, corrected by the least change that explains the last answer (a Kaczmarz step). It steers each patch.
    """

    needs_gradient = False
    tried: Window
    grace, luck = 0.3, 0.5  # the small patches, which come late, still gain much

    def __init__(self, job: Job, attack: Square) -> None:
        super().__init__(job, attack.steps, attack)
        self.patch = attack.patch
        self.height, self.width = job.judge.images.shape[2:]
        draws = torch.rand(2, attack.steps, 4, generator=job.generator, device=job.generator.device)
        draws[0, ::2, :2] = draws[:, ::2, :2].mean(0)  # every other patch favours the middle, where objects are
        self.places = draws[0].tolist()

    @abstractmethod
    def patched(self, rows: Rows, step: int) -> tuple[Tensor, Window]:
        """The best point with a new patch, and a window that holds all that has changed."""

    def advance(self, rows: Rows, step: int) -> Tensor:
        if step == 0:
            rows.slope = torch.zeros_like(rows.x)
        else:
            slope, change = rows.slope[self.tried], rows.change
            surprise = rows.cost_before - rows.gap - (slope * change).sum((1, 2, 3))
            slope.addcmul_(change, per_image(surprise.div_(L2.measure(change).square_()).nan_to_num_(0, 0, 0), change))
        x, self.tried = self.patched(rows, step)
        rows.change, rows.cost_before = x[self.tried] - rows.best[self.tried], rows.cost
        return x

    def side(self, step: int, least: int) -> int:
        area = self.patch / 2 ** bisect_left(HALVINGS, step / self.steps * 10_000)
        return min(max(round(math.sqrt(area * self.height * self.width)), least), self.height, self.width)

    def place(self, side: int, down: float, across: float) -> Window:
        top, left = int(down * (self.height - side + 1)), int(across * (self.width - side + 1))
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)

    def signs(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(*like.shape[:2], *shape).random_(2, generator=self.job.generator).mul_(2).sub_(1)


class _Corners(_Patches):
    def start(self, origin: Tensor) -> Tensor:
        """Vertical stripes."""
        return torch.add(origin, self.signs(origin, 1, self.width), alpha=self.threat.eps).clamp_(0, 1)

    def patched(self, rows: Rows, step: int) -> tuple[Tensor, Window]:
        """A random sign for each channel, except where the slope is well above its mean size in the window."""
        window = self.place(self.side(step, 1), *self.places[step][:2])
        x, origin, slope = rows.best.clone(), rows.origin[window], rows.slope[window]
        push = self.signs(x, 1, 1).mul_(slope.abs().mean((1, 2, 3), keepdim=True).mul_(1.5).add_(TINY))

        def corner(push: Tensor) -> Tensor:
            return torch.add(origin, (slope + push).sign_(), alpha=self.threat.eps).clamp_(0, 1)

        # A patch that is already there would waste the query, so it gets the opposite signs.
        same = (corner(push) == x[window]).flatten(1).all(1)
        x[window] = corner(push.mul_(per_image(1 - 2 * same, x)))
        return x, window


@cache
def bump(side: int) -> Tensor:
    """Two peaks of opposite sign, one above the other, with an L2 norm of 1: the paper's η."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        ring = torch.maximum(down[:, None], across)
        levels = (1 / torch.arange(1, side + 2) ** 2)[: max(height, side) // 2 + 1].flip(0).cumsum(0).flip(0)
        shape = levels[ring]
        return shape / shape.norm().clamp_min(TINY)

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return both / both.norm()


class _Bumps(_Patches):
    def start(self, origin: Tensor) -> Tensor:
        """A grid of bumps, with random signs."""
        side = max(min(self.height, self.width) // 5, 1)
        down, across = self.height // side, self.width // side
        grid = torch.kron(self.signs(origin, down, across), bump(side).to(origin))
        top, left = (self.height - down * side) // 2, (self.width - across * side) // 2
        change = torch.zeros_like(origin)
        change[:, :, top : top + down * side, left : left + across * side] = grid
        return self.threat.project(self.threat.step(origin, change, self.threat.eps), origin)

    def patched(self, rows: Rows, step: int) -> tuple[Tensor, Window]:
        """Empty one window, and spend what it held, and whatever clipping has left unused, on a bump in another."""
        side = min(self.side(step, 3) | 1, self.height, self.width)
        places = self.places[step]
        filled, emptied = self.place(side, *places[:2]), self.place(side, *places[2:])
        x, origin = rows.best.clone(), rows.origin[filled]
        held = x[filled] - origin
        x[emptied], x[filled] = rows.origin[emptied], origin
        free = (self.threat.eps**2 - L2.measure(x - rows.origin).square_()).clamp_min_(0).sqrt_()
        shape = bump(side).to(x)
        held.div_(torch.linalg.vector_norm(held, dim=(2, 3), keepdim=True).clamp_min_(TINY))
        held.add_(unit(rows.slope[filled]), alpha=math.sqrt(x.shape[1]))
        fresh = unblocked(origin, held.addcmul_(shape.T if step % 2 else shape, self.signs(x, 1, 1)))
        x[filled] = torch.addcmul(origin, fresh, per_image(free / L2.measure(fresh).clamp_min_(1e-12), x)).clamp_(0, 1)
        return x, (slice(None),)
