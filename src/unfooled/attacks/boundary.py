"""Boundary Attack (Brendel et al. 2018): a random walk toward the image, using only the model's decisions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, Rows, SmallestChange, search, tighten, where
from unfooled.threats import L2
from unfooled.threats.geometry import TINY, l2_norm, per_image, unit

GRAINS = (1, 2, 4)  # sizes of the noise's blots, in pixels
ROUND = 48  # steps between two choices of grains

STARTS = 100  # tries at a starting point, for each image
KEPT = 0.25  # the share of steps that should be kept; each image's step size adapts to it


@dataclass(frozen=True)
class Boundary(Attack):
    """`steps` counts queries per image, after a start is found. The start is another of the images, or noise."""

    name = "boundary"
    norms = (L2,)
    smallest = True

    steps: int = 25_000

    def run(self, job: Job) -> None:
        search(Walk(job, self.steps), starting_rows(job, job.standing()))


def starting_rows(job: Job, index: Tensor) -> Rows:
    """Rows for those images that have a starting point, each moved up to the boundary."""
    rows, judge = job.rows(index), job.judge
    if not len(rows):
        return rows
    pool = judge.images
    noise = torch.rand(STARTS, *pool.shape[1:], generator=job.generator, device=pool.device, dtype=pool.dtype)
    far, found = rows.origin.clone(), torch.zeros_like(index, dtype=torch.bool)
    for candidates in pool, noise, noise.round() * noise[:, :, :1, :1]:
        scores = job.view.scores(candidates)
        classes, of_row = rows.classes.unique(return_inverse=True)
        usable = torch.stack([job.gap(scores, c.expand(len(scores))) < 0 for c in classes])[of_row]
        distance = torch.cdist(rows.origin.flatten(1), candidates.flatten(1)).masked_fill_(~usable, torch.inf)
        fresh = usable.any(1) & ~found
        far[fresh], found = candidates[distance.argmin(1)[fresh]], found | fresh
        if found.all():
            break
    rows.best = far
    rows = rows.take(where(found))
    rows.x = tighten(job, rows, 0, 8)
    return rows


class Walk(SmallestChange):
    """A step goes sideways on the sphere around the image, and a little toward it; it is kept if it still fools.

    Every answer also tells on which side of the last sideways step the boundary lies. Their running sum estimates
    the boundary's normal, and later steps lean along it. All images share a step's noise, so drawing costs nothing.
    """

    needs_gradient = False
    grains: Tensor  # of each of the noises at hand

    def finished(self, rows: Rows, step: int) -> Tensor | None:
        if step % 500:
            return None
        before, rows.checked_cost = vars(rows).get("checked_cost"), rows.cost
        return None if before is None else rows.cost > 0.998 * before

    def __init__(self, job: Job, steps: int) -> None:
        super().__init__(job, steps)
        self.kept = torch.ones(len(GRAINS))  # the recent share of each grain's steps that were kept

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

    def advance(self, rows: Rows, step: int) -> Tensor:
        if step == 0:
            rows.normal, rows.side = torch.zeros_like(rows.x), torch.full_like(rows.gap, 0.05)
            self._draw(rows.x, [])
        else:
            kept = rows.improved.to(rows.x.dtype)
            surprise = kept - KEPT
            rows.normal = torch.addcmul(rows.normal * 0.98, per_image(surprise, rows.x), self.noise[len(self.outcomes)])
            rows.side = (rows.side * (0.2 * surprise).exp_()).clamp_(1e-4, 0.5)
            self.outcomes.append(kept.mean())
            if len(self.outcomes) == len(self.noise):
                self._draw(rows.x, self.outcomes)
        distance = rows.cost.nan_to_num(0, 0)
        sideways = torch.add(self.noise[len(self.outcomes)], rows.normal, alpha=0.1)
        change = (
            torch.addcmul(rows.best, sideways, per_image(rows.side * distance, rows.x)).clamp_(0, 1).sub_(rows.origin)
        )
        scale = distance * (1 - rows.side.square()) / l2_norm(change).clamp_min_(TINY)
        return torch.addcmul(rows.origin, change, per_image(scale, change)).clamp_(0, 1)
