"""Images that stay on disk until they are sliced, so that memory does not grow with a data set."""

import json
import math
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from unfooled.files import write_atomically

PIECE = 2**22  # values that are moved at a time
CODES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}


def raw(tensor: Tensor) -> memoryview:
    """The bytes of `tensor`, in row-major order."""
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


class Shelf:
    """A tensor's rows in an open file, from `offset` on. It closes the file when it is no longer used."""

    device = torch.device("cpu")

    def __init__(self, file: Any, offset: int, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, torch.Size(shape), dtype
        weakref.finalize(self, file.close)

    @classmethod
    def empty(cls, folder: Path, like: Tensor) -> Self:
        """For rows like those of `like`, in a file of `folder` that has no name, and so can't be left behind."""
        folder.mkdir(parents=True, exist_ok=True)
        return cls(tempfile.TemporaryFile(dir=folder), 0, (0, *like.shape[1:]), like.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def _seek(self, row: int) -> None:
        self.file.seek(self.offset + row * self.shape[1:].numel() * self.dtype.itemsize)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        tensor = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
        self._seek(start)
        if tensor.numel() and self.file.readinto(raw(tensor)) != tensor.nbytes:
            raise OSError(f"{self.file.name} is cut off.")
        return tensor

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        self._seek(rows.start)
        self.file.write(raw(values.to(self.dtype)))
        self.resize(max(len(self), rows.start + len(values)))

    def resize(self, count: int) -> Self:
        self.shape = torch.Size((count, *self.shape[1:]))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a tensor, since an open file can be neither."""
        return torch.as_tensor, (self[:],)


Rows = Tensor | Shelf


def first(rows: Rows, count: int) -> Rows:
    return rows[:count] if isinstance(rows, Tensor) else rows.resize(count)


def pieces(rows: Rows) -> Iterator[Tensor]:
    size = max(1, PIECE // max(1, rows.shape[1:].numel()))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def as_floats(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def write_images(path: Path, tensors: Mapping[str, Rows]) -> None:
    """Write a safetensors file of floats piece by piece, which the library's own writer can't."""
    header, end = {}, 0
    # The widest type first, so that every tensor starts at a multiple of its item size.
    types = {name: as_floats(rows[:0]).dtype for name, rows in tensors.items()}
    order = sorted(tensors, key=lambda name: -types[name].itemsize)
    for name in order:
        shape = tensors[name].shape
        start, end = end, end + shape.numel() * types[name].itemsize
        header[name] = {"dtype": CODES[types[name]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))

    def content() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        yield from (raw(as_floats(piece)) for name in order for piece in pieces(tensors[name]))

    write_atomically(path, content())


def open_images(path: Path, names: Sequence[str]) -> dict[str, Rows]:
    """The float tensors `names` of a safetensors file. They stay readable if the file is replaced or removed."""
    with safetensors.safe_open(path, "np"), path.open("rb") as file:  # the library checks the header and the length
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    types = {code: dtype for dtype, code in CODES.items()}
    layouts = {
        name: (8 + length + (e := header[name])["data_offsets"][0], e["shape"], types[e["dtype"]]) for name in names
    }
    return {name: Shelf(path.open("rb"), *layout) for name, layout in layouts.items()}
