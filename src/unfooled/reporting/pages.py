"""Self-contained HTML pages: no script, no network request, and every name escaped."""

import base64
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor, nn

from unfooled.attacks import Result
from unfooled.data.pictures import png
from unfooled.evaluation import Report
from unfooled.models import RecurrentAttention
from unfooled.reporting import guidance, rankings, wording
from unfooled.reporting.figures import glimpse_paths
from unfooled.reporting.gallery import attack_gallery, report_gallery
from unfooled.runtime.storage import Pixels
from unfooled.threats import Threat


class Page(str):
    """A page's HTML, which a notebook shows in a frame."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return f'<iframe sandbox srcdoc="{escape(self)}" style="width: 100%; height: 40rem; border: 0"></iframe>'

    def __repr__(self) -> str:
        return f"Page({len(self):,} characters of HTML)"


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> Environment:
    from unfooled.reporting import plots  # Matplotlib is slow to import, and tables don't need it

    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"percent": wording.percent, "data_uri": _data_uri, "png": png}
    environment.globals |= {"wording": wording, "plots": plots, "guidance": guidance, "rankings": rankings}
    environment.globals |= {"gallery_of": report_gallery, "in_notebook": False}
    return environment


def render(template: str, **values: Any) -> str:
    """Fill in one of the library's HTML templates.

    Args:
        template: The template's file name, such as "audit.html".
        **values: The variables that it uses. Any text in them is escaped.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    return Page(_environment().get_template(template).render(values))


def audit_page(report: Report, model: nn.Module | None = None, command: guidance.Command | None = None) -> str:
    """Make the web page of an audit, with its verdict, the next steps, findings, plots, examples and checks.

    Args:
        report: The audit's report.
        model: The audited model. If it is a recurrent attention network, the page also shows where it looks.
        command: How the command line named the model and the data. Without it, the next steps are shown in Python.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    shown, glimpses = report_gallery(report, 9), None
    if isinstance(model, RecurrentAttention) and shown:
        clean, attacked = torch.stack([torch.stack([each.clean, each.example]) for each in shown[:5]], 1)
        glimpses = glimpse_paths(model, clean, attacked)
    return render("audit.html", report=report, shown=shown, glimpses=glimpses, command=command)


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
    shown = attack_gallery(result, images, labels, clean_predictions, class_names, image_names, 12)
    rows = [*wording.attack_rows(result, threat), *more]
    return render("attack.html", title=title, result=result, threat=threat, rows=rows, shown=shown)
