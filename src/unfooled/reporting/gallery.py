"""Choosing the examples that a page shows: spread over the classes, the weakest first, and all right when clean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from unfooled.attacks import Result
from unfooled.evaluation import Report
from unfooled.reporting import rankings
from unfooled.reporting.figures import magnification
from unfooled.reporting.wording import Names, class_name
from unfooled.runtime.storage import Pixels, as_floats
from unfooled.threats import Threat


@dataclass(frozen=True)
class GalleryItem:
    """One image of a gallery. `before` and `after` are the model's predictions on `clean` and on `example`."""

    name: str
    label: str
    before: str
    after: str
    fooled: bool
    size: str
    clean: Tensor
    example: Tensor
    magnification: float


@dataclass(frozen=True)
class _Source:
    """`classes` holds the labels, and the predictions before and after the attack. `files` name the images."""

    images: Pixels
    examples: Pixels
    classes: Sequence[Tensor]
    fooled: Tensor
    threat: Threat
    names: Names
    files: Names
    sizes: Tensor | None

    def chosen(self, images: Tensor, classes: Sequence[int], count: int) -> list[GalleryItem]:
        """Take the first of the `images` from each of the `classes` in turn. Those that fool the model come first."""
        ranks, turns, keys = {label: rank for rank, label in enumerate(classes)}, Counter[int](), []
        labels, fooled = self.classes[0].tolist(), self.fooled.tolist()
        for n in images.tolist():
            keys.append((not fooled[n], turns[labels[n]], ranks[labels[n]], n))
            turns[labels[n]] += 1
        return [self._item(key[-1]) for key in sorted(keys)[:count]]

    def _item(self, n: int) -> GalleryItem:
        clean, example = (as_floats(rows[n : n + 1]).cpu()[0] for rows in (self.images, self.examples))
        label, before, after = (class_name(self.names, int(column[n])) for column in self.classes)
        name, fooled, change = rankings.image_name(self.files, n), bool(self.fooled[n]), example - clean
        sizes = self.sizes if fooled and self.threat.radius is None else None
        size = "" if sizes is None else self.threat.spell_roughly(float(sizes[n]))
        return GalleryItem(name, label, before, after, fooled, size, clean, example, magnification(change))


def report_gallery(report: Report, count: int) -> list[GalleryItem]:
    """Choose `count` of an audit's images to show."""
    classes, fooled = (report.labels, report.clean_predictions, report.predictions), report.robust < 0.5
    pictures, names = (report.rows("images"), report.rows("examples")), (report.class_names, report.image_names)
    source = _Source(*pictures, classes, fooled, report.threat, *names, report.radii)
    return source.chosen(rankings.weakness_order(report), [row.label for row in rankings.by_class(report)], count)


def attack_gallery(
    result: Result, images: Pixels, labels: Tensor, before: Tensor, names: Names, files: Names, count: int
) -> list[GalleryItem]:
    """Choose `count` of an attack's images to show. `before` holds the model's answers to the clean ones."""
    labels, before, fooled, distance = (each.cpu() for each in (labels, before, result.success, result.distance))
    order = distance.argsort(stable=True)
    order = order[(~fooled[order]).argsort(stable=True)]
    order = order[((labels == before) & ((distance > 0) | ~fooled))[order]]
    classes = sorted(labels.unique().tolist(), key=lambda label: -float(fooled[labels == label].float().mean()))
    answers = labels, before, result.predictions
    source = _Source(images, result.example_rows, answers, fooled, result.threat, names, files, distance)
    return source.chosen(order, classes, count)
