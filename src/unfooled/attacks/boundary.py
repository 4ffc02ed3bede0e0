"""Boundary Attack (Brendel et al. 2018): a random walk toward the image, using only the model's decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Algorithm, search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm, fools, tighten
from unfooled.threats import L2
from unfooled.threats.geometry import TINY, l2_norm, per_image, unit, where

GRAINS = (1, 2, 4)  # sizes of the noise's grains, in pixels
ROUND = 48  # steps between two choices of grains

STARTS = 100  # tries at a starting point, for each image
KEPT = 0.25  # the share of steps that should be kept; each image's step size adapts to it


@dataclass(frozen=True)
class Boundary(Attack):
    """Boundary Attack (Brendel et al. 2018), which seeks a small L2 change from the model's decisions alone.

    It starts from another of the images, or from noise.

    Args:
        steps: The most queries for each image, after a start is found.

    Raises:
        InputError: `steps` is not a whole number above 0.
    """

    name = "boundary"
    norms = (L2,)
    smallest = True

    steps: int = 25_000

    def run(self, job: Job) -> None:
        _walk(_RandomWalk, job, job.judge_clean(), self.steps)


@dataclass(frozen=True)
class GuidedBoundary(Boundary):
    """Boundary Attack that learns from every answer, and so needs several times fewer queries.

    It mixes coarse and fine noise, and leans each step toward an estimate of the boundary's normal.

    Args:
        steps: The most queries for each image, after a start is found.

    Raises:
        InputError: `steps` is not a whole number above 0.
    """

    name = "guided-boundary"

    def run(self, job: Job) -> None:
        _walk(_GuidedWalk, job, job.judge_clean(), self.steps)


def _walk(kind: Callable[[Job, int, Tensor], Algorithm[Any]], job: Job, index: Tensor, steps: int) -> None:
    """Walk from each image's start, once that is moved up to the boundary."""
    index, starts = misclassified_starts(job, index)
    search(kind(job, steps, tighten(job, index, starts, 0, 8)), index)


