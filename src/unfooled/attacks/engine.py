"""The loop of the iterative attacks. It keeps each image's best point, masks finished images and calls the judge."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.runner import Passes
from unfooled.runtime.view import Loss
from unfooled.threats.geometry import where, where_images

CALLS_PER_WAIT = 6  # the least calls of the model between two compactions, each of which waits for the device
GRAPHS: dict[str, Callable[[nn.Module], CudaGraph]] = {"cuda": CudaGraph}  # by the type of device
WORTH_RECORDING = 20  # steps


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

    def tensors(self) -> dict[str, Tensor]:
        """All the state's tensors, by name."""
        return {name: value for name, value in sorted(vars(self).items()) if isinstance(value, Tensor)}

    def take(self, rows: Tensor) -> Self:
        """The state of some `rows`."""
        taken = copy.copy(self)
        vars(taken).update({name: t.index_select(0, rows) for name, t in self.tensors().items()})
        taken.threat = self.threat.select(rows)
        return taken


class Algorithm[State: AttackState](ABC):
    """What makes one attack differ from another: its start, its loss, its step, and when an image is finished."""

    early_stop = False  # finish an image at its first adversarial example
    finishes = False  # `finished` may end an image too
    needs_gradient = True

    def __init__(self, job: Job, steps: int) -> None:
        self.job, self.steps = job, steps
        self.waits = not job.view.exact  # each step waits for the device anyway, so compacting costs nothing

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
            return self.differentiate(state)
        state.scores = self.job.view.scores(state.x)
        state.margin = self.job.margin(state.scores, state.classes).to(state.x.dtype)

    def differentiate(self, state: State) -> None:
        """Set `scores`, `margin` and `gradient`."""
        state.scores, gradient = self.job.view.gradient(state.x, *self.loss(state))
        state.gradient = state.threat.masked(gradient.nan_to_num(0, 0, 0))
        state.margin = self.job.margin(state.scores, state.classes).to(state.x.dtype)

    def cost(self, state: State) -> Tensor:
        """What the best point has least of."""
        return state.margin

    def succeeded(self, state: State) -> Tensor:
        """Which rows are at an adversarial example within the threat, by the view's scores."""
        return state.margin < 0

    def finished(self, state: State, number: int) -> Tensor | None:
        """Which rows have no use for more steps. It is asked only if the algorithm `finishes`."""
        return None

    def is_uniform(self, number: int) -> bool:
        """Whether this step runs the same operations, with the same constants, as every other for which this holds."""
        return False


class Found(NamedTuple):
    """What a search ends with, for each of its rows in their first order."""

    images: Tensor  # their indices
    best: Tensor
    cost: Tensor


def search[State: AttackState](algorithm: Algorithm[State], index: Tensor, *, repeats: bool = False) -> Found:
    """Run `algorithm` on the images `index`, and offer each image's best point to the judge.

    If `repeats`, an image may have several rows. No step waits for the device. Finished rows are masked, and are
    dropped only after `CALLS_PER_WAIT` calls of the model, which is at once if a step takes many batches.
    """
    job, runner = algorithm.job, algorithm.job.view.runner
    if not len(index):
        return Found(index, job.judge.images[index], job.judge.cost[index])
    state, waited, iterate = algorithm.init(index), runner.calls, _Iteration(algorithm, repeats)
    found = Found(index, torch.empty_like(state.x), torch.empty_like(state.cost))
    iterate.observe(state, 0)
    for number in range(algorithm.steps):
        due = runner.calls - waited >= CALLS_PER_WAIT or algorithm.waits
        if due and (algorithm.early_stop or algorithm.finishes):
            rows, waited = where(state.active), runner.calls
            # On a GPU a smaller batch saves little, and needs new plans and graphs, until it is half the size.
            if len(rows) <= (len(state) // 2 if runner.pads else len(state) - 1):
                _store(found, state)
                state = state.take(rows)
        if job.expired or not len(state):
            break
        iterate(state, number)
    _store(found, state)
    best = lowest(index, found.cost) if repeats else slice(None)
    job.judge.offer(index[best], found.best[best])
    return found


def _store(found: Found, state: AttackState) -> None:
    found.best.index_copy_(0, state.position, state.best)
    found.cost.index_copy_(0, state.position, state.cost)


class _Iteration[State: AttackState]:
    """One step, with the model's passes at the new points. On a GPU, uniform steps are replayed as a CUDA graph."""

    def __init__(self, algorithm: Algorithm[State], repeats: bool) -> None:
        self.algorithm, self.job, self.repeats, view = algorithm, algorithm.job, repeats, algorithm.job.view
        self.graph, kind = None, GRAPHS.get(self.job.judge.images.device.type)
        if kind and view.exact and isinstance(view.model, nn.Module) and algorithm.steps >= WORTH_RECORDING:
            self.graph = kind(view.model)
        self.spent: dict[int, tuple[Passes, int]] = {}  # by one step, for each number of rows

    def __call__(self, state: State, number: int) -> None:
        if not (self.graph and number + 1 < self.algorithm.steps and self.algorithm.is_uniform(number)):
            return self._advance(state, number)
        given, runner = state.tensors(), self.job.view.runner

        def function(*tensors: Tensor) -> dict[str, Tensor]:
            vars(twin := copy.copy(state)).update(zip(given, tensors, strict=True))
            self._advance(twin, number)
            return {name: each.clone() for name, each in twin.tensors().items()}  # no result may be an input too

        passes, calls = runner.passes, runner.calls
        vars(state).update(self.graph(function, *given.values()))
        spent = self.spent.setdefault(len(state), (runner.passes - passes, runner.calls - calls))
        runner.passes, runner.calls = passes + spent[0], calls + spent[1]  # a replay counts nothing by itself

    def _advance(self, state: State, number: int) -> None:
        state.x = self.algorithm.step(state, number)
        self.observe(state, number + 1)

    def observe(self, state: State, number: int) -> None:
        """Run the model, keep the best points, and mask what is finished. With no finite cost, the latest is best."""
        algorithm, active = self.algorithm, state.active
        state.x = state.threat.confined(state.x, state.origin)
        algorithm.evaluate(state, number)
        if number == 0:
            state.first_margin = state.margin
        cost = algorithm.cost(state)
        state.improved = (cost < state.cost).logical_and_(active)
        state.best = where_images(state.cost.isposinf().logical_and_(active) | state.improved, state.x, state.best)
        state.cost = torch.where(state.improved, cost, state.cost)
        if number < algorithm.steps:
            if algorithm.early_stop:
                state.active = active & ~self._broken(state)
            if algorithm.finishes and (finished := algorithm.finished(state, number)) is not None:
                state.active = state.active & ~finished

    def _broken(self, state: State) -> Tensor:
        """The rows whose image is broken. An exact view is believed until the search ends; another is checked now."""
        judge, claimed = self.job.judge, self.algorithm.succeeded(state)
        if self.job.view.exact:
            if not self.repeats:
                return claimed
            return torch.zeros_like(judge.cost).index_add_(0, state.index, claimed.to(judge.cost))[state.index] > 0
        if len(rows := where(claimed & state.active)):
            rows = rows[lowest(state.index[rows], state.margin[rows])] if self.repeats else rows
            judge.offer(state.index[rows], state.x[rows])
        return judge.broken[state.index]


def lowest(index: Tensor, values: Tensor) -> Tensor:
    """The position of each image's lowest value."""
    order = values.argsort(stable=True)
    order = order[index[order].argsort(stable=True)]
    return order[torch.diff(index[order], prepend=index.new_full((1,), -1)) != 0]
