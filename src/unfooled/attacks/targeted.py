"""The audit's gradient attacks. Each row pushes one image toward one target class.

Two families share the loop. Targeted PGD climbs from inside the threat. The far-side attack starts at an image of the
target class, which is already misclassified, and stays as deep in that class as it can while its radius shrinks to
the threat's. It therefore needs no useful gradient near the clean image, where robust networks are flattest.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks.engine import Job, Rows, Rule, search
from unfooled.gradients import losses
from unfooled.gradients.soft_activations import SoftActivations
from unfooled.runtime.view import Loss, View
from unfooled.threats.geometry import unit

LAST_STEP, LAST_DAMPED_STEP = 0.05, 0.2  # radii
FEWEST_DAMPED_STEPS = 6
SOFT_SHARE = 0.7  # of the steps; after it the slopes are true
SHRINK_SHARE = 0.4  # of the steps; after it the radius is the threat's


@dataclass(frozen=True)
class Settings:
    """One run of a gradient attack.

    Attributes:
        steps: The number of gradient steps.
        first_step: The first step's size, in radii. Later steps shrink along half a cosine.
        width: The first width of the soft activations, which falls to 0.
        momentum: The weight of earlier gradients in each step's direction.
        start: The clean image, a random point of the threat, the best example so far, that example with a random
            patch of it changed, or the far side.
        first_radius: The radius that the search begins with, in radii. From the far side it is the start's distance.
    """

    steps: int
    first_step: float = 1.0
    width: float = 0.0
    momentum: float = 0.0
    start: Literal["clean", "random", "best", "patched", "far"] = "clean"
    first_radius: float = 1.0


def softened(view: View, images: Tensor, generator: torch.Generator) -> View:
    """`view` with soft activations that are calibrated on `images`, as `attack_targets` needs it."""
    soft = SoftActivations(view.model)
    view = view.showing(soft)
    soft.calibrate(images, generator, lambda x: view.gradient(x, lambda scores: scores[:, 0]))
    return view


def attack_targets(job: Job, index: Tensor, targets: Tensor, settings: Settings, answers: Tensor) -> Tensor:
    """Push the images `index`, which may repeat, toward `targets`, and offer the best points to the judge.

    `answers` holds the view's class for each of the job's clean images; far-side starts are chosen by it. Returns each
    row's lowest margin over its target, which is negative if any wrong class won.
    """
    rows, threat = job.rows(index), job.judge.threat
    rows.target = targets
    rows.first_radius = torch.full_like(job.judge.cost[index], settings.first_radius * threat.eps)
    if settings.start == "random":
        rows.x = threat.sample(rows.origin, job.generator)
    elif settings.start == "best":
        rows.x = job.judge.examples[index]
    elif settings.start == "patched":
        rows.x = _patched(job, job.judge.examples[index], rows.origin)
    elif settings.start == "far":
        rows.x = _far_side(job, rows, answers)
        rows.first_radius = threat.measure(rows.x - rows.origin).clamp_min(threat.eps)
    found = search(_TargetedPGD(job, settings), rows)
    return torch.empty_like(found.cost).index_copy_(0, found.position, found.cost)


def _patched(job: Job, best: Tensor, origin: Tensor) -> Tensor:
    """`best` with a rectangle made lighter or darker than `origin`. Gradients alone can't leave a local optimum."""
    threat, (count, channels, height, width) = job.judge.threat, best.shape
    draw = partial(torch.rand, generator=job.generator, device=best.device)

    def band(length: int) -> Tensor:
        size = 0.25 + 0.25 * draw(count, 1)
        centre = 0.5 + (1 - size) * (draw(count, 2).mean(1, keepdim=True) - 0.5)  # objects are mostly in the middle
        return ((torch.arange(length, device=best.device) + 0.5) / length - centre).abs() <= size / 2

    inside = band(height)[:, None, :, None] & band(width)[:, None, None, :]
    patch = threat.step(origin, (inside * (draw(count, channels, 1, 1) - 0.5).sign()).to(best), threat.eps)
    return threat.project(torch.where(inside, patch, best), origin)


def _far_side(job: Job, rows: Rows, answers: Tensor) -> Tensor:
    """For each row one of the nearest images of its target class or, where there is none, noise."""
    images = job.judge.images
    distances = torch.cdist(rows.origin.flatten(1), images.flatten(1))
    chance = torch.rand(distances.shape, generator=job.generator, device=images.device)
    nearest, chosen = (distances * (1 + 0.3 * chance)).masked_fill_(answers != rows.target[:, None], math.inf).min(1)
    starts, missing = images[chosen], nearest.isinf()
    starts[missing] = starts[missing].uniform_(generator=job.generator)
    return starts


class _TargetedPGD(Rule):
    """A row's cost is its margin over its target class, or over the best class once the image is misclassified."""

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings.steps)
        self.settings = settings
        self.early_stop = job.judge.draws == 1  # one draw's mistake is no place to stop
        self.damped = self.threat.separable and self.early_stop and settings.steps >= FEWEST_DAMPED_STEPS
        self.shrinks = settings.start == "far" or settings.first_radius > 1
        self.outside = settings.start == "far"  # the present point lies outside the threat, so it does not count

    def loss(self, rows: Rows) -> tuple[Loss, Tensor, Tensor]:
        return losses.targeted_loss, rows.classes, rows.target

    def evaluate(self, rows: Rows, step: int) -> None:
        if isinstance(model := self.job.view.model, SoftActivations):
            model.width = self.settings.width * (1 - step / (SOFT_SHARE * self.steps))
        super().evaluate(rows, step)

    def cost(self, rows: Rows) -> Tensor:
        if self.outside:
            rows.gap = torch.full_like(rows.gap, math.inf)
            return rows.gap
        margin = losses.targeted_loss(rows.scores, rows.target, rows.classes).to(rows.gap.dtype).nan_to_num(0)
        return torch.where(rows.gap < 0, rows.gap, margin)

    def advance(self, rows: Rows, step: int) -> Tensor:
        settings, done, eps = self.settings, step / self.steps, self.threat.eps
        last = LAST_DAMPED_STEP if self.damped else LAST_STEP
        size = eps * (last + (settings.first_step - last) * (1 + math.cos(math.pi * done)) / 2)
        gradient = rows.gradient
        if settings.momentum:
            gradient = unit(gradient)
            gradient = rows.trend = torch.lerp(gradient, rows.trend, settings.momentum) if step else gradient
        self.outside = self.shrinks and done < SHRINK_SHARE
        threat = (
            self.threat.with_radius(eps * (rows.first_radius / eps) ** (1 - done / SHRINK_SHARE))
            if self.outside
            else self.threat
        )
        if self.damped:
            x = torch.add(rows.x, self._damped_signs(rows, gradient.sign(), step), alpha=size)
            return threat.project(x, rows.origin)
        return threat.ascend(rows.x, gradient, size, rows.origin, done)

    @staticmethod
    def _damped_signs(rows: Rows, signs: Tensor, step: int) -> Tensor:
        """A pixel's step shrinks to 0.7 of itself when its sign flips, and otherwise grows back by 1.2, as in Rprop.

        Pixels whose best value lies inside their range then settle there, while the others keep their long steps.
        """
        if step:
            rows.damping = (rows.signs * signs).mul_(0.25).add_(0.95).mul_(rows.damping).clamp_max_(1)
        else:
            rows.damping = torch.ones_like(signs)
        rows.signs = signs
        return signs * rows.damping
