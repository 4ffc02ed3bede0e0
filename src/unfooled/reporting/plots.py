"""The plots of audits and attacks, as SVG, and those of the studies, as PNG. Every bar is a 95% interval."""

import io
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image
from torch import Tensor

from unfooled.evaluation import Report
from unfooled.evaluation.statistics import accuracy, interval
from unfooled.reporting.figures import as_png, new_figure
from unfooled.reporting.studies import Line, Plot
from unfooled.threats import Threat

COLOURS = ("#1f5fa8", "#c4501b", "#2b7a4b", "#7a4aa0", "#666666", "#b08900")
MARKERS = "osD^vP"
STYLE: Any = {"font.size": 11, "text.parse_math": False, "svg.hashsalt": ""}
LEGEND = {"title": "Bars are 95% intervals", "title_fontsize": 9, "fontsize": 9, "frameon": False, "alignment": "left"}


def new_axes(x_label: str, y_label: str, size: tuple[float, float] = (5, 3.3), *, shares: bool = True) -> Axes:
    """Make a figure with one pair of axes. With `shares`, the vertical axis runs from 0% to 100%."""
    axes = new_figure(*size).add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    if shares:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def line_style(number: int) -> dict[str, Any]:
    """Choose the colour and the marker of a plot's line with error bars."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)], "capsize": 3}


def _as_svg(figure: Any) -> bytes:
    figure.savefig(out := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return out.getvalue()


def _whole_curve(axes: Axes, report: Report, end: float, colour: str) -> Any:
    """Draw the curve of an audit with no radius up to the radius `end`, with a band for its intervals."""
    known = torch.as_tensor(report.radii).unique()
    radii = [0, *known[(known > 0) & (known < end)][:: len(known) // 300 + 1].tolist(), end]
    rights = list(map(report.robust_at, radii))
    lows, highs = zip(*map(interval, rights), strict=True)
    axes.fill_between(radii, lows, highs, step="post", color=colour, alpha=0.15, lw=0)
    return axes.step(radii, list(map(accuracy, rights)), where="post", color=colour)[0]


@rc_context(STYLE)
def accuracy_against_radius(reports: Mapping[str, Report]) -> bytes:
    """Plot the curves of named reports that share a norm, with their 95% intervals."""
    threat, lines = next(iter(reports.values())).threat, list[Any]()
    axes = new_axes(f"Size of the change allowed ({threat.symbol})", "Accuracy")
    ticks = sorted({point.radius for report in reports.values() for point in report.curve})
    for number, report in enumerate(reports.values()):
        if report.radius is None:
            lines.append(_whole_curve(axes, report, ticks[-1], line_style(number)["color"]))
            continue
        errors = [[abs(point.interval[end] - point.accuracy) for point in report.curve] for end in (0, 1)]
        radii, accuracies = zip(*((point.radius, point.accuracy) for point in report.curve), strict=True)
        lines.append(axes.errorbar(radii, accuracies, errors, **line_style(number)))
    if len(reports) == 1 and report.radius is None and (proven := report.certified_radii) is not None:
        sizes = torch.linspace(0, ticks[-1], 200)
        lines += axes.plot(sizes, (proven > sizes[:, None]).float().mean(1), "--", color=COLOURS[1])
        axes.legend(lines, ["attacked", "certified"], frameon=False)
    if curves := [report.curve for report in reports.values() if report.radius is None]:
        widest = max(curves, key=lambda curve: curve[-1].radius)
        ticks = [point.radius for point in widest[:: 1 + (len(widest) > 6)]]
    if len(ticks) <= 6:
        axes.set_xticks(ticks, [threat.spell(tick) for tick in ticks])
    if len(reports) > 1:
        axes.legend(lines, list(reports), frameon=False)
    return _as_svg(axes.figure)


@rc_context(STYLE)
def examples_against_passes(report: Report) -> bytes:
    """Plot how many adversarial examples an audit had found after each stage, against the passes spent so far."""
    axes = new_axes("Passes through the model", "Adversarial examples found", shares=False)
    passes, found = accumulate(each.passes for each in report.stages), accumulate(each.breaks for each in report.stages)
    axes.plot([0, *passes], [0, *found], "o-", color=COLOURS[0], markersize=4)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return _as_svg(axes.figure)


@rc_context(STYLE)
def accuracy_against_queries(report: Report) -> bytes:
    """Plot how the accuracy fell as an audit's black-box attacks made more queries."""
    axes = new_axes("Queries for each image", "Accuracy")
    queries, accuracies = zip(*((point.queries, point.accuracy) for point in report.query_curve), strict=True)
    axes.step(queries, accuracies, "o-", where="post", color=COLOURS[0], markersize=3)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _as_svg(axes.figure)


@rc_context(STYLE)
def failures_against_distance(distance: Tensor, success: Tensor, threat: Threat) -> bytes:
    """Plot the share of images for which an attack found no example within each distance."""
    axes = new_axes(f"Size of the change ({threat.symbol} distance)", "Images not yet fooled")
    found = distance[success].sort().values.tolist()
    left = [1 - count / len(success) for count in range(len(found) + 1)]
    end = max([float(torch.as_tensor(0 if threat.radius is None else threat.radius).max()), *found])
    axes.step([0, *found, end], [*left, left[-1]], where="post", color=COLOURS[0])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return _as_svg(axes.figure)


def _values_errors_style(line: Line) -> tuple[list[float], list[list[float]], dict[str, Any]]:
    errors = [[max(0, e.value - e.low) for e in line.y], [max(0, e.high - e.value) for e in line.y]]
    style = line_style(line.colour) | {"label": line.name, "markerfacecolor": "white" if line.dashed else None}
    return [each.value for each in line.y], errors, style


def _curves(plot: Plot) -> Any:
    axes = new_axes(plot.x_label, "Accuracy", (5.6, 3.9 + 0.2 * len(plot.lines)))
    for line in plot.lines:
        values, errors, style = _values_errors_style(line)
        axes.errorbar(line.x, values, errors, linestyle="--" if line.dashed else "-", **style)
    return axes.figure


def _dots(plot: Plot) -> Any:
    places = range(len(plot.rows))
    axes = new_axes("Accuracy", "", (8.5, 2.4 + 0.36 * len(places)), shares=False)
    for number, line in enumerate(plot.lines):
        values, errors, style = _values_errors_style(line)
        shift = 0.25 * (number - (len(plot.lines) - 1) / 2)
        axes.errorbar(values, [place + shift for place in places], xerr=errors, linestyle="", **style)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(places) - 0.5, -0.5))
    axes.set_yticks(places, plot.rows, fontsize=9)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if costs := plot.lines[0].x:
        right = axes.secondary_yaxis("right")
        right.set_yticks(places, [f"{cost:.2g}" for cost in costs], fontsize=9)
        right.set_ylabel(plot.x_label)
    return axes.figure


@rc_context(STYLE)
def draw(plot: Plot) -> bytes:
    """Draw a plot as a PNG file with a palette, which is about a third of the size of one in full colour."""
    figure = _dots(plot) if plot.rows else _curves(plot)
    figure.suptitle(plot.title, fontsize=11)
    figure.legend(loc="outside lower left", **LEGEND)
    image = Image.open(io.BytesIO(as_png(figure))).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    image.save(out := io.BytesIO(), "png", optimize=True)
    return out.getvalue()
