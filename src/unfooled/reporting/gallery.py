"""The examples that a page shows: each clean image, its attacked version, and their magnified difference."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from unfooled.evaluation import Report
from unfooled.reporting.figures import magnification
from unfooled.reporting.wording import Names, class_name
from unfooled.runtime.storage import Pixels, as_floats


@dataclass(frozen=True)
class Item:
    """One image of a gallery. `before` and `after` are the model's predictions on `clean` and on `example`."""

    name: str
    label: str
    before: str
    after: str
    fooled: bool
    clean: Tensor
    example: Tensor
    magnification: float


def items(
    images: Pixels, examples: Pixels, classes: Sequence[Tensor], fooled: Tensor, names: Names, files: Names, count: int
) -> list[Item]:
    """Choose `count` images to show. Those that the model got right and that were then attacked successfully go first.

    `classes` holds the labels, the predictions before the attack, and the predictions after it. `names` are the
    classes' names, and `files` those of the images.
    """
    correct, shown = classes[0] == classes[1], []
    for n in (2 * correct + fooled).argsort(descending=True, stable=True)[:count].tolist():
        clean, example = (as_floats(rows[n : n + 1]).cpu()[0] for rows in (images, examples))
        label, before, after = (class_name(names, int(column[n])) for column in classes)
        name, factor = files[n] if files else f"Image {n}", magnification(example - clean)
        shown.append(Item(name, label, before, after, bool(fooled[n]), clean, example, factor))
    return shown


def report_items(report: Report, count: int) -> list[Item]:
    """Choose `count` of an audit's images to show."""
    classes, fooled = (report.labels, report.clean_predictions, report.predictions), report.robust < 0.5
    images, examples = report.rows("images"), report.rows("examples")
    return items(images, examples, classes, fooled, report.class_names, report.image_names, count)
