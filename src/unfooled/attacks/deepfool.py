"""DeepFool (Moosavi-Dezfooli et al. 2016): step to the nearest boundary of the linearised model, and repeat."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, Rows, SmallestChange, lowest, search, tighten
from unfooled.gradients import losses
from unfooled.threats import L2, Linf
from unfooled.threats.geometry import TINY, unblocked

STEEPER = 2  # how much steeper than any so far an untried class is assumed to be, at most
SMALL_BATCH = 48  # classes are tried together up to this many rows, since a pass on fewer takes nearly as long


@dataclass(frozen=True)
class DeepFool(Attack):
    """`candidates` is how many of the likeliest classes are considered, the image's own among them."""

    name = "deepfool"
    norms = (L2, Linf)
    smallest = True

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 10

    def run(self, job: Job) -> None:
        found = search(_Linearised(job, self), job.rows(job.standing()))
        # Where the model is far from linear, the last step lands deep in the other class. Come back to its edge.
        rows = job.rows_of(found, found.gap < -(0.1 + 2 * self.overshoot) * found.first_gap)
        job.judge.offer(rows.index, torch.lerp(rows.origin, tighten(job, rows, 0, 6), 1 + self.overshoot))


class _Linearised(SmallestChange):
    """The nearest class is chosen at the clean image. Later steps follow the runner-up, at one backward pass each."""

    def __init__(self, job: Job, attack: DeepFool) -> None:
        super().__init__(job, attack.steps)
        self.attack = attack
        # A nearly flat model asks for a huge step, far beyond where its linearisation holds.
        self.longest = 0.03 * math.sqrt(job.judge.images[0].numel()) if isinstance(self.threat, L2) else 0.15

    def evaluate(self, rows: Rows, step: int) -> None:
        super().evaluate(rows, step)
        if step == 0:
            rows.reached = rows.x
            if not self.job.judge.targeted:
                self._choose_rival(rows)

    def _choose_rival(self, rows: Rows) -> None:
        """Go down the classes by score, skipping each that is too far behind for any likely gradient to make up."""
        count = max(1, min(self.attack.candidates, rows.scores.shape[1]) - 1)
        top, ranked = losses.others(rows.scores, rows.classes).topk(count, dim=1)
        behind = losses.score(rows.scores, rows.classes)[:, None] - top
        steepest = self.threat.dual(unblocked(rows.x, rows.gradient))
        rows.rival, nearest = ranked[:, 0].clone(), behind[:, 0] / steepest.clamp_min(TINY)
        done = 1
        while (hopeful := behind[:, done:] < (STEEPER * steepest * nearest)[:, None]).any():
            ranks = max(1, int((hopeful.sum(0).cumsum(0) <= SMALL_BATCH).sum()))
            row, rank = hopeful[:, :ranks].nonzero().unbind(1)
            x, rival = rows.x[row], ranked[row, done + rank]
            gradient = self.job.view.gradient(x, losses.targeted_loss, rows.classes[row], rival)[1].nan_to_num(0, 0, 0)
            slope = self.threat.dual(unblocked(x, gradient))
            distance = behind[row, done + rank] / slope.clamp_min(TINY)
            steepest.scatter_reduce_(0, row, slope, "amax")
            best = lowest(row, distance)
            best = best[distance[best] < nearest[row[best]]]
            won, done = row[best], done + ranks
            rows.rival[won], rows.gradient[won], nearest[won] = rival[best], gradient[best], distance[best]

    def finished(self, rows: Rows, step: int) -> Tensor:
        rows.gradient = self.heading(rows)
        rows.slope = self.threat.dual(rows.gradient)
        return rows.gap < 0

    def advance(self, rows: Rows, step: int) -> Tensor:
        behind = (
            rows.gap
            if step or self.job.judge.targeted
            else -losses.targeted_loss(rows.scores, rows.classes, rows.rival)
        )
        size = (
            ((behind + 2 * (self.job.slack or 0)) / rows.slope)
            .nan_to_num(0, math.inf)
            .clamp(1e-7, self.longest * (1 + (step / 8) ** 2))
        )
        rows.reached = self.threat.step(rows.reached, rows.gradient, size).clamp_(0, 1)
        return torch.lerp(rows.origin, rows.reached, 1 + self.attack.overshoot).clamp_(0, 1)
