"""The examples that a page shows: each clean image, its adversarial twin, and their magnified difference."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from unfooled.data.pictures import png
from unfooled.evaluation import Report
from unfooled.reporting.wording import class_name


@dataclass(frozen=True)
class Exhibit:
    number: int
    label: str
    before: str
    after: str
    fooled: bool
    clean: bytes
    example: bytes
    difference: bytes
    magnification: float


def exhibits(
    images: Tensor, examples: Tensor, answers: Sequence[Tensor], fooled: Tensor, names: Sequence[str] | None, count: int
) -> list[Exhibit]:
    """The first images that were right and then fooled, and after them others. `answers`: label, before, after."""
    right = answers[0] == answers[1]
    chosen = (2 * right + fooled).argsort(descending=True, stable=True)[:count].tolist()
    shown = []
    for n in chosen:
        change = examples[n] - images[n]
        scale = 0.5 / (float(change.abs().max()) or 0.5)
        label, before, after = (class_name(names, int(column[n])) for column in answers)
        pictures = png(images[n]), png(examples[n]), png(0.5 + scale * change)
        shown.append(Exhibit(n, label, before, after, bool(fooled[n]), *pictures, scale))
    return shown


def report_exhibits(report: Report, count: int = 8) -> list[Exhibit]:
    answers = report.labels, report.clean_predictions, report.predictions
    return exhibits(report.images, report.examples, answers, report.robust < 0.5, report.class_names, count)
