"""Square Attack (Andriushchenko et al. 2020): random search over square patches, from scores alone."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.bounded import BoundedAttack, BoundedRule
from unfooled.attacks.engine import Job, Rows, Rule
from unfooled.threats import L2, Linf, Query
from unfooled.threats.base import Window
from unfooled.threats.geometry import l2_norm, per_image

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the patch's area, in a run of 10,000 steps


@dataclass(frozen=True)
class Square(BoundedAttack):
    """`steps` counts queries per image. `patch` is the share of the image that the first patches cover."""

    name = "square"
    norms = (Linf, L2)

    steps: int = 5000
    patch: float = 0.8

    def begin(self, job: Job, rows: Rows) -> Rule:
        rule = self.rule(job)
        rows.x = job.judge.threat.first_query(rows.origin, job.generator)
        return rule

    def rule(self, job: Job) -> "_Patches":
        return _Patches(job, self)


class _Patches(BoundedRule):
    """All images try a patch in the same place, which makes a step a few slices. Each has its own signs.

    Unlike the paper's, they learn from every query, the rejected ones too: `rows.slope` is an estimate of the
    gradient, corrected by the least change that explains the last answer (a Kaczmarz step). It steers each patch.
    """

    needs_gradient = False
    tried: Window
    grace, luck = 0.3, 0.5  # the small patches, which come late, still gain much

    def __init__(self, job: Job, attack: Square) -> None:
        super().__init__(job, attack.steps, attack)
        self.patch = attack.patch
        draws = torch.rand(2, attack.steps, 4, generator=job.generator, device=job.generator.device)
        draws[0, ::2, :2] = draws[:, ::2, :2].mean(0)  # every other patch favours the middle, where objects are
        self.places = draws[0].tolist()

    def advance(self, rows: Rows, step: int) -> Tensor:
        if step == 0:
            rows.slope = torch.zeros_like(rows.x)
        else:
            slope, change = rows.slope[self.tried], rows.change
            surprise = rows.cost_before - rows.gap - (slope * change).sum((1, 2, 3))
            slope.addcmul_(change, per_image(surprise.div_(l2_norm(change).square_()).nan_to_num_(0, 0, 0), change))
        area = self.patch / 2 ** bisect_left(HALVINGS, step / self.steps * 10_000)
        query = Query(step, area, self.places[step], self.job.generator)
        x, self.tried = self.threat.next_query(rows.best, rows.origin, rows.slope, query)
        rows.change, rows.cost_before = x[self.tried] - rows.best[self.tried], rows.cost
        return x
