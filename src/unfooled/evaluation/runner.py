"""An audit's work: diagnose the model, then attack the images block by block, each process taking one in turn."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from unfooled.attacks.base import block_size
from unfooled.attacks.judge import Judge
from unfooled.data.splits import spaced
from unfooled.evaluation.diagnostics.diagnosis import CONTESTED, Diagnosis, Plan
from unfooled.evaluation.diagnostics.probes import uses_half_precision
from unfooled.evaluation.diagnostics.setup import check_setup, checked_count
from unfooled.evaluation.report import Stage
from unfooled.evaluation.schedule import Effort
from unfooled.evaluation.self_check import sampled_share
from unfooled.evaluation.shard import BlockAudit, Notes, Outcome
from unfooled.evaluation.store import Folder
from unfooled.runtime.devices import without_tf32
from unfooled.runtime.prediction import magnitude
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.progress import bar
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import DiskTensor, Pixels, as_floats
from unfooled.runtime.view import HALF_ROUNDING, View
from unfooled.threats import Threat


@dataclass
class Work:
    """`found` and `examples` hold the first `done` images' results. With a folder, only the leader has examples."""

    model: nn.Module
    real: View
    fast: View
    x: Pixels
    y: Tensor
    sample: Tensor  # on the device, and of the type, that the work is done in
    threats: list[Threat]
    effort: Effort
    seed: int
    deadline: float
    group: ProcessGroup
    folder: Folder | None = None
    done: int = 0
    draws: int = 1
    plan: Plan = field(default_factory=Plan)
    found: dict[str, Tensor] = field(default_factory=dict)
    examples: Pixels | None = None
    _notes: list[Notes] = field(default_factory=list)

    @property
    def block_size(self) -> int:
        """It must not depend on the number of processes, or the result would."""
        return min(2 * block_size(self.sample), 1000)

    def run(self, progress: bool) -> None:
        if self.folder is None and isinstance(self.x, DiskTensor):
            self.examples = DiskTensor.empty(self.x.folder, self.sample)
        elif self.folder is None:
            self.examples = torch.empty(self.x.shape, dtype=self.sample.dtype)
        elif self.group.is_main:
            self.examples = DiskTensor.empty(self.folder.path, self.sample)
        with bar("Auditing", len(self.x), progress) as update:
            if not self._attempt(update, random=self.folder is not None and self.folder.run.random):
                if self.folder:
                    self.folder.start_over_as_random()
                self._attempt(update, random=True)

    def _read(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        return as_floats(self.x[rows]).to(self.sample), self.y[rows].to(self.sample.device)

    def spread(self, count: int) -> tuple[Tensor, Tensor]:
        """At most `count` images and their labels, from all over the data, which is often sorted by class."""
        return self._read(torch.tensor(spaced(count, len(self.x))))

    def bears_out(self, examples: Pixels, labels: Tensor, right: Tensor, draws: int) -> bool:
        """Whether the model still gets stored `examples` as `right` as they say: exactly, or within its noise."""
        fooled, margins = [], []
        with seeded(derive_seed("stored", self.seed), self.sample.device):
            for start in range(0, len(labels), self.block_size):
                x, y = (
                    examples[start : start + self.block_size].to(self.sample),
                    labels[start : start + self.block_size],
                )
                judge = Judge(self.real, x, y.to(x.device), self.threats[0])
                share, margin, _ = judge.verdict(x, judge.classes, min(draws, 8))
                fooled.append(share.cpu())
                margins.append(margin.cpu())
            rounding = HALF_ROUNDING if uses_half_precision(self.real, x[:1]) else self.real.rounding
            rounding *= float(magnitude(self.real.scores(x[:16])).median())
        changes = 1 - torch.cat(fooled) - right
        if draws > 1:
            return abs(float(changes.mean())) <= 4 * (0.25 * (1 / 8 + 1 / draws) / len(labels)) ** 0.5
        return not ((changes != 0) & (torch.cat(margins).abs() >= rounding)).any()

    def _diagnose(self, random: bool) -> BlockAudit:
        with seeded(derive_seed("diagnosis", self.seed), self.sample.device), without_tf32(self.sample.device):
            setup = check_setup(self.model, self.real, *self.spread(checked_count(self.x.shape[1:])))
            brief = not all(each.passed for each in setup) and not self.effort.before
            effort = self.effort.brief() if brief else self.effort
            diagnosis = Diagnosis(self.model, self.real, self.fast, *self.spread(CONTESTED), self.threats[0], effort)
            plan = (diagnosis.brief_plan if brief else diagnosis.run)(random=random)
            plan.checks[:0] = setup
        self.plan, passes = plan, self.real.passes
        stage = Stage(name="diagnosis", passes=passes.total, breaks=0)
        self._notes = [Notes(stages=[stage], forward=passes.forward, backward=passes.backward)]
        interruptible = self.folder is not None and self.group.size == 1
        share = sampled_share(len(self.x), self.effort.resolution)
        return BlockAudit(self.real, self.fast, plan, effort, self.threats, share, interruptible)

    def _attempt(self, update: Callable[..., None], *, random: bool) -> bool:
        """Go through all the blocks. Return False as soon as one shows the model to be random after all."""
        self.done = 0
        auditor, group = self._diagnose(random), self.group
        self.draws, numbers = auditor.draws, range(-(-len(self.x) // self.block_size))
        for start in numbers[:: group.size]:
            turn = numbers[start : start + group.size]
            outcomes = {number: stored for number in turn if (stored := self._stored(number))}
            wanted = [number for number in turn if number not in outcomes]
            fresh = group.gather({n: self._block(auditor, n) for n in wanted[group.rank :: group.size]})
            outcomes |= {number: outcome for each in fresh for number, outcome in each.items()}
            if any(outcome.notes.turned_out_random for outcome in outcomes.values()):
                return False
            for number in turn:
                if self.folder and number in wanted and outcomes[number].notes.complete:
                    self.folder.save(number, outcomes[number])
                self._add(outcomes.pop(number))
            del fresh  # so that the next block does not run with this one's examples still in memory
            update(completed=self.done)
        return True

    def _stored(self, number: int) -> Outcome | None:
        if not (self.folder and (outcome := self.folder.load(number))):
            return None
        found, labels = outcome.tensors, self.y[number * self.block_size :][: self.block_size]
        if not self.group.on_main(lambda: self.bears_out(found["examples"], labels, found["robust"][:, 0], self.draws)):
            raise self.folder.refusal("model")
        return outcome

    def _block(self, auditor: BlockAudit, number: int) -> Outcome:
        start, device = number * self.block_size, self.sample.device
        x, y = self._read(slice(start, start + self.block_size))
        # Each block gets its share of the time that is left, so that a limit leaves no image untouched.
        now, share = time.monotonic(), min(1, self.group.size * len(x) / (len(self.x) - self.done))
        generator = torch.Generator(device).manual_seed(derive_seed("attack", self.seed, number))
        with seeded(derive_seed("model", self.seed, number), device):
            return auditor.run(x, y, generator, now + (self.deadline - now) * share)

    def _add(self, outcome: Outcome) -> None:
        block = slice(self.done, self.done + len(outcome.tensors["clean"]))
        for name, tensor in outcome.tensors.items():
            if name != "examples":
                if name not in self.found:
                    self.found[name] = tensor.new_empty(len(self.x), *tensor.shape[1:])
                self.found[name][block] = tensor
            elif self.examples is not None:
                self.examples[block] = tensor
        self._notes.append(outcome.notes)
        self.done = block.stop
        if outcome.notes.interrupted:
            raise KeyboardInterrupt

    def notes(self) -> Notes:
        """The blocks' notes as one. The first turns of an attack in all blocks make one stage, and so do its second."""
        stages: dict[tuple[str, int], Stage] = {}
        for each in self._notes:
            turns = Counter[str]()
            for stage in each.stages:
                turns[stage.name] += 1
                total = stages.setdefault((stage.name, turns[stage.name]), Stage(name=stage.name, passes=0, breaks=0))
                total.passes, total.breaks = total.passes + stage.passes, total.breaks + stage.breaks
        return Notes(
            stages=list(stages.values()),
            self_checks=[result for each in self._notes for result in each.self_checks],
            complete=all(each.complete for each in self._notes),
            forward=sum(each.forward for each in self._notes),
            backward=sum(each.backward for each in self._notes),
        )
