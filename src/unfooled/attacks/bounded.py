"""What the attacks that search within a radius share: restarts, and knowing when an image is out of reach."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Algorithm, AttackState, search
from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.runtime.view import Loss

LOSSES: dict[str, Loss] = {"ce": losses.log_odds, "margin": losses.margin_loss, "dlr": losses.logit_ratio}


@dataclass(frozen=True, kw_only=True)
class BoundedAttack(Attack):
    """An attack that searches within a radius. Each subclass documents these three settings with its own."""

    restarts: int = 1
    early_stop: bool = True
    give_up: bool = True

    @abstractmethod
    def algorithm(self, job: Job) -> Algorithm[Any]:
        """One search, from a fresh start."""

    def run(self, job: Job) -> None:
        index = job.judge_clean()
        for _ in range(self.restarts):
            if len(index):
                search(self.algorithm(job), index)
            if self.early_stop:
                index = job.judge.survivors


class BoundedState(AttackState):
    checked_cost: Tensor  # at the last look at the row's progress
    stalled: Tensor  # at any such look


State = TypeVar("State", bound=BoundedState)


class Bounded(Algorithm[State]):
    """An algorithm that may drop an image when its margin falls too slowly to reach zero in the remaining steps."""

    least_steps = 0.2  # the share of the steps that every image gets
    late_gain = 0.2  # the share of its gains so far that a stalled image might still add

    def __init__(self, job: Job, steps: int, attack: BoundedAttack) -> None:
        super().__init__(job, steps)
        self.early_stop, self.give_up = attack.early_stop, attack.early_stop and attack.give_up and job.view.exact
        self.window = max(4, round(steps / 10))

    def finished(self, state: State, number: int) -> Tensor | None:
        if number == 0:
            state.checked_cost, state.stalled = state.cost, ~state.active
        if not self.give_up or number % self.window:
            return None
        progress, state.checked_cost = state.checked_cost - state.cost, state.cost
        if number < max(2 * self.window, self.least_steps * self.steps):
            return None
        left = 1 - number / self.steps
        stalled = state.cost > progress * left * self.steps / self.window
        state.stalled = state.stalled | stalled
        # On some models a margin drops suddenly after a long standstill. The largest recent drop of any shows how far.
        reach = (state.first_margin - state.cost).clamp_min(10 * progress.nan_to_num(0, 0, 0).max())
        return stalled & (state.cost > self.late_gain * left * reach)


class Ascent(Bounded[State]):
    """A bounded algorithm that climbs a loss. Where cross-entropy stalls, it spends the remaining steps on the margin.

    Cross-entropy pulls toward all other classes at once, which often ends just short of any one of them.
    """

    def __init__(self, job: Job, steps: int, attack: BoundedAttack, loss: str) -> None:
        super().__init__(job, steps, attack)
        self.first_loss = LOSSES[loss]

    def _loss(self, scores: Tensor, classes: Tensor, stalled: Tensor) -> Tensor:
        if not stalled.any():
            return self.first_loss(scores, classes)
        return torch.where(stalled, losses.margin_loss(scores, classes), self.first_loss(scores, classes))

    def loss(self, state: State) -> tuple[Loss, Tensor, Tensor]:
        return self.job.judge.goal.loss(self._loss), state.classes, getattr(state, "stalled", ~state.active)
