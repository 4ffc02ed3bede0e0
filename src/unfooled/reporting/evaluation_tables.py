"""An evaluation as a table for the terminal, and as files for a paper."""

from collections.abc import Iterator

from rich.console import Group
from rich.text import Text

from unfooled.evaluation import Evaluation
from unfooled.reporting import wording
from unfooled.reporting.latex import latex_table
from unfooled.reporting.tables import table
from unfooled.runtime.display import csv_text
from unfooled.runtime.files import PathLike, write_together
from unfooled.threats import stored_threat

HEADER = "Attack", "Accuracy", "95% interval", "Range over seeds"
CSV_HEADER = (
    "attack",
    "accuracy",
    "interval_low",
    "interval_high",
    "lowest_seed",
    "highest_seed",
    "passes",
    "settings",
    "note",
)
FILES = "evaluation.json", "evaluation.csv", "evaluation.tex"


def caption(evaluation: Evaluation) -> str:
    images, seeds = (
        f"{evaluation.images:,} images" + (f" of {evaluation.data_name}" if evaluation.data_name else ""),
        len(evaluation.seeds),
    )
    threat = evaluation.threat or stored_threat(evaluation.norm, evaluation.radius)
    return (
        f"Accuracy of {evaluation.model_name} on {images} at {threat}, as the mean of {seeds} seed{'s' * (seeds > 1)}. "
        "The worst case of each image is over all attacks and seeds."
        + ("" if evaluation.trusted else " The audit does not trust its figure, so the true one may be lower.")
    )


def cells(evaluation: Evaluation) -> Iterator[tuple[str, str, str, str]]:
    for row in evaluation.rows:
        if row.accuracy is None or row.interval is None:
            yield row.name, "-", "", ""
        else:
            seeds = wording.span((min(row.by_seed), max(row.by_seed))) if len(row.by_seed) > 1 else ""
            yield row.name, wording.percent(row.accuracy), wording.span(row.interval), seeds


def evaluation_table(evaluation: Evaluation) -> Group:
    """Show an evaluation in the terminal.

    Args:
        evaluation: What `uf.evaluate` returned.

    Returns:
        Its caption, its table and its notes, to be printed with `rich.print`.
    """
    notes = (Text(f"{row.name}: {row.note}", "yellow") for row in evaluation.rows if row.note)
    return Group(Text(caption(evaluation), "bold"), table(cells(evaluation), HEADER), *notes)


def evaluation_latex(evaluation: Evaluation) -> str:
    """Write an evaluation for a paper.

    Args:
        evaluation: What `uf.evaluate` returned.

    Returns:
        A LaTeX `table`, which needs the package booktabs.
    """
    *attacks, worst = cells(evaluation)
    return latex_table(caption(evaluation), HEADER, attacks, [worst])


def evaluation_csv(evaluation: Evaluation) -> str:
    """Write an evaluation for a spreadsheet.

    Args:
        evaluation: What `uf.evaluate` returned.

    Returns:
        CSV text with a line for each row, and accuracies from 0 to 1. A name that a spreadsheet would take for a
        formula gets an apostrophe in front.
    """
    rows: list[tuple[object, ...]] = [CSV_HEADER]
    for row in evaluation.rows:
        seeds = min(row.by_seed, default=None), max(row.by_seed, default=None)
        rows.append(
            (row.name, row.accuracy, *(row.interval or (None, None)), *seeds, row.passes, row.settings, row.note)
        )
    return csv_text(rows)


def save_evaluation(evaluation: Evaluation, folder: PathLike) -> None:
    """Write `evaluation.json`, `evaluation.csv` and `evaluation.tex`. They replace an earlier evaluation's all at once.

    Args:
        evaluation: What `uf.evaluate` returned.
        folder: A folder that is new, empty, or from an earlier evaluation.

    Raises:
        InputError: The folder holds something else.
    """
    texts = evaluation.model_dump_json(), evaluation_csv(evaluation), evaluation_latex(evaluation)
    write_together(folder, "evaluate", dict(zip(FILES, texts, strict=True)))
