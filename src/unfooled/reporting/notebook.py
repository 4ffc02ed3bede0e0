"""What a notebook shows for a result: the first parts of its page, with styles that stay inside the cell."""

from unfooled.attacks import Result
from unfooled.evaluation import Comparison, Evaluation, Report
from unfooled.reporting import comparisons, evaluation_tables, wording
from unfooled.reporting.gallery import report_gallery
from unfooled.reporting.pages import render


def html_of(value: Report | Result | Comparison | Evaluation) -> str:
    """A piece of HTML with no script, in which every name is escaped."""
    if isinstance(value, Report):
        return render("audit.html", in_notebook=True, report=value, shown=report_gallery(value, 3), glimpses=None)
    if isinstance(value, Result):
        rows = wording.attack_rows(value, value.threat)
        return render("attack.html", in_notebook=True, title="", result=value, threat=value.threat, rows=rows)
    if isinstance(value, Comparison):
        return render("comparison.html", in_notebook=True, **comparisons.page_values(value, value.names))
    table = {"caption": evaluation_tables.caption(value), "rows": list(evaluation_tables.cells(value))}
    return render("evaluation.html", in_notebook=True, evaluation=value, header=evaluation_tables.HEADER, **table)