def misclassified_starts(job: Job, index: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the images `index` for which another image, or else noise, meets the goal; and the nearest that does."""
    pool, origin = job.judge.images, job.judge.images[index]
    noise = torch.rand(STARTS, *pool.shape[1:], generator=job.generator, device=pool.device, dtype=pool.dtype)
    starts, found = origin.clone(), torch.zeros_like(index, dtype=torch.bool)
    classes, of_row = job.judge.classes[index].unique(return_inverse=True)
    for candidates in pool, noise, noise.round() * noise[:, :, :1, :1]:
        if found.all():
            break
        if job.judge.threat.mask is not None:
            _masked_starts(job, index, candidates, starts, found)
            continue
        scores = job.view.scores(candidates)
        usable = torch.stack([job.margin(scores, c.expand(len(scores))) < 0 for c in classes])[of_row]
        distance = torch.cdist(origin.flatten(1), candidates.flatten(1)).masked_fill_(~usable, torch.inf)
        fresh = usable.any(1) & ~found
        starts[fresh], found = candidates[distance.argmin(1)[fresh]], found | fresh
    return index[found], starts[found]


def _masked_starts(job: Job, index: Tensor, candidates: Tensor, starts: Tensor, found: Tensor) -> None:
    """Behind a mask, a candidate makes another start for each image. Fill in `starts` and `found` from some."""
    for candidate in candidates[torch.randperm(len(candidates), generator=job.generator, device=index.device)[:STARTS]]:
        if len(rows := where(~found)):
            starts[rows] = job.judge.threat.select(index[rows]).confined(candidate, job.judge.images[index[rows]])
            found[rows] = fools(job, starts[rows], job.judge.classes[index[rows]])


class _State(DistanceState):
    normal: Tensor  # an estimate of the boundary's
    side: Tensor  # the length of a sideways step, as a share of the distance
    checked_cost: Tensor


class _RandomState(DistanceState):
    sideways: Tensor  # the sizes of the two parts of a step, as shares of the distance
    inward: Tensor
    hits: Tensor  # for each part, the trials that stayed adversarial since its last review


class _RandomWalk(MinimumNorm[_RandomState]):
    """A step goes sideways on the sphere around the image, and a little toward it; it is kept if it still fools.

    Every tenth step, the sideways part is also tried alone, and both trials are counted to adapt the two sizes. All
    images share a step's noise, so drawing costs nothing.
    """

    needs_gradient, finishes = False, True

    def __init__(self, job: Job, steps: int, starts: Tensor) -> None:
        super().__init__(job, steps)
        self.starts = starts

    def init(self, index: Tensor) -> _RandomState:
        state = _RandomState(self.job, index, self.starts)
        state.hits = state.cost.new_zeros(len(index), 2)
        state.sideways = state.inward = torch.full_like(state.cost, 0.01)
        return state

    def finished(self, state: _RandomState, number: int) -> Tensor | None:
        if number and number % 10 == 0:
            state.hits = state.hits + F.pad((state.margin < 0)[:, None], (1, 0))
            for part, (trials, low, high) in enumerate(((100, 0.2, 0.5), (30, 0.1, 0.25))):
                if number % (10 * trials) == 0:
                    rate = state.hits[:, part] / trials
                    factor, state.hits[:, part] = 1.5 ** ((rate > high).to(rate) - (rate < low).to(rate)), 0
                    state.sideways, state.inward = state.sideways * factor ** (1 - part), state.inward * factor
        return None if number % 10 else state.inward < 1e-7

    def step(self, state: _RandomState, number: int) -> Tensor:
        change, distance = state.best - state.origin, state.cost.nan_to_num(0, 0).clamp_min_(1e-12)
        noise = torch.randn(change.shape[1:], generator=self.job.generator, device=change.device, dtype=change.dtype)
        along = change.flatten(1) @ noise.flatten() / distance.square()
        noise = torch.addcmul(noise, change, per_image(along, change), value=-1)
        change.addcmul_(noise, per_image(state.sideways * distance / l2_norm(noise).clamp_min_(TINY), noise))
        aside = torch.addcmul(state.origin, change, per_image((1 + state.sideways.square()).rsqrt_(), change)).clamp_(
            0, 1
        )
        if number % 10 == 9:
            fooled = fools(self.job, aside, state.classes)
            state.hits = state.hits + F.pad(fooled[:, None], (0, 1))
        change = aside.sub_(state.origin)
        scale = (distance * (1 - state.inward) / l2_norm(change).clamp_min_(TINY)).clamp_(0, 1)
        return change.mul_(per_image(scale, change)).add_(state.origin).clamp_(0, 1)


class _GuidedWalk(MinimumNorm[_State]):
    """Every answer also tells on which side of the last sideways step the boundary lies.

    Their running sum estimates the boundary's normal, and later steps lean along it.
    """

    needs_gradient, finishes = False, True
    grains: Tensor  # of each of the noises at hand

    def __init__(self, job: Job, steps: int, starts: Tensor) -> None:
        super().__init__(job, steps)
        self.starts, self.kept = (
            starts,
            torch.ones(len(GRAINS)),
        )  # the recent share of each grain's steps that were kept

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index, self.starts)
        state.checked_cost = state.cost
        state.normal, state.side = torch.zeros_like(state.x), torch.full_like(state.cost, 0.05)
        return state

    def finished(self, state: _State, number: int) -> Tensor | None:
        if number % 500:
            return None
        before, state.checked_cost = state.checked_cost, state.cost
        return state.cost > 0.998 * before

    def _draw(self, like: Tensor, outcomes: list[Tensor]) -> None:
        """Unit noise for the next steps. Most networks heed coarse patterns most; grains that pay are drawn more."""
        if outcomes:
            sums = torch.zeros(len(GRAINS)).index_add_(0, self.grains, torch.stack(outcomes).cpu().float())
            self.kept = (8 * self.kept + sums) / (8 + self.grains.bincount(minlength=len(GRAINS)))
        shares = (self.kept + 1e-3) ** 4
        counts = (shares / shares.sum() * ROUND).round().long().clamp_min(2)
        _, channels, height, width = like.shape
        parts = []
        for grain, count in zip(GRAINS, counts.tolist(), strict=True):
            shape = count, channels, -(-height // grain), -(-width // grain)
            noise = torch.randn(shape, generator=self.job.generator, device=like.device, dtype=like.dtype)
            parts.append(F.interpolate(noise, (height, width), mode="bilinear"))
        order = torch.cat([(torch.arange(count) + 0.5) / count for count in counts.tolist()]).argsort()
        self.noise, self.grains = unit(torch.cat(parts))[order], torch.repeat_interleave(counts)[order]
        self.outcomes: list[Tensor] = []

    def step(self, state: _State, number: int) -> Tensor:
        if number == 0:
            self._draw(state.x, [])
        else:
            kept = state.improved.to(state.x.dtype)
            surprise = kept - KEPT
            state.normal = torch.addcmul(
                state.normal * 0.98, per_image(surprise, state.x), self.noise[len(self.outcomes)]
            )
            state.side = (state.side * (0.2 * surprise).exp_()).clamp_(1e-4, 0.5)
            self.outcomes.append(kept.mean())
            if len(self.outcomes) == len(self.noise):
                self._draw(state.x, self.outcomes)
        distance = state.cost.nan_to_num(0, 0)
        sideways = torch.add(self.noise[len(self.outcomes)], state.normal, alpha=0.1)
        change = (
            torch.addcmul(state.best, sideways, per_image(state.side * distance, state.x))
            .clamp_(0, 1)
            .sub_(state.origin)
        )
        scale = distance * (1 - state.side.square()) / l2_norm(change).clamp_min_(TINY)
        return torch.addcmul(state.origin, change, per_image(scale, change)).clamp_(0, 1)
