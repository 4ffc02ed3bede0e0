"""Auditing one block of images. Its result depends on nothing but the plan, the block and its seed."""

from dataclasses import dataclass, replace

import torch
from pydantic import BaseModel
from torch import Tensor

from unfooled.attacks.judge import Judge
from unfooled.attacks.loop import Job, where
from unfooled.attacks.view import View
from unfooled.evaluation import blind, probes
from unfooled.evaluation.diagnosis import OWN, Plan
from unfooled.evaluation.effort import Effort
from unfooled.evaluation.record import Finding, Stage
from unfooled.evaluation.triage import Ledger, Triage
from unfooled.threats import Threat


class Notes(BaseModel):
    stages: list[Stage] = []
    findings: list[Finding] = []
    late_breaks: float = 0  # in the last rounds, if the effort ran out before they stopped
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
    interruptible: bool = False

    @property
    def draws(self) -> int:
        """How often the final examples are scored."""
        return 8 * self.effort.draws if self.plan.random else 1

    def run(self, images: Tensor, labels: Tensor, generator: torch.Generator, deadline: float) -> Outcome:
        notes, before = Notes(), replace(self.real.passes)
        judge = self._judge(images, labels, self.threats[0])
        ledger = Ledger(judge)
        judge.offer_clean(judge.everyone)
        clean, clean_gap, clean_predictions = 1 - judge.fooled, judge.cost.clone(), judge.predictions.clone()
        if self.plan.random:
            fooled, _, clean_predictions = judge.verdict(images, labels, self.draws)
            clean = 1 - fooled
        self._attack(judge, ledger, notes, clean_gap, generator, deadline)
        robust, examples = [1 - judge.fooled], judge.examples
        for threat in self.threats[1:]:
            # An image that stood a larger radius stands this one too. The others start from their last example.
            index, right = where((robust[-1] < 1) & (clean > 0)), torch.minimum(robust[-1], clean)
            if len(index) and not notes.turned_out_random:
                smaller = self._judge(images[index], labels[index], threat)
                smaller.offer_clean(smaller.everyone)
                smaller.offer(smaller.everyone, examples[index])
                self._attack(smaller, Ledger(smaller), notes, clean_gap[index], generator, deadline)
                right[index], examples = 1 - smaller.fooled, examples.index_copy(0, index, smaller.examples)
            robust.append(right)
        notes.stages = ledger.stages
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
        self, judge: Judge, ledger: Ledger, notes: Notes, clean_gap: Tensor, generator: torch.Generator, deadline: float
    ) -> None:
        job = Job(judge, self.fast.showing(self.fast.model, exact=not self.plan.random), generator, deadline=deadline)
        try:
            if judge.threat.eps > 0 and not notes.interrupted:
                self._search(job, ledger, notes, clean_gap)
        except KeyboardInterrupt:
            if not self.interruptible:
                raise
            notes.interrupted, notes.complete = True, False
        notes.turned_out_random |= not self._score_again(judge, check=not notes.interrupted)

    def _search(self, job: Job, ledger: Ledger, notes: Notes, clean_gap: Tensor) -> None:
        late = 0.0
        for number, (name, view) in enumerate(self.plan.views.items()):
            if not (job.judge.broken.all() or job.expired()):
                suffix = "" if name == OWN else f", through {name}"
                late = max(
                    late,
                    Triage(replace(job, view=view), self.effort, ledger, suffix).run(
                        backup=number > 0 and self.plan.random
                    ),
                )
        notes.late_breaks += late if job.judge.threat == self.threats[0] else 0
        doubted = self.plan.doubted
        if not (doubted or job.expired()) and (finding := blind.check(job, ledger, clean_gap)):
            notes.findings.append(finding)
            doubted = True
        if doubted and not job.expired():
            blind.fall_back(job, self.effort, ledger, decisions_only=self.plan.decisions_only)
        blind.polish(job, ledger, clean_gap)
        notes.complete &= not job.expired()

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
