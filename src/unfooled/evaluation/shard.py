"""Auditing one shard of images. Its result depends on nothing but the plan, the shard and its seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from unfooled.attacks.goals import UNTARGETED, Goal
from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.evaluation.certificates import Smoothed, certified_radii
from unfooled.evaluation.corruptions import corruptions_for
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.plan import Plan, Surrogate
from unfooled.evaluation.radius_stages import radius_stages
from unfooled.evaluation.records import StageRecord
from unfooled.evaluation.sampling import SelfCheckResult
from unfooled.evaluation.schedule import Schedule
from unfooled.evaluation.stage_log import StageLog
from unfooled.evaluation.stages import stages_for
from unfooled.evaluation.state import AuditState, Stage
from unfooled.runtime.metering import Meter
from unfooled.runtime.runner import Passes
from unfooled.runtime.view import View
from unfooled.threats import L2, Threat
from unfooled.threats.geometry import TINY, where

RESERVE = 10  # queries for each image and draw, for the step under way when a budget runs out, and for the scoring
STRETCHES = 1.0001, 1.001, 1.01, 1.1  # of a smallest example that lies too near the boundary to fool every batch


class Shard(NamedTuple):
    """Images, their labels, the classes that the goal is about, and their threats, as `AuditSettings` orders them."""

    images: Tensor
    labels: Tensor
    classes: Tensor
    threats: Sequence[Sequence[Threat]]


class ShardStats(BaseModel):
    """How a shard's audit went. `stages` and `self_checks` are those of each threat's largest radius."""

    stages: list[StageRecord] = []
    found_by: list[str | None] = []
    self_checks: list[SelfCheckResult] = []
    passes: Passes = Passes()
    progress: list[tuple[float, float]] = []  # of black-box attacks: queries for each image, and the images broken
    complete: bool = True
    out_of_queries: bool = False
    interrupted: bool = False
    turned_out_random: bool = False  # the examples scored differently the second time
    batch_size: int | None = None  # if the device ran out of memory


class Verdicts(NamedTuple):
    """For each image. `clean`, `robust` and `corrupted` are shares of right answers.

    `robust` has a column for the whole audit, and then one for each threat. `corrupted` has one for each corruption.
    """

    clean: Tensor
    robust: Tensor
    corrupted: Tensor
    clean_predictions: Tensor
    predictions: Tensor
    clean_margins: Tensor
    margins: Tensor
    radii: Tensor
    certified_radii: Tensor


@dataclass(frozen=True)
class ShardResult:
    verdicts: Verdicts
    examples: Tensor
    stats: ShardStats


@dataclass(frozen=True, kw_only=True)
class ShardAudit:
    """What all shards share. `fast` is the optimised copy of `real`.

    Black-box attacks may make so many `queries` for each image, and if a `meter` counts, so may the whole shard.
    If `interruptible`, Ctrl-C ends the attacks as a time limit would, and what they have found is still scored.
    `smoothed` is the model, if it is to be certified too.
    """

    real: View
    fast: View
    plan: Plan
    views: Mapping[Surrogate, View]
    schedule: Schedule
    extra_stages: Sequence[Stage]
    checked_share: float
    goal: Goal
    corruptions: bool
    interruptible: bool
    substitute: View | None
    meter: Meter | None
    queries: float
    smoothed: Smoothed | None

    @property
    def draws(self) -> int:
        """How often the final examples are scored."""
        return self.schedule.scoring_draws if self.plan.model.random else 1

    def run(self, shard: Shard, generator: torch.Generator, deadline: float) -> ShardResult:
        return _Run(self, shard, generator, deadline).result()


class _Found(NamedTuple):
    """What was found in one threat at one radius, for each of the shard's images.

    `right` is scored on fresh draws, and `chosen_by` on those that chose the example. `stages` are places in a log.
    """

    right: Tensor
    chosen_by: Tensor
    examples: Tensor
    predictions: Tensor
    margins: Tensor
    radii: Tensor
    stages: Tensor

    def updated(self, index: Tensor, other: _Found) -> _Found:
        """The same, with `other` in place of the images `index`."""
        return _Found(*(whole.index_copy(0, index, part.to(whole)) for whole, part in zip(self, other, strict=True)))

    def take(self, index: Tensor) -> _Found:
        return _Found(*(each[index] for each in self))


def _off_the_boundary(judge: Judge) -> Judge:
    """A judge with slightly larger examples. Decisions have no margin by which a search could keep its distance."""
    other = judge.within(judge.threat, judge.indices)
    failed = where(~other.offer(other.indices, torch.lerp(judge.images, judge.examples, STRETCHES[0])))
    other.offer(failed, judge.examples[failed])
    return other


class _Run:
    """An image counts as robust if the model gets it right as it is, and no example of it meets the goal."""

    def __init__(self, audit: ShardAudit, shard: Shard, generator: torch.Generator, deadline: float) -> None:
        self.audit, self.shard, self.generator, self.deadline = audit, shard, generator, deadline
        self.stats, self.before = ShardStats(), audit.real.runner.passes
        self.last_query = audit.meter.count + audit.queries * len(shard.images) if audit.meter else 0
        self.threats_left = sum(map(len, shard.threats))
        self.scorer = Judge(audit.real, shard.images, shard.labels, L2(), goal=audit.goal.error)
        wrong, margins, answers = self.scorer.verdict(shard.images, shard.labels, audit.draws)
        right, radii = 1 - wrong, torch.full_like(wrong, math.inf).masked_fill_(wrong > 0.5, 0)
        self.clean = _Found(right, right, shard.images, answers, margins, radii, torch.full_like(answers, -1))

    def result(self) -> ShardResult:
        stats, clean, runner = self.stats, self.clean, self.audit.real.runner
        corrupted, members = self._corrupted(), [self._member(radii) for radii in self.shard.threats]
        worst = members[0][0] if len(members) == 1 else self._worst([found[0] for found in members])
        certified = self._certified()
        stats.found_by = [stats.stages[place].name if place >= 0 else None for place in worst.stages.tolist()]
        stats.passes = runner.passes - self.before
        stats.batch_size = runner.fitting_size() if runner.fitting_size() < runner.batch_size else None
        robust = torch.stack([worst.right, *(each.right for found in members for each in found)], 1)
        answers, margins = (clean.predictions, worst.predictions), (clean.margins, worst.margins)
        columns = clean.right, robust, corrupted, *answers, *margins, worst.radii, certified
        return ShardResult(Verdicts(*(each.cpu() for each in columns)), worst.examples.cpu(), stats)

    def _corrupted(self) -> Tensor:
        images, labels = self.shard[:2]
        kinds = corruptions_for(images.shape[1:]) if self.audit.corruptions else []
        right = images.new_empty(len(images), len(kinds))
        for column, each in enumerate(kinds):
            right[:, column] = 1 - self.scorer.verdict(each.apply(images), labels).fooled
        if kinds:
            self.stats.stages.append(StageRecord(name="corruptions", passes=right.numel(), breaks=0))
        return right

    def _certified(self) -> Tensor:
        """The radius that is proven for each image. A pass is a call of the model, so its draws are not counted."""
        images, labels, _, threats = self.shard
        if self.audit.smoothed is None or self.stats.interrupted:
            return images.new_zeros(len(images), dtype=torch.float64)
        return certified_radii(
            self.audit.smoothed, images, labels, threats[0][0], self.audit.schedule.certificate_draws
        )[0]

    def _worst(self, members: Sequence[_Found]) -> _Found:
        """Each image's worst case in a union, whose sizes are in radii."""
        largest = (radii[0].eps + TINY for radii in self.shard.threats)
        worst, *others = (each._replace(radii=each.radii / eps) for each, eps in zip(members, largest, strict=True))
        for other in others:
            tied = (other.chosen_by == worst.chosen_by) & (other.margins < worst.margins)
            index = where((other.chosen_by < worst.chosen_by) | tied)
            worst = worst.updated(index, other.take(index))._replace(radii=torch.minimum(worst.radii, other.radii))
        return worst

    def _member(self, threats: Sequence[Threat]) -> list[_Found]:
        """What is found at each radius. The first has the size of the smallest example at any."""
        clean, (_, labels, classes, _), goal = self.clean, self.shard, self.audit.goal
        # Misclassified images cost nothing and can be the starts of searches for others, but rejected ones would cost.
        attacked = self.scorer.indices
        if self.audit.plan.saves_calls:
            attacked = where(clean.right > 0)
        elif goal.abstain is not None:
            attacked = where((clean.right > 0) | (clean.predictions != goal.abstain))
        found = [self._found(threats[0], attacked, None)]
        for threat in threats[1:]:
            # An image that is robust at a larger radius is so at this one. The others start from their last example.
            last = found[-1]._replace(right=torch.minimum(found[-1].right, clean.right))
            index = where((last.right < 1) & (clean.right > 0) & (not self.stats.turned_out_random))
            found.append(last.updated(index, self._found(threat, index, last.examples).take(index)))
        found[0] = found[0]._replace(radii=torch.stack([each.radii for each in found]).amin(0))
        if goal == UNTARGETED:
            return found
        decided = where((clean.right == 0) | (goal.targeted & (classes == labels)))  # its own class is no error
        found = [each._replace(right=torch.minimum(each.right, clean.right)) for each in found]
        return [each.updated(decided, clean.take(decided)) for each in found]

    def _found(self, threat: Threat, index: Tensor, earlier: Tensor | None) -> _Found:
        """Attack the images `index`, beginning with any `earlier` examples from a larger radius."""
        self.threats_left -= 1
        if not len(index):
            return self.clean
        state = self._start(threat.select(index), index)
        judge, stats = state.judge, self.stats
        if earlier is not None:
            judge.offer(judge.indices, earlier[index])
        self._attack(state)
        if threat.radius is None and judge.draws == 1 and self.audit.plan.model.gives == "decisions":
            judge = _off_the_boundary(judge)
        chosen_by, radii = 1 - judge.fooled, judge.radii
        stats.turned_out_random |= self._rescore(judge, watch=not (stats.interrupted or self.audit.plan.model.random))
        if threat.radius is None and judge.draws == 1:
            self._stretch(judge, where(radii.isfinite() & ~judge.broken))
        radii = radii if threat.radius is None and judge.draws > 1 else judge.radii
        right = radii.isinf().to(radii) if threat.radius is None else 1 - judge.fooled
        places = torch.from_numpy(state.log.found_by).to(index)
        places = (places + len(stats.stages)).masked_fill_((places < 0) | radii.isinf(), -1)
        if earlier is None:
            self._keep_log(state)
        found = _Found(right, chosen_by, judge.examples, judge.predictions, judge.margins, radii, places)
        return self.clean.updated(index, found)

    def _start(self, threat: Threat, index: Tensor) -> AuditState:
        audit, meter, random = self.audit, self.audit.meter, self.audit.plan.model.random
        shard = self.shard.images[index], self.shard.classes[index], threat
        draws = audit.schedule.choosing_draws if random else 1
        judge = Judge(audit.real, *shard, goal=audit.goal, smallest=threat.radius is None, draws=draws)
        judge.offer_clean(judge.indices)
        job = Job(judge, replace(audit.fast, exact=not random), self.generator, deadline=self.deadline)
        if meter:  # the threats that are left share the queries that are
            share = (self.last_query - meter.count) / (self.threats_left + 1)
            job.count_queries = lambda: meter.count
            job.last_query = int(meter.count + share) - RESERVE * audit.draws * len(judge.images)
        schedule = audit.schedule.suiting(threat.with_radius(1.0) if audit.plan.bisects else threat)
        schedule, margins = schedule.brief() if audit.plan.brief else schedule, judge.margins.clone()
        return AuditState(
            job, margins, audit.plan, audit.views, schedule, StageLog(judge), audit.queries, audit.substitute
        )

    def _attack(self, state: AuditState) -> None:
        audit, stats, threat = self.audit, self.stats, state.judge.threat
        given = audit.extra_stages, audit.checked_share
        stages = radius_stages(audit.plan, threat, *given) if threat.radius is None else stages_for(audit.plan, *given)
        try:
            for stage in stages if threat.radius != 0 and not stats.interrupted else ():
                if not state.job.expired:
                    with state.log.record(stage.name):
                        stage.run(state)
                stats.complete &= not state.job.out_of_time
                stats.out_of_queries |= state.job.queries_left <= 0 and not audit.plan.black_box
        except KeyboardInterrupt:
            if not audit.interruptible:
                raise
            stats.interrupted, stats.complete = True, False

    def _keep_log(self, state: AuditState) -> None:
        stats, union = self.stats, len(self.shard.threats) > 1
        prefix = f"{state.judge.threat}: " if union else ""
        stats.stages += [each.model_copy(update={"name": prefix + each.name}) for each in state.log.records]
        stats.self_checks += [state.self_check] if state.self_check else []
        if not union and self.audit.goal == UNTARGETED:
            stats.progress = [((at - self.before.forward) / len(self.shard.images), n) for at, n in state.progress]

    def _rescore(self, judge: Judge, *, watch: bool) -> bool:
        """Score the examples anew. If `watch`, return whether that shows randomness, as may exist near the boundary."""
        chosen, margins = judge.fooled, judge.margins
        fooled, margin, _ = judge.rescore(self.audit.draws)
        if not (watch and (probes.differ(margin, margins) | (fooled != chosen)).any()):
            return False
        # Another batch size can move a value across a step, so only the very same batches prove randomness.
        second, third = (judge.verdict(judge.examples, judge.classes) for _ in range(2))
        return bool((probes.differ(margin, second.margin) | (fooled != second.fooled) | (fooled != third.fooled)).any())

    def _stretch(self, judge: Judge, index: Tensor) -> None:
        """Move the smallest examples of the images `index`, which failed in their last batch, a little further out."""
        for factor in STRETCHES:
            index = index[~judge.broken[index]]
            judge.offer(index, torch.lerp(judge.images[index], judge.examples[index], factor))
