"""The L2 attack of Carlini and Wagner 2017: minimise ‖δ‖² + c · hinge with Adam, and search for the least c."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, Rows, SmallestChange, pick, refine, search, where
from unfooled.threats import L2
from unfooled.threats.geometry import l2_norm, per_image


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """`rounds` values of c are tried, starting at `constant`, for up to `steps` each. `confidence` is κ.

    If `adaptive`, a round goes on from where the last one ended, sizes its steps to each image's distance, and ends
    when it stops gaining. Otherwise each starts from the clean image and takes all its steps, as in the paper.
    """

    name = "carlini-wagner"
    norms = (L2,)
    smallest = True

    steps: int = 1000
    step_size: float = 0.01
    rounds: int = 9
    constant: float = 1e-3
    confidence: float = 0.0
    adaptive: bool = True

    def run(self, job: Job) -> None:
        standing, job.confidence = job.standing(), self.confidence
        found = search(_Penalty(job, self), job.rows(standing))
        if self.adaptive:
            refine(job, found)


class _Penalty(SmallestChange):
    """Each image goes through its rounds at its own pace, so that none waits for the slowest of its batch."""

    def __init__(self, job: Job, attack: CarliniWagner) -> None:
        super().__init__(job, attack.steps * attack.rounds)
        self.attack = attack
        self.window = min(5, attack.steps) if attack.adaptive else attack.steps
        self.stretch = 1.1 if attack.adaptive else 1 + 1e-6  # of tanh, whose ends are never reached

    def _begin(self, rows: Rows) -> None:
        zero = torch.zeros_like(rows.gap)
        rows.w = rows.home = ((2 * rows.origin - 1) / self.stretch).atanh_()
        rows.mean = rows.square = torch.zeros_like(rows.x)
        rows.age = rows.round = rows.low = zero
        rows.c, rows.high = zero + self.attack.constant, zero + math.inf
        rows.lowest = rows.mark = zero + math.inf
        rows.won = rows.gap < 0
        rows.estimate = (rows.gap / l2_norm(rows.gradient)).nan_to_num(1e3).clamp(1e-6, 1e3)

    def finished(self, rows: Rows, step: int) -> Tensor | None:
        if step == 0:
            self._begin(rows)
            return rows.won
        rows.won = rows.won | (rows.gap < 0)
        rows.lowest = torch.minimum(rows.lowest, rows.distance.square() + rows.c * rows.gap.clamp_min(0))
        if step % self.window:
            return None
        over = rows.age >= self.attack.steps
        if self.attack.adaptive:
            over |= rows.lowest > 0.98 * rows.mark
        rows.mark = rows.lowest
        if over.any():
            self._next_round(rows, over)
        return rows.round >= self.attack.rounds

    def _next_round(self, rows: Rows, over: Tensor) -> None:
        rows.high = torch.where(over & rows.won, rows.c, rows.high)
        rows.low = torch.where(over & ~rows.won, rows.c, rows.low)
        rows.c = torch.where(over, torch.where(rows.high.isinf(), 10 * rows.c, (rows.low + rows.high) / 2), rows.c)
        rows.round, rows.won, rows.age = rows.round + over, rows.won & ~over, rows.age * ~over
        rows.lowest = rows.mark = rows.lowest.masked_fill(over, math.inf)
        for moment in "mean", "square":
            setattr(rows, moment, getattr(rows, moment) * per_image(~over, rows.x))
        if not self.attack.adaptive and len(fresh := where(over)):
            again = rows.take(fresh, "origin", "classes")
            again.x = again.origin
            self.evaluate(again, 0)
            rows.w, rows.x = pick(over, rows.home, rows.w), pick(over, rows.origin, rows.x)
            rows.gradient = rows.gradient.index_copy(0, fresh, again.gradient)
            rows.gap = torch.where(over, rows.first_gap, rows.gap)

    def advance(self, rows: Rows, step: int) -> Tensor:
        slope = (
            (rows.x - rows.origin)
            .mul_(2)
            .addcmul_(rows.gradient, per_image(rows.c * (rows.gap >= 0), rows.x), value=-1)
        )
        gradient = slope.addcmul_(slope, rows.w.tanh().square_(), value=-1)
        rows.age = rows.age + 1
        rows.mean = torch.lerp(rows.mean, gradient, 0.1)
        rows.square = torch.lerp(rows.square, gradient.square_(), 0.001)
        size = self.attack.step_size * (1 - 0.999**rows.age).sqrt() / (1 - 0.9**rows.age)
        if self.attack.adaptive:  # `step_size` then holds for a change of 1/30 a pixel, and scales with the change
            per_pixel = torch.minimum(rows.cost, rows.estimate) / math.sqrt(rows.x[0].numel())
            size = size * (30 * per_pixel).clamp_max(8)
        rows.w = torch.addcmul(rows.w, rows.mean / rows.square.sqrt().add_(1e-12), per_image(-size, rows.x))
        limit = math.atanh(1 / self.stretch)
        return rows.w.clamp_(-limit, limit).tanh().mul_(self.stretch / 2).add_(0.5).clamp_(0, 1)
