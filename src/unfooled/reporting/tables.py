"""Tables for the terminal. Every cell is plain text, so that a name can't be read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from unfooled.attacks import Result
from unfooled.evaluation import Comparison, Report
from unfooled.reporting import wording
from unfooled.threats import Threat


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ("", "")) -> Table:
    made = Table(
        *(Column(Text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_header=any(header)
    )
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def audit_table(report: Report) -> Group:
    findings = (
        Text.assemble(
            (f"{f.code} ({'handled' if f.resolved else 'unresolved'}): ", "yellow" if f.resolved else "red"), f.message
        )
        for f in report.findings
    )
    notes = [Text(f"Self-check: {text}")] if report.trusted and (text := wording.self_check(report)) else []
    notes += [Text(text, "yellow")] if (text := wording.too_few(report)) else []
    return Group(Text(wording.verdict(report), "bold"), table(wording.audit_rows(report)), *findings, *notes)


def attack_table(result: Result, threat: Threat, more: Iterable[Sequence[str]] = ()) -> Table:
    return table([*wording.attack_rows(result, threat), *more])


def comparison_table(comparison: Comparison, names: Sequence[str]) -> Group:
    pairs = wording.pair_rows(comparison, names)
    tests = (
        table(pairs, wording.PAIR_COLUMNS)
        if pairs
        else Text("No two reports share images, so there is no paired test.")
    )
    return Group(table(wording.report_rows(comparison, names), wording.REPORT_COLUMNS), tests)
