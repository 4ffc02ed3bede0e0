"""Auto-PGD (Croce and Hein 2020, 2021): large steps with momentum, halved wherever they stop paying."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import Ascent, BoundedAttack
from unfooled.attacks.engine import Job, Rows, Rule, pick
from unfooled.threats import L1
from unfooled.threats.geometry import unit


@dataclass(frozen=True)
class APGD(BoundedAttack):
    """PGD that sets its own step size, for each image."""

    name = "apgd"

    steps: int = 100
    loss: Literal["ce", "margin", "dlr"] = "ce"

    def begin(self, job: Job, rows: Rows) -> Rule:
        rows.x = job.judge.threat.sample(rows.origin, job.generator)
        return _Adaptive(job, self, rows)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the length of the stretch before it."""
    found, step, length = {}, 0, max(round(0.22 * steps), 1)
    while (step := step + length) < steps:
        found[step] = length
        length = max(length - max(round(0.03 * steps), 1), round(0.06 * steps), 1)
    return found


class _Adaptive(Ascent):
    luck = 0.3

    def __init__(self, job: Job, attack: APGD, rows: Rows) -> None:
        super().__init__(job, attack.steps, attack, attack.loss, rows)
        self.grace = 0.5 if isinstance(self.threat, L1) else 0.3  # the first, large steps gain little
        self.checkpoints = checkpoints(attack.steps)
        rows.size = torch.full_like(rows.x[:, 0, 0, 0], (1 if isinstance(self.threat, L1) else 2) * self.threat.eps)
        rows.gains, rows.halved = torch.zeros_like(rows.size), torch.ones_like(rows.focused)

    def advance(self, rows: Rows, step: int) -> Tensor:
        if isinstance(self.threat, L1):  # momentum on the points would undo their sparsity, so it is on the gradients
            rows.gradient = rows.trend = (
                torch.lerp(unit(rows.gradient), rows.trend, 0.5) if step else unit(rows.gradient)
            )
        if step == 0:
            rows.previous, rows.best_gradient, rows.reviewed_cost = rows.x, rows.gradient, rows.cost
        else:
            rows.best_gradient = pick(rows.improved, rows.gradient, rows.best_gradient)
            rows.gains = rows.gains + (rows.gap < rows.previous_gap)
        rows.previous_gap = rows.gap
        x, gradient = rows.x, rows.gradient
        if step in self.checkpoints:
            stuck = ~rows.halved & (rows.cost >= rows.reviewed_cost)
            rows.halved = stuck | (rows.gains <= 0.75 * self.checkpoints[step])
            rows.size = torch.where(rows.halved, rows.size / 2, rows.size)
            rows.gains, rows.reviewed_cost = torch.zeros_like(rows.gains), rows.cost
            x, gradient = pick(rows.halved, rows.best, x), pick(rows.halved, rows.best_gradient, gradient)
        previous, rows.previous = rows.previous, x
        ahead = self.threat.ascend(x, gradient, rows.size, rows.origin, step / self.steps)
        if step == 0 or isinstance(self.threat, L1):
            return ahead
        return self.threat.project(ahead.mul_(0.75).add_(x, alpha=0.5).sub_(previous, alpha=0.25), rows.origin)
