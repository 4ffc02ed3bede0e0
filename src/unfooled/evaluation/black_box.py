"""The audit's attacks on a model whose gradients are missing or misleading.

A shard's images share one budget of queries. What broken images leave goes to those that are nearest to breaking.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from unfooled.attacks.boundary import misclassified_starts
from unfooled.attacks.differences import cells_of, search_by_differences
from unfooled.attacks.engine import search
from unfooled.attacks.hop_skip_jump import GuidedHopSkipJump, GuidedWalk
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import fools
from unfooled.attacks.rays import RaySearch
from unfooled.attacks.square import search_by_scores
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.stage_log import broken_count
from unfooled.evaluation.state import AuditState, Stage
from unfooled.runtime.view import View
from unfooled.threats.geometry import where

SQUARES, LAST_SQUARES, RAYS = 0.2, 0.1, 0.08  # shares of the budget
WALKS = 0.4  # the share that finite differences leave in L2 and L1, where they often end in a local optimum
STALLED = 0.1  # a pass of them that takes off less than this share of an image's margin is its last
MOST_CELLS = 4096
CLASSES = 4  # in which a search by decisions starts
FIRST_QUERIES = 600  # that each start gets, if the budget allows


class BlackBoxAttacks(Stage):
    """Transfer from the substitute model, and then searches by the model's scores or by its decisions."""

    name = "black-box attacks"

    def run(self, state: AuditState) -> None:
        if len(state.judge.survivors) and not state.job.expired:
            _Searches(state).run()


class LateBlackBoxAttacks(BlackBoxAttacks):
    """The same with no substitute, if it was the self-check that showed the gradients to mislead."""

    def run(self, state: AuditState) -> None:
        if state.self_check and state.self_check.gradients_mislead:
            super().run(state)


def with_budget(state: AuditState) -> Job:
    """The state's job, which ends after the black-box attacks' queries unless the caller has set a budget."""
    if state.job.count_queries:
        return state.job
    runner = state.job.view.runner
    last = runner.passes.forward + int(state.queries * len(state.judge.images))
    return replace(state.job, count_queries=lambda: runner.passes.forward, last_query=last)


