"""Targeted PGD with no fixed radius. A row searches just inside its image's smallest adversarial example so far.

Where it succeeds, the radius shrinks by what the margin has to spare, and the search goes on. Until then, a run is the
same as one at that fixed radius.
"""

import math
from typing import cast

import torch
from torch import Tensor

from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.attacks.targeted import TargetedPGD, TargetedSearch, TargetedState
from unfooled.threats.base import usual_radius
from unfooled.threats.geometry import TINY, unblocked

LEAST_GAIN = 0.0005  # the share by which a search stays inside the smallest example
LEAST_KEPT = 0.7  # the share of the radius that one step keeps
GROWTH = 1.1, 2.0  # the least and the largest factor by which it grows in a step, until there is an example


def shrink_toward_targets(
    job: Job, index: Tensor, targets: Tensor, settings: TargetedPGD, answers: Tensor, clean_margins: Tensor
) -> Tensor:
    """Like `attack_targets`, for a judge with no radius. `clean_margins` are those of the rows over their `targets`.

    Returns an estimate of the radius at which each row would reach its target.
    """
    algorithm = _Shrinking(job, settings, targets, answers, clean_margins)
    search(algorithm, index, repeats=True)
    return algorithm.estimates


class _State(TargetedState):
    distance: Tensor
    remaining: Tensor  # the margin over the target or, once the image is misclassified, over the best class


class _Shrinking(TargetedSearch[_State]):
    """No row ends early, so the rows keep their order."""

    def __init__(
        self, job: Job, settings: TargetedPGD, targets: Tensor, answers: Tensor, clean_margins: Tensor
    ) -> None:
        super().__init__(job, settings, targets, answers)
        judge, self.early_stop = job.judge, False
        self.smallest = judge.radii  # of each of the job's images
        self.clean_margins, self.estimates = clean_margins, torch.full_like(clean_margins, math.inf)
        self.real = Job(judge, judge.real, job.generator)
        self.usual = usual_radius(judge.threat, judge.images)
        self.largest = float(judge.threat.measure(torch.ones_like(judge.images[:1])))

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.threat = state.threat.with_radius(self.smallest[index].nan_to_num(posinf=self.usual) * (1 - LEAST_GAIN))
        return self.started(state)

    def cost(self, state: _State) -> Tensor:
        margin, state.distance = state.margin, state.threat.measure(state.x - state.origin)
        over_target = self.toward(state.scores, state.classes, state.target).neg_().to(margin).nan_to_num_(0)
        state.remaining = torch.where(margin < 0, margin, torch.maximum(margin, over_target))
        if not self.job.view.exact:  # only the real model knows which of the points is the smallest example
            margin = self.real.margin(self.real.view.scores(state.x), state.classes)
        cost = state.distance.masked_fill(margin >= 0, math.inf)
        self.smallest.scatter_reduce_(0, state.index, cost, "amin")
        if not self.outside:  # as if the margin fell at an even pace with the radius
            share = (1 - over_target / self.clean_margins).nan_to_num_(0).clamp_min_(0.05)
            self.estimates = self.estimates.minimum(
                (state.distance / share).masked_fill_(state.distance == 0, math.inf)
            )
        return cost

    def step(self, state: _State, number: int) -> Tensor:
        radius, smallest = cast(Tensor, state.threat.radii), self.smallest[state.index] * (1 - LEAST_GAIN)
        if not self.outside:
            slope = state.threat.dual(unblocked(state.x, state.gradient)).clamp_min_(TINY)
            needed = (state.distance + state.remaining / slope).nan_to_num_(0).mul_(1 + LEAST_GAIN)
            if number or self.settings.start == "best":
                grown = needed.clamp(GROWTH[0] * radius, GROWTH[1] * radius)
                kept = needed.clamp_min(LEAST_KEPT * torch.minimum(radius, smallest))
                radius = torch.where(smallest.isinf(), grown, kept)
            else:
                radius = torch.where(smallest.isinf(), needed.clamp(radius / 300, 4 * radius), radius)
        least = 1 if state.threat.whole_numbers else TINY
        state.threat = state.threat.with_radius(torch.minimum(smallest, radius).clamp_(least, self.largest))
        return super().step(state, number)
