"""HopSkipJump (Chen, Jordan and Wainwright 2020): estimate the boundary's normal from decisions, and step along it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.boundary import misclassified_starts
from unfooled.attacks.engine import lowest
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import fools, tighten
from unfooled.threats import L2, Threat
from unfooled.threats.geometry import l2_norm, per_image, unit, where, where_images

FIRST_SAMPLES, MOST_SAMPLES = 100, 10_000  # for one estimate of the normal
FIRST_SPREAD = 0.1  # their distance from the boundary point, in the first round
MOST_HALVINGS = 8  # of a step that leaves the adversarial side


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """HopSkipJump (Chen, Jordan and Wainwright 2020), which seeks a small L2 change from the model's decisions alone.

    It starts from another of the images, or from noise. With a radius, an image ends once it is within it.

    Args:
        steps: The most queries for each image, after a start is found.
        spread: How far from the boundary point its random queries lie, as a share of the distance to the image. The
            paper's is 1 over the number of values in an image, which the rounding of floats blurs on large images.

    Raises:
        InputError: A setting is out of range.
    """

    name = "hop-skip-jump"
    norms: ClassVar[tuple[type[Threat], ...]] = (L2,)
    smallest = True

    steps: int = 10_000
    spread: float = 0.01

    def run(self, job: Job) -> None:
        walk = Walk(job, *misclassified_starts(job, job.judge_clean()), self.spread)
        walk.run(self.steps)


@dataclass(frozen=True)
class GuidedHopSkipJump(HopSkipJump):
    """HopSkipJump that keeps its estimate of the normal and queries only for what that misses, in any norm.

    The error of the estimate then falls exponentially with the queries, and not as their square root. The audit uses
    it.

    Args:
        steps: The most queries for each image, after a start is found.
        spread: How far from the boundary point its random queries lie, as a share of the distance to the image.

    Raises:
        InputError: A setting is out of range.
    """

    name = "guided-hop-skip-jump"
    norms = (Threat,)

    spread: float = 0.15

    def run(self, job: Job) -> None:
        GuidedWalk(job, *misclassified_starts(job, job.judge_clean()), self.spread).run(self.steps)


class Walk:
    """The images `index`, which may repeat, each with a point `x` that fools the model.

    All images share a round's random directions.
    """

    def __init__(self, job: Job, index: Tensor, x: Tensor, spread: float) -> None:
        self.job, self.judge, self.spread, self.round = job, job.judge, spread, 0
        self.rows = [index, x]  # all that is kept for each row
        self.halvings = max(1, math.ceil(math.log2(math.sqrt(job.judge.images[0].numel()) / spread)))
        self.overhead = self.halvings + 1 + MOST_HALVINGS  # the most queries of a round, beyond its random ones

    @property
    def index(self) -> Tensor:
        return self.rows[0]

    @property
    def x(self) -> Tensor:
        return self.rows[1]

    def run(self, queries: int) -> None:
        """Take rounds, for as long as so many `queries` for each image allow."""
        queries -= self.settle(queries)
        while len(self.index) and not self.job.expired and (spent := self.advance(queries)):
            queries -= spent

    def settle(self, queries: int) -> int:
        """Move the points up to the boundary, and offer them. Return the queries that each image has spent."""
        halvings = min(self.halvings, queries - 1)
        self.rows[1] = tighten(self.job, self.index, self.x, 0, halvings)
        nearest = lowest(self.index, self.judge.threat.measure(self.x - self.judge.images[self.index]))
        self.judge.offer(self.index[nearest], self.x[nearest])
        if self.judge.threat.radius is not None:
            left = where(~self.judge.broken[self.index])
            self.rows = [each[left] for each in self.rows]
        return halvings + 1

    def advance(self, queries: float) -> int:
        """Take one round, if so many `queries` allow it. Return the most that any image has spent."""
        self.round += 1
        if (samples := int(min(self._samples(), queries - self.overhead))) < 2:
            return 0
        change = self.x - self.judge.images[self.index]
        normal = self._normal(self.spread * l2_norm(change), samples)
        halvings = self._step(normal, self._step_share() * self.judge.threat.measure(change))
        return samples + self.overhead - MOST_HALVINGS + halvings - self.halvings - 1 + self.settle(self.overhead)

    def _samples(self) -> float:
        return min(FIRST_SAMPLES * math.sqrt(self.round), MOST_SAMPLES)

    def _step_share(self) -> float:
        return 1 / math.sqrt(self.round)

    def _fools(self, x: Tensor, index: Tensor) -> Tensor:
        if self.judge.threat.mask is not None:
            x = self.judge.threat.select(index).confined(x, self.judge.images[index])
        return fools(self.job, x, self.judge.classes[index])

    def _noise(self, count: int) -> Tensor:
        x = self.x
        return torch.randn(count, *x.shape[1:], generator=self.job.generator, device=x.device, dtype=x.dtype)

    def _normal(self, spread: Tensor, samples: int) -> Tensor:
        return self._estimate(self.x, spread if self.round > 1 else torch.full_like(spread, FIRST_SPREAD), samples)

    def _estimate(self, x: Tensor, spread: Tensor, samples: int, known: Tensor | None = None) -> Tensor:
        """The mean of random directions, at right angles to `known`, each weighted by how unusual its answer was."""
        weighted, plain, total = torch.zeros_like(x).flatten(1), x.new_zeros(x[0].numel()), x.new_zeros(len(x), 1)
        at_once, spread = max(1, self.job.view.batch_size // len(x)), per_image(spread, x)[:, None]
        for done in range(0, samples, at_once):
            noise = unit(self._noise(min(at_once, samples - done)))
            points = torch.addcmul(x[:, None], noise, spread)
            if known is not None:
                along = (known.flatten(1) @ noise.flatten(1).T)[:, :, None, None, None]
                points.addcmul_(known[:, None], along * spread, value=-1)
            fooled = self._fools(points.clamp_(0, 1).flatten(0, 1), self.index.repeat_interleave(len(noise)))
            signs = fooled.view(len(x), -1).to(x).mul_(2).sub_(1)
            weighted.addmm_(signs, noise.flatten(1))
            plain, total = plain.add_(noise.flatten(1).sum(0)), total + signs.sum(1, keepdim=True)
        baseline = (total / samples).masked_fill_(total.abs() == samples, 0)
        return unit(weighted.sub_(baseline * plain).view_as(x))

    def _step(self, normal: Tensor, size: Tensor) -> int:
        """Move each point along its `normal`, by half as much until it still fools. Return how many tries that took."""
        rows, tries = torch.arange(len(self.x), device=self.x.device), 0
        while len(rows) and tries < MOST_HALVINGS:
            threat = self.judge.threat.select(self.index[rows])
            moved = threat.step(self.x[rows], normal[rows], size[rows] / 2**tries).clamp_(0, 1)
            fooled = self._fools(moved, self.index[rows])
            self.x[rows] = where_images(fooled, moved, self.x[rows])
            rows, tries = rows[~fooled], tries + 1
        return tries


class GuidedWalk(Walk):
    """It keeps each image's estimate of the `normal`, which may begin with a guess.

    Queries at right angles to the estimate give a direction in which it errs. Bisection then finds the mixture of the
    two that lies in the boundary, which tells how far to turn the estimate.
    """

    TURNS = 7  # halvings of that angle

    def __init__(self, job: Job, index: Tensor, x: Tensor, spread: float, normal: Tensor | None = None) -> None:
        super().__init__(job, index, x, spread)
        self.rows.append(unit(x - job.judge.images[index] if normal is None else normal))
        self.halvings, self.overhead = self.halvings + 2, self.overhead + 2 + self.TURNS

    def _samples(self) -> float:
        return min(60 * math.sqrt(self.round), 400)

    def _step_share(self) -> float:
        return self.round**-0.3

    def _noise(self, count: int) -> Tensor:
        """Coarse in the first rounds, since most networks heed coarse patterns most, and then ever finer."""
        channels, height, width = self.x.shape[1:]
        side = max(1, round(math.sqrt(channels * height * width / (150 * self.round**1.5))))
        if side == 1:
            return super()._noise(count)
        shape = count, channels, -(-height // side), -(-width // side)
        coarse = torch.randn(shape, generator=self.job.generator, device=self.x.device, dtype=self.x.dtype)
        return F.interpolate(coarse, (height, width), mode="bilinear")

    def _normal(self, spread: Tensor, samples: int) -> Tensor:
        known, error = self.rows[2], self._estimate(self.x, spread, samples, self.rows[2])
        error = unit(error - known * per_image((error * known).sum((1, 2, 3)), known))
        low, high = torch.zeros_like(spread), torch.full_like(spread, math.pi / 2)
        for _ in range(self.TURNS):
            angle = per_image((low + high) / 2, known)
            probe = torch.addcmul(self.x, angle.cos() * error - angle.sin() * known, per_image(0.3 * spread, known))
            fooled = self._fools(probe.clamp_(0, 1), self.index)
            low, high = torch.where(fooled, angle.flatten(), low), torch.where(fooled, high, angle.flatten())
        angle = per_image((low + high) / 2, known)
        self.rows[2] = angle.cos() * known + angle.sin() * error
        return self.rows[2]
