"""Auto-PGD (Croce and Hein 2020, 2021): large steps with momentum, halved wherever they stop paying."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import LOSSES, Bounded, BoundedAttack, BoundedState
from unfooled.attacks.engine import Algorithm, search
from unfooled.attacks.goals import UNTARGETED
from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.runtime.view import Loss
from unfooled.threats.geometry import l1_norm, per_image, sorted_rows, where_images


@dataclass(frozen=True)
class APGD(BoundedAttack):
    """Auto-PGD (Croce and Hein 2020, 2021), which sets its own step size for each image.

    Args:
        steps: The number of gradient steps.
        loss: Cross-entropy, the negative margin, or the difference of logits ratio of Croce and Hein.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps. That saves time,
            but is no part of the published attack, and can miss an image that would have broken late.

    Raises:
        InputError: A setting is out of range.
    """

    name = "apgd"

    steps: int = 100
    loss: Literal["ce", "margin", "dlr"] = "ce"

    def algorithm(self, job: Job) -> Algorithm[Any]:
        return _algorithm(job, self, self.steps, job.judge.goal.loss(LOSSES[self.loss]))


@dataclass(frozen=True)
class APGDT(BoundedAttack):
    """Targeted Auto-PGD, as in AutoAttack: one run on the targeted DLR loss for each of the likeliest wrong classes.

    Any misclassification is a success. If the call gives `targets`, there is one run, toward those.

    Args:
        steps: The number of gradient steps of each run.
        classes: How many wrong classes are tried.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps. That saves time,
            but is no part of the published attack, and can miss an image that would have broken late.

    Raises:
        InputError: A setting is out of range.
    """

    name = "apgd-t"

    steps: int = 100
    classes: int = 9

    def algorithm(self, job: Job) -> Algorithm[Any]:
        return APGD(self.steps, "dlr", early_stop=self.early_stop, give_up=self.give_up).algorithm(job)

    def run(self, job: Job) -> None:
        judge = job.judge
        if judge.goal.targeted:
            return super().run(job)
        index, goal = job.judge_clean(), judge.goal
        ranked, _ = goal.candidates(job.view.scores(judge.images), judge.classes, self.classes)
        loss = losses.targeted_logit_ratio if goal == UNTARGETED else goal.toward
        for targets in ranked.T.repeat_interleave(self.restarts, 0):
            index = judge.survivors if self.early_stop else index
            search(_algorithm(job, self, self.steps, loss, targets), index)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the length of the stretch before it."""
    found, step, length = {}, 0, max(int(0.22 * steps), 1)
    while (step := step + length) < steps:
        found[step] = length
        length = max(length - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
    return found


class _State(BoundedState):
    size: Tensor
    loss: Tensor  # at `x`
    top: Tensor  # the point with the highest loss, with that loss and its gradient
    top_loss: Tensor
    top_gradient: Tensor
    previous: Tensor  # the point before `x`
    gains: Tensor  # the steps that raised the loss, since the last checkpoint
    halved: Tensor  # at the last checkpoint
    reviewed: Tensor  # `top_loss` at the last checkpoint or, in a sparse threat, how many pixels `top` had changed
    moving: Tensor  # how many pixels a sparse step moves


def _algorithm(job: Job, attack: BoundedAttack, steps: int, loss: Loss, *targets: Tensor) -> _APGD:
    return (_SparseAPGD if job.judge.threat.sparse else _APGD)(job, attack, steps, loss, targets)


class _APGD(Bounded[_State]):
    """Algorithm 1 of Croce and Hein 2020. `targets` is empty, or holds a class for each of the job's images."""

    least_steps, late_gain = 0.3, 0.3  # the first, large steps gain little

    def __init__(self, job: Job, attack: BoundedAttack, steps: int, loss: Loss, targets: Sequence[Tensor]) -> None:
        super().__init__(job, steps, attack)
        self.objective, self.targets, self.checkpoints = loss, targets, checkpoints(steps)

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.x = state.previous = self.start(state)
        state.gains, state.halved = torch.zeros_like(state.cost), state.active
        state.size = state.gains + state.threat.first_step * state.threat.radii
        return state

    def start(self, state: _State) -> Tensor:
        return state.threat.sample(state.origin, self.job.generator)

    def loss(self, state: _State) -> tuple[Loss, *tuple[Tensor, ...]]:
        arguments = state.classes, *(each[state.index] for each in self.targets)
        return self.objective, *arguments

    def evaluate(self, state: _State, number: int) -> None:
        super().evaluate(state, number)
        loss = self.objective(state.scores, *self.loss(state)[1:]).to(state.x.dtype)
        if number == 0:
            state.top, state.top_gradient, state.top_loss, state.reviewed = state.x, state.gradient, loss, loss
        elif number < self.steps:
            higher, state.gains = loss > state.top_loss, state.gains + (loss > state.loss)
            state.top = where_images(higher, state.x, state.top)
            state.top_gradient = where_images(higher, state.gradient, state.top_gradient)
            state.top_loss = torch.where(higher, loss, state.top_loss)
        state.loss = loss

    def is_uniform(self, number: int) -> bool:
        return number > 0 and number not in self.checkpoints and not self.give_up

    def step(self, state: _State, number: int) -> Tensor:
        x, gradient, threat = state.x, state.gradient, state.threat
        if number in self.checkpoints:
            stuck = ~state.halved & (state.reviewed >= state.top_loss)
            state.halved = stuck | (state.gains <= 0.75 * self.checkpoints[number])
            state.size = torch.where(state.halved, state.size / 2, state.size)
            state.gains, state.reviewed = torch.zeros_like(state.gains), state.top_loss
            x, gradient = _back_to_top(state, state.halved)
        previous, state.previous = state.previous, x
        ahead = threat.project(threat.step(x, gradient, state.size), state.origin)
        if number == 0:
            return ahead
        return threat.project(ahead.sub_(x).mul_(0.75).add_(x).add_(x - previous, alpha=0.25), state.origin)


def _back_to_top(state: _State, rows: Tensor) -> tuple[Tensor, Tensor]:
    return where_images(rows, state.top, state.x), where_images(rows, state.top_gradient, state.gradient)


class _SparseAPGD(_APGD):
    """L1-APGD of Croce and Hein 2021, at one radius. A step moves the steepest pixels, whose number adapts."""

    least_steps = 0.5

    def start(self, state: _State) -> Tensor:
        noise = torch.randn(state.x.shape, generator=self.job.generator, device=state.x.device, dtype=state.x.dtype)
        return state.threat.project(noise.add_(state.origin), state.origin)

    def is_uniform(self, number: int) -> bool:
        return number % max(int(0.04 * self.steps), 1) > 0 and not self.give_up

    def step(self, state: _State, number: int) -> Tensor:
        x, gradient, pixels = state.x, state.gradient, state.x[0].numel()
        if number == 0:
            state.reviewed = torch.full_like(state.cost, pixels)
            state.moving = 0.2 * state.reviewed
        elif number % max(int(0.04 * self.steps), 1) == 0:
            changed, largest = l1_norm((state.top - state.origin).sign_()), state.threat.radii + 0 * state.size
            sparser = changed < 0.95 * state.reviewed
            state.size = torch.where(sparser, largest, torch.maximum(state.size / 1.5, largest / 10))
            state.reviewed, state.moving, (x, gradient) = changed, changed / 1.5, _back_to_top(state, sparser)
        steepness = gradient.abs().flatten(1)
        least = sorted_rows(steepness).gather(1, (state.moving.ceil().long() - 1).clamp_(0, pixels - 1)[:, None])
        signs = (steepness - least).sign_().add_(1).clamp_max_(1).view(x.shape).mul_(gradient.sign())
        x = torch.addcmul(x, signs, per_image(state.size / l1_norm(signs).clamp_min_(1), x))
        return state.threat.project(x, state.origin)
