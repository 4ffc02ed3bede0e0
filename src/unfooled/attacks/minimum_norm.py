"""What the attacks that seek the smallest change share."""

import math

import torch
from torch import Tensor

from unfooled.attacks.engine import Algorithm, AttackState, Found
from unfooled.attacks.job import Job
from unfooled.threats.geometry import TINY, where, where_images

STEEPER = 4  # how much steeper than the likeliest wrong class's gradient another class's is assumed to be, at most


class DistanceState(AttackState):
    distance: Tensor  # of `x` from the clean image


class MinimumNorm[State: DistanceState](Algorithm[State]):
    """An algorithm whose best point is the nearest adversarial example or, until there is one, the latest point."""

    def cost(self, state: State) -> Tensor:
        state.distance = state.threat.measure(state.x - state.origin)
        return state.distance.masked_fill(state.margin >= 0, math.inf)

    def nearest_boundary(self, state: State, candidates: int, most: int | None = None) -> tuple[Tensor, Tensor]:
        """The margin over the class whose linearised boundary is nearest, and the gradient that lowers it.

        `state` has them for the likeliest wrong class. Of the other `candidates`, those with over `STEEPER` times its
        margin are skipped. `most` limits the pairs of a row and a class in place of that test, which has to wait.
        """
        goal = self.job.judge.goal
        ranked, margins = goal.candidates(state.scores, state.classes, max(candidates - 1, 1))
        if ranked.shape[1] == 1:
            return state.margin, state.gradient
        margins = margins.to(state.x.dtype).add_(state.margin[:, None] - margins[:, :1].clone()).nan_to_num_(math.inf)
        ratios = (margins[:, 1:] / margins[:, :1]).abs_().masked_fill_(~state.active[:, None], math.inf).flatten()
        pairs = where(ratios < STEEPER) if most is None else ratios.topk(min(most, len(ratios)), largest=False).indices
        if not len(pairs):
            return state.margin, state.gradient
        rows, ranks = pairs // (ranked.shape[1] - 1), pairs % (ranked.shape[1] - 1) + 1
        _, more = self.job.view.gradient(state.x[rows], goal.toward, state.classes[rows], ranked[rows, ranks])
        gradients, own = (
            torch.cat([state.gradient, more.nan_to_num(0, 0, 0)]),
            torch.arange(len(state), device=rows.device),
        )
        found = torch.cat([state.margin, margins[rows, ranks]])
        distances = found.abs() / state.threat.dual(gradients).clamp_min_(TINY)
        places = torch.cat([own, rows]), torch.cat([0 * own, ranks])
        nearest = torch.full_like(margins, math.inf).index_put_(places, distances).argmin(1, keepdim=True)
        chosen = (
            torch.zeros_like(ranked)
            .index_put_(places, torch.arange(len(found), device=rows.device))
            .gather(1, nearest)[:, 0]
        )
        return found[chosen], gradients[chosen]


def fools(job: Job, x: Tensor, classes: Tensor) -> Tensor:
    """Which of the points `x` meet the goal, by the view's scores."""
    return job.margin(job.view.scores(x), classes) < 0


def tighten(job: Job, index: Tensor, examples: Tensor, least: float, halvings: int) -> Tensor:
    """Shrink adversarial `examples` of the images `index` by bisection, to no less than the share `least`."""
    threat, origin, classes = job.judge.threat.select(index), job.judge.images[index], job.judge.classes[index]
    best, high = examples, threat.measure(examples - origin)
    low = least * high
    for _ in range(halvings if len(index) else 0):
        middle = (low + high) / 2
        x = threat.with_radius(middle).project(examples, origin)
        fooled = fools(job, x, classes)
        low, high = torch.where(fooled, low, middle), torch.where(fooled, middle, high)
        best = where_images(fooled, x, best)
    return best


def refine(job: Job, found: Found) -> None:
    """Take the last few percent off the adversarial examples that a search has found."""
    rows = where(found.cost.isfinite())
    job.judge.offer(found.images[rows], tighten(job, found.images[rows], found.best[rows], 0.92, 5))
