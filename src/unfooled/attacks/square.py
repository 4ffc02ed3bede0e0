"""Square Attack (Andriushchenko et al. 2020): random search over square patches, from scores alone."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unfooled.attacks.bounded import Bounded, BoundedAttack, BoundedState
from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.threats import L2, Linf, Query
from unfooled.threats.geometry import l2_norm, per_image
from unfooled.threats.masks import open_region
from unfooled.threats.queries import Window

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the patch's area, in a run of 10,000 steps


@dataclass(frozen=True)
class Square(BoundedAttack):
    """Square Attack (Andriushchenko et al. 2020), which needs only the model's scores, in L∞ or L2.

    Args:
        steps: The most queries for each image.
        patch: The share of the image that the first squares cover.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps. That saves time,
            but is no part of the published attack, and can miss an image that would have broken late.

    Raises:
        InputError: A setting is out of range.
    """

    name = "square"
    norms = (Linf, L2)
    guided: ClassVar[bool] = False

    steps: int = 5000
    patch: float = 0.8

    def algorithm(self, job: Job) -> _RandomSearch:
        return _RandomSearch(job, self)


@dataclass(frozen=True)
class GuidedSquare(Square):
    """Square Attack that learns from every query, the rejected ones too, and so needs fewer.

    It estimates the gradient from all the scores so far and leans each square that way. Every other square lies nearer
    the middle of the image, where objects usually are. The audit uses it.

    Args:
        steps: The most queries for each image.
        patch: The share of the image that the first squares cover.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps. That saves time,
            but is no part of the published attack, and can miss an image that would have broken late.

    Raises:
        InputError: A setting is out of range.
    """

    name = "guided-square"
    guided = True


def search_by_scores(
    job: Job, index: Tensor, queries: int, *, from_best: bool = False, early_stop: bool = True
) -> None:
    """Random search in any threat on the images `index`, afresh or, with smaller squares, from their examples."""
    if len(index) and not job.expired:
        sparse = job.judge.threat.sparse  # such a threat's queries make no use of a gradient
        kind, give_up = Square if sparse else GuidedSquare, not (from_best or sparse)
        attack = kind(
            queries, 0.3 if from_best else 0.8, early_stop=early_stop and job.judge.draws == 1, give_up=give_up
        )
        search(_RandomSearch(job, attack, from_best=from_best), index)


class _State(BoundedState):
    slope: Tensor  # an estimate of the gradient
    change: Tensor  # the last query minus the best point before it, within its window
    cost_before: Tensor


class _RandomSearch(Bounded[_State]):
    """All images try a square in the same place, which makes a step a few slices. Each has its own signs.

    A guided search corrects its estimate of the gradient by the least change that explains the last answer, which is a
    Kaczmarz step.
    """

    needs_gradient = False
    least_steps, late_gain = 0.3, 0.5  # the small squares, which come late, still gain much
    tried: Window

    def __init__(self, job: Job, attack: Square, *, from_best: bool = False) -> None:
        super().__init__(job, attack.steps, attack)
        self.patch, self.guided, self.from_best = attack.patch, attack.guided, from_best
        draws = torch.rand(2, attack.steps, 4, generator=job.generator, device=job.generator.device)
        if self.guided:
            draws[0, ::2, :2] = draws[:, ::2, :2].mean(0)
        self.places, self.region = draws[0].tolist(), open_region(job.judge.threat.mask)

    def init(self, index: Tensor) -> _State:
        state, job = _State(self.job, index), self.job
        state.x = job.judge.examples[index] if self.from_best else state.threat.first_query(state.origin, job.generator)
        if self.guided:
            state.slope = torch.zeros_like(state.x)
        return state

    def step(self, state: _State, number: int) -> Tensor:
        if number and self.guided:
            slope, change = state.slope[self.tried], state.change
            surprise = state.cost_before - state.margin - (slope * change).sum((1, 2, 3))
            slope.addcmul_(change, per_image(surprise.div_(l2_norm(change).square_()).nan_to_num_(0, 0, 0), change))
        area = self.patch / 2 ** bisect_left(HALVINGS, number / self.steps * 10_000)
        query = Query(number, area, self.places[number], self.job.generator, self.region)
        if not self.guided:
            return state.threat.next_query(state.best, state.origin, None, query)[0]
        x, self.tried = state.threat.next_query(state.best, state.origin, state.slope, query)
        state.change, state.cost_before = x[self.tried] - state.best[self.tried], state.cost
        return x
