"""The audit's gradient attack: each row pushes one image toward one rival class."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks import losses
from unfooled.attacks.loop import Job, Rows, Rule
from unfooled.attacks.view import Loss
from unfooled.evaluation.smoothing import Smoothed
from unfooled.threats import L1, unit

LAST_STEP = 0.05  # radii


@dataclass(frozen=True)
class Course:
    """Steps that shrink from `first_step` radii, on slopes smoothed by a width that falls from `smoothing` to 0."""

    steps: int
    first_step: float = 1.0
    smoothing: float = 0.0
    momentum: float = 0.0
    start: Literal["clean", "random", "best"] = "clean"


class Aimed(Rule):
    """Raises the lead of `rows.rival`. A row's cost is what that class still lacks, unless any class has won."""

    swollen = False  # the present point lies outside the threat, so it does not count

    def __init__(self, job: Job, course: Course) -> None:
        self.smoothed = Smoothed(job.view.model)
        super().__init__(replace(job, view=job.view.showing(self.smoothed)), course.steps)
        self.course, self.early_stop = course, job.judge.draws == 1  # one draw's mistake is no place to stop

    def loss(self, rows: Rows) -> tuple[Loss, Tensor, Tensor]:
        return losses.lead, rows.classes, rows.rival

    def evaluate(self, rows: Rows, step: int) -> None:
        self.smoothed.width = self.course.smoothing * (1 - step / (0.75 * self.steps))
        super().evaluate(rows, step)

    def cost(self, rows: Rows) -> Tensor:
        lacking = losses.lead(rows.scores, rows.rival, rows.classes).to(rows.gap.dtype).nan_to_num(0)
        if self.swollen:
            rows.gap = rows.gap + math.inf
            return rows.gap
        return torch.where(rows.gap < 0, rows.gap, lacking)

    def advance(self, rows: Rows, step: int) -> Tensor:
        course, done = self.course, step / self.steps
        size = LAST_STEP + (course.first_step - LAST_STEP) * (1 + math.cos(math.pi * done)) / 2
        gradient = rows.gradient
        if course.momentum:
            gradient = rows.trend = torch.lerp(unit(gradient), rows.trend, course.momentum) if step else unit(gradient)
        threat = self.threat
        self.swollen = isinstance(threat, L1) and course.start != "best" and course.steps >= 16 and done < 0.5
        if self.swollen:  # L1 picks its pixels better from a larger ball that shrinks (Croce and Hein 2021)
            threat = L1(threat.eps * (2.5 - 3 * done))
        return threat.ascend(rows.x, gradient, size * threat.eps, rows.origin, done)
