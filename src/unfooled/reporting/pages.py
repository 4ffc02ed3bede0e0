"""Self-contained HTML pages: no script, no network request, and every name escaped."""

import base64
from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor, nn

from unfooled.attacks import Result
from unfooled.evaluation import Comparison, Report
from unfooled.evaluation.statistics import accuracy
from unfooled.models import RecurrentAttention
from unfooled.reporting import gallery, wording
from unfooled.reporting.glimpses import glimpse_paths
from unfooled.runtime.storage import Pixels
from unfooled.threats import Threat

MOST_CLASSES = 30


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> Environment:
    from unfooled.reporting import plots  # Matplotlib is slow to import, and tables don't need it

    loader = PackageLoader(__package__)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": wording.percent, "data_uri": _data_uri}
    environment.globals |= {"wording": wording, "plots": plots, "gallery": gallery}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def audit_page(report: Report, model: nn.Module | None = None) -> str:
    """Given the `model`, and if that is a recurrent attention network, the page also shows where it looks."""
    glimpses = None
    if isinstance(model, RecurrentAttention):
        shown = [each.number for each in gallery.report_exhibits(report, 5)]
        glimpses = glimpse_paths(
            model, *(gallery.chosen_rows(report.rows(name), shown) for name in ("images", "examples"))
        )
    classes = []
    for index in report.labels.unique().tolist():
        members = report.labels == index
        shares = accuracy(report.clean[members]), accuracy(report.robust[members])
        classes.append((wording.class_name(report.class_names, index), int(members.sum()), *shares))
    weakest = sorted(classes, key=lambda row: row[3])[:MOST_CLASSES]
    return render("audit.html", report=report, classes=weakest, class_count=len(classes), glimpses=glimpses)


def attack_page(
    title: str,
    result: Result,
    threat: Threat,
    images: Pixels,
    labels: Tensor,
    clean_predictions: Tensor,
    class_names: Sequence[str] | None = None,
    more: Sequence[Sequence[str]] = (),
    image_names: Sequence[str] | None = None,
) -> str:
    """`more` adds rows to the page's table."""
    answers = labels, clean_predictions, result.predictions
    shown = gallery.exhibits(images, result.example_rows, answers, result.success, class_names, 12, image_names)
    rows = [*wording.attack_rows(result, threat), *more]
    return render("attack.html", title=title, result=result, threat=threat, rows=rows, shown=shown)


def comparison_page(comparison: Comparison, names: Sequence[str]) -> str:
    by_norm: dict[str, dict[str, Report]] = {}
    for name, report in zip(names, comparison.reports, strict=True):
        by_norm.setdefault(report.norm, {})[name] = report
    return render("comparison.html", comparison=comparison, names=names, by_norm=by_norm)
