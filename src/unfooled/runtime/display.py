"""How results show themselves in a notebook, and become tables."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from unfooled.runtime.files import PathLike, write_atomically


class Displayed:
    """A notebook shows the value's page. `reporting` makes that, and is imported only when a notebook asks."""

    def _repr_html_(self) -> str:
        return str(import_module("unfooled.reporting.notebook").html_of(self))


class Picture(bytes):
    """The bytes of a PNG file, which a notebook shows."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"Picture({len(self):,} bytes of PNG)"


def as_list(column: Tensor | Iterable[Any] | None, count: int) -> list[Any]:
    """A table's column, which may be missing. Floats keep the nine digits that tell them apart."""
    if isinstance(column, Tensor):
        return [float(f"{each:.9g}") for each in column.tolist()] if column.is_floating_point() else column.tolist()
    return [None] * count if column is None else list(column)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Rows as CSV. Text that a spreadsheet would take for a formula gets an apostrophe in front. NaN is left out."""

    def cell(value: object) -> object:
        if isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))):
            return "'" + value
        return None if isinstance(value, float) and math.isnan(value) else value

    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def write_csv(path: PathLike, columns: Mapping[str, Sequence[Any]]) -> None:
    """The byte order mark tells spreadsheets that the file is UTF-8."""
    write_atomically(path, csv_text([columns, *zip(*columns.values(), strict=True)]).encode("utf-8-sig", "replace"))


def data_frame(columns: Mapping[str, Sequence[Any]]) -> Any:
    """The `columns` as a `pandas.DataFrame`."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas. Install it with: pip install pandas") from error
    return pandas.DataFrame(columns)
