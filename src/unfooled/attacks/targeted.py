"""Targeted PGD, the audit's gradient attack. Each row pushes one image toward one target class.

There are two kinds. One climbs from inside the threat. The other starts at an image of the
target class, which is already misclassified, and stays as deep in that class as it can while its radius shrinks to
the threat's. It therefore needs no useful gradient near the clean image, where robust networks are flattest.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Algorithm, AttackState, search
from unfooled.attacks.job import Job
from unfooled.errors import require_size
from unfooled.gradients.soft_activations import SoftActivations, softened
from unfooled.runtime.view import Loss
from unfooled.threats import Threat
from unfooled.threats.geometry import per_image, uniform_noise, unit, where_images

LAST_STEP, LAST_DAMPED_STEP = 0.05, 0.2  # radii
FEWEST_DAMPED_STEPS = 6
SOFT_SHARE = 0.7  # of the steps; after it the gradients are true
SHRINK_SHARE = 0.4  # of the steps; after it the radius is the threat's


@dataclass(frozen=True)
class TargetedPGD(Attack):
    """The audit's own gradient attack: PGD on the margin over each of the likeliest wrong classes in turn.

    Its step size decays, and its first gradients are smoothed, so that they see past inactive units. Any
    misclassification is a success. docs/algorithm.md has the details.

    Args:
        steps: The number of gradient steps toward each class.
        first_step: The first step's size, in radii. Later steps shrink along half a cosine.
        width: The first width of the smoothing, in standard deviations of each activation's input. It falls to 0.
        momentum: The weight of earlier gradients in each step's direction, below 1.
        start: The "clean" image, a "random" point of the threat, the "best" example so far, that example with a random
            patch of it changed ("patched"), or another of the images, which is of the "target" class.
        first_radius: The radius that the search begins with, in radii. A start in the target class sets its own.
        classes: How many wrong classes are tried. If the call gives `targets`, there is one run, toward those.

    Raises:
        InputError: A setting is out of range.
    """

    name = "targeted-pgd"

    steps: int = 20
    first_step: float = 1.5
    width: float = 1.6
    momentum: float = 0.0
    start: Literal["clean", "random", "best", "patched", "target"] = "clean"
    first_radius: float = 1.0
    classes: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        require_size("momentum", self.momentum, zero=True, most=0.999)

    def run(self, job: Job) -> None:
        judge, scores = job.judge, job.view.scores(job.judge.images)
        if len(job.judge_clean()) and self.width:
            job = replace(job, view=softened(job.view, judge.images, job.generator))
        for targets in judge.goal.candidates(scores, judge.classes, self.classes)[0].T:
            index = judge.survivors
            attack_targets(job, index, targets[index], self, scores.argmax(1))


def attack_targets(
    job: Job, index: Tensor, targets: Tensor, settings: TargetedPGD, answers: Tensor, *, repeats: bool = False
) -> Tensor:
    """Push the images `index`, which may have `repeats`, toward `targets`, and offer the best points to the judge.

    `answers` holds the view's class for each of the job's clean images; starts in the target class are chosen by it.
    Returns each row's lowest margin over its target, which is negative if any wrong class won.
    """
    return search(TargetedSearch(job, settings, targets, answers), index, repeats=repeats).cost


class TargetedState(AttackState):
    target: Tensor
    first_radius: Tensor
    trend: Tensor  # the running mean of the gradients
    signs: Tensor  # of the last gradient
    damping: Tensor  # each pixel's share of the step size


def _patched(job: Job, threat: Threat, best: Tensor, origin: Tensor) -> Tensor:
    """`best` with a rectangle made lighter or darker than `origin`. Gradients alone can't leave a local optimum."""
    count, channels, height, width = best.shape
    draw = partial(torch.rand, generator=job.generator, device=best.device)

    def band(length: int) -> Tensor:
        size = 0.25 + 0.25 * draw(count, 1)
        centre = 0.5 + (1 - size) * (draw(count, 2).mean(1, keepdim=True) - 0.5)  # objects are mostly in the middle
        return ((torch.arange(length, device=best.device) + 0.5) / length - centre).abs() <= size / 2

    inside = band(height)[:, None, :, None] & band(width)[:, None, None, :]
    patch = threat.step(origin, (inside * (draw(count, channels, 1, 1) - 0.5).sign()).to(best), threat.radii)
    return threat.project(torch.where(inside, patch, best), origin)


