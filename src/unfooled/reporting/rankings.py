"""A report's classes and images, from the weakest to the strongest."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unfooled.evaluation import Report
from unfooled.evaluation.statistics import accuracy
from unfooled.reporting.wording import Names, Rows, class_name, percent

MOST_CLASSES, MOST_IMAGES = 30, 10


@dataclass(frozen=True)
class ClassRow:
    """`figure` spells `strength`, a robust accuracy or a median radius. `inner` is a share of the `outer` bar."""

    label: int
    name: str
    images: int
    clean: float
    strength: float
    figure: str
    outer: float
    inner: float


def by_class(report: Report) -> list[ClassRow]:
    """A row for each class that has images, the weakest first."""
    rows = []
    for label in report.labels.unique().tolist():
        members = report.labels == label
        clean, robust = accuracy(report.clean[members]), accuracy(report.robust[members])
        strength, figure, inner = robust, percent(robust), min(robust / (clean or 1), 1)
        if report.radius is None and report.radii is not None:
            strength = float(report.radii[members & (report.radii > 0)].median().nan_to_num(0, math.inf))
            figure, inner = report.threat.spell_roughly(strength) if strength else "none right", 1
        name = class_name(report.class_names, label)
        rows.append(ClassRow(label, name, int(members.sum()), clean, strength, figure, clean, inner))
    if report.radius is None:
        largest = max((row.strength for row in rows if math.isfinite(row.strength)), default=0) or 1
        rows = [replace(row, outer=min(row.strength / largest, 1)) for row in rows]
    return sorted(rows, key=lambda row: (row.strength, row.clean))


def image_name(names: Names, index: int) -> str:
    """An image's file name, or its number."""
    return names[index] if names else f"Image {index}"


def weakness_order(report: Report) -> Tensor:
    """The correctly classified images, by their radius or else by their clean margin, the broken ones first."""
    known = report.radii if report.radius is None else report.clean_margins
    order = torch.arange(len(report.labels)) if known is None else known.argsort(stable=True)
    order = order[(report.robust[order] >= 0.5).argsort(stable=True)]
    return order[report.clean[order] >= 0.5]


def weakest_images(report: Report) -> Rows:
    """For an audit with no radius, the images that the smallest changes break: name, label, answer and radius."""
    if report.radius is not None or report.radii is None:
        return []
    rows: Rows = []
    for n in weakness_order(report)[:MOST_IMAGES].tolist():
        if 0 < (radius := float(report.radii[n])) < math.inf:
            classes = (class_name(report.class_names, int(each[n])) for each in (report.labels, report.predictions))
            rows.append((image_name(report.image_names, n), *classes, report.threat.spell_roughly(radius)))
    return rows
