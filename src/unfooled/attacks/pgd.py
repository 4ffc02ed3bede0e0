"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import Ascent, BoundedAttack
from unfooled.attacks.engine import Job, Rows, Rule
from unfooled.threats import L1, Threat


def default_step_size(threat: Threat, steps: int) -> float:
    return (10 if isinstance(threat, L1) else 2.5) * threat.eps / steps


@dataclass(frozen=True)
class PGD(BoundedAttack):
    """Steps of one size from a random start; returns the strongest point.

    `step_size` defaults to 2.5 radii over `steps`, or 10 in L1, where most of a step is projected away.
    """

    name = "pgd"

    steps: int = 40
    step_size: float | None = None
    loss: Literal["ce", "margin", "dlr"] = "ce"
    random_start: bool = True

    def begin(self, job: Job, rows: Rows) -> Rule:
        if self.random_start:
            # Well inside the threat: from its surface, L2 steps spend most of the run undoing the noise.
            rows.x = torch.lerp(rows.origin, job.judge.threat.sample(rows.origin, job.generator), 0.4)
        return _Descent(job, self, rows)


class _Descent(Ascent):
    def __init__(self, job: Job, attack: PGD, rows: Rows) -> None:
        super().__init__(job, attack.steps, attack, attack.loss, rows)
        self.size = attack.step_size or default_step_size(self.threat, attack.steps)

    def advance(self, rows: Rows, step: int) -> Tensor:
        return self.threat.ascend(rows.x, rows.gradient, self.size, rows.origin, step / self.steps)
