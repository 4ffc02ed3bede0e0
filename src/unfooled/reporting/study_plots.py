"""A study's plots, as PNG. Every bar is a 95% interval."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.ticker import PercentFormatter
from PIL import Image

from unfooled.reporting.figures import as_png
from unfooled.reporting.plots import STYLE, line_style, new_axes
from unfooled.reporting.studies import Line, Plot

LEGEND = {"title": "Bars are 95% intervals", "title_fontsize": 9, "fontsize": 9, "frameon": False, "alignment": "left"}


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
