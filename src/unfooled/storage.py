"""Images that stay on disk until they are sliced, so that memory does not grow with a data set."""

import json
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from unfooled.errors import InputError
from unfooled.files import naming, write_atomically

PIECE = 2**22  # values that are moved at a time
IN_MEMORY = 2**26  # bytes of a Dataset's images that are worth no file
CODES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}


def raw(tensor: Tensor) -> memoryview:
    """The bytes of `tensor`, in row-major order."""
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


class Shelf:
    """A tensor's rows in an open file, from `offset` on. It closes the file when it is no longer used.

    A slice or a tensor of row numbers reads those rows. `place` is the file's path or, if it has none, its folder.
    """

    device = torch.device("cpu")

    def __init__(self, file: Any, offset: int, shape: Sequence[int], dtype: torch.dtype, place: Path) -> None:
        self.file, self.offset, self.shape, self.dtype, self.place = file, offset, torch.Size(shape), dtype, place
        self._close = weakref.finalize(self, file.close)

    @classmethod
    def empty(cls, folder: Path | None, like: Tensor) -> Self:
        """For rows like those of `like`, in a file that has no name, and so can't be left behind.

        The file lies in `folder`, or else in the system's temporary folder.
        """
        folder = folder or Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return cls(tempfile.TemporaryFile(buffering=0, dir=folder), 0, (0, *like.shape[1:]), like.dtype, folder)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def folder(self) -> Path:
        return self.place if self.place.is_dir() else self.place.parent

    def _transfer(self, row: int, tensor: Tensor, move: Callable[[memoryview], int]) -> None:
        """Read or write all of `tensor` at `row`. One call of the system's may move only a part."""
        rest = raw(tensor)
        with naming(self.place):
            self.file.seek(self.offset + row * self.shape[1:].numel() * self.dtype.itemsize)
            while len(rest):
                if not (done := move(rest)):
                    raise InputError(f"{self.place} is cut off.")
                rest = rest[done:]

    def _numbers(self, rows: slice | Tensor) -> Sequence[int]:
        if isinstance(rows, slice):
            return range(len(self))[rows]
        return (rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows % max(len(self), 1)).tolist()

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        numbers = self._numbers(rows)
        tensor = torch.empty(len(numbers), *self.shape[1:], dtype=self.dtype)
        if isinstance(numbers, range) and numbers.step == 1:
            self._transfer(numbers.start, tensor, self.file.readinto)
        else:
            for number, row in zip(numbers, tensor, strict=True):
                self._transfer(number, row, self.file.readinto)
        return tensor

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        self._transfer(rows.start, values.to(self.dtype), self.file.write)
        self.resize(max(len(self), rows.start + len(values)))

    def resize(self, count: int) -> Self:
        self.shape = torch.Size((count, *self.shape[1:]))
        return self

    def move_to_unnamed_file(self) -> None:
        """Let go of the file, and keep the rows."""
        copy = Shelf.empty(self.folder, self[:0])
        for piece in pieces(self):
            copy[len(copy) :] = piece
        self._close()
        copy._close.detach()
        self.file, self.offset, self.place = copy.file, 0, copy.place
        self._close = weakref.finalize(self, copy.file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a tensor, since an open file can be neither."""
        return torch.as_tensor, (self[:],)


class Selection(Shelf):
    """The rows `index` of another shelf, none of which is read yet."""

    def __init__(self, whole: Shelf, index: slice | Tensor) -> None:
        self.whole, self.index = whole, torch.tensor(whole._numbers(index), dtype=torch.long)
        self.shape, self.dtype, self.place = torch.Size((len(self.index), *whole.shape[1:])), whole.dtype, whole.place

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.whole[self.index[: len(self)][rows if isinstance(rows, slice) else rows.cpu()]]


Rows = Tensor | Shelf
_OPEN: "weakref.WeakSet[Shelf]" = weakref.WeakSet()  # those that `open_images` made


def selected(rows: Rows, index: slice | Tensor) -> Rows:
    """Some of `rows`. Those on disk stay there."""
    return rows[index] if isinstance(rows, Tensor) else Selection(rows, index)


def collected(batches: Iterable[Tensor], folder: Path | None, *, in_memory: float = IN_MEMORY) -> Rows:
    """The batches joined: as a tensor if they take at most `in_memory` bytes, and otherwise in a file in `folder`."""
    parts, shelf, size = list[Tensor](), None, 0
    for batch in batches:
        parts.append(batch)
        if (size := size + batch.nbytes) > in_memory:
            shelf = Shelf.empty(folder, batch) if shelf is None else shelf
            while parts:
                shelf[len(shelf) :] = parts.pop(0)
    return shelf if shelf is not None else parts[0] if len(parts) == 1 else torch.cat(parts)


def release(path: Path) -> None:
    """Make this process let go of the file `path`, which Windows can't replace while it is open."""
    for shelf in list(_OPEN):
        if shelf.place == path.resolve():
            shelf.move_to_unnamed_file()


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
    shelves = {name: Shelf(path.open("rb"), *layout, path.resolve()) for name, layout in layouts.items()}
    _OPEN.update(shelves.values())
    return {**shelves}
