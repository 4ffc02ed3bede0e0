"""Tables and JSON for the terminal. Every cell is plain text, so that a name can't be read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from unfooled.attacks import Result
from unfooled.evaluation import Report
from unfooled.evaluation.paper_table import Evaluation
from unfooled.evaluation.report import PER_IMAGE
from unfooled.reporting import wording
from unfooled.threats import Threat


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
    tables = [table(wording.audit_rows(report))]
    if rows := wording.corruption_rows(report):
        tables.append(table(rows, ("Corruption", "slight", "", "", "severe")))
    return Group(Text(wording.verdict(report), "bold"), *tables, *notes)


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


def summary_of(report: Report) -> dict[str, Any]:
    """A report without its per-image lists, as values that JSON has."""
    left_out: Any = dict.fromkeys(PER_IMAGE, True) | {"parts": {"__all__": {"robust"}}}
    return json.loads(report.model_dump_json(exclude=left_out))


def audit_json(report: Report) -> str:
    """Write a report without its per-image lists as JSON. The text is ASCII, which any code page can show."""
    return json.dumps(summary_of(report), indent=2)


def evaluation_json(evaluation: Evaluation) -> str:
    """Write an evaluation without its per-image lists as JSON."""
    return json.dumps(evaluation.model_dump(exclude={"rows": {"__all__": {"right"}}}), indent=2)