def _in_target_class(job: Job, state: TargetedState, answers: Tensor) -> Tensor:
    """For each row one of the nearest images of its target class or, where there is none, noise."""
    images = job.judge.images
    distances = torch.cdist(state.origin.flatten(1), images.flatten(1))
    chance = torch.rand(distances.shape, generator=job.generator, device=images.device)
    nearest, chosen = (distances * (1 + 0.3 * chance)).masked_fill_(answers != state.target[:, None], math.inf).min(1)
    return where_images(nearest.isinf(), uniform_noise(state.origin, job.generator).abs_(), images[chosen])


class TargetedSearch[State: TargetedState](Algorithm[State]):
    """A row's cost is its margin over its target class, or over the best class once the image is misclassified."""

    def __init__(self, job: Job, settings: TargetedPGD, targets: Tensor, answers: Tensor) -> None:
        super().__init__(job, settings.steps)
        self.settings, self.targets, self.answers, self.toward = settings, targets, answers, job.judge.goal.toward
        self.early_stop = job.judge.draws == 1  # one draw's mistake is no place to stop
        self.damped = job.judge.threat.separable and self.early_stop and settings.steps >= FEWEST_DAMPED_STEPS
        self.shrinks = settings.start == "target" or settings.first_radius > 1
        self.outside = settings.start == "target"  # the present point lies outside the threat, so it does not count

    def init(self, index: Tensor) -> State:
        return self.started(cast(State, TargetedState(self.job, index)))

    def started(self, state: State) -> State:
        """`state`, whose threat has a radius, at the starting points."""
        job, start, index = self.job, self.settings.start, state.index
        threat, state.target = state.threat, self.targets
        state.first_radius = torch.zeros_like(state.cost) + self.settings.first_radius * threat.radii
        if start == "random":
            state.x = threat.sample(state.origin, job.generator)
        elif start == "best":
            state.x = job.judge.examples[index]
        elif start == "patched":
            state.x = _patched(job, threat, job.judge.examples[index], state.origin)
        elif start == "target":
            state.x = threat.confined(_in_target_class(job, state, self.answers), state.origin)
            state.first_radius = threat.measure(state.x - state.origin).clamp_min(threat.radii)
        return state

    def loss(self, state: State) -> tuple[Loss, *tuple[Tensor, ...]]:
        return self.toward, state.classes, state.target

    def evaluate(self, state: State, number: int) -> None:
        if isinstance(model := self.job.view.model, SoftActivations):
            model.width = self.settings.width * (1 - number / (SOFT_SHARE * self.steps))
        super().evaluate(state, number)

    def cost(self, state: State) -> Tensor:
        if self.outside:
            state.margin = torch.full_like(state.margin, math.inf)
            return state.margin
        margin = self.toward(state.scores, state.classes, state.target).neg_().to(state.margin.dtype).nan_to_num(0)
        return torch.where(state.margin < 0, state.margin, margin)

    def step(self, state: State, number: int) -> Tensor:
        settings, done, eps = self.settings, number / self.steps, state.threat.radii
        last = LAST_DAMPED_STEP if self.damped else LAST_STEP
        size = eps * (last + (settings.first_step - last) * (1 + math.cos(math.pi * done)) / 2)
        gradient = state.gradient
        if settings.momentum:
            gradient = unit(gradient)
            gradient = state.trend = torch.lerp(gradient, state.trend, settings.momentum) if number else gradient
        self.outside = self.shrinks and done < SHRINK_SHARE
        threat = (
            state.threat.with_radius(eps * (state.first_radius / eps).nan_to_num_(1, 1) ** (1 - done / SHRINK_SHARE))
            if self.outside
            else state.threat
        )
        if self.damped:
            x = torch.addcmul(state.x, self._damped_signs(state, gradient.sign(), number), per_image(size, state.x))
            return threat.project(x, state.origin)
        # At exactly 0, a step would choose all of its pixels afresh, and so undo the start.
        return threat.ascend(state.x, gradient, size, state.origin, max(done, 1e-9))

    @staticmethod
    def _damped_signs(state: State, signs: Tensor, number: int) -> Tensor:
        """A pixel's step shrinks to 0.7 of itself when its sign flips, and otherwise grows back by 1.2, as in Rprop.

        Pixels whose best value lies inside their range then settle there, while the others keep their long steps.
        """
        if number:
            state.damping = (state.signs * signs).mul_(0.25).add_(0.95).mul_(state.damping).clamp_max_(1)
        else:
            state.damping = torch.ones_like(signs)
        state.signs = signs
        return signs * state.damping
