"""DeepFool (Moosavi-Dezfooli et al. 2016): step to the nearest boundary of the linearised model, and repeat."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import lowest, search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm, tighten
from unfooled.gradients import losses
from unfooled.threats import L2, Linf
from unfooled.threats.geometry import TINY, unblocked, where

STEEPER = 2  # how much steeper than any so far an untried class is assumed to be, at most
SMALL_BATCH = 48  # classes are tried together up to this many state, since a pass on fewer takes nearly as long


@dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool, which finds a small change in a few steps, in L2 or L∞.

    Args:
        steps: The most gradient steps.
        overshoot: The share by which the change is lengthened, to cross the boundary.
        candidates: How many of the likeliest classes are considered, the image's own among them.

    Raises:
        InputError: A setting is out of range.
    """

    name = "deepfool"
    norms = (L2, Linf)
    smallest = True

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 10

    def run(self, job: Job) -> None:
        found = search(_DeepFool(job, self), job.judge_clean())
        # Where the model is far from linear, the last step lands deep in the other class. Come back to its edge.
        deep = where(found.last_margin < -(0.1 + 2 * self.overshoot) * found.first_margin)
        edge = tighten(job, index := found.images[deep], found.best[deep], 0, 6)
        job.judge.offer(index, torch.lerp(job.judge.images[index], edge, 1 + self.overshoot))


class _State(DistanceState):
    reached: Tensor  # `x` without the overshoot
    target: Tensor  # the class whose boundary is nearest to the clean image


class _DeepFool(MinimumNorm[_State]):
    """The nearest class is chosen at the clean image. Later steps follow the runner-up, at one backward pass each."""

    def __init__(self, job: Job, attack: DeepFool) -> None:
        super().__init__(job, attack.steps)
        self.attack = attack
        # A nearly flat model asks for a huge step, far beyond where its linearisation holds.
        self.longest = 0.15 if job.judge.threat.separable else 0.03 * math.sqrt(job.judge.images[0].numel())

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.reached = state.x
        return state

    def evaluate(self, state: _State, number: int) -> None:
        super().evaluate(state, number)
        if number == 0 and not self.job.judge.goal.targeted:
            self._choose_target(state)

    def _choose_target(self, state: _State) -> None:
        """Go down the classes by score, skipping each that is too far behind for any likely gradient to make up."""
        count = max(1, min(self.attack.candidates, state.scores.shape[1]) - 1)
        top, ranked = losses.others(state.scores, state.classes).topk(count, dim=1)
        margins = losses.score(state.scores, state.classes)[:, None] - top
        steepest = state.threat.dual(unblocked(state.x, state.gradient))
        state.target, nearest = ranked[:, 0].clone(), margins[:, 0] / steepest.clamp_min(TINY)
        done = 1
        while (within_reach := margins[:, done:] < (STEEPER * steepest * nearest)[:, None]).any():
            ranks = max(1, int((within_reach.sum(0).cumsum(0) <= SMALL_BATCH).sum()))
            row, rank = within_reach[:, :ranks].nonzero().unbind(1)
            x, target = state.x[row], ranked[row, done + rank]
            gradient = self.job.view.gradient(x, losses.targeted_loss, state.classes[row], target)[1].nan_to_num(
                0, 0, 0
            )
            slope = state.threat.dual(unblocked(x, gradient))
            distance = margins[row, done + rank] / slope.clamp_min(TINY)
            steepest.scatter_reduce_(0, row, slope, "amax")
            best = lowest(row, distance)
            best = best[distance[best] < nearest[row[best]]]
            won, done = row[best], done + ranks
            state.target[won], state.gradient[won], nearest[won] = target[best], gradient[best], distance[best]

    def finished(self, state: _State, number: int) -> Tensor:
        return state.margin < 0

    def step(self, state: _State, number: int) -> Tensor:
        margin, gradient = state.margin, self.free_gradient(state)
        if number == 0 and not self.job.judge.goal.targeted:
            margin = -losses.targeted_loss(state.scores, state.classes, state.target)
        size = ((margin + 2 * (self.job.slack or 0)) / state.threat.dual(gradient)).nan_to_num(0, math.inf)
        size = size.clamp(1e-7, self.longest * (1 + (number / 8) ** 2))
        state.reached = state.threat.step(state.reached, gradient, size).clamp_(0, 1)
        return torch.lerp(state.origin, state.reached, 1 + self.attack.overshoot).clamp_(0, 1)
