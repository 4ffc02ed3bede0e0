"""An audit's work: get a plan, then attack the images shard by shard, each process taking one in turn."""

import time
from collections.abc import Callable
from functools import partial

import torch

from unfooled.evaluation.certificates import fastest_smoothed
from unfooled.evaluation.diagnostics.diagnosis import diagnose
from unfooled.evaluation.diagnostics.plan import Plan
from unfooled.evaluation.diagnostics.views import ViewBuilder
from unfooled.evaluation.records import StageRecord
from unfooled.evaluation.sampling import sampled_share
from unfooled.evaluation.settings import AuditSettings
from unfooled.evaluation.shard import Shard, ShardAudit, ShardResult, ShardStats, Verdicts
from unfooled.evaluation.store import Store
from unfooled.evaluation.subject import Subject
from unfooled.evaluation.substitute import Substitute
from unfooled.runtime.modes import is_training
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.progress import bar
from unfooled.runtime.runner import Passes
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import DiskTensor, Pixels
from unfooled.runtime.view import View


class AuditRunner:
    """`verdicts` and `examples` hold the results of the first `done` images, and `stats` those of their shards.

    With a store, only the main process has the examples.
    """

    plan: Plan
    draws: int
    shared_queries: int  # that were made before the first shard
    verdicts: Verdicts

    def __init__(self, subject: Subject, settings: AuditSettings, group: ProcessGroup, store: Store | None) -> None:
        self.subject, self.settings, self.group, self.store = subject, settings, group, store
        self.done, self.stats, self._first_passes = 0, list[ShardStats](), subject.real.runner.passes
        images, sample = subject.images, subject.sample
        self.threats = [[each.for_images(len(subject), sample) for each in radii] for radii in settings.threats]
        self.probed_threat = settings.probed_threat(sample)
        unlimited = settings.time_limit is None and settings.queries is None
        certifiable = unlimited and settings.threat.l2_factor(sample.shape[1:]) and not is_training(subject.model)
        self.smoothed = fastest_smoothed(subject.fast, subject.real) if certifiable else None
        self.examples: Pixels | None = None
        if store is None and not isinstance(images, DiskTensor):
            self.examples = torch.empty(images.shape, dtype=sample.dtype)
        elif store is None or group.is_main:
            self.examples = DiskTensor.empty(store.path if store else getattr(images, "folder", None), sample)

    def run(self, progress: bool) -> None:
        with bar("Auditing", len(self.subject), progress) as update:
            if not self._attempt(update, random=self.store is not None and self.store.run.random):
                if self.store:
                    self.store.start_over_as_random()
                self._attempt(update, random=True)

    def _get_plan(self, random: bool) -> Plan:
        if self.store and (plan := self.store.load_plan()):
            return plan
        plan = diagnose(self.subject, self.probed_threat, self.settings.schedule, self.settings.seed, random)
        if self.store:
            self.store.save_plan(plan)
        return plan

    def _prepare(self, random: bool) -> ShardAudit:
        """Only the main process diagnoses. Every process then builds its views from the plan alone."""
        subject, schedule = self.subject, self.settings.schedule
        self.plan = plan = self.group.on_main(partial(self._get_plan, random))
        schedule = schedule.for_costly_model() if plan.saves_calls else schedule
        real, fast = subject.described_by(plan.model)
        meter, substitute = subject.meter, self._substitute(real) if plan.black_box else None
        asked = meter.count if meter else 0
        before, images = real.runner.passes, subject.read(torch.tensor(plan.images))[0]
        builder = ViewBuilder(subject, plan.model, images, self.probed_threat, schedule.draws)
        views = {each: builder.for_attacks(each) for each in (*plan.views, *plan.spares)}
        passes = self._first_passes + plan.passes + (real.runner.passes - before)
        record = StageRecord(name="diagnosis", passes=passes.total, breaks=0)
        self.done, self.stats = 0, [ShardStats(stages=[record], passes=passes)]
        if substitute:
            record = StageRecord(name="queries to train a substitute", passes=substitute.queries, breaks=0)
            self.stats.append(ShardStats(stages=[record], passes=Passes(forward=substitute.queries)))
        self.shared_queries = plan.queries + meter.count - asked if meter else passes.forward
        self.shared_queries += substitute.queries if substitute else 0
        budget = meter.most if meter else max(schedule.queries * len(subject), 2 * self.shared_queries)
        return ShardAudit(
            real=real,
            fast=fast,
            plan=plan,
            views=views,
            schedule=schedule,
            extra_stages=self.settings.extra_stages,
            checked_share=sampled_share(len(subject), schedule.resolution),
            goal=subject.goal,
            corruptions=self.settings.corruptions,
            interruptible=self.store is not None and self.group.size == 1,
            substitute=substitute.view(subject, images) if substitute else None,
            meter=meter,
            smoothed=self.smoothed,
            queries=(budget - self.shared_queries) / len(subject),
        )

    def _substitute(self, real: View) -> Substitute:
        """The main process trains it once, for all the shards."""

        def get() -> Substitute:
            if self.store and (stored := self.store.load_substitute()):
                return stored
            trained = Substitute.trained(self.subject, real, self.settings)
            if self.store and time.monotonic() < self.settings.deadline:
                self.store.save_substitute(trained)
            return trained

        return self.group.on_main(get)

    def _attempt(self, update: Callable[..., None], *, random: bool) -> bool:
        """Go through all the shards. Return False as soon as one shows the model to be random after all."""
        auditor, group = self._prepare(random), self.group
        self.draws, numbers = auditor.draws, range(-(-len(self.subject) // self.subject.shard_size))
        for start in numbers[:: group.size]:
            turn = numbers[start : start + group.size]
            results = {number: stored for number in turn if (stored := self._stored(number))}
            wanted = [number for number in turn if number not in results]
            fresh = group.gather({n: self._audit_shard(auditor, n) for n in wanted[group.rank :: group.size]})
            results |= {number: result for each in fresh for number, result in each.items()}
            if any(result.stats.turned_out_random for result in results.values()):
                return False
            for number in turn:
                if self.store and number in wanted and results[number].stats.complete:
                    self.store.save_shard(number, results[number])
                self._add(results.pop(number))
            del fresh  # so that the next shard does not run with this one's examples still in memory
            update(completed=self.done)
        return True

    def _stored(self, number: int) -> ShardResult | None:
        if not (self.store and (result := self.store.load_shard(number))):
            return None
        right = result.verdicts.robust[:, 0] if self.settings.scores_examples(self.subject.goal) else None
        stored = result.examples, result.verdicts.predictions, right, self.draws, number * self.subject.shard_size
        if not self.group.on_main(partial(self.subject.confirms, *stored)):
            raise self.store.refusal("model")
        return result

    def _audit_shard(self, auditor: ShardAudit, number: int) -> ShardResult:
        subject, seed = self.subject, self.settings.seed
        x, y = subject.read(rows := slice(number * subject.shard_size, (number + 1) * subject.shard_size))
        threats = [[each.select(rows) for each in radii] for radii in self.threats]
        shard = Shard(x, y, subject.goal_classes[rows].to(y), threats)
        # Each shard gets its share of the time that is left, so that a limit leaves no image untouched.
        now, share = time.monotonic(), min(1, self.group.size * len(x) / (len(subject) - self.done))
        generator = torch.Generator(subject.device).manual_seed(derive_seed("attack", seed, number))
        with seeded(derive_seed("model", seed, number), subject.device):
            return auditor.run(shard, generator, now + (self.settings.deadline - now) * share)

    def _add(self, result: ShardResult) -> None:
        rows = slice(self.done, self.done + len(result.examples))
        if not self.done:
            self.verdicts = Verdicts(*(each.new_empty(len(self.subject), *each.shape[1:]) for each in result.verdicts))
        for whole, part in zip(self.verdicts, result.verdicts, strict=True):
            whole[rows] = part
        if self.examples is not None:
            self.examples[rows] = result.examples
        self.stats.append(result.stats)
        self.done = rows.stop
        if result.stats.interrupted:
            raise KeyboardInterrupt
