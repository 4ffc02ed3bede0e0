"""Images that stay on disk until they are sliced, so that memory does not grow with a data set."""

import json
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import torch
from torch import Tensor

from unfooled.runtime.files import naming, write_atomically

PIECE = 2**22  # values that are moved at a time
IN_MEMORY = 2**26  # bytes of a Dataset's images that are worth no file
CODES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}


def raw(tensor: Tensor) -> memoryview:
    """The bytes of `tensor`, in row-major order."""
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


class DiskTensor:
    """A tensor that stays in a file. A slice, or a tensor of row numbers, reads those rows.

    Args:
        file: An open file, which is closed when it is no longer used.
        offset: Where the first row begins, in bytes.
        shape: The tensor's shape.
        dtype: Its type.
        place: The file's path or, if it has none, its folder.
    """

    device = torch.device("cpu")

    def __init__(self, file: Any, offset: int, shape: Sequence[int], dtype: torch.dtype, place: Path) -> None:
        self.file, self.offset, self.shape, self.dtype, self.place = file, offset, torch.Size(shape), dtype, place
        self.row_bytes, self._close = self.shape[1:].numel() * dtype.itemsize, weakref.finalize(self, file.close)

    @classmethod
    def empty(cls, folder: Path | None, like: Tensor) -> Self:
        """For rows like those of `like`, in a file that has no name, and so can't be left behind.

        The file lies in `folder`, or else in the system's temporary folder.
        """
        folder = folder or Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return cls(tempfile.TemporaryFile(dir=folder), 0, (0, *like.shape[1:]), like.dtype, folder)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def folder(self) -> Path:
        """The folder that the file lies in."""
        return self.place if self.place.is_dir() else self.place.parent

    def _numbers(self, rows: slice | Tensor) -> np.ndarray:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        return (rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows % max(len(self), 1)).cpu().numpy()

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        """The file is mapped anew each time, since the pages of a lasting map would count as the process's memory."""
        return np.memmap(self.file, np.uint8, "r", self.offset, (len(self), self.row_bytes))[numbers]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        if not len(numbers := self._numbers(rows)):
            return torch.empty(0, *self.shape[1:], dtype=self.dtype)
        return torch.from_numpy(self._read(numbers)).view(self.dtype).view(-1, *self.shape[1:])

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        with naming(self.place):  # not through a map, where a full disk would kill the process
            self.file.seek(self.offset + rows.start * self.row_bytes)
            self.file.write(raw(values.to(self.dtype)))
            self.file.flush()
        self.shape = torch.Size((max(len(self), rows.start + len(values)), *self.shape[1:]))

    def move_to_unnamed_file(self) -> None:
        """Let go of the file, and keep the rows."""
        copy = DiskTensor.empty(self.folder, self[:0])
        for piece in pieces(self):
            copy[len(copy) :] = piece
        self._close()
        copy._close.detach()
        self.file, self.offset, self.place = copy.file, 0, copy.place
        self._close = weakref.finalize(self, copy.file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a tensor, since an open file can be neither."""
        return torch.as_tensor, (self[:],)


class _Selection(DiskTensor):
    """The rows `index` of another tensor on disk, none of which is read yet."""

    def __init__(self, whole: DiskTensor, index: slice | Tensor) -> None:
        self.whole, self.index = whole, whole._numbers(index)
        self.shape, self.dtype, self.place = torch.Size((len(self.index), *whole.shape[1:])), whole.dtype, whole.place

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        return self.whole._read(self.index[numbers])


Pixels = Tensor | DiskTensor
_OPEN: weakref.WeakSet[DiskTensor] = weakref.WeakSet()  # those that `open_images` made


def selected(rows: Pixels, index: slice | Tensor) -> Pixels:
    """Some of `rows`. Those on disk stay there."""
    return rows[index] if isinstance(rows, Tensor) else _Selection(rows, index)


def collected(batches: Iterable[Tensor], folder: Path | None, *, in_memory: float = IN_MEMORY) -> Pixels:
    """The batches joined: as a tensor if they take at most `in_memory` bytes, and otherwise in a file in `folder`."""
    parts, on_disk, size = list[Tensor](), None, 0
    for batch in batches:
        parts.append(batch)
        if (size := size + batch.nbytes) > in_memory:
            on_disk = DiskTensor.empty(folder, batch) if on_disk is None else on_disk
            while parts:
                on_disk[len(on_disk) :] = parts.pop(0)
    return on_disk if on_disk is not None else parts[0] if len(parts) == 1 else torch.cat(parts)


def release(path: Path) -> None:
    """Make this process let go of the file `path`, which Windows can't replace while it is open."""
    for on_disk in list(_OPEN):
        if on_disk.place == path.resolve():
            on_disk.move_to_unnamed_file()


def pieces(rows: Pixels) -> Iterator[Tensor]:
    """`rows` in order, a few megabytes at a time."""
    size = max(1, PIECE // max(1, rows.shape[1:].numel()))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def as_floats(pixels: Tensor) -> Tensor:
    """Bytes as floats in [0, 1], and floats as they are."""
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def write_images(path: Path, tensors: Mapping[str, Pixels]) -> None:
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


def open_images(path: Path, names: Sequence[str]) -> dict[str, Pixels]:
    """The float tensors `names` of a safetensors file. They stay readable if the file is replaced or removed."""
    with safetensors.safe_open(path, "np"), path.open("rb") as file:  # the library checks the header and the length
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    types, tensors = {code: dtype for dtype, code in CODES.items()}, {}
    for name in names:
        layout = 8 + length + header[name]["data_offsets"][0], header[name]["shape"], types[header[name]["dtype"]]
        tensors[name] = DiskTensor(path.open("rb"), *layout, path.resolve())
    _OPEN.update(tensors.values())
    return {**tensors}
