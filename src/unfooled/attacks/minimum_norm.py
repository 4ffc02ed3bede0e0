"""What the attacks that seek the smallest change share."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from unfooled.attacks.engine import Algorithm, AttackState, Found
from unfooled.attacks.job import Job
from unfooled.threats import L2
from unfooled.threats.geometry import l1_norm, unblocked, where, where_images


class DistanceState(AttackState):
    distance: Tensor  # of `x` from the clean image


State = TypeVar("State", bound=DistanceState)


class MinimumNorm(Algorithm[State]):
    """An algorithm whose best point is the nearest adversarial example or, until there is one, the latest point."""

    def cost(self, state: State) -> Tensor:
        state.distance = state.threat.measure(state.x - state.origin)
        return state.distance.masked_fill(state.margin >= 0, math.inf)

    def free_gradient(self, state: State) -> Tensor:
        """The part of the gradient that [0, 1] lets an image follow, or faint noise where that is nothing."""
        gradient = unblocked(state.x, state.gradient)
        flat = l1_norm(gradient) == 0
        if not flat.any():
            return gradient
        return where_images(flat, L2(1e-3).sample(state.x, self.job.generator) - state.x, gradient)


def tighten(job: Job, index: Tensor, examples: Tensor, least: float, halvings: int) -> Tensor:
    """Shrink adversarial `examples` of the images `index` by bisection, to no less than the share `least`."""
    threat, origin, classes = job.judge.threat, job.judge.images[index], job.judge.classes[index]
    best, high = examples, threat.measure(examples - origin)
    low = least * high
    for _ in range(halvings if len(index) else 0):
        middle = (low + high) / 2
        x = threat.with_radius(middle).project(examples, origin)
        fooled = job.margin(job.view.scores(x), classes) < 0
        low, high = torch.where(fooled, low, middle), torch.where(fooled, middle, high)
        best = where_images(fooled, x, best)
    return best


def refine(job: Job, found: Found) -> None:
    """Take the last few percent off the adversarial examples that a search has found."""
    rows = where(found.cost.isfinite())
    job.judge.offer(found.images[rows], tighten(job, found.images[rows], found.best[rows], 0.92, 5))
