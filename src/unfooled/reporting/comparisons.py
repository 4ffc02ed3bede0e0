"""A comparison in words, as tables for the terminal, as a page, and as files for a paper."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group
from rich.text import Text

from unfooled.evaluation import Comparison, Difference, Report
from unfooled.evaluation.comparison import SIGNIFICANT
from unfooled.reporting.latex import latex_table
from unfooled.reporting.pages import render
from unfooled.reporting.rankings import MOST_CLASSES
from unfooled.reporting.tables import summary_of, table
from unfooled.reporting.wording import Names, Rows, class_name, goal_name, percent, span, threat_name
from unfooled.runtime.display import csv_text
from unfooled.runtime.files import PathLike, write_together

COLUMNS = "Report", "Threat", "Images", "Clean", "Robust", "95% interval", "Trusted"
PAIR_COLUMNS = "Pair", "Shared images", "Gain in robust accuracy", "p", "In clean accuracy", "Verdict"
CSV_COLUMNS = (
    *("report", "threat", "goal", "images", "clean_accuracy", "robust_accuracy", "interval_low", "interval_high"),
    *("median_radius", "trusted", "shared_images", "compared_at", "gain", "p_value", "clean_gain", "clean_p_value"),
)
FILES = "report.html", "comparison.csv", "comparison.tex"


def _points(gain: float) -> str:
    return f"{gain * 100:+.1f}"


def _where(comparison: Comparison, pair: Difference) -> str:
    threat = comparison.reports[pair.first].threat
    return "" if pair.radius is None else f" at {threat.symbol} {threat.spell_roughly(pair.radius)}"


def report_rows(comparison: Comparison, names: Sequence[str]) -> Rows:
    """Make a row under `COLUMNS` for each report."""
    rows: Rows = []
    for name, each in zip(names, comparison.reports, strict=True):
        figures = percent(each.robust_accuracy), span(each.interval)
        if (median := each.median_radius) is not None:
            figures = f"median radius {each.threat.spell_roughly(median)}", ""
        threat = ", to ".join(filter(None, (threat_name(each), goal_name(each))))
        cells = threat, f"{len(each.labels):,}", percent(each.clean_accuracy), *figures
        rows.append((name, *cells, "yes" if each.trusted else "no"))
    return rows


def _pair_rows(comparison: Comparison, names: Sequence[str]) -> Rows:
    rows: Rows = []
    for pair in comparison.differences:
        higher = names[pair.second if pair.gain > 0 else pair.first]
        outcome = f"{higher} is higher" if pair.p_value < SIGNIFICANT else "too close to tell"
        gains = f"{_points(pair.gain)} points{_where(comparison, pair)}", f"{_points(pair.clean_gain)} points"
        cells = f"{pair.images:,}", gains[0], f"{pair.p_value:.2g}", gains[1]
        label = f"{names[pair.second]} over {names[pair.first]}"
        rows.append((label, *cells, outcome + " (the threats differ)" * (not pair.same_threat)))
    return rows


def summary(comparison: Comparison, names: Sequence[str]) -> str:
    """Say in one sentence how the report that gains most differs from the earliest that it shares images with."""
    if not comparison.differences:
        return "No two reports share images, so there is no paired test."
    pair = min(comparison.differences, key=lambda each: (not each.same_threat, each.first, -each.gain))
    first, second, size = names[pair.first], names[pair.second], f"{abs(pair.gain) * 100:.1f} points"
    robust = f"keeps {size} {'more' if pair.gain > 0 else 'less'} accuracy under attack{_where(comparison, pair)} than"
    robust = f"{robust} {first}" if pair.gain else f"keeps as much accuracy under attack as {first}"
    chance = ", which could be chance" * bool(pair.gain and pair.p_value >= SIGNIFICANT)
    change = f"{abs(pair.clean_gain) * 100:.1f} points of clean accuracy"
    clean = "with the same clean accuracy"
    if pair.clean_gain:
        clean = f"at a cost of {change}" if pair.clean_gain < 0 < pair.gain else f"and loses {change}"
        clean = f"and gains {change}" if pair.clean_gain > 0 else clean
    doubted = [names[n] for n in (pair.first, pair.second) if not comparison.reports[n].trusted]
    caveats = ["the threats differ"] * (not pair.same_threat) + [
        f"the audit of {name} is not trusted" for name in doubted
    ]
    return f"{second} {robust}{chance}, {clean}{', but ' * bool(caveats)}{' and '.join(caveats)}."


def _class_rows(comparison: Comparison, pair: Difference) -> Rows:
    names = comparison.reports[pair.first].class_names or comparison.reports[pair.second].class_names
    changes = sorted(pair.by_class, key=lambda each: (each.gain, each.clean_gain))[:MOST_CLASSES]
    return [(class_name(names, c.label), f"{c.images:,}", _points(c.clean_gain), _points(c.gain)) for c in changes]


def comparison_table(comparison: Comparison, names: Names = None) -> Group:
    """Set audits side by side for the terminal.

    Args:
        comparison: What `uf.compare` returned.
        names: A name for each of its reports, in place of its own.

    Returns:
        A sentence, a table of the reports and one of the paired tests, to be printed with `rich.print`.
    """
    names = names or comparison.names
    pairs = [table(_pair_rows(comparison, names), PAIR_COLUMNS)] if comparison.differences else []
    return Group(Text(summary(comparison, names), "bold"), table(report_rows(comparison, names), COLUMNS), *pairs)


def page_values(comparison: Comparison, names: Sequence[str]) -> dict[str, Any]:
    """What the template of a comparison needs."""
    by_norm: dict[str, dict[str, Report]] = {}
    for name, report in zip(names, comparison.reports, strict=True):
        if not report.parts:
            by_norm.setdefault(report.norm, {})[name] = report
    earliest = min((pair.first for pair in comparison.differences), default=0)
    against_it = (pair for pair in comparison.differences if pair.first == earliest)
    return {
        "comparison": comparison,
        "names": names,
        "summary": summary(comparison, names),
        "reports": [COLUMNS, *report_rows(comparison, names)],
        "pairs": [PAIR_COLUMNS, *_pair_rows(comparison, names)],
        "by_norm": by_norm,
        "by_class": {f"{names[p.second]} over {names[p.first]}": _class_rows(comparison, p) for p in against_it},
    }


def comparison_page(comparison: Comparison, names: Names = None) -> str:
    """Make a web page that sets audits side by side, with their paired tests, their curves and the change by class.

    Args:
        comparison: What `uf.compare` returned.
        names: A name for each of its reports, in place of its own.

    Returns:
        The page's HTML. It holds its own pictures, so it needs no other file.
    """
    return render("comparison.html", **page_values(comparison, names or comparison.names))


def _against_the_first(comparison: Comparison) -> dict[int, Difference]:
    return {pair.second: pair for pair in comparison.differences if pair.first == 0}


def comparison_csv(comparison: Comparison) -> str:
    """Write a comparison for a spreadsheet.

    Args:
        comparison: What `uf.compare` returned.

    Returns:
        CSV text with a line for each report, which ends with its gains over the first. Accuracies run from 0 to 1.
    """
    rows, pairs = list[Sequence[object]]([CSV_COLUMNS]), _against_the_first(comparison)
    for number, (name, r) in enumerate(zip(comparison.names, comparison.reports, strict=True)):
        robust = (None, None, None) if r.radius is None else (r.robust_accuracy, *r.interval)
        own = name, threat_name(r), goal_name(r), len(r.labels), r.clean_accuracy, *robust, r.median_radius, r.trusted
        p = pairs.get(number)
        gains = (p.images, p.radius, p.gain, p.p_value, p.clean_gain, p.clean_p_value) if p else [None] * 6
        rows.append((*own, *gains))
    return csv_text(rows)


def comparison_latex(comparison: Comparison) -> str:
    """Write a comparison for a paper.

    Args:
        comparison: What `uf.compare` returned.

    Returns:
        A LaTeX `table` with a row for each report and its gain over the first. It needs the package booktabs.
    """
    pairs, rows = _against_the_first(comparison), []
    for number, row in enumerate(report_rows(comparison, comparison.names)):
        pair = pairs.get(number)
        rows.append((*row, *((_points(pair.gain), f"{pair.p_value:.2g}") if pair else ("", ""))))
    caption = f"{summary(comparison, comparison.names)} Gains are in points over the first row, with paired tests."
    return latex_table(caption, (*COLUMNS, "Gain", "p"), rows)


def comparison_json(comparison: Comparison) -> str:
    """Write a comparison as JSON: its reports as in `audit_json`, each with its folder, and their differences."""
    reports = [{"folder": name, **summary_of(r)} for name, r in zip(comparison.names, comparison.reports, strict=True)]
    return json.dumps({"reports": reports, "differences": list(map(asdict, comparison.differences))}, indent=2)


def save_comparison(comparison: Comparison, folder: PathLike) -> None:
    """Write `report.html`, `comparison.csv` and `comparison.tex`. They replace an earlier comparison's all at once.

    Args:
        comparison: What `uf.compare` returned.
        folder: A folder that is new, empty, or from an earlier comparison.

    Raises:
        InputError: The folder holds something else.
    """
    texts = comparison_page(comparison), comparison_csv(comparison), comparison_latex(comparison)
    write_together(folder, "compare", dict(zip(FILES, texts, strict=True)))
