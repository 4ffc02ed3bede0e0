"""The examples that a page shows: each clean image, its adversarial twin, and their magnified difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.data.pictures import png
from unfooled.evaluation import Report
from unfooled.reporting.wording import class_name
from unfooled.runtime.storage import Pixels, as_floats


@dataclass(frozen=True)
class Exhibit:
    number: int
    name: str
    label: str
    before: str
    after: str
    fooled: bool
    clean: bytes
    example: bytes
    difference: bytes
    magnification: float


def chosen_rows(rows: Pixels, numbers: Sequence[int]) -> Tensor:
    return torch.cat([as_floats(rows[number : number + 1]).cpu() for number in numbers])


def exhibits(
    images: Pixels,
    examples: Pixels,
    answers: Sequence[Tensor],
    fooled: Tensor,
    names: Sequence[str] | None,
    count: int,
    files: Sequence[str] | None = None,
) -> list[Exhibit]:
    """The first images that were right and then fooled, and after them others. `answers`: label, before, after."""
    right = answers[0] == answers[1]
    chosen = (2 * right + fooled).argsort(descending=True, stable=True)[:count].tolist()
    shown = []
    for n in chosen:
        image, example = (chosen_rows(rows, [n])[0] for rows in (images, examples))
        change = example - image
        scale = 0.5 / (float(change.abs().max()) or 0.5)
        label, before, after = (class_name(names, int(column[n])) for column in answers)
        pictures = png(image), png(example), png(0.5 + scale * change)
        shown.append(
            Exhibit(n, files[n] if files else f"Image {n}", label, before, after, bool(fooled[n]), *pictures, scale)
        )
    return shown


def report_exhibits(report: Report, count: int = 8) -> list[Exhibit]:
    answers = report.labels, report.clean_predictions, report.predictions
    return exhibits(
        report.rows("images"),
        report.rows("examples"),
        answers,
        report.robust < 0.5,
        report.class_names,
        count,
        report.image_names,
    )
