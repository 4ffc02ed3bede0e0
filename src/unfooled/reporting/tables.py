"""Tables and JSON for the terminal. Every cell is plain text, so that a name can't be read as markup."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from unfooled.attacks import Result
from unfooled.evaluation import Comparison, Report
from unfooled.evaluation.paper_table import Evaluation
from unfooled.reporting import wording
from unfooled.threats import Threat

PER_IMAGE = {"labels", "clean", "robust", "clean_predictions", "predictions", "image_names"}


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ("", "")) -> Table:
    """Make a table for the terminal.

    Args:
        rows: The text of each row's cells.
        header: The name of each column. If all are empty, no header is shown.

    Returns:
        The table, to be printed with `rich.print`.
    """
    columns = (Column(Text(name), overflow="fold") for name in header)
    made = Table(*columns, box=box.SIMPLE_HEAD, show_header=any(header))
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def audit_table(report: Report) -> Group:
    """Sum up an audit for the terminal.

    Args:
        report: The audit's report.

    Returns:
        The verdict, a table of the figures and the findings, to be printed with `rich.print`.
    """
    notes = []
    for finding in report.findings:
        status, colour = ("handled", "yellow") if finding.resolved else ("unresolved", "red")
        notes.append(Text.assemble((f"{finding.code} ({status}): ", colour), finding.message))
    notes += [Text(f"Self-check: {text}")] if report.trusted and (text := wording.self_check(report)) else []
    notes += [Text(text, "yellow")] if (text := wording.too_few(report)) else []
    return Group(Text(wording.verdict(report), "bold"), table(wording.audit_rows(report)), *notes)


def attack_table(result: Result, threat: Threat, more: Iterable[Sequence[str]] = ()) -> Table:
    """Sum up an attack for the terminal.

    Args:
        result: What the attack returned.
        threat: The threat that it was run in.
        more: Further rows, each a name and a value.

    Returns:
        A table of the attack's successes, distances and cost, to be printed with `rich.print`.
    """
    return table([*wording.attack_rows(result, threat), *more])


def comparison_table(comparison: Comparison, names: Sequence[str]) -> Group:
    """Set audits side by side for the terminal.

    Args:
        comparison: What `uf.compare` returned.
        names: A name for each of its reports.

    Returns:
        A table of the reports and one of the paired tests, to be printed with `rich.print`.
    """
    reports = table(wording.report_rows(comparison, names), wording.REPORT_COLUMNS)
    if pairs := wording.pair_rows(comparison, names):
        return Group(reports, table(pairs, wording.PAIR_COLUMNS))
    return Group(reports, Text("No two reports share images, so there is no paired test."))


def audit_json(report: Report) -> str:
    """Write a report without its per-image lists as JSON. The text is ASCII, which any code page can show."""
    return json.dumps(report.model_dump(exclude=PER_IMAGE), indent=2)


def comparison_json(comparison: Comparison, names: Sequence[str]) -> str:
    """Write a comparison as JSON: its reports as in `audit_json`, each with its folder, and their differences."""
    reports = [{"folder": n, **r.model_dump(exclude=PER_IMAGE)} for n, r in zip(names, comparison.reports, strict=True)]
    return json.dumps({"reports": reports, "differences": list(map(asdict, comparison.differences))}, indent=2)


def evaluation_json(evaluation: Evaluation) -> str:
    """Write an evaluation without its per-image lists as JSON."""
    return json.dumps(evaluation.model_dump(exclude={"rows": {"__all__": {"right"}}}), indent=2)
