"""Plots, as SVG."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from torch import Tensor

from unfooled.evaluation import Report
from unfooled.threats import Threat

COLOURS = ("#1f5fa8", "#c4501b", "#2b7a4b", "#7a4aa0", "#666666", "#b08900")
MARKERS = "osD^vP"


@contextmanager
def plot(out: io.BytesIO, x_label: str, y_label: str, size: tuple[float, float] = (5, 3.3)) -> Iterator[Axes]:
    style = {
        "font.size": 11,
        "text.parse_math": False,
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.grid(color="#e6e6e6")
        yield axes
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def accuracy_axis(axes: Axes) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def accuracy_against_radius(reports: Mapping[str, Report]) -> bytes:
    """The reports share a norm. Bars are 95% intervals."""
    threat, out = next(iter(reports.values())).threat, io.BytesIO()
    with plot(out, f"Size of the change allowed ({threat.symbol} radius)", "Accuracy") as axes:
        lines = []
        for number, report in enumerate(reports.values()):
            errors = [[abs(point.interval[end] - point.accuracy) for point in report.curve] for end in (0, 1)]
            radii, accuracies = zip(*((point.radius, point.accuracy) for point in report.curve), strict=True)
            style = {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(COLOURS)]}
            lines.append(axes.errorbar(radii, accuracies, errors, capsize=3, **style))  # type: ignore[arg-type]
        ticks = sorted({point.radius for report in reports.values() for point in report.curve})
        if len(ticks) <= 6:
            axes.set_xticks(ticks, [threat.spell(tick) for tick in ticks])
        accuracy_axis(axes)
        if len(reports) > 1:
            axes.legend(lines, list(reports), frameon=False)
    return out.getvalue()


def breaks_against_passes(report: Report) -> bytes:
    out = io.BytesIO()
    with plot(out, "Passes through the model", "Images broken") as axes:
        passes = [0, *accumulate(stage.passes for stage in report.stages)]
        axes.plot(
            passes, [0, *accumulate(stage.breaks for stage in report.stages)], "o-", color=COLOURS[0], markersize=4
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return out.getvalue()


def survivors_against_distance(distance: Tensor, success: Tensor, threat: Threat) -> bytes:
    out, found = io.BytesIO(), distance[success].sort().values.tolist()
    with plot(out, f"Size of the change ({threat.symbol} distance)", "Images not yet fooled") as axes:
        left = [1 - count / len(success) for count in range(len(found) + 1)]
        axes.step(
            [0, *found, max([float(torch.as_tensor(0 if threat.radius is None else threat.radius).max()), *found])],
            [*left, left[-1]],
            where="post",
            color=COLOURS[0],
        )
        accuracy_axis(axes)
    return out.getvalue()
