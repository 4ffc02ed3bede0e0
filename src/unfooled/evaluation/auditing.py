"""`audit`: check the input, have the work done, and write the report."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unfooled import __version__
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.evaluation import self_check, statistics
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.diagnostics.findings import findings_from
from unfooled.evaluation.report import Check, Point, Report
from unfooled.evaluation.runner import Work
from unfooled.evaluation.schedule import EFFORTS
from unfooled.evaluation.shard import Notes
from unfooled.evaluation.store import VERSION, Folder, Run
from unfooled.models.digests import model_digest
from unfooled.runtime.devices import place, without_tf32
from unfooled.runtime.files import PathLike, claim_folder
from unfooled.runtime.inputs import gathered, require_classes
from unfooled.runtime.modes import MODAL, borrowed, require_module
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.prediction import class_names_of
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.reachable import reachable_modules
from unfooled.runtime.records import digest
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import IN_MEMORY, as_floats, pieces, selected
from unfooled.runtime.view import Passes, Room, View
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
    overwrite: bool = False,
    keep_modes: bool = False,
    distributed: bool = False,
    progress: bool = False,
    model_name: str | None = None,
    data_name: str | None = None,
    image_names: Sequence[str] | None = None,
) -> Report:
    """Find the accuracy of `model` under the strongest change to each image that `threat` allows.

    Args:
        model: A module from images in [0, 1] to class scores. It is left as it was.
        images: A tensor or array, NCHW; or a Dataset or DataLoader, which brings its own labels.
        labels: A class index, or a one-hot row, for each image.
        threat: One threat, or several of one norm. The report is about the largest, and its `curve` has them all.
        effort: "quick", "standard" or "thorough".
        seed: The same seed gives the same result.
        batch_size: The most images that the model sees at once.
        time_limit: Seconds after which the best figure so far is returned.
        out: A folder for the images, the progress and the report. Ctrl-C leaves a partial report there, and the same
            call resumes.
        overwrite: Start afresh, and replace the audit that `out` holds.
        keep_modes: Don't switch the model to eval mode.
        distributed: Every process under `torchrun` makes this call, and they share the images.
        progress: Show a progress bar.
        model_name: What the report calls the model.
        data_name: What it calls the data.
        image_names: What it calls each image.

    Returns:
        The report. Its figure can be relied on only if it is `trusted`.

    Raises:
        InputError: The input can't be used, or `out` holds something else or another run.
    """
    began = time.monotonic()
    require_module(model)
    threats, level = _ordered(threat), choose("effort", effort, EFFORTS)
    if isinstance(threats[0], L1):
        level = level.sparse()
    if batch_size is not None:
        require_count("batch_size", batch_size)
    if time_limit is not None:
        require_size("time_limit", time_limit)
    group, path = ProcessGroup(distributed), None if out is None else Path(out)
    if path:
        group.on_main(partial(claim_folder, path, "audit"))
    checks = [] if keep_modes else [_check_eval_mode(model)]
    with torch.inference_mode(False), borrowed(model, keep_modes=keep_modes):
        with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
            x, y = gathered(images, labels, path, in_memory=0 if path else IN_MEMORY)
        if image_names is not None and len(image_names) != len(y):
            raise InputError(f"There are {len(y)} images but {len(image_names)} image_names.")
        sample = place(x[:1], model)
        real = View.of(model, sample, batch_size)
        with seeded(0, sample.device):
            answers = real.scores(place(x[:2], model))
            fast = optimized(real, sample, resize=batch_size is None)
        require_classes(y, answers.shape[1])
        real.batch_size = fast.batch_size
        work = Work(model, real, fast, x, y, sample, threats, level, seed, began + (time_limit or math.inf), group)
        settings = {
            "model": model_digest(model),
            "data set": digest(chain(map(as_floats, pieces(x)), [y])),
            "threat": ", ".join(map(repr, threats)),
            "effort": effort,
            "seed": str(seed),
            VERSION: __version__,
        }
        _require_agreement(group.gather(settings))
        writer = _Writer(work, checks, began, settings, time_limit, model_name, data_name, image_names)
        if path:
            run = Run(settings=settings, answers=_answers(work).tolist(), block_size=work.block_size)
            work.folder = Folder(path, run, group, overwrite=overwrite)
            finished = work.folder.finished_report(lambda r: work.bears_out(r.rows("examples"), y, r.robust, r.draws))
            if finished:
                return finished.model_copy(update=writer.names(len(y))).to(x.device)
            if batch_size is None:
                real.room.images = work.folder.run.batch_size or real.room.images
        try:
            work.run(progress and group.is_main)
        except KeyboardInterrupt:
            if work.folder and work.done:
                work.folder.finish(writer.report(interrupted=True))
            raise
    report = writer.report()
    if work.folder:
        work.folder.finish(report)
        group.broadcast(None)  # no process goes on before the report is there
    return report.to(x.device)


def _answers(work: Work) -> Tensor:
    """The scores of a few images: clean, within the threat, and with much noise. Zeros, if no seed can fix them."""
    x, _ = work.spread(4)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)  # the same on any device
    points = torch.cat([x, work.threats[0].project(noise, x), torch.lerp(x, noise, 0.3), noise.round()])
    view = replace(work.real, passes=Passes(), room=Room(4))
    with without_tf32(x.device):
        first, second = (probes.seeded_scores(view, points).nan_to_num(0, 0, 0) for _ in range(2))
    return torch.zeros_like(first) if probes.differ(first, second).any() else first


def _ordered(threat: object) -> list[Threat]:
    threats = [require_threat(each) for each in (threat if isinstance(threat, list | tuple) and threat else [threat])]
    if len({each.norm for each in threats}) > 1:
        raise InputError("The threats of one audit must share a norm. Run an audit for each norm.")
    return sorted(set(threats), key=lambda each: -each.eps)


def _require_agreement(settings: list[dict[str, str]]) -> None:
    if other := [name for name, value in settings[0].items() if any(each[name] != value for each in settings)]:
        raise InputError(
            f"The processes differ in their {' and '.join(other)}. Give each the same model and all the images, "
            "with no DistributedSampler: the audit shares them out."
        )


def _check_eval_mode(model: nn.Module) -> Check:
    training = [module for module in reachable_modules(model) if module.training and isinstance(module, MODAL)]
    layers = " and ".join(sorted({type(module).__name__ for module in training}))
    return check("eval-mode", not training, len(training), layers=layers)


@dataclass(frozen=True)
class _Writer:
    """Makes the report of the images that the work has reached."""

    work: Work
    first_checks: list[Check]
    began: float
    settings: dict[str, str]
    time_limit: float | None
    model_name: str | None
    data_name: str | None
    image_names: Sequence[str] | None

    def names(self, count: int) -> dict[str, Any]:
        """What a report of the first `count` images calls the model, the data, the classes and the images."""
        classes = class_names_of(self.work.model)
        return {
            "model_name": self.model_name or type(self.work.model).__name__,
            "data_name": self.data_name,
            "class_names": classes and list(classes),
            "image_names": None if self.image_names is None else list(map(str, self.image_names[:count])),
        }

    def report(self, *, interrupted: bool = False) -> Report:
        work, notes = self.work, self.work.notes()
        found = {name: column[: work.done] for name, column in work.found.items()}
        if (found["clean_predictions"] < 0).all():
            raise InputError(
                "The model returns NaN for every clean image. Check its weights, and how it normalises its input."
            )
        clean, robust = found["clean"], found["robust"][:, 0]
        points = [Point.of(threat.eps, found["robust"][:, n]) for n, threat in enumerate(work.threats)]
        checks = [*self.first_checks, *work.plan.checks, *self._last_checks(found, notes, interrupted)]
        report = Report(
            clean_accuracy=statistics.accuracy(clean),
            robust_accuracy=statistics.accuracy(robust),
            interval=statistics.interval(robust),
            complete=notes.complete and not interrupted,
            findings=findings_from(
                checks, list(work.plan.views), work.plan.causes, survivors=bool(robust.any() and work.threats[0].eps)
            ),
            checks=checks,
            norm=work.threats[0].norm,  # type: ignore[arg-type]
            radius=work.threats[0].eps,
            curve=[Point.of(0, clean), *reversed(points)],
            stages=notes.stages,
            **self.names(work.done),
            version=self.settings[VERSION],
            model_digest=self.settings["model"],
            data_digest=self.settings["data set"],
            effort=self.settings["effort"],
            seed=work.seed,
            draws=work.draws,
            forward_passes=notes.forward,
            backward_passes=notes.backward,
            seconds=time.monotonic() - self.began,
            labels=work.y[: work.done],
            clean=clean,
            robust=robust,
            clean_predictions=found["clean_predictions"],
            predictions=found["predictions"],
        )
        if work.examples is not None:
            report.attach(
                {"images": selected(work.x, slice(work.done)), "examples": selected(work.examples, slice(work.done))}
            )
        return report

    def _last_checks(self, found: dict[str, Tensor], notes: Notes, interrupted: bool) -> list[Check]:
        count, missing = len(found["clean"]), int(((found["predictions"] < 0) | (found["clean_predictions"] < 0)).sum())
        checks = [check("finite-scores", not missing, missing, count=count)]
        if interrupted:
            return [*checks, check("uninterrupted", False, count, count=len(self.work.y))]
        if self.time_limit is not None:
            checks.append(check("within-time-limit", notes.complete, self.time_limit))
        if notes.complete:
            advice = "" if self.settings["effort"] == "thorough" else " Run it again with more effort."
            checks += self_check.checks_from(notes.self_checks, count, advice=advice)
        return checks
