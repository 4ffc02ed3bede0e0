"""A CSV file of paths and labels."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from unfooled.data.collection import Collection, plain, printable, split_named
from unfooled.data.folders import Files, is_image
from unfooled.errors import InputError

PATHS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename", "image", "img")
LABELS = ("label", "class", "classname", "labelname", "category", "target", "classid", "labelid", "labels")
SEPARATORS = ",;\t|"
LONGEST_TITLE, LARGEST = 50, 2**28  # rows above the header; bytes


def read_text(path: Path) -> str:
    """A text file, saved as UTF-8, as UTF-16, or by Windows in a Western European language."""
    from charset_normalizer import from_bytes

    if path.stat().st_size > LARGEST:
        raise InputError(f"{path} is larger than {LARGEST >> 20} MB, which is the limit.")
    text = from_bytes(path.read_bytes(), cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return str(text)


class Layout(NamedTuple):
    separator: str
    header: int  # its line, or the one before the first image if there is none
    columns: tuple[int, int]  # of the paths and of the labels
    split: int | None
    width: int


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))


def _column(cells: Sequence[str], names: Sequence[str]) -> int | None:
    keys = [plain(cell).replace(" ", "") for cell in cells]
    return next((keys.index(name) for name in names if name in keys), None)


def _layout(text: str, path: Path) -> Layout:
    starts = {separator: list(islice(_rows(text[: 2**16], separator), LONGEST_TITLE)) for separator in SEPARATORS}
    rows = sorted((line, separator, cells) for separator, start in starts.items() for line, cells in start)
    wide = set()
    for line, separator, cells in rows:
        paths, labels = _column(cells, PATHS), _column(cells, LABELS)
        if paths is not None and labels is not None:
            return Layout(separator, line, (paths, labels), _column(cells, ("split", "subset")), len(cells))
        filled = [number for number, cell in enumerate(cells) if cell]
        images = [number for number in filled if is_image(cells[number])]
        if len(filled) == 2 and len(images) == 1 and separator not in wide:  # two columns need no names
            return Layout(separator, line - 1, (images[0], sum(filled) - images[0]), None, len(cells))
        if len(filled) > 2 and images:
            wide.add(separator)
    raise InputError(
        f"{path} needs a column of image paths, headed path, file or image, and one of labels, headed label or class. "
        f"Its first row is {text.strip().partition(chr(10))[0][:80].strip()!r}."
    )


def read(path: Path) -> dict[str | None, Collection]:
    """Paths are relative to the file's folder. A column headed `split` divides the images into splits."""
    text = read_text(path)
    found: dict[str | None, list[tuple[Path, str, str]]] = {}
    try:
        layout = _layout(text, path)
        for line, cells in _rows(text, layout.separator):
            if line > layout.header:
                cells += [""] * (layout.width - len(cells))
                if _column(cells, PATHS) != layout.columns[0]:  # a header that is repeated, as in joined files
                    split, *entry = _entry(cells, layout, path, line)
                    found.setdefault(split, []).append(tuple(entry))  # type: ignore[arg-type]
    except csv.Error as error:
        raise InputError(f"{path} can't be read as CSV: {error}.") from error
    if not found:
        raise InputError(f"{path} lists no images.")
    columns = {split: tuple(zip(*rows, strict=True)) for split, rows in found.items()}
    return {split: Collection(Files(files), labels, names) for split, (files, labels, names) in columns.items()}


def _entry(cells: list[str], layout: Layout, path: Path, line: int) -> tuple[str | None, Path, str, str]:
    place, (name, label) = f"{path}, line {line}", (cells[column] for column in layout.columns)
    if any(cells[layout.width :]):
        raise InputError(f"{place} has more cells than the header. Put a value with {layout.separator!r} in quotes.")
    spellings = name, normalize("NFC", name), normalize("NFD", name)  # macOS writes an accent as a second character
    files = (path.parent / Path(spelling.replace("\\", "/")).expanduser() for spelling in spellings)
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise InputError(f"{place}: there is no file {name!r}. Paths start from the folder of the CSV file.")
    if not label:
        raise InputError(f"{place}: {name} has no label.")
    split = None if layout.split is None else split_named(cells[layout.split])
    if layout.split is not None and split is None:
        raise InputError(f"{place}: the split must be train, validation or test, not {cells[layout.split]!r}.")
    return split, file, label, printable(name)
