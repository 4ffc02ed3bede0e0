"""Parquet files, as Hugging Face data sets store images."""

import io
import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from unfooled.data.collection import Collection, Encoded, printable, split_named
from unfooled.data.pictures import Source
from unfooled.data.tables import LABELS
from unfooled.errors import InputError

BATCH = 32


def _open(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError("Reading Parquet needs pyarrow. Install it with: pip install pyarrow") from error
    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except ValueError as error:
        raise InputError(f"{path} is cut off, or is not a Parquet file.") from error


class Shards(Encoded):
    """Reading goes forward a few rows at a time, and starts a file anew to go back."""

    def __init__(self, paths: Sequence[Path], counts: Sequence[int], column: str) -> None:
        super().__init__(
            [f"{printable(p.name)}, row {row}" for p, n in zip(paths, counts, strict=True) for row in range(n)]
        )
        self.paths, self.column, self.starts = paths, column, [0, *accumulate(counts)]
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


def _columns(schema: Any, path: Path) -> tuple[str, str, list[str]]:
    """The column of images, that of labels, and the classes' names if the file has them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    images = [column.name for column in schema if "binary" in str(column.type)]
    labels = [name for wanted in LABELS for name in schema.names if name.lower().replace("_", "") == wanted]
    labels = labels or [name for name, feature in features.items() if "names" in feature]
    if len(images) != 1 or not labels or (len(labels) > 1 and labels[0].lower().replace("_", "") not in LABELS):
        raise InputError(f"{path} needs one column of images and one named label. It has: {', '.join(schema.names)}.")
    return images[0], labels[0], list(map(str, features.get(labels[0], {}).get("names", [])))


def _collection(paths: Sequence[Path], optional: bool) -> Collection | None:
    """None if it is `optional` and has no labels at all, as a test split often has not."""
    images, column, classes = _columns(_open(paths[0]).schema_arrow, paths[0])
    values = []
    for path in paths:
        if _columns((file := _open(path)).schema_arrow, path) != (images, column, classes):
            raise InputError(f"{path} has other columns or classes than {paths[0]}.")
        values.append(file.read([column]).column(0).to_pylist())
    shards = Shards(paths, list(map(len, values)), images)
    names = dict(enumerate(classes))
    labels = [(names.get(value) if classes else value) for shard in values for value in shard]
    if missing := [name for name, label in zip(shards.names, labels, strict=True) if label in (None, -1)]:
        if optional and len(missing) == len(labels):
            return None
        raise InputError(f"{missing[0]} has no label.")
    return Collection(shards, list(map(str, labels)), shards.names, classes)


def read(paths: Sequence[Path]) -> dict[str | None, Collection]:
    """Files with names such as `test-00000-of-00002.parquet` make a split."""
    groups: dict[str | None, list[Path]] = {}
    for path in paths:
        groups.setdefault(split_named(re.split(r"[-_.\d]", path.name)[0]) if len(paths) > 1 else None, []).append(path)
    found = {split: _collection(files, split == "test" and len(groups) > 1) for split, files in groups.items()}
    return {split: collection for split, collection in found.items() if collection}
