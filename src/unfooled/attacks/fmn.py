"""Fast Minimum-Norm attack (Pintor et al. 2021): walk along the boundary inside a ball that grows and shrinks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, Rows, SmallestChange, refine, search
from unfooled.threats import L1, L2, Linf
from unfooled.threats.geometry import TINY, l1_norm

STEP_SIZES = {"linf": 10.0, "l2": 1.0, "l1": 0.5}


@dataclass(frozen=True)
class FMN(Attack):
    """`step_size` is the first step's L2 length or, in L1, its share of the radius. `shrink` is the paper's γ."""

    name = "fmn"
    smallest = True

    steps: int = 100
    step_size: float | None = None
    shrink: float = 0.05

    def run(self, job: Job) -> None:
        refine(job, search(_Walk(job, self), job.rows(job.standing())))


class _Walk(SmallestChange):
    """Each image has its own clock for the paper's schedules. It runs fast while the image gains nothing."""

    def __init__(self, job: Job, attack: FMN) -> None:
        super().__init__(job, attack.steps)
        self.size = attack.step_size or STEP_SIZES[self.threat.norm]
        self.shrink = attack.shrink
        # L∞ still gains in the schedule's last steps. In the other norms, `refine` does as well for less.
        self.haste, self.end = (0.3, 1.0) if isinstance(self.threat, Linf) else (0.6, 0.9)

    def finished(self, rows: Rows, step: int) -> Tensor:
        if step == 0:
            rows.clock = rows.idle = rows.radius = torch.zeros_like(rows.gap)
            rows.mark = rows.cost
        gained = (rows.cost < 0.985 * rows.mark) | rows.cost.isinf()
        rows.mark, rows.idle = torch.where(gained, rows.cost, rows.mark), (rows.idle + 1) * ~gained
        rows.clock = rows.clock + (1 + self.haste * rows.idle) / self.steps
        return rows.clock > self.end

    def advance(self, rows: Rows, step: int) -> Tensor:
        left = (rows.clock * math.pi).cos_().add_(1).div_(2)
        size, shrink = self.size * (0.01 + 0.99 * left), 0.001 + (self.shrink - 0.001) * left
        gradient = self.heading(rows)
        estimate = rows.distance + rows.gap / self.threat.dual(gradient).clamp_min(TINY)
        outside = torch.where(rows.cost.isinf(), estimate, rows.radius) * (1 + shrink)
        rows.radius = torch.where(rows.gap < 0, torch.minimum(rows.radius * (1 - shrink), rows.cost), outside)
        rows.radius = rows.radius.nan_to_num(0).clamp(0, rows.x[0].numel())
        if isinstance(self.threat, L1):  # a dense step would be almost wholly projected away
            spread = (l1_norm((rows.x - rows.origin).sign_()) / 1.5).clamp_(1, 64)
            x = self.threat.step(rows.x, gradient, size * rows.radius, spread)
            return self.threat.with_radius(rows.radius).project(x, rows.origin)
        size = size * (1 + rows.cost.isinf() * (step / 2))  # hurry to a first break
        x = L2().step(rows.x, gradient, size)
        return self.threat.with_radius(rows.radius).project(
            x.clamp_(0, 1) if isinstance(self.threat, L2) else x, rows.origin
        )
