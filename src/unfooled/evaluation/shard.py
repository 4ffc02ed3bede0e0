"""Auditing one block of images. Its result depends on nothing but the plan, the block and its seed."""

from dataclasses import dataclass, replace

import torch
from pydantic import BaseModel
from torch import Tensor

from unfooled.attacks.engine import Job, where
from unfooled.attacks.judge import Judge
from unfooled.evaluation import black_box
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.diagnosis import OWN, Plan
from unfooled.evaluation.report import Stage
from unfooled.evaluation.schedule import Effort
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.self_check import SelfCheck, SelfCheckResult
from unfooled.evaluation.stage_log import StageLog
from unfooled.runtime.view import View
from unfooled.threats import Threat


class Notes(BaseModel):
    stages: list[Stage] = []
    self_checks: list[SelfCheckResult] = []  # at the largest radius, one for each block
    complete: bool = True
    interrupted: bool = False
    turned_out_random: bool = False  # the examples scored differently the second time
    batch_size: int | None = None  # if the device ran out of memory
    forward: int = 0
    backward: int = 0


@dataclass
class Outcome:
    """`tensors` has `clean`, `clean_predictions`, `predictions`, `examples`, and `robust`, with a column per radius."""

    tensors: dict[str, Tensor]
    notes: Notes


@dataclass(frozen=True)
class BlockAudit:
    """`threats` go from the largest radius to the smallest. `fast` is the tuned copy of `real`.

    If `interruptible`, Ctrl-C ends the attacks as a time limit would, and what they have found is still scored.
    """

    real: View
    fast: View
    plan: Plan
    effort: Effort
    threats: list[Threat]
    checked_share: float  # of the survivors, in each sample of the self-check
    interruptible: bool = False

    @property
    def draws(self) -> int:
        """How often the final examples are scored."""
        return 8 * self.effort.draws if self.plan.random else 1

    def run(self, images: Tensor, labels: Tensor, generator: torch.Generator, deadline: float) -> Outcome:
        notes, before = Notes(), replace(self.real.passes)
        judge = self._judge(images, labels, self.threats[0])
        log = StageLog(judge)
        judge.offer_clean(judge.everyone)
        clean, clean_margins, clean_predictions = 1 - judge.fooled, judge.cost.clone(), judge.predictions.clone()
        if self.plan.random:
            fooled, _, clean_predictions = judge.verdict(images, labels, self.draws)
            clean = 1 - fooled
        self._attack(judge, log, notes, clean_margins, generator, deadline)
        robust, examples = [1 - judge.fooled], judge.examples
        for threat in self.threats[1:]:
            # An image that stood a larger radius stands this one too. The others start from their last example.
            index, right = where((robust[-1] < 1) & (clean > 0)), torch.minimum(robust[-1], clean)
            if len(index) and not notes.turned_out_random:
                smaller = self._judge(images[index], labels[index], threat)
                smaller.offer_clean(smaller.everyone)
                smaller.offer(smaller.everyone, examples[index])
                self._attack(smaller, StageLog(smaller), notes, clean_margins[index], generator, deadline)
                right[index], examples = 1 - smaller.fooled, examples.index_copy(0, index, smaller.examples)
            robust.append(right)
        notes.stages = log.stages
        notes.batch_size = self.real.fitting_size if self.real.fitting_size < self.real.batch_size else None
        notes.forward, notes.backward = (
            self.real.passes.forward - before.forward,
            self.real.passes.backward - before.backward,
        )
        tensors = {
            "clean": clean,
            "clean_predictions": clean_predictions,
            "predictions": judge.predictions,
            "examples": judge.examples,
            "robust": torch.stack(robust, 1),
        }
        return Outcome({name: tensor.cpu() for name, tensor in tensors.items()}, notes)

    def _judge(self, images: Tensor, labels: Tensor, threat: Threat) -> Judge:
        return Judge(self.real, images, labels, threat, draws=max(self.draws // 2, 1))

    def _attack(
        self,
        judge: Judge,
        log: StageLog,
        notes: Notes,
        clean_margins: Tensor,
        generator: torch.Generator,
        deadline: float,
    ) -> None:
        job = Job(judge, self.fast.showing(self.fast.model, exact=not self.plan.random), generator, deadline=deadline)
        try:
            if judge.threat.eps > 0 and not notes.interrupted:
                result = self._search(job, log, clean_margins)
                notes.self_checks += [result] if result and judge.threat == self.threats[0] else []
                notes.complete &= not job.expired()
        except KeyboardInterrupt:
            if not self.interruptible:
                raise
            notes.interrupted, notes.complete = True, False
        notes.turned_out_random |= not self._score_again(judge, check=not notes.interrupted)

    def _search(self, job: Job, log: StageLog, clean_margins: Tensor) -> SelfCheckResult | None:
        """Run the whole schedule. There is no self-check where no view has a gradient, or the plan is brief."""
        plan, result = self.plan, None

        def schedulers_for(views: dict[str, View]) -> list[Scheduler]:
            suffixes = {name: "" if name == OWN else f", through {name}" for name in views}
            return [Scheduler(replace(job, view=views[name]), self.effort, log, suffixes[name]) for name in views]

        schedulers = schedulers_for(plan.views)
        for number, scheduler in enumerate(schedulers):
            if not (job.judge.broken.all() or job.expired()):
                scheduler.run(backup=number > 0 and plan.random)
        if plan.brief:
            return None
        if plan.black_box and not job.expired():
            black_box.fall_back(job, self.effort, log, decisions_only=plan.decisions_only)
        black_box.polish(job, log, clean_margins)
        if schedulers:
            full = 1 if plan.random else len(schedulers)  # a random model's views are costly
            spares = [*schedulers[full:], *schedulers_for(plan.spares)]
            altered = any(each.name == "same-boundary" and each.passed for each in plan.checks)
            check = SelfCheck(
                job, self.effort, log, schedulers[:full], spares, clean_margins, self.checked_share, altered
            )
            result = check.run()
            if result.gradients_mislead and not (plan.black_box or job.expired()):
                black_box.fall_back(job, self.effort, log, decisions_only=plan.decisions_only)
        return result

    def _score_again(self, judge: Judge, *, check: bool) -> bool:
        """Return False if that shows randomness, which may appear only near the boundary, as the examples are."""
        fooled, gap, answers = judge.verdict(judge.examples, judge.classes, self.draws)
        if check and not self.plan.random and (probes.differ(gap, judge.cost) | (fooled != judge.fooled)).any():
            # Another batch size can move a value across a step, so only the very same batches prove randomness.
            again, gap_again, _ = judge.verdict(judge.examples, judge.classes)
            third, _, _ = judge.verdict(judge.examples, judge.classes)
            if (probes.differ(gap, gap_again) | (fooled != again) | (fooled != third)).any():
                return False
        judge.fooled, judge.predictions = fooled, answers
        return True
