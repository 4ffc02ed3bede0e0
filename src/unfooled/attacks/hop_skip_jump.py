"""HopSkipJump (Chen, Jordan and Wainwright 2020): estimate the boundary's normal from decisions, and step along it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.boundary import misclassified_starts
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import tighten
from unfooled.threats import L2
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
    norms = (L2,)
    smallest = True

    steps: int = 10_000
    spread: float = 0.01

    def run(self, job: Job) -> None:
        judge = job.judge
        index, x = misclassified_starts(job, job.judge_clean())
        halvings = max(1, math.ceil(math.log2(math.sqrt(judge.images[0].numel()) / self.spread)))
        left, number = self.steps, 0
        while len(index) and not job.expired:
            x, number = tighten(job, index, x, 0, min(halvings, left)), number + 1
            judge.offer(index, x)
            left -= halvings + 1
            if judge.threat.radius is not None:
                index, x = (each[where(~judge.broken[index])] for each in (index, x))
            samples = min(int(FIRST_SAMPLES * math.sqrt(number)), MOST_SAMPLES, left - halvings - 1 - MOST_HALVINGS)
            if samples < 2 or not len(index):
                return
            distance = l2_norm(x - judge.images[index])
            spread = self.spread * distance if number > 1 else torch.full_like(distance, FIRST_SPREAD)
            x, queries = _stepped(job, index, x, _normal(job, index, x, spread, samples), distance / math.sqrt(number))
            left -= samples + queries


def _fools(job: Job, x: Tensor, classes: Tensor) -> Tensor:
    return job.margin(job.view.scores(x), classes) < 0


def _normal(job: Job, index: Tensor, x: Tensor, spread: Tensor, samples: int) -> Tensor:
    """The mean of random directions, each weighted by how unusual its answer was. All images share the directions."""
    weighted, plain, total = torch.zeros_like(x).flatten(1), torch.zeros_like(x).flatten(1), x.new_zeros(len(x), 1)
    at_once = max(1, job.view.batch_size // len(x))
    for done in range(0, samples, at_once):
        count = min(at_once, samples - done)
        noise = unit(torch.randn(count, *x.shape[1:], generator=job.generator, device=x.device, dtype=x.dtype))
        points = torch.addcmul(x[:, None], noise, per_image(spread, x)[:, None]).clamp_(0, 1)
        fooled = _fools(job, points.flatten(0, 1), job.judge.classes[index].repeat_interleave(count))
        signs = fooled.view(-1, count).to(x).mul_(2).sub_(1)
        weighted.addmm_(signs, noise.flatten(1))
        plain, total = plain.add_(noise.flatten(1).sum(0)), total + signs.sum(1, keepdim=True)
    baseline = (total / samples).masked_fill_(total.abs() == samples, 0)
    return unit(weighted.sub_(baseline * plain).view_as(x))


def _stepped(job: Job, index: Tensor, x: Tensor, direction: Tensor, size: Tensor) -> tuple[Tensor, int]:
    """Each point moved along its `direction`, by half as much until it still fools; and the most queries that took."""
    x, rows = x.clone(), torch.arange(len(x), device=x.device)
    for queries in range(1, MOST_HALVINGS + 1):
        moved = torch.addcmul(x[rows], direction[rows], per_image(size[rows], x), value=2 ** (1 - queries)).clamp_(0, 1)
        fooled = _fools(job, moved, job.judge.classes[index[rows]])
        x[rows] = where_images(fooled, moved, x[rows])
        if not len(rows := rows[~fooled]):
            break
    return x, queries
