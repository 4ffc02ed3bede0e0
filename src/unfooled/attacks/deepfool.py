"""DeepFool (Moosavi-Dezfooli et al. 2016): step to the nearest boundary of the linearised model, and repeat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm
from unfooled.threats import L2, Linf


@dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool (Moosavi-Dezfooli et al. 2016), which finds a small change in a few steps, in L2 or L∞.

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
        search(_DeepFool(job, self), job.judge_clean())


class _State(DistanceState):
    total: Tensor  # the sum of the steps, without the overshoot


class _DeepFool(MinimumNorm[_State]):
    finishes = True

    def __init__(self, job: Job, attack: DeepFool) -> None:
        super().__init__(job, attack.steps)
        self.attack, self.waits = attack, True

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.total = torch.zeros_like(state.x)
        return state

    def finished(self, state: _State, number: int) -> Tensor:
        return state.margin < 0

    def step(self, state: _State, number: int) -> Tensor:
        margin, gradient = self.nearest_boundary(state, self.attack.candidates)
        size = (margin / state.threat.dual(gradient)).nan_to_num_(0, 0).add_(1e-7)
        state.total = state.threat.step(state.total, gradient, size)
        return torch.add(state.origin, state.total, alpha=1 + self.attack.overshoot).clamp_(0, 1)
