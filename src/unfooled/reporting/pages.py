"""Self-contained HTML pages: no script, no network request, and every name escaped."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor, nn

from unfooled.attacks import Result
from unfooled.data.pictures import png
from unfooled.evaluation import Comparison, Report
from unfooled.evaluation.statistics import accuracy
from unfooled.models import RecurrentAttention
from unfooled.reporting import wording
from unfooled.reporting.figures import glimpse_paths, magnification
from unfooled.reporting.wording import Names, class_name
from unfooled.runtime.storage import Pixels, as_floats
from unfooled.threats import Threat

MOST_CLASSES = 30


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> Environment:
    from unfooled.reporting import plots  # Matplotlib is slow to import, and tables don't need it

    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"percent": wording.percent, "data_uri": _data_uri, "png": png}
    environment.globals |= {"wording": wording, "plots": plots, "gallery_of": _report_gallery}
    return environment


def render(template: str, **values: Any) -> str:
    """Fill in one of the library's HTML templates.

    Args:
        template: The template's file name, such as "audit.html".
        **values: The variables that it uses. Any text in them is escaped.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    return _environment().get_template(template).render(values)


@dataclass(frozen=True)
class GalleryItem:
    """One image of a gallery. `before` and `after` are the model's predictions on `clean` and on `example`."""

    name: str
    label: str
    before: str
    after: str
    fooled: bool
    clean: Tensor
    example: Tensor
    magnification: float


def _gallery(
    images: Pixels, examples: Pixels, classes: Sequence[Tensor], fooled: Tensor, names: Names, files: Names, count: int
) -> list[GalleryItem]:
    """Choose `count` images to show. Those that the model got right and that were then attacked successfully go first.

    `classes` holds the labels, the predictions before the attack, and the predictions after it. `names` are the
    classes' names, and `files` those of the images.
    """
    correct, shown = classes[0] == classes[1], []
    for n in (2 * correct + fooled).argsort(descending=True, stable=True)[:count].tolist():
        clean, example = (as_floats(rows[n : n + 1]).cpu()[0] for rows in (images, examples))
        label, before, after = (class_name(names, int(column[n])) for column in classes)
        name, factor = files[n] if files else f"Image {n}", magnification(example - clean)
        shown.append(GalleryItem(name, label, before, after, bool(fooled[n]), clean, example, factor))
    return shown


def _report_gallery(report: Report, count: int) -> list[GalleryItem]:
    """Choose `count` of an audit's images to show."""
    classes, fooled = (report.labels, report.clean_predictions, report.predictions), report.robust < 0.5
    images, examples = report.rows("images"), report.rows("examples")
    return _gallery(images, examples, classes, fooled, report.class_names, report.image_names, count)


def audit_page(report: Report, model: nn.Module | None = None) -> str:
    """Make the web page of an audit, with its verdict, findings, plots, examples and checks.

    Args:
        report: The audit's report.
        model: The audited model. If it is a recurrent attention network, the page also shows where it looks.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    shown, glimpses = _report_gallery(report, 9), None
    if isinstance(model, RecurrentAttention):
        clean, attacked = torch.stack([torch.stack([each.clean, each.example]) for each in shown[:5]], 1)
        glimpses = glimpse_paths(model, clean, attacked)
    classes = []
    for index in report.labels.unique().tolist():
        members = report.labels == index
        shares = accuracy(report.clean[members]), accuracy(report.robust[members])
        classes.append((wording.class_name(report.class_names, index), int(members.sum()), *shares))
    weakest, count = sorted(classes, key=lambda row: row[3])[:MOST_CLASSES], len(classes)
    return render("audit.html", report=report, classes=weakest, class_count=count, shown=shown, glimpses=glimpses)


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
    """Make the web page of one attack, with its figures and some of its examples.

    Args:
        title: The title of the page.
        result: What the attack returned.
        threat: The threat that it was run in.
        images: The clean images.
        labels: Their true classes.
        clean_predictions: The model's predictions on the clean images.
        class_names: The name of each class. By default, classes are shown by number.
        more: Further rows for the page's table, each a name and a value.
        image_names: The name of each image. By default, images are shown by number.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    classes = labels, clean_predictions, result.predictions
    shown = _gallery(images, result.example_rows, classes, result.success, class_names, image_names, 12)
    rows = [*wording.attack_rows(result, threat), *more]
    return render("attack.html", title=title, result=result, threat=threat, rows=rows, shown=shown)


def comparison_page(comparison: Comparison, names: Sequence[str]) -> str:
    """Make a web page that sets audits side by side, with their paired tests and a plot for each norm.

    Args:
        comparison: What `uf.compare` returned.
        names: A name for each of its reports.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    by_norm: dict[str, dict[str, Report]] = {}
    for name, report in zip(names, comparison.reports, strict=True):
        by_norm.setdefault(report.threat.symbol, {})[name] = report
    return render("comparison.html", comparison=comparison, names=names, by_norm=by_norm)
