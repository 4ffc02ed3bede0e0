"""`audit`: check the input, diagnose the model, attack it block by block, and write the report."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.attacks.base import block_size
from unfooled.attacks.tuning import tuned
from unfooled.attacks.view import View
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.evaluation import statistics
from unfooled.evaluation.block import BlockAudit, Notes, Outcome, TurnedOutRandomError
from unfooled.evaluation.diagnosis import CONTESTED, Diagnosis, randomness
from unfooled.evaluation.effort import EFFORTS, Effort
from unfooled.evaluation.record import Finding, Point, Report, Stage
from unfooled.evaluation.resuming import Folder, Run, digest, model_digest
from unfooled.files import PathLike
from unfooled.inputs import as_labelled, require_classes
from unfooled.prediction import place
from unfooled.progress import bar
from unfooled.state import borrowed, derive_seed, seeded
from unfooled.threats import L1, Threat, require_threat


def audit(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    threat: Threat | Sequence[Threat] | None = None,
    *,
    effort: str = "standard",
    seed: int = 0,
    batch_size: int | None = None,
    time_limit: float | None = None,
    out: PathLike | None = None,
    keep_modes: bool = False,
    progress: bool = False,
    model_name: str | None = None,
    data_name: str | None = None,
) -> Report:
    """Find the accuracy of `model` under the strongest change to each image that `threat` allows.

    `images` may be a Dataset or DataLoader, with no `labels`. Given several threats of one norm, the report is about
    the largest, and its `curve` has them all. After `time_limit` seconds the best figure so far is returned. Given
    `out`, progress and the report are kept in that folder, and the same call resumes from it. The model is judged
    in eval mode, unless `keep_modes`, and is left as it was.
    """
    began = time.monotonic()
    threats, level = _ordered(threat), choose("effort", effort, EFFORTS)
    if isinstance(threats[0], L1):
        level = level.sparse()
    if batch_size is not None:
        require_count("batch_size", batch_size)
    if time_limit is not None:
        require_size("time_limit", time_limit)
    findings = [] if keep_modes else _train_mode(model)
    with torch.inference_mode(False), borrowed(model, keep_modes=keep_modes):
        with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
            x, y = as_labelled(images, labels)
        sample = place(x[:1], model)
        real = View.of(model, sample, batch_size)
        with seeded(0, sample.device):
            answers = real.scores(x[:2].to(sample))
            fast = tuned(real, sample, resize=batch_size is None)
        require_classes(y, answers.shape[1])
        real.batch_size = fast.batch_size
        folder = None
        if out is not None:
            radii = ", ".join(map(repr, threats))
            settings = {
                "model": model_digest(model),
                "data set": digest([x, y]),
                "threat": radii,
                "effort": effort,
                "seed": str(seed),
            }
            folder = Folder(Path(out), Run(settings=settings, answers=answers.nan_to_num(0, 0, 0).tolist()))
            if finished := folder.finished_report():
                return finished
        work = _Work(
            model, real, fast, x, y, sample, threats, level, seed, began + (time_limit or math.inf), folder, progress
        )
        try:
            found, notes, draws = work.run(random=folder is not None and folder.run.random)
        except TurnedOutRandomError:
            if folder:
                folder.start_over_as_random()
            found, notes, draws = work.run(random=True)
    if (found["clean_predictions"] < 0).all():
        raise InputError(
            "The model returns NaN for every clean image. Check its weights, and how it normalises its input."
        )
    clean, robust = found["clean"], found["robust"][:, 0]
    names = getattr(model, "class_names", None)
    report = Report(
        clean_accuracy=statistics.accuracy(clean),
        robust_accuracy=statistics.accuracy(robust),
        interval=statistics.interval(robust),
        complete=notes.complete,
        findings=findings + notes.findings + _late_findings(found, notes, effort, time_limit),
        norm=threats[0].norm,  # type: ignore[arg-type]
        radius=threats[0].eps,
        curve=[
            Point.of(0, clean),
            *(Point.of(t.eps, found["robust"][:, n]) for n, t in reversed(list(enumerate(threats)))),
        ],
        stages=notes.stages,
        model_name=model_name or type(model).__name__,
        data_name=data_name,
        class_names=[str(name) for name in names] if isinstance(names, list | tuple) else None,
        effort=effort,
        seed=seed,
        draws=draws,
        forward_passes=notes.forward,
        backward_passes=notes.backward,
        seconds=time.monotonic() - began,
        labels=y,
        clean=clean,
        robust=robust,
        clean_predictions=found["clean_predictions"],
        predictions=found["predictions"],
        images=x,
        examples=found["examples"].to(x.device),
    )
    if folder:
        folder.finish(report)
    return report


def _ordered(threat: object) -> list[Threat]:
    threats = [require_threat(each) for each in (threat if isinstance(threat, list | tuple) and threat else [threat])]
    if len({each.norm for each in threats}) > 1:
        raise InputError("The threats of one audit must share a norm. Run an audit for each norm.")
    return sorted(set(threats), key=lambda each: -each.eps)


def _train_mode(model: nn.Module) -> list[Finding]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    sensitive = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)
    if not (
        kinds := {type(module).__name__ for module in modules if module.training and isinstance(module, sensitive)}
    ):
        return []
    message = (
        f"The model was in train mode, where {' and '.join(sorted(kinds))} behave differently. It was judged in eval "
        "mode. If it is meant to be used as it was, pass keep_modes=True."
    )
    return [Finding(code="train-mode", message=message, resolved=True)]


def _late_findings(found: dict[str, Tensor], notes: Notes, effort: str, time_limit: float | None) -> list[Finding]:
    findings, count = [], len(found["clean"])
    if missing := int(((found["predictions"] < 0) | (found["clean_predictions"] < 0)).sum()):
        message = f"The model returned NaN for {missing} of {count} images or their examples. These count as wrong."
        findings.append(Finding(code="nan-scores", message=message, resolved=True))
    if not notes.complete:
        message = f"The audit was cut short by its time limit of {time_limit:g} s. This is the best figure so far."
        findings.append(Finding(code="time-limit", message=message, resolved=False))
    elif notes.late_breaks >= max(2, count / 200):
        advice = "" if effort == "thorough" else " Run it again with more effort."
        message = (
            f"The last rounds still broke {notes.late_breaks:.0f} of {count} images when the effort ran out.{advice}"
        )
        findings.append(Finding(code="still-breaking", message=message, resolved=False))
    return findings


@dataclass(frozen=True)
class _Work:
    model: nn.Module
    real: View
    fast: View
    x: Tensor
    y: Tensor
    sample: Tensor  # on the device, and of the type, that the work is done in
    threats: list[Threat]
    effort: Effort
    seed: int
    deadline: float
    folder: Folder | None
    progress: bool

    def run(self, *, random: bool) -> tuple[dict[str, Tensor], Notes, int]:
        """The blocks' tensors and notes, joined, and the number of draws behind each figure."""
        device, count = self.sample.device, len(self.x)
        with bar("Auditing", count, self.progress) as update:
            with seeded(derive_seed("diagnosis", self.seed), device):
                pilot = self.x[:CONTESTED].to(self.sample), self.y[:CONTESTED].to(device)
                plan = Diagnosis(self.model, self.real, self.fast, *pilot, self.threats[0], self.effort).run(
                    random=random
                )
            if random:
                plan.findings.insert(
                    0, randomness("its examples scored differently when they were run again", self.effort)
                )
            auditor = BlockAudit(self.real, self.fast, plan, self.effort, self.threats)
            notes = [
                Notes(findings=plan.findings, forward=self.real.passes.forward, backward=self.real.passes.backward)
            ]
            notes[0].stages = [Stage(name="diagnosis", passes=self.real.passes.total, breaks=0)]
            size, found = min(2 * block_size(self.sample), 1000 if device.type == "cpu" else 10_000), {}
            for number, start in enumerate(range(0, count, size)):
                outcome = self._block(auditor, number, block := slice(start, min(start + size, count)))
                for name, tensor in outcome.tensors.items():
                    if name not in found:
                        found[name] = tensor.new_empty(count, *tensor.shape[1:])
                    found[name][block] = tensor
                notes.append(outcome.notes)
                update(completed=block.stop)
        return found, _joined(notes), auditor.draws

    def _block(self, auditor: BlockAudit, number: int, block: slice) -> Outcome:
        if self.folder and (stored := self.folder.load(number)):
            return stored
        # Each block gets its share of the time that is left, so that a limit leaves no image untouched.
        now, device = time.monotonic(), self.sample.device
        deadline = now + (self.deadline - now) * (block.stop - block.start) / (len(self.x) - block.start)
        generator = torch.Generator(device).manual_seed(derive_seed("attack", self.seed, number))
        with seeded(derive_seed("model", self.seed, number), device):
            outcome = auditor.run(self.x[block].to(self.sample), self.y[block].to(device), generator, deadline)
        if self.folder and outcome.notes.complete:
            self.folder.save(number, outcome)
        return outcome


def _joined(notes: list[Notes]) -> Notes:
    """The blocks' notes as one. The first turns of an attack in all blocks make one stage, and so do its second."""
    stages: dict[tuple[str, int], Stage] = {}
    findings: dict[str, Finding] = {}
    for each in notes:
        turns = Counter[str]()
        for stage in each.stages:
            turns[stage.name] += 1
            total = stages.setdefault((stage.name, turns[stage.name]), Stage(name=stage.name, passes=0, breaks=0))
            total.passes, total.breaks = total.passes + stage.passes, total.breaks + stage.breaks
        for finding in each.findings:
            findings.setdefault(finding.code, finding)
    return Notes(
        stages=list(stages.values()),
        findings=list(findings.values()),
        late_breaks=sum(each.late_breaks for each in notes),
        complete=all(each.complete for each in notes),
        forward=sum(each.forward for each in notes),
        backward=sum(each.backward for each in notes),
    )
