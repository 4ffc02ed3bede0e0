"""Fast Minimum-Norm attack (Pintor et al. 2021): walk along the boundary inside a ball that grows and shrinks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm, refine
from unfooled.threats.geometry import TINY, per_image, unit


@dataclass(frozen=True)
class FMN(Attack):
    """The fast minimum-norm attack (Pintor et al. 2021), which seeks the smallest change in any norm.

    Args:
        steps: The most gradient steps.
        step_size: The first step's L2 length. By default it is 10 in L∞, and otherwise 1.
        shrink: The share by which the radius first grows or shrinks in a step, which is the paper's γ.
        give_up: Run the schedules faster for an image that has stopped gaining. That takes about half of the
            steps, but is no part of the published attack.

    Raises:
        InputError: A setting is out of range.
    """

    name = "fmn"
    smallest = True

    steps: int = 100
    step_size: float | None = None
    shrink: float = 0.05
    give_up: bool = False

    def run(self, job: Job) -> None:
        refine(job, search(_FMN(job, self), job.judge_clean()))


class _State(DistanceState):
    radius: Tensor
    progress: Tensor  # the row's place in the schedules, from 0 to 1
    idle: Tensor  # the steps since the last clear gain
    gained_cost: Tensor  # at that gain


class _FMN(MinimumNorm[_State]):
    """Each image has its own place in the paper's schedules, so that one which gives up can move on faster."""

    def __init__(self, job: Job, attack: FMN) -> None:
        super().__init__(job, attack.steps)
        self.finishes = attack.give_up
        self.size, self.shrink = attack.step_size or job.judge.threat.minimum_norm_step, attack.shrink
        # L∞ still gains in the schedule's last steps. In the other norms, `refine` does as well for less.
        self.speed_up, self.end = (0.3, 1.0) if job.judge.threat.separable else (0.6, 0.9)

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.progress = state.idle = state.radius = torch.zeros_like(state.cost)
        state.gained_cost = state.cost
        return state

    def finished(self, state: _State, number: int) -> Tensor:
        gained = (state.cost < 0.985 * state.gained_cost) | state.cost.isinf()
        state.gained_cost, state.idle = torch.where(gained, state.cost, state.gained_cost), (state.idle + 1) * ~gained
        state.progress = state.progress + self.speed_up * state.idle / self.steps
        return state.progress > self.end

    def is_uniform(self, number: int) -> bool:
        return True

    def step(self, state: _State, number: int) -> Tensor:
        left, state.progress = (state.progress * math.pi).cos_().add_(1).div_(2), state.progress + 1 / self.steps
        size, shrink = left.mul(0.99 * self.size).add_(0.01 * self.size), left.mul_(self.shrink - 0.001).add_(0.001)
        estimate = state.distance + state.margin / state.threat.dual(state.gradient).clamp_min_(TINY)
        estimate = estimate.ceil_() if state.threat.whole_numbers else estimate
        # With the paper's estimate alone, clipping can keep an image just short of its first adversarial example.
        # So in the second half of the steps its radius grows in any case.
        grows = state.cost.isfinite() | (state.progress > 0.5)
        outside = torch.maximum(estimate * state.cost.isinf(), state.radius * (1 + shrink) * grows)
        radius = torch.where(state.margin < 0, torch.minimum(state.radius * (1 - shrink), state.cost), outside)
        state.radius = radius.nan_to_num_(0).clamp_(0, state.x[0].numel())
        x = torch.addcmul(state.x, unit(state.gradient), per_image(size, state.x))
        return state.threat.with_radius(state.radius).clip(x, state.origin)
