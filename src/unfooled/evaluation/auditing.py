"""`audit`: check the input, have the work done, and write the report."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unfooled import __version__
from unfooled.attacks.goals import goal_of
from unfooled.errors import InputError, require_count
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.records import Check
from unfooled.evaluation.report import Report
from unfooled.evaluation.runner import AuditRunner
from unfooled.evaluation.settings import AuditSettings, ordered_threats
from unfooled.evaluation.state import Stage
from unfooled.evaluation.store import VERSION, Run, Store
from unfooled.evaluation.subject import Subject
from unfooled.evaluation.writing import ReportWriter, names_of
from unfooled.models.digests import model_digest
from unfooled.runtime.adapting import Model, adapt, as_module
from unfooled.runtime.files import PathLike, claim_folder
from unfooled.runtime.inputs import gathered
from unfooled.runtime.metering import Meter, Metered
from unfooled.runtime.modes import MODAL, borrowed
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.reachable import reachable_modules
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import IN_MEMORY
from unfooled.threats import Threat


def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    threat: Threat | Sequence[Threat] | None = None,
    *,
    targets: Any = None,
    top_k: int = 1,
    abstain: int | None = None,
    corruptions: bool = False,
    via: Model | None = None,
    queries: int | None = None,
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
    split_name: str | None = None,
    image_names: Sequence[str] | None = None,
) -> Report:
    """Find the accuracy of `model` under the strongest change to each image that `threat` allows.

    An image is robust if the model gets it right as it is, and no change is found that meets the attacker's goal.

    Args:
        model: A module or a function from images in [0, 1] to class scores, to one logit or probability for two
            classes, or to labels. A function may work on tensors or on NumPy arrays. The model is left as it was.
        images: A tensor or array, NCHW; or a Dataset or DataLoader, which brings its own labels.
        labels: A class index, or a one-hot row, for each image.
        threat: With no radius, as in `uf.Linf()`, each image's smallest adversarial example is sought. A list may hold
            several radii, which all go into the report's `curve`, and several norms, whose union the report is about.
        targets: One class for all images, or one for each. The attacker must then reach that class.
        top_k: The attacker must push the label out of this many highest scores.
        abstain: The class that means "rejected". The attacker then needs a wrong answer that is not rejected.
        corruptions: Also measure the accuracy under noise, blur, JPEG, brightness, contrast, rotation and shift.
        via: A second model to take gradients from as well, such as the float original of a quantised model.
        queries: How often the model may be run for each image, on average and for all purposes together.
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
        split_name: Which split of the data it says that it covers.
        image_names: What it calls each image.

    Returns:
        The report. Its figure can be relied on only if it is `trusted`.

    Raises:
        InputError: The input can't be used, or `out` holds something else or another run.
    """
    settings = AuditSettings(
        ordered_threats(threat), effort, seed, extra_stages, time_limit, queries, bool(corruptions)
    )
    if batch_size is not None:
        require_count("batch_size", batch_size)
    group, path = ProcessGroup(distributed), None if out is None else Path(out)
    if path:
        group.on_main(partial(claim_folder, path, "audit"))
    names = names_of(model, model_name=model_name, data_name=data_name, split_name=split_name, image_names=image_names)
    with torch.inference_mode(False), ExitStack() as stack:
        with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
            x, y = gathered(images, labels, path, in_memory=0 if path else IN_MEMORY)
        if image_names is not None and len(image_names) != len(y):
            raise InputError(f"There are {len(y)} images but {len(image_names)} image_names.")
        goal = goal_of(y, targets, top_k, abstain)
        meter = None if queries is None else Meter(queries * len(y))
        model = adapt(model if meter is None else Metered(as_module(model), meter), x, batch_size)
        second = None if via is None else adapt(via, x, batch_size)
        checks = [] if keep_modes else [_check_eval_mode(model)]
        for each in [model] if second is None else [model, second]:
            stack.enter_context(borrowed(each, keep_modes=keep_modes))
        subject, store = Subject(model, second, x, y, goal, batch_size, meter), None
        settings.threat.for_images(len(y), subject.sample)  # a mask that does not fit must not replace a stored run
        identity = {"model": model_digest(model), "data set": subject.data_digest(), **settings.identity()}
        identity |= {"second model": "" if second is None else model_digest(second), VERSION: __version__}
        identity["goal"] = subject.goal_digest()
        _require_agreement(group.gather(identity))
        writer = ReportWriter(identity, checks, names)
        if path or meter:  # a budget must leave the attacks as many queries with a folder as without
            answers = subject.fingerprint(settings.probed_threat(subject.sample)).tolist()
        if path:
            run = Run(settings=identity, answers=answers, shard_size=subject.shard_size)
            store = Store(path, run, group, overwrite=overwrite)
            if finished := store.finished_report(partial(_still_holds, subject, settings)):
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


def _still_holds(subject: Subject, settings: AuditSettings, report: Report) -> bool:
    right = report.robust if settings.scores_examples(subject.goal) else None
    return subject.confirms(report.rows("examples"), report.predictions, right, report.draws)


def _require_agreement(settings: list[dict[str, str]]) -> None:
    if other := [name for name, value in settings[0].items() if any(each[name] != value for each in settings)]:
        raise InputError(
            f"The processes differ in their {' and '.join(other)}. Give each the same model and all the images, "
            "with no DistributedSampler: the audit shares them out."
        )


def _check_eval_mode(model: nn.Module) -> Check:
    training = [module for module in reachable_modules(model) if isinstance(module, MODAL) and module.training]
    layers = " and ".join(sorted({type(module).__name__ for module in training}))
    return check("eval-mode", not training, len(training), layers=layers)
