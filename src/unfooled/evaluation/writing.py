"""Turning the results of an audit's shards into its report."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from unfooled.data.names import printable
from unfooled.errors import InputError
from unfooled.evaluation import statistics
from unfooled.evaluation.corruptions import corruptions_for
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.diagnostics.findings import findings_from
from unfooled.evaluation.records import Check, Corruption, MaskRecord, Part, Point, QueryPoint
from unfooled.evaluation.report import Report
from unfooled.evaluation.runner import AuditRunner
from unfooled.evaluation.sampling import self_check_outcome
from unfooled.evaluation.shard import Verdicts
from unfooled.evaluation.stage_log import merged
from unfooled.evaluation.store import VERSION
from unfooled.models import Prepared
from unfooled.models.describing import framing_of, normalisation_of
from unfooled.runtime.prediction import class_names_of
from unfooled.runtime.records import digest
from unfooled.runtime.runner import Passes
from unfooled.runtime.storage import selected
from unfooled.threats import Threat

CURVE_POINTS = 30
ROUND_RADII = 8  # the most in the curve of an audit with no radius


def names_of(model: Any, **given: Any) -> dict[str, Any]:
    """What a report calls the model, its weights and its classes, and the other names that are `given`."""
    net = model.net if isinstance(model, Prepared) else model
    names = {**given, "class_names": (classes := class_names_of(model)) and list(classes)}
    names["model_name"] = given["model_name"] or getattr(net, "__name__", type(net).__name__)
    if isinstance(used := getattr(model, "weights_used", None), str):  # a page should not show the user's folders
        names["weights"] = printable(PurePath(used).name if PurePath(used).is_absolute() else used)
    if isinstance(model, nn.Module):
        names["preprocessing"] = "; ".join(filter(None, (framing_of(model), normalisation_of(model))))
    return names


@dataclass(frozen=True)
class ReportWriter:
    """`identity` has the run's digests and version, and `first_checks` are those from before the diagnosis."""

    identity: dict[str, str]
    first_checks: Sequence[Check]
    all_names: dict[str, Any]

    def names(self, count: int) -> dict[str, Any]:
        """The names in a report of the first `count` images."""
        images = self.all_names["image_names"]
        return self.all_names | {"image_names": None if images is None else list(map(str, images[:count]))}

    def report(self, runner: AuditRunner, *, interrupted: bool = False) -> Report:
        """The report on the images that `runner` has reached."""
        settings, plan, subject, done = runner.settings, runner.plan, runner.subject, slice(runner.done)
        found, threat = Verdicts(*(column[done] for column in runner.verdicts)), settings.threat
        if (found.clean_predictions < 0).all():
            raise InputError(
                "The model returns NaN for every clean image. Check its weights, and how it normalises its input."
            )
        robust, passes = found.robust[:, 0], sum((each.passes for each in runner.stats), Passes())
        complete = all(each.complete for each in runner.stats) and not interrupted
        checks = [*self.first_checks, *plan.checks, *_last_checks(runner, found, complete, interrupted)]
        # With no radius, a better surrogate could shrink any example.
        survivors = bool(found.clean.any() if threat.radius is None else robust.any() and threat.eps)
        report = Report(
            clean_accuracy=statistics.accuracy(found.clean),
            **_figures(robust),
            complete=complete,
            findings=findings_from(checks, [each.name for each in plan.views], plan.causes, survivors=survivors),
            checks=checks,
            **_by_threat(settings.threats, found),
            targets=subject.goal_classes[done] if subject.goal.targeted else None,
            top_k=subject.goal.top_k,
            abstain=subject.goal.abstain,
            corruptions=_corruptions(found.corrupted, subject.sample),
            query_curve=_query_curve(runner, found),
            stages=merged(each.stages for each in runner.stats),
            **self.names(runner.done),
            date=datetime.now(UTC).date().isoformat(),
            version=self.identity[VERSION],
            model_digest=self.identity["model"],
            data_digest=self.identity["data set"],
            effort=settings.effort,
            seed=settings.seed,
            draws=runner.draws,
            forward_passes=passes.forward,
            backward_passes=passes.backward,
            seconds=time.monotonic() - settings.began,
            labels=subject.labels[done],
            **{name: getattr(found, name) for name in ("clean", "clean_predictions", "predictions", "radii")},
            clean_margins=found.clean_margins.nan_to_num(math.nan, math.nan, math.nan),
            margins=found.margins.nan_to_num(math.nan, math.nan, math.nan),
            certified_radii=found.certified_radii if runner.smoothed and not interrupted else None,
            found_by=[name for each in runner.stats for name in each.found_by],
        )
        if runner.examples is not None:
            pictures = {"images": subject.images, "examples": runner.examples}
            report._pictures = {name: selected(whole, done) for name, whole in pictures.items()}
        return report


