"""The loop of the iterative attacks. It keeps each image's best point, masks finished images and calls the judge."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.runtime.view import Loss
from unfooled.threats.geometry import where, where_images


class AttackState:
    """Tensors with one row for each search under way. Several rows may belong to one image.

    An algorithm declares further tensors in a subclass. Image-sized ones may be shared between names, so none is ever
    changed in place.
    """

    scores: Tensor  # at `x`, as are the next two
    gradient: Tensor
    margin: Tensor
    first_margin: Tensor
    improved: Tensor  # whether `x` has just become `best`

    def __init__(self, job: Job, index: Tensor, x: Tensor | None = None) -> None:
        """The rows are for the job's images `index`, and begin at `x` or at the clean images."""
        self.index, self.threat = index, job.judge.threat.select(index)
        self.origin, self.classes = job.judge.images.index_select(0, index), job.judge.classes[index]
        self.x = self.best = self.origin if x is None else x
        self.cost = self.origin.new_full(index.shape, math.inf)  # of `best`
        self.position = torch.arange(len(index), device=index.device)  # among the rows that the search began with
        self.active = torch.ones_like(index, dtype=torch.bool)

    def __len__(self) -> int:
        return self.index.shape[0]

    def take(self, rows: Tensor) -> Self:
        """The state of some `rows`."""
        taken = copy.copy(self)
        vars(taken).update({name: t.index_select(0, rows) for name, t in vars(self).items() if isinstance(t, Tensor)})
        taken.threat = self.threat.select(rows)
        return taken


State = TypeVar("State", bound=AttackState)


class Algorithm(ABC, Generic[State]):
    """What makes one attack differ from another: its start, its loss, its step, and when an image is finished."""

    early_stop = False  # finish an image at its first adversarial example
    needs_gradient = True

    def __init__(self, job: Job, steps: int) -> None:
        self.job, self.steps = job, steps

    @abstractmethod
    def init(self, index: Tensor) -> State:
        """The state of the images `index`, at their starting points."""

    @abstractmethod
    def step(self, state: State, number: int) -> Tensor:
        """The next points."""

    def loss(self, state: State) -> tuple[Loss, *tuple[Tensor, ...]]:
        """The function to raise, and its per-image arguments."""
        return self.job.judge.goal.loss(losses.margin_loss), state.classes

    def evaluate(self, state: State, number: int) -> None:
        """Set `scores`, `margin` and, unless no step will follow, `gradient`."""
        if self.needs_gradient and number < self.steps:
            state.scores, gradient = self.job.view.gradient(state.x, *self.loss(state))
            state.gradient = gradient.nan_to_num(0, 0, 0)
        else:
            state.scores = self.job.view.scores(state.x)
        state.margin = self.job.margin(state.scores, state.classes).to(state.x.dtype)

    def cost(self, state: State) -> Tensor:
        """What the best point has least of."""
        return state.margin

    def finished(self, state: State, number: int) -> Tensor | None:
        """Which rows have no use for more steps."""
        return None


class Found(NamedTuple):
    """What a search ends with, for each of its rows in their first order."""

    images: Tensor  # their indices
    best: Tensor
    cost: Tensor
    first_margin: Tensor
    last_margin: Tensor


def search(algorithm: Algorithm[State], index: Tensor) -> Found:
    """Run `algorithm` on the images `index`, which may repeat, and offer each image's best point to the judge."""
    job = algorithm.job
    if not len(index):
        return Found(index, job.judge.images[index], *job.judge.cost[index].expand(3, -1))
    state = algorithm.init(index)
    found = Found(index, torch.empty_like(state.x), *state.cost.new_empty(3, len(state)))
    repeats = len(state) > 1 and bool((index[1:] <= index[:-1]).any())
    for number in range(algorithm.steps + 1):
        algorithm.evaluate(state, number)
        if number == 0:
            state.first_margin = state.margin
        _keep_best(state, algorithm.cost(state))
        if number == algorithm.steps or job.expired:
            break
        if (finished := algorithm.finished(state, number)) is not None:
            state.active = state.active & ~finished
        if algorithm.early_stop:
            state.active = state.active & ~_broken(job, state, repeats)
        if (finished is not None or algorithm.early_stop) and not state.active.all():
            _store(found, state, where(~state.active))
            if not len(state := state.take(where(state.active))):
                break
        state.x = algorithm.step(state, number)
    _store(found, state, slice(None))
    best = lowest(index, found.cost) if repeats else slice(None)
    job.judge.offer(index[best], found.best[best])
    return found


def _keep_best(state: AttackState, cost: Tensor) -> None:
    """Until a row has a finite cost, its best point is its latest."""
    state.improved = cost < state.cost
    state.best = where_images(state.improved | state.cost.isposinf(), state.x, state.best)
    state.cost = torch.minimum(cost, state.cost)


def _store(found: Found, state: AttackState, rows: Tensor | slice) -> None:
    for whole, part in zip(found[1:], (state.best, state.cost, state.first_margin, state.margin), strict=True):
        whole.index_copy_(0, state.position[rows], part[rows])


def _broken(job: Job, state: AttackState, repeats: bool) -> Tensor:
    """The rows whose image is broken. An exact view is believed until the search ends; another is checked now."""
    claimed = state.margin < 0
    if (job.view.exact and not repeats) or not claimed.any():
        return claimed
    if job.view.exact:
        return torch.isin(state.index, state.index[claimed])
    rows = where(claimed)
    rows = rows[lowest(state.index[rows], state.margin[rows])]
    job.judge.offer(state.index[rows], state.x[rows])
    return job.judge.broken[state.index]


def lowest(index: Tensor, values: Tensor) -> Tensor:
    """The position of each image's lowest value."""
    order = values.argsort(stable=True)
    order = order[index[order].argsort(stable=True)]
    return order[torch.diff(index[order], prepend=index.new_full((1,), -1)) != 0]
