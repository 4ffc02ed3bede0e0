"""The L2 attack of Carlini and Wagner 2017: minimise ‖δ‖² + c · hinge with Adam, and search for the least c."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm, refine
from unfooled.threats import L2
from unfooled.threats.geometry import l2_norm, per_image, where_images


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """The L2 attack of Carlini and Wagner, which seeks the smallest change.

    Args:
        steps: The most steps of Adam in one round.
        step_size: Adam's learning rate.
        rounds: How many values of the penalty's weight c are tried, by bisection.
        constant: The first value of c.
        confidence: The margin by which an example must be misclassified, which is the paper's κ.
        adaptive: Let a round go on from where the last one ended, size its steps to each image's distance, and end
            when it stops gaining. That is faster, but no part of the published attack.

    Raises:
        InputError: A setting is out of range.
    """

    name = "carlini-wagner"
    norms = (L2,)
    smallest = True

    steps: int = 1000
    step_size: float = 0.01
    rounds: int = 9
    constant: float = 1e-3
    confidence: float = 0.0
    adaptive: bool = False

    def run(self, job: Job) -> None:
        index, job.confidence = job.judge_clean(), self.confidence
        found = search(_Penalty(job, self), index)
        if self.adaptive:
            refine(job, found)


class _State(DistanceState):
    w: Tensor  # the point, before tanh
    first_w: Tensor
    mean: Tensor  # Adam's two moments
    square: Tensor
    age: Tensor  # the steps of this round
    round: Tensor
    c: Tensor
    low: Tensor  # the bounds of the search for c
    high: Tensor
    first_gradient: Tensor
    won: Tensor  # this round has found an adversarial example
    lowest: Tensor  # this round's objective
    checked_lowest: Tensor
    estimate: Tensor  # of the distance to the boundary


class _Penalty(MinimumNorm[_State]):
    """Each image goes through its rounds at its own pace, so that none waits for the slowest of its batch."""

    finishes = True

    def __init__(self, job: Job, attack: CarliniWagner) -> None:
        super().__init__(job, attack.steps * attack.rounds)
        self.attack = attack
        self.window = min(5, attack.steps) if attack.adaptive else max(attack.steps // 10, 1)
        self.enough = 0.98 if attack.adaptive else 0.9999  # a round ends unless a window lowers its objective this much
        self.stretch = 1.1 if attack.adaptive else 1 + 1e-6  # of tanh, whose ends are never reached

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        zero = torch.zeros_like(state.cost)
        state.w = state.first_w = ((2 * state.origin - 1) / self.stretch).atanh_()
        state.mean = state.square = torch.zeros_like(state.x)
        state.age = state.round = state.low = zero
        state.c, state.high = zero + self.attack.constant, zero + math.inf
        state.lowest = state.checked_lowest = zero + math.inf
        return state

    def finished(self, state: _State, number: int) -> Tensor:
        if number == 0:
            state.won, state.first_gradient = state.margin < 0, state.gradient
            state.estimate = (state.margin / l2_norm(state.gradient)).nan_to_num(1e3).clamp(1e-6, 1e3)
            return state.won
        state.won = state.won | (state.margin < 0)
        objective = state.distance.square() + state.c * state.margin.clamp_min(0)
        state.lowest = torch.minimum(state.lowest, objective)
        if number % self.window == 0:
            over = (state.age >= self.attack.steps) | (state.lowest > self.enough * state.checked_lowest)
            state.checked_lowest = state.lowest
            self._next_round(state, over)
        return state.round >= self.attack.rounds

    def _next_round(self, state: _State, over: Tensor) -> None:
        state.high = torch.where(over & state.won, state.c, state.high)
        state.low = torch.where(over & ~state.won, state.c, state.low)
        state.c = torch.where(
            over, torch.where(state.high.isinf(), 10 * state.c, (state.low + state.high) / 2), state.c
        )
        state.round, state.won, state.age = state.round + over, state.won & ~over, state.age * ~over
        state.mean, state.square = (moment * per_image(~over, state.x) for moment in (state.mean, state.square))
        state.lowest = state.checked_lowest = state.lowest.masked_fill(over, math.inf)
        if not self.attack.adaptive:  # back to the clean image, where the gradient is known
            state.w, state.x = where_images(over, state.first_w, state.w), where_images(over, state.origin, state.x)
            state.gradient = where_images(over, state.first_gradient, state.gradient)
            state.margin = torch.where(over, state.first_margin, state.margin)

    def step(self, state: _State, number: int) -> Tensor:
        slope = (
            (state.x - state.origin)
            .mul_(2)
            .addcmul_(state.gradient, per_image(state.c * (state.margin >= 0), state.x), value=-1)
        )
        gradient = slope.addcmul_(slope, state.w.tanh().square_(), value=-1)
        state.age = state.age + 1
        state.mean = torch.lerp(state.mean, gradient, 0.1)
        state.square = torch.lerp(state.square, gradient.square_(), 0.001)
        size = self.attack.step_size * (1 - 0.999**state.age).sqrt() / (1 - 0.9**state.age)
        if self.attack.adaptive:  # `step_size` then holds for a change of 1/30 a pixel, and scales with the change
            per_pixel = torch.minimum(state.cost, state.estimate) / math.sqrt(state.x[0].numel())
            size = size * (30 * per_pixel).clamp_max(8)
        state.w = torch.addcmul(state.w, state.mean / state.square.sqrt().add_(1e-12), per_image(-size, state.x))
        limit = math.atanh(1 / self.stretch)
        return state.w.clamp_(-limit, limit).tanh().mul_(self.stretch / 2).add_(0.5).clamp_(0, 1)
