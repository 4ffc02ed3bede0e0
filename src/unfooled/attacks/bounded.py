"""What the attacks that search within a radius share: restarts, and knowing when an image is out of reach."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Algorithm, AttackState, search
from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.runtime.view import Loss

LOSSES: dict[str, Loss] = {"ce": losses.cross_entropy, "margin": losses.margin_loss, "dlr": losses.logit_ratio}


@dataclass(frozen=True, kw_only=True)
class BoundedAttack(Attack):
    """An attack that searches within a radius. Each subclass documents these three settings with its own."""

    restarts: int = 1
    early_stop: bool = True
    give_up: bool = False

    @abstractmethod
    def algorithm(self, job: Job) -> Algorithm[Any]:
        """One search, from a fresh start."""

    def run(self, job: Job) -> None:
        index = job.judge_clean()
        for restart in range(self.restarts):
            index = job.judge.survivors if restart and self.early_stop else index
            search(self.algorithm(job), index)


class BoundedState(AttackState):
    checked_cost: Tensor  # at the last look at the row's progress


class Bounded[State: BoundedState](Algorithm[State]):
    """An algorithm that may drop an image when its margin falls too slowly to reach zero in the remaining steps."""

    least_steps = 0.2  # the share of the steps that every image gets
    late_gain = 0.2  # the share of its gains so far that a stalled image might still add

    def __init__(self, job: Job, steps: int, attack: BoundedAttack) -> None:
        super().__init__(job, steps)
        self.early_stop, self.give_up = attack.early_stop, attack.early_stop and attack.give_up and job.view.exact
        self.finishes, self.window = self.give_up, max(4, round(steps / 10))

    def finished(self, state: State, number: int) -> Tensor | None:
        if not self.give_up or number % self.window:
            return None
        progress, state.checked_cost = (state.checked_cost if number else state.cost) - state.cost, state.cost
        if number < max(2 * self.window, self.least_steps * self.steps):
            return None
        left = 1 - number / self.steps
        stalled = state.cost > progress * left * self.steps / self.window
        # On some models a margin drops suddenly after a long standstill. The largest recent drop of any shows how far.
        reach = (state.first_margin - state.cost).clamp_min(10 * progress.nan_to_num(0, 0, 0).max())
        return stalled & (state.cost > self.late_gain * left * reach)
