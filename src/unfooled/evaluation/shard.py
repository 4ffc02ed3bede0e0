"""Auditing one shard of images. Its result depends on nothing but the plan, the shard and its seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.plan import Plan, Surrogate
from unfooled.evaluation.report import StageRecord
from unfooled.evaluation.sampling import SelfCheckResult
from unfooled.evaluation.schedule import Schedule
from unfooled.evaluation.stage_log import StageLog
from unfooled.evaluation.state import AuditState, Stage
from unfooled.runtime.metering import Meter
from unfooled.runtime.runner import Passes
from unfooled.runtime.view import View
from unfooled.threats import Threat
from unfooled.threats.geometry import where

RESERVE = 10  # queries for each image and draw, for the step under way when a budget runs out, and for the scoring


class ShardStats(BaseModel):
    """How a shard's audit went. `self_check` is that of the largest radius."""

    stages: list[StageRecord] = []
    self_check: SelfCheckResult | None = None
    passes: Passes = Passes()
    progress: list[tuple[float, float]] = []  # of black-box attacks: queries for each image, and the images broken
    complete: bool = True
    out_of_queries: bool = False
    interrupted: bool = False
    turned_out_random: bool = False  # the examples scored differently the second time
    batch_size: int | None = None  # if the device ran out of memory


class Verdicts(NamedTuple):
    """For each image. `clean` and `robust` are shares of right answers; `robust` has a column for each radius."""

    clean: Tensor
    robust: Tensor
    clean_predictions: Tensor
    predictions: Tensor


@dataclass(frozen=True)
class ShardResult:
    verdicts: Verdicts
    examples: Tensor
    stats: ShardStats


@dataclass(frozen=True, kw_only=True)
class ShardAudit:
    """`threats` go from the largest radius to the smallest. `fast` is the optimised copy of `real`.

    Black-box attacks may make so many `queries` for each image, and if a `meter` counts, so may the whole shard.
    If `interruptible`, Ctrl-C ends the attacks as a time limit would, and what they have found is still scored.
    """

    real: View
    fast: View
    plan: Plan
    views: Mapping[Surrogate, View]
    schedule: Schedule
    stages: Sequence[Stage]
    threats: Sequence[Threat]
    interruptible: bool
    substitute: View | None
    meter: Meter | None
    queries: float

    @property
    def draws(self) -> int:
        """How often the final examples are scored."""
        return 8 * self.schedule.draws if self.plan.model.random else 1

    def run(self, images: Tensor, labels: Tensor, generator: torch.Generator, deadline: float) -> ShardResult:
        runner = self.real.runner
        stats, before, meter = ShardStats(), runner.passes, self.meter
        end = meter.count + self.queries * len(images) if meter else 0

        def start(index: Tensor | slice, threat: Threat) -> AuditState:
            judge = Judge(self.real, images[index], labels[index], threat, draws=max(self.draws // 2, 1))
            judge.offer_clean(judge.indices)
            job = Job(judge, replace(self.fast, exact=not self.plan.model.random), generator, deadline=deadline)
            if meter:  # the radii that are left share the queries that are
                share = (end - meter.count) / (len(self.threats) - self.threats.index(threat))
                job.count_queries = lambda: meter.count
                job.last_query = int(meter.count + share) - RESERVE * self.draws * len(judge.images)
            log = StageLog(judge)
            return AuditState(
                job, judge.cost.clone(), self.plan, self.views, self.schedule, log, self.queries, self.substitute
            )

        state = start(slice(None), self.threats[0])
        judge = state.judge
        clean, clean_predictions = 1 - judge.fooled, judge.predictions.clone()
        if self.plan.model.random:
            fooled, _, clean_predictions = judge.verdict(images, labels, self.draws)
            clean = 1 - fooled
        self._attack(state, stats)
        stats.progress = [((passes - before.forward) / len(images), broken) for passes, broken in state.progress]
        robust, examples = [1 - judge.fooled], judge.examples
        for threat in self.threats[1:]:
            # An image that is robust at a larger radius is so at this one. The others start from their last example.
            index, right = where((robust[-1] < 1) & (clean > 0)), torch.minimum(robust[-1], clean)
            if len(index) and not stats.turned_out_random:
                smaller = start(index, threat)
                smaller.judge.offer(smaller.judge.indices, examples[index])
                self._attack(smaller, stats)
                right[index], examples = 1 - smaller.judge.fooled, examples.index_copy(0, index, smaller.judge.examples)
            robust.append(right)
        stats.stages, stats.self_check, stats.passes = state.log.records, state.self_check, runner.passes - before
        stats.batch_size = runner.fitting_size() if runner.fitting_size() < runner.batch_size else None
        columns = clean, torch.stack(robust, 1), clean_predictions, judge.predictions
        return ShardResult(Verdicts(*(each.cpu() for each in columns)), judge.examples.cpu(), stats)

    def _attack(self, state: AuditState, stats: ShardStats) -> None:
        try:
            for stage in self.stages if state.judge.threat.eps > 0 and not stats.interrupted else ():
                if not state.job.expired:
                    with state.log.record(stage.name):
                        stage.run(state)
                stats.complete &= not state.job.out_of_time
                stats.out_of_queries |= state.job.queries_left <= 0 and not self.plan.black_box
        except KeyboardInterrupt:
            if not self.interruptible:
                raise
            stats.interrupted, stats.complete = True, False
        stats.turned_out_random |= self._rescore(state.judge, watch=not (stats.interrupted or self.plan.model.random))

    def _rescore(self, judge: Judge, *, watch: bool) -> bool:
        """Score the examples anew. If `watch`, return whether that shows randomness, as may exist near the boundary."""
        chosen = judge.fooled
        fooled, margin, _ = judge.rescore(self.draws)
        if not (watch and (probes.differ(margin, judge.cost) | (fooled != chosen)).any()):
            return False
        # Another batch size can move a value across a step, so only the very same batches prove randomness.
        second, third = (judge.verdict(judge.examples, judge.classes) for _ in range(2))
        return bool((probes.differ(margin, second.margin) | (fooled != second.fooled) | (fooled != third.fooled)).any())
