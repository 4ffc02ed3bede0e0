"""A study's plots, as SVG. Every bar is a 95% interval."""

import io
from typing import Any

from matplotlib.ticker import PercentFormatter

from unfooled.reporting.plots import COLOURS, MARKERS, accuracy_axis, plot
from unfooled.reporting.studies import Line, Plot

LEGEND = {"title": "Bars are 95% intervals", "title_fontsize": 9, "fontsize": 9, "frameon": False, "alignment": "left"}


def _drawn(line: Line) -> tuple[list[float], list[list[float]], dict[str, Any]]:
    errors = [[max(0, e.value - e.low) for e in line.y], [max(0, e.high - e.value) for e in line.y]]
    style = {"color": COLOURS[line.colour], "marker": MARKERS[line.colour], "capsize": 3, "label": line.name}
    return [each.value for each in line.y], errors, style | ({"markerfacecolor": "white"} if line.dashed else {})


def curves(figure: Plot, out: io.BytesIO) -> None:
    with plot(out, figure.x_label, "Accuracy", (5.6, 3.9 + 0.2 * len(figure.lines))) as axes:
        for line in figure.lines:
            values, errors, style = _drawn(line)
            axes.errorbar(line.x, values, errors, linestyle="--" if line.dashed else "-", **style)
        accuracy_axis(axes)
        axes.set_title(figure.title, fontsize=11)
        axes.figure.legend(loc="outside lower left", **LEGEND)


def dots(figure: Plot, out: io.BytesIO) -> None:
    places = range(len(figure.rows))
    with plot(out, "Accuracy", "", (8, 2 + 0.36 * len(places))) as axes:
        for number, line in enumerate(figure.lines):
            values, errors, style = _drawn(line)
            shift = 0.25 * (number - (len(figure.lines) - 1) / 2)
            axes.errorbar(values, [place + shift for place in places], xerr=errors, linestyle="", **style)
        axes.set(xlim=(-0.03, 1.03), ylim=(len(places) - 0.5, -0.5))
        axes.set_yticks(places, figure.rows, fontsize=9)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        if costs := figure.lines[0].x:
            right = axes.secondary_yaxis("right")
            right.set_yticks(places, [f"{cost:.2g}" for cost in costs], fontsize=9)
            right.set_ylabel(figure.x_label)
        axes.figure.suptitle(figure.title, fontsize=11)
        axes.figure.legend(loc="outside lower center", ncols=len(figure.lines), **LEGEND)
