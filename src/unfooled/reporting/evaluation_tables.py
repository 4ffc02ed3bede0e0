"""An evaluation as a table for the terminal, and as files for a paper."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from rich.console import Group
from rich.text import Text

from unfooled.evaluation import Evaluation
from unfooled.reporting import wording
from unfooled.reporting.tables import table
from unfooled.runtime.files import PathLike, claim_folder, replaced_together, write_atomically
from unfooled.threats import stored_threat

HEADER = "Attack", "Accuracy", "95% interval", "Range over seeds"
FILES = "evaluation.json", "evaluation.csv", "evaluation.tex"
LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "∞": r"$_\infty$"}
)


def _caption(evaluation: Evaluation) -> str:
    images, seeds = (
        f"{evaluation.images:,} images" + (f" of {evaluation.data_name}" if evaluation.data_name else ""),
        len(evaluation.seeds),
    )
    threat = stored_threat(evaluation.norm, evaluation.radius)
    return (
        f"Accuracy of {evaluation.model_name} on {images} at {threat}, as the mean of {seeds} seed{'s' * (seeds > 1)}. "
        "The worst case of each image is over all attacks and seeds."
        + ("" if evaluation.trusted else " The audit does not trust its figure, so the true one may be lower.")
    )


def _cells(evaluation: Evaluation) -> Iterator[tuple[str, str, str, str]]:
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
    return Group(Text(_caption(evaluation), "bold"), table(_cells(evaluation), HEADER), *notes)


def evaluation_latex(evaluation: Evaluation) -> str:
    """Write an evaluation for a paper.

    Args:
        evaluation: What `uf.evaluate` returned.

    Returns:
        A LaTeX `table`, which needs the package booktabs.
    """
    header, *rows = (" & ".join(c.translate(LATEX) for c in row) + r" \\" for row in (HEADER, *_cells(evaluation)))
    caption = rf"\caption{{{_caption(evaluation).translate(LATEX)}}}"
    body = r"\toprule", header, r"\midrule", *rows[:-1], r"\midrule", rows[-1], r"\bottomrule"
    return "\n".join(
        (
            r"\begin{table}",
            r"\centering",
            caption,
            r"\begin{tabular}{lrrr}",
            *body,
            r"\end{tabular}",
            r"\end{table}",
            "",
        )
    )


def evaluation_csv(evaluation: Evaluation) -> str:
    """Write an evaluation for a spreadsheet.

    Args:
        evaluation: What `uf.evaluate` returned.

    Returns:
        CSV text with a line for each row, and accuracies from 0 to 1. A name that a spreadsheet would take for a
        formula gets an apostrophe in front.
    """
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        (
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
    )
    for row in evaluation.rows:
        figures = (
            row.accuracy,
            *(row.interval or (None, None)),
            min(row.by_seed, default=None),
            max(row.by_seed, default=None),
        )
        name = "'" + row.name if row.name.lstrip().startswith(tuple("=+-@")) else row.name
        writer.writerow((name, *figures, row.passes, row.settings, row.note))
    return text.getvalue()


def save_evaluation(evaluation: Evaluation, folder: PathLike) -> None:
    """Write `evaluation.json`, `evaluation.csv` and `evaluation.tex`. They replace an earlier evaluation's all at once.

    Args:
        evaluation: What `uf.evaluate` returned.
        folder: A folder that is new, empty, or from an earlier evaluation.

    Raises:
        InputError: The folder holds something else.
    """
    claim_folder(Path(folder), "evaluate")
    texts = evaluation.model_dump_json(), evaluation_csv(evaluation), evaluation_latex(evaluation)
    with replaced_together(Path(folder), FILES) as staging:
        for name, text in zip(FILES, texts, strict=True):
            write_atomically(staging / name, text.encode())
