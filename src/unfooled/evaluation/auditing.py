"""`audit`: check the input, have the work done, and write the report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unfooled import __version__
from unfooled.errors import InputError, require_count
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.report import Check, Report
from unfooled.evaluation.runner import AuditRunner
from unfooled.evaluation.settings import AuditSettings, ordered_threats
from unfooled.evaluation.state import Stage
from unfooled.evaluation.store import VERSION, Run, Store
from unfooled.evaluation.subject import Subject
from unfooled.evaluation.writing import ReportWriter
from unfooled.models.digests import model_digest
from unfooled.runtime.files import PathLike, claim_folder
from unfooled.runtime.inputs import gathered
from unfooled.runtime.modes import MODAL, borrowed, require_module
from unfooled.runtime.prediction import class_names_of
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.reachable import reachable_modules
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import IN_MEMORY
from unfooled.threats import Threat


def audit(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    threat: Threat | Sequence[Threat] | None = None,
    *,
    effort: str = "standard",
    seed: int = 0,
    extra_stages: Sequence[Stage] = (),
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
        extra_stages: Stages of your own, which run after the audit's attacks and before its self-check.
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
    require_module(model)
    threats = ordered_threats(threat)
    settings = AuditSettings(threats, effort, seed, extra_stages, time_limit)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    group, path = ProcessGroup(distributed), None if out is None else Path(out)
    if path:
        group.on_main(partial(claim_folder, path, "audit"))
    checks = [] if keep_modes else [_check_eval_mode(model)]
    with torch.inference_mode(False), borrowed(model, keep_modes=keep_modes):
        with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
            x, y = gathered(images, labels, path, in_memory=0 if path else IN_MEMORY)
        if image_names is not None and len(image_names) != len(y):
            raise InputError(f"There are {len(y)} images but {len(image_names)} image_names.")
        subject, store = Subject(model, x, y, batch_size), None
        identity = {"model": model_digest(model), "data set": subject.data_digest(), **settings.identity()}
        identity[VERSION] = __version__
        _require_agreement(group.gather(identity))
        names = model_name or type(model).__name__, data_name, class_names_of(model), image_names
        writer = ReportWriter(identity, checks, *names)
        if path:
            answers = subject.fingerprint(threats[0]).tolist()
            run = Run(settings=identity, answers=answers, shard_size=subject.shard_size)
            store = Store(path, run, group, overwrite=overwrite)
            if finished := store.finished_report(lambda r: subject.confirms(r.rows("examples"), r.robust, r.draws)):
                return finished.model_copy(update=writer.names(len(y))).to(x.device)
        runner = AuditRunner(subject, settings, group, store)
        if store and store.run.batch_size and batch_size is None:
            subject.real.runner.memory_limit = store.run.batch_size
        try:
            runner.run(progress and group.is_main)
        except KeyboardInterrupt:
            if store and runner.done:
                store.finish(writer.report(runner, interrupted=True))
            raise
    report = writer.report(runner)
    if store:
        store.finish(report)
        group.broadcast(None)  # no process goes on before the report is there
    return report.to(x.device)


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
