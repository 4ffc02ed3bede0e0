"""What the attacks that search within a radius share: restarts, and knowing when an image is out of reach."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, Rows, Rule, search, where
from unfooled.gradients import losses
from unfooled.runtime.view import Loss

LOSSES: dict[str, Loss] = {"ce": losses.log_odds, "margin": losses.margin_loss, "dlr": losses.logit_ratio}


@dataclass(frozen=True, kw_only=True)
class BoundedAttack(Attack):
    """`early_stop` ends an image at its first success. `give_up` ends one that can't succeed at its present pace.

    Without `early_stop`, every image gets every step.
    """

    restarts: int = 1
    early_stop: bool = True
    give_up: bool = True

    @abstractmethod
    def begin(self, job: Job, rows: Rows) -> Rule:
        """Put `rows` at their starting points, and return the rule that moves them."""

    def run(self, job: Job) -> None:
        standing = job.standing()
        for _ in range(self.restarts):
            rows = job.rows(standing)
            if len(rows):
                search(self.begin(job, rows), rows)
            if self.early_stop:
                standing = where(~job.judge.broken)


class BoundedRule(Rule):
    grace = 0.2  # the share of the steps that every image gets
    luck = 0.2  # the share of its gains so far that a stalled image might still add

    def __init__(self, job: Job, steps: int, attack: BoundedAttack) -> None:
        super().__init__(job, steps)
        self.early_stop, self.give_up = attack.early_stop, attack.early_stop and attack.give_up and job.view.exact
        self.window = max(4, round(steps / 10))

    def finished(self, rows: Rows, step: int) -> Tensor | None:
        """Every few steps, give up on the rows that neither their present pace nor luck would bring to a break."""
        if not self.give_up or step % self.window:
            return None
        before, rows.checked_cost = rows.checked_cost if step else rows.cost, rows.cost
        if step < max(2 * self.window, self.grace * self.steps):
            return None
        progress, left = before - rows.cost, 1 - step / self.steps
        stalled = rows.cost > progress * left * self.steps / self.window
        self.note_stalled(rows, stalled)
        # On some models images leap after a long standstill. The largest recent leap of any shows how far.
        reach = (rows.first_gap - rows.cost).clamp_min(10 * progress.nan_to_num(0, 0, 0).max())
        return stalled & (rows.cost > self.luck * left * reach)

    def note_stalled(self, rows: Rows, stalled: Tensor) -> None:
        """A chance to change course."""


class Ascent(BoundedRule):
    """A bounded rule that climbs a loss. Where cross-entropy stalls, it spends the remaining steps on the margin.

    Cross-entropy pulls toward all other classes at once, which often ends just short of any one of them.
    """

    def __init__(self, job: Job, steps: int, attack: BoundedAttack, loss: str, rows: Rows) -> None:
        super().__init__(job, steps, attack)
        self.first_loss = LOSSES[loss]
        rows.focused = torch.zeros_like(rows.index, dtype=torch.bool)

    def _loss(self, scores: Tensor, classes: Tensor, focused: Tensor) -> Tensor:
        if not focused.any():
            return self.first_loss(scores, classes)
        return torch.where(focused, losses.margin_loss(scores, classes), self.first_loss(scores, classes))

    def loss(self, rows: Rows) -> tuple[Loss, Tensor, Tensor]:
        return self.job.toward_goal(self._loss), rows.classes, rows.focused

    def note_stalled(self, rows: Rows, stalled: Tensor) -> None:
        rows.focused = rows.focused | stalled
