"""A CSV file of paths and labels."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from unfooled.data.choosing import Reading, Splits
from unfooled.data.columns import LABELS, PATHS, SPLITS, divided, headed, label_heading, split_column
from unfooled.data.folders import SUFFIXES, is_image, listed_files
from unfooled.data.names import printable
from unfooled.errors import InputError

SEPARATORS = ",;\t|"
SPACED = re.compile(
    rf"^[ \t]*(.+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})) +(?=\S)", re.IGNORECASE | re.MULTILINE
)
LONGEST_TITLE, LARGEST = 50, 2**28  # rows above the header; bytes


def read_text(path: Path) -> str:
    """A text file, saved as UTF-8, as UTF-16, or by Windows in a Western European language."""
    from charset_normalizer import from_bytes

    if path.stat().st_size > LARGEST:
        raise InputError(f"{path} is larger than {LARGEST >> 20} MB, which is the limit.")
    readings = from_bytes(path.read_bytes(), cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=1)
    text = next((each for each in readings if each.encoding == "utf_8"), readings.best())  # prefer UTF-8
    if text is None:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return str(text)


class Layout(NamedTuple):
    separator: str
    header: int  # its line, or the one before the first image if there is none
    headings: list[str]


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))


def _layout(text: str) -> Layout | None:
    starts = {separator: list(islice(_rows(text[: 2**16], separator), LONGEST_TITLE)) for separator in SEPARATORS}
    rows = sorted((line, separator, cells) for separator, start in starts.items() for line, cells in start)
    above: dict[str, tuple[int, list[str]]] = {}  # the last row before the first image
    wide = set()
    for line, separator, cells in rows:
        filled = [number for number, cell in enumerate(cells) if cell]
        images = [number for number in filled if is_image(cells[number])]
        if headed(cells, PATHS) and headed(cells, LABELS):
            return Layout(separator, line, cells)
        if len(filled) < 2 or separator in wide:
            continue
        if not images:
            above[separator] = line, cells
            continue
        header, headings = above.get(separator, (0, []))
        if len(headings) == len(cells) and (len(filled) > 2 or headed(headings, SPLITS)):
            return Layout(separator, header, ["path" if n == images[0] else name for n, name in enumerate(headings)])
        if len(filled) == 2 and len(images) == 1:  # two columns need no names
            names = {images[0]: "path", sum(filled) - images[0]: "label"}
            return Layout(separator, line - 1, [names.get(number, "") for number in range(len(cells))])
        wide.add(separator)
    return None


def read(path: Path, reading: Reading) -> Splits:
    """Paths are relative to the file's folder. Without other separators, a space separates a path from its label."""
    text = read_text(path)
    try:
        if (layout := _layout(text)) is None:
            layout = _layout(text := SPACED.sub("\\1\t", text))
        if layout is None:
            raise InputError(
                f"{path} needs a column of image paths, headed path, file or image, and one of labels, headed label or "
                f"class. Its first row is {text.strip().partition(chr(10))[0][:80].strip()!r}."
            )
        lines, rows = _body(text, layout, path)
    except csv.Error as error:
        raise InputError(f"{path} can't be read as CSV: {error}.") from error
    table = dict(reversed(list(zip(layout.headings, zip(*rows, strict=True), strict=True))))
    headings = [heading for heading in layout.headings if heading]
    if repeated := headed([h for h in headings if headings.count(h) > 1], (*PATHS, *LABELS, *SPLITS)):
        raise InputError(f"{path} has two columns headed {repeated[0]!r}. Rename or remove one.")
    paths = max(headed(headings, PATHS), key=lambda heading: is_image(table[heading][0]))
    labels = label_heading(headings, table.__getitem__, reading, path)
    others = [heading for heading in table if heading not in (paths, labels)]
    splits = split_column(others, table.__getitem__, path) if reading.finds_splits else None
    names = list(map(printable, table[paths]))
    files = listed_files(table[paths], [path.parent], lambda row: f"{path}, line {lines[row]}")
    return divided(files, table[labels], names, lambda row: f"{path}, line {lines[row]}: {names[row]}", splits, reading)


def _body(text: str, layout: Layout, path: Path) -> tuple[list[int], list[list[str]]]:
    """The lines and the cells of the rows below the header, all as wide as it is."""
    lines, rows, width = [], [], len(layout.headings)
    for line, cells in _rows(text, layout.separator):
        repeats_header = not any(map(is_image, cells)) and headed(cells, PATHS) and headed(cells, LABELS)
        if line > layout.header and not repeats_header:
            if any(cells[width:]):
                raise InputError(
                    f"{path}, line {line} has more cells than the header. "
                    f"Put a value with {layout.separator!r} in quotes."
                )
            lines.append(line)
            rows.append((cells + [""] * width)[:width])
    if not rows:
        raise InputError(f"{path} lists no images.")
    return lines, rows
