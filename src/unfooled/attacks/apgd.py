"""Auto-PGD (Croce and Hein 2020, 2021): large steps with momentum, halved wherever they stop paying."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import Ascent, BoundedAttack, BoundedState
from unfooled.attacks.job import Job
from unfooled.threats.geometry import unit, where_images


@dataclass(frozen=True)
class APGD(BoundedAttack):
    """Auto-PGD: PGD with momentum, which sets its own step size for each image.

    Args:
        steps: The number of gradient steps.
        loss: Cross-entropy, the negative margin, or the difference of logits ratio of Croce and Hein.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps.

    Raises:
        InputError: A setting is out of range.
    """

    name = "apgd"

    steps: int = 100
    loss: Literal["ce", "margin", "dlr"] = "ce"

    def algorithm(self, job: Job) -> "_APGD":
        return _APGD(job, self)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the length of the stretch before it."""
    found, step, length = {}, 0, max(round(0.22 * steps), 1)
    while (step := step + length) < steps:
        found[step] = length
        length = max(length - max(round(0.03 * steps), 1), round(0.06 * steps), 1)
    return found


class _State(BoundedState):
    size: Tensor
    previous: Tensor  # the point before `x`
    previous_margin: Tensor
    best_gradient: Tensor
    trend: Tensor  # the running mean of the gradients, in a sparse threat
    gains: Tensor  # the steps that lowered the margin, since the last checkpoint
    halved: Tensor  # at the last checkpoint
    reviewed_cost: Tensor  # likewise


class _APGD(Ascent[_State]):
    late_gain = 0.3

    def __init__(self, job: Job, attack: APGD) -> None:
        super().__init__(job, attack.steps, attack, attack.loss)
        self.least_steps = 0.5 if job.judge.threat.sparse else 0.3  # the first, large steps gain little
        self.checkpoints = checkpoints(attack.steps)

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.x = state.threat.sample(state.origin, self.job.generator)
        state.gains, state.halved = torch.zeros_like(state.cost), state.active
        state.size = state.gains + state.threat.first_step * state.threat.radii
        return state

    def step(self, state: _State, number: int) -> Tensor:
        if state.threat.sparse:  # momentum on the points would undo their sparsity, so it is on the gradients
            state.gradient = state.trend = (
                torch.lerp(unit(state.gradient), state.trend, 0.5) if number else unit(state.gradient)
            )
        if number == 0:
            state.previous, state.best_gradient, state.reviewed_cost = state.x, state.gradient, state.cost
        else:
            state.best_gradient = where_images(state.improved, state.gradient, state.best_gradient)
            state.gains = state.gains + (state.margin < state.previous_margin)
        state.previous_margin = state.margin
        x, gradient = state.x, state.gradient
        if number in self.checkpoints:
            stuck = ~state.halved & (state.cost >= state.reviewed_cost)
            state.halved = stuck | (state.gains <= 0.75 * self.checkpoints[number])
            state.size = torch.where(state.halved, state.size / 2, state.size)
            state.gains, state.reviewed_cost = torch.zeros_like(state.gains), state.cost
            x, gradient = (
                where_images(state.halved, state.best, x),
                where_images(state.halved, state.best_gradient, gradient),
            )
        previous, state.previous = state.previous, x
        ahead = state.threat.ascend(x, gradient, state.size, state.origin, number / self.steps)
        if number == 0 or state.threat.sparse:
            return ahead
        return state.threat.project(ahead.mul_(0.75).add_(x, alpha=0.5).sub_(previous, alpha=0.25), state.origin)
