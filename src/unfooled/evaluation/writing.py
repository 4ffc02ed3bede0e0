"""Turning the results of an audit's shards into its report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation import statistics
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.diagnostics.findings import findings_from
from unfooled.evaluation.report import Check, Point, QueryPoint, Report
from unfooled.evaluation.runner import AuditRunner
from unfooled.evaluation.sampling import self_check_outcome
from unfooled.evaluation.shard import Verdicts
from unfooled.evaluation.stage_log import merged
from unfooled.evaluation.store import VERSION
from unfooled.runtime.runner import Passes
from unfooled.runtime.storage import selected

CURVE_POINTS = 30


@dataclass(frozen=True)
class ReportWriter:
    """`identity` has the run's digests and version, and `first_checks` are those from before the diagnosis."""

    identity: dict[str, str]
    first_checks: Sequence[Check]
    model_name: str
    data_name: str | None
    class_names: Sequence[str] | None
    image_names: Sequence[str] | None

    def names(self, count: int) -> dict[str, Any]:
        """What a report of the first `count` images calls the model, the data, the classes and the images."""
        return {
            "model_name": self.model_name,
            "data_name": self.data_name,
            "class_names": self.class_names and list(self.class_names),
            "image_names": None if self.image_names is None else list(map(str, self.image_names[:count])),
        }

    def report(self, runner: AuditRunner, *, interrupted: bool = False) -> Report:
        """The report on the images that `runner` has reached."""
        settings, plan, threat, done = runner.settings, runner.plan, runner.settings.threats[0], slice(runner.done)
        found = Verdicts(*(column[done] for column in runner.verdicts))
        if (found.clean_predictions < 0).all():
            raise InputError(
                "The model returns NaN for every clean image. Check its weights, and how it normalises its input."
            )
        robust, passes = found.robust[:, 0], sum((each.passes for each in runner.stats), Passes())
        complete = all(each.complete for each in runner.stats) and not interrupted
        points = [_point(each.eps, found.robust[:, n]) for n, each in enumerate(settings.threats)]
        checks = [*self.first_checks, *plan.checks, *_last_checks(runner, found, complete, interrupted)]
        views, survivors = [each.name for each in plan.views], bool(robust.any() and threat.eps)
        report = Report(
            clean_accuracy=statistics.accuracy(found.clean),
            robust_accuracy=statistics.accuracy(robust),
            interval=statistics.interval(robust),
            complete=complete,
            findings=findings_from(checks, views, plan.causes, survivors=survivors),
            checks=checks,
            norm=threat.norm,
            radius=threat.eps,
            curve=[_point(0, found.clean), *reversed(points)],
            query_curve=_query_curve(runner, found),
            stages=merged(each.stages for each in runner.stats),
            **self.names(runner.done),
            version=self.identity[VERSION],
            model_digest=self.identity["model"],
            data_digest=self.identity["data set"],
            effort=settings.effort,
            seed=settings.seed,
            draws=runner.draws,
            forward_passes=passes.forward,
            backward_passes=passes.backward,
            seconds=time.monotonic() - settings.began,
            labels=runner.subject.labels[done],
            **found._replace(robust=robust)._asdict(),
        )
        if runner.examples is not None:
            pictures = {"images": runner.subject.images, "examples": runner.examples}
            report._pictures = {name: selected(whole, done) for name, whole in pictures.items()}
        return report


def _point(radius: float, right: Tensor) -> Point:
    return Point(radius=radius, accuracy=statistics.accuracy(right), interval=statistics.interval(right))


def _query_curve(runner: AuditRunner, found: Verdicts) -> list[QueryPoint]:
    """The shards' progress, as if they had run side by side. It has at most `CURVE_POINTS` between its ends."""
    count = runner.done
    if not runner.plan.black_box or runner.draws > 1:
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
    results = [each.self_check for each in runner.stats if each.self_check and complete]
    return checks + self_check_outcome(results, runner.done, most_effort=settings.schedule.before is not None)