class _Searches:
    def __init__(self, state: AuditState) -> None:
        self.state, self.judge, self.job = state, state.judge, with_budget(state)
        self.budget = self.job.queries_left

    @contextmanager
    def _record(self, name: str) -> Iterator[None]:
        with self.state.log.record(name):
            yield
        self._note_progress()

    def _note_progress(self) -> None:
        self.state.progress.append((self.judge.real.runner.passes.forward, broken_count(self.judge)))

    def _may_go_on(self) -> bool:
        return len(self.judge.survivors) > 0 and not self.job.expired

    def _each_may_spend(self, share: float) -> int:
        """The queries for each survivor, out of this share of the whole budget."""
        return int(min(share * self.budget, self.job.queries_left) / max(len(self.judge.survivors), 1))

    def run(self) -> None:
        state, judge = self.state, self.judge
        if state.substitute:
            Scheduler(
                replace(self.job, view=state.substitute, slack=None), state.schedule, state.log, " on a substitute"
            ).run()
        self._note_progress()
        if judge.threat.whole_numbers:  # which pixels to change is no matter of slopes or of distances
            self._squares(0.6)
            self._squares(0.4, from_best=True)
        elif state.plan.model.gives != "decisions":
            self._by_scores()
        elif judge.draws == 1:
            self._by_decisions()

    def _squares(self, share: float, *, from_best: bool = False) -> None:
        if queries := self._each_may_spend(share):
            with self._record("search by scores" + " from the best point" * from_best):
                search_by_scores(self.job, self.judge.survivors, queries, from_best=from_best)

    def _by_scores(self) -> None:
        if self.judge.draws > 1:  # a random model's noise drowns the effect of one cell
            self._squares(0.5)
            return
        separable = self.judge.threat.separable
        self._squares(SQUARES if separable else SQUARES / 2)
        self._differences(leave=0 if separable else WALKS)
        self._squares(LAST_SQUARES if separable else LAST_SQUARES / 5, from_best=True)
        self._walk()

    def _differences(self, leave: float) -> None:
        """Make passes over the closest survivors that still gain by them. `leave` is a further share of the budget."""
        judge, most = self.judge, min(MOST_CELLS, self._each_may_spend(1))
        cost, stalled = 1.05 * cells_of(judge.images, most)[1] + 100, judge.broken.clone()
        while (spare := self.job.queries_left - (LAST_SQUARES + leave) * self.budget) > cost and not self.job.expired:
            gained, before, index = self.state.clean_margins - judge.cost, judge.cost.clone(), where(~stalled)
            order = (before / gained.clamp_min(1e-12))[index].argsort(stable=True)
            if not len(index := index[order[: math.ceil(spare / cost / 2)]]):
                return
            with self._record("finite differences"):
                search_by_differences(self.job, index, most)
            stalled[index] = (judge.broken | (judge.cost > (1 - STALLED) * before))[index]

    def _by_decisions(self) -> None:
        if self.judge.threat.separable and (queries := self._each_may_spend(RAYS)):
            with self._record("RayS"):
                search(RaySearch(self.job, queries), self.judge.survivors)
        self._walk()

    def _walk(self) -> None:
        if self._each_may_spend(1) > 100 and self._may_go_on():
            with self._record("HopSkipJump"):
                self._walk_from_several_classes()

    def _walk_from_several_classes(self) -> None:
        """Begin them all at once, and go on with ever fewer of the walks: those that have come nearest."""
        classes = min(max(self._each_may_spend(0.25) // FIRST_QUERIES, 1), CLASSES)
        index, x, normal = _starts(self.job, self.state.substitute, classes)
        walk = GuidedWalk(self.job, index, x, GuidedHopSkipJump.spread, normal)
        spent, paused = walk.settle(walk.overhead), [each[:0] for each in walk.rows]
        while self._may_go_on():
            rows = [torch.cat(parts) for parts in zip(walk.rows, paused, strict=True)]
            order = self._nearest_first(*rows[:2])
            count = max(8, int(self.job.queries_left / (1.5 * spent))) if spent > FIRST_QUERIES else len(order)
            walk.rows, paused = ([each[part] for each in rows] for part in (order[:count], order[count:]))
            if not len(order):
                return
            if not (queries := walk.advance(self.job.queries_left / len(walk.index))):
                return
            spent += queries
            self._note_progress()

    def _nearest_first(self, index: Tensor, x: Tensor) -> Tensor:
        """The order of the walks whose images survive. One that lags behind another of its image is put back."""
        threat = self.judge.threat.select(index)
        distances = threat.measure(x - self.judge.images[index]) / threat.radii
        nearest = torch.full_like(self.judge.cost, math.inf).scatter_reduce_(0, index, distances, "amin")
        order = (distances * (distances / nearest[index]) ** 2).argsort(stable=True)
        return order[~self.judge.broken[index[order]]]


def _starts(job: Job, substitute: View | None, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points that fool the model, for each survivor in several classes; their images; and guesses at their normals.

    The substitute's gradient toward each of its likeliest wrong classes is followed until the model is fooled. The
    nearest misclassified image is one more start.
    """
    judge = job.judge
    found = [(index, x, x - judge.images[index]) for index, x in [misclassified_starts(job, judge.survivors)]]
    index = judge.survivors
    origin, labels = judge.images[index], judge.classes[index]
    if substitute is None:
        return found[0]
    for targets in judge.goal.candidates(substitute.scores(origin), labels, classes)[0].T:
        x, rows = origin.clone(), torch.arange(len(index), device=index.device)
        normal = torch.zeros_like(x)
        for radii in 2, 4, 8, 16, 32:
            if len(rows):
                _, gradient = substitute.gradient(x[rows], judge.goal.toward, labels[rows], targets[rows])
                normal[rows] += gradient.nan_to_num(0, 0, 0)
                threat = judge.threat.select(index[rows])
                x[rows] = threat.step(origin[rows], normal[rows], radii * threat.radii).clamp_(0, 1)
                rows = rows[~fools(job, x[rows], labels[rows])]
        fooled = where(torch.ones_like(index, dtype=torch.bool).index_fill_(0, rows, False))
        found.append((index[fooled], x[fooled], normal[fooled]))
    index, x, normal = map(torch.cat, zip(*found, strict=True))
    return index, x, normal
