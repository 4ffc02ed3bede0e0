"""Parquet files, as Hugging Face data sets store images."""

import io
import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from unfooled.data.choosing import NO_SPLITS, Reading, Splits
from unfooled.data.collection import MOST_IMAGES, Collection, Encoded, UnlabelledError
from unfooled.data.columns import LABELS, PATHS, divided, headed, label_heading, split_column
from unfooled.data.folders import SYSTEM_FOLDERS, is_image, listed_files
from unfooled.data.names import printable, split_named
from unfooled.data.pictures import Source
from unfooled.errors import InputError, require_count

BATCH = 32
DEEPEST = 3  # folders, as in a clone's config/test/0000.parquet
SHARD_NUMBER = re.compile(r"([-_.]?\d+(-of-\d+)?(-[0-9a-f]{16})?)?$")


def _open(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError("Reading Parquet needs pyarrow. Install it with: pip install pyarrow") from error
    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except ValueError as error:
        raise InputError(f"{path} is cut off, or is not a Parquet file.") from error


class _ImageColumn:
    """The images in one column of several files. It reads forward a few rows at a time, and reopens to go back."""

    def __init__(self, paths: Sequence[Path], counts: Sequence[int], column: str, names: Sequence[str]) -> None:
        self.paths, self.column, self.names, self.starts = paths, column, names, [0, *accumulate(counts)]
        self.opened, self.first, self.cells = (0, 0), 0, list[Any]()
        self.batches: Iterator[Any] = iter(())

    def source(self, index: int) -> Source:
        shard = bisect_right(self.starts, index) - 1
        if self.opened != (os.getpid(), shard) or index < self.first:  # each of a DataLoader's workers opens its own
            self.opened, self.first, self.cells = (os.getpid(), shard), self.starts[shard], []
            self.batches = _open(self.paths[shard]).iter_batches(BATCH, columns=[self.column])
        while index >= self.first + len(self.cells):
            self.first, self.cells = self.first + len(self.cells), next(self.batches).column(0).to_pylist()
        cell = self.cells[index - self.first]
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if content:
            return io.BytesIO(content)
        if not (isinstance(cell, dict) and cell.get("path")):
            raise InputError(f"{self.names[index]} holds neither an image nor its path.")
        return self.paths[shard].parent / cell["path"]  # as Dataset.to_parquet leaves images that it read from files


def files_in(folder: Path, depth: int = 0) -> list[Path]:
    """The Parquet files in `folder` or, if it has none, in the folders below it that hold no images."""
    files, folders = [], []
    with os.scandir(folder) as listing:
        for entry in (each for each in listing if each.name[0] != "." and each.name not in SYSTEM_FOLDERS):
            if entry.name.lower().endswith(".parquet") and entry.is_file():
                files.append(folder / entry.name)
            elif depth and is_image(entry.name):
                return []
            elif entry.is_dir() and depth < DEEPEST:
                folders.append(folder / entry.name)
    return sorted(files) or [file for inner in sorted(folders) for file in files_in(inner, depth + 1)]


def read(paths: Sequence[Path], root: Path, reading: Reading) -> Splits:
    """The files `paths` in the folder `root`. A split's name is in theirs, in their folder's, or in a column."""
    groups: dict[str | None, list[Path]] = {}
    for path in paths:
        parts = *path.parent.relative_to(root).parts, SHARD_NUMBER.sub("", path.stem, count=1)
        groups.setdefault(printable("/".join(filter(None, parts))), []).append(path)
    if not (reading.finds_splits and any(split_named(name or "") for name in groups)):
        return read_table(paths, root, reading)

    def whole(files: list[Path]) -> Collection:
        return read_table(files, root, replace(reading, split=NO_SPLITS))[None]()

    return {name: partial(whole, files) for name, files in groups.items()}


def read_table(paths: Sequence[Path], root: Path, reading: Reading) -> Splits:
    """The files `paths` as one table, whatever their names."""
    first, schemas = paths[0], [_open(path).schema_arrow for path in paths]
    features, schema = _features(schemas[0]), schemas[0]
    for path, other in zip(paths, schemas, strict=True):
        if other.names != schema.names or _features(other) != features:
            raise InputError(f"{path} has other columns or classes than {first}.")

    @cache
    def column(heading: str) -> list[Any]:
        return [value for path in paths for value in _open(path).read([heading]).column(0).to_pylist()]

    def named(heading: str) -> list[Any]:
        """A column with its numbers replaced by the classes' names, if the file has them."""
        names = dict(enumerate(features.get(heading, ())))
        return [names.get(value) for value in column(heading)] if names else column(heading)

    counts = [_open(path).metadata.num_rows for path in paths]
    require_count(f"The number of rows in {first}", sum(counts), most=MOST_IMAGES)
    embedded = [field.name for field in schema if "binary" in str(field.type)]
    plain = [field.name for field in schema if not field.type.num_fields and field.name not in embedded]
    if len(features) == 1 and not (reading.label_column or headed(plain, LABELS)):
        reading = replace(reading, label_column=next(iter(features)))
    if not reading.label_column and not headed(plain, LABELS) and split_named(first.stem) == "test":
        raise UnlabelledError(f"{first} has no column of labels. Name one with --label-column.")
    labels = label_heading(plain, named, reading, first)
    rows = [f"{printable(path.name)}, row {n}" for path, count in zip(paths, counts, strict=True) for n in range(count)]
    if len(columns := (headed(embedded, PATHS) or embedded) if len(embedded) > 1 else embedded) == 1:
        images = Encoded(names := rows, _ImageColumn(paths, counts, columns[0], rows).source)
    elif not embedded and (columns := headed(plain, PATHS)):
        names = [printable(name) for name in column(columns[0])]
        images = listed_files(names, [first.parent, root], rows.__getitem__)
    else:
        raise InputError(f"{first} needs one column of images, or of their paths. It has: {', '.join(schema.names)}.")
    others = [heading for heading in plain if heading not in (columns[0], labels)]
    splits = split_column(others, named, first) if reading.finds_splits else None
    if embedded:  # or else `divided` would look for splits in the Parquet files' names
        splits = splits or [None] * len(rows)
    return divided(images, named(labels), names, rows.__getitem__, splits, reading, features.get(labels, ()))


def _features(schema: Any) -> dict[str, list[str]]:
    """The names of the classes in each column that has them, as Hugging Face's `datasets` stores them."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        return {name: list(map(str, each["names"])) for name, each in features.items() if "names" in each}
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"The Parquet file's description of its columns is damaged: {error}") from error