def _figures(robust: Tensor) -> dict[str, Any]:
    return {"robust_accuracy": statistics.accuracy(robust), "interval": statistics.interval(robust), "robust": robust}


def _point(radius: float, right: Tensor) -> Point:
    return Point(radius=radius, accuracy=statistics.accuracy(right), interval=statistics.interval(right))


def _by_threat(threats: Sequence[Sequence[Threat]], found: Verdicts) -> dict[str, Any]:
    """The report's threat and curve or, for a union, its parts."""
    columns, clean = iter(found.robust.T[1:]), _point(0, found.clean)
    described = list[tuple[dict[str, Any], Tensor]]()
    for radii in threats:
        threat, rights = radii[0], list(islice(columns, len(radii)))
        if threat.radius is None:
            points = [_point(each, found.radii.float() > each) for each in round_radii(threat, found.radii)]
        else:
            points = [_point(each.eps, right) for each, right in zip(radii[::-1], rights[::-1], strict=True)]
        mask = None
        if threat.mask is not None:
            mask = MaskRecord(share=int(threat.mask.sum()) / threat.mask.numel(), digest=digest([threat.mask]))
        fields = {"norm": threat.norm, "radius": threat.radius, "mask": mask, "curve": [clean, *points]}
        described.append((fields, rights[0]))
    if len(described) == 1:
        return described[0][0]
    parts = [Part(**fields, **_figures(right)) for fields, right in described]
    return {"norm": "union", "radius": 1, "curve": [clean, _point(1, found.robust[:, 0])], "parts": parts}


def round_radii(threat: Threat, radii: Tensor) -> Iterator[float]:
    """Evenly spaced round radii, up to where nineteen of twenty examples are smaller."""
    found = radii[(radii > 0) & radii.isfinite()]
    end = float(found.kthvalue(math.ceil(0.95 * len(found))).values) if len(found) else 1.0
    unit = threat.unit(float(found.median()) if len(found) else 1.0)
    least = max(end / unit / ROUND_RADII, 1 if threat.whole_numbers else 0)
    step = min(s for n in (1, 2, 5, 10) if (s := n * 10.0 ** math.floor(math.log10(least))) >= least)
    return (round(n * step, 12) * unit for n in range(1, math.ceil(end / unit / step) + 1))


def _corruptions(right: Tensor, sample: Tensor) -> list[Corruption]:
    return [
        Corruption(kind=kind, strength=strength, accuracy=statistics.accuracy(each), interval=statistics.interval(each))
        for (kind, strength, _), each in zip(corruptions_for(sample.shape[1:]), right.T, strict=False)
    ]


def _query_curve(runner: AuditRunner, found: Verdicts) -> list[QueryPoint]:
    """The shards' progress, as if they had run side by side. It has at most `CURVE_POINTS` between its ends."""
    count = runner.done
    settings = runner.settings
    plain = len(settings.threats) == 1 and settings.scores_examples(runner.subject.goal)
    if not (runner.plan.black_box and plain) or runner.draws > 1:
        return []
    shared, total = runner.shared_queries / count, sum(each.passes.forward for each in runner.stats) / count
    mistakes = (1 - found.clean).split(runner.subject.shard_size)
    logs = [each.progress for each in runner.stats[-len(mistakes) :]]
    marks = sorted({queries for log in logs for queries, _ in log if shared + queries < total})
    points = [QueryPoint(queries=0, accuracy=statistics.accuracy(found.clean))]
    for mark in marks[:: len(marks) // CURVE_POINTS + 1]:
        reached = (
            max((broken for queries, broken in log if queries <= mark), default=float(wrong.sum()))
            for log, wrong in zip(logs, mistakes, strict=True)
        )
        points.append(QueryPoint(queries=shared + mark, accuracy=1 - sum(reached) / count))
    return [*points, QueryPoint(queries=total, accuracy=statistics.accuracy(found.robust[:, 0]))]


def _last_checks(runner: AuditRunner, found: Verdicts, complete: bool, interrupted: bool) -> list[Check]:
    missing, settings = int(((found.predictions < 0) | (found.clean_predictions < 0)).sum()), runner.settings
    checks = [check("finite-scores", not missing, missing, count=runner.done)]
    if interrupted:
        return [*checks, check("uninterrupted", False, runner.done, count=len(runner.subject))]
    if settings.time_limit is not None:
        checks.append(check("within-time-limit", complete, settings.time_limit))
    if settings.queries is not None and not runner.plan.black_box:
        complete &= (enough := not any(each.out_of_queries for each in runner.stats))
        checks.append(check("within-query-budget", enough, settings.queries))
    results = [result for each in runner.stats for result in each.self_checks if complete]
    outcome = self_check_outcome(results, runner.done, most_effort=settings.schedule.before is not None)
    if outcome and len(settings.threats) > 1 and any(each.sampled for each in results):
        outcome[-1].message += " An image is counted once for each threat that it survived."
    return checks + outcome
