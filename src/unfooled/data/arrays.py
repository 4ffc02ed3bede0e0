"""Images and labels in a NumPy `.npz` file, read as they are needed."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unfooled.data.choosing import Reading, Splits
from unfooled.data.collection import MOST_IMAGES, Collection, Images, UnlabelledError
from unfooled.data.columns import as_label
from unfooled.data.names import split_named, split_of_word, words
from unfooled.data.pictures import DARKEST_WHITE, Framing, Shape, fitted, scaled, scaled_to_bytes, to_bytes
from unfooled.errors import InputError
from unfooled.runtime.inputs import as_labels, as_pixels
from unfooled.runtime.storage import DiskTensor, Pixels, pieces

ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "img", "x", "data", "arr_0"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "arr_1"), "labels"),
}
LARGEST_READ = 2**28  # bytes that are read at once: one image, all the labels, or an array that is stored by columns


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    """Turn the errors of reading into an `InputError` that begins with `place`."""
    try:
        yield
    except UnlabelledError:
        raise
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{place}: {error}") from error


class Array(Images):
    """Images as NCHW, as NHWC or, if they are grey, as NHW."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key, self.name = path, key, f"{path}: {key}"
        self.rows, self.process = _open_rows(path, key), os.getpid()
        self._shape = self._channels_first(torch.empty(self.rows.shape, device="meta")).shape

    @staticmethod
    def _channels_first(x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x[:, None]
        return x.permute(0, 3, 1, 2) if x.shape[1] > max(x.shape[3], 3) and x.shape[3] <= 4 else x

    @cached_property
    def _are_bytes(self) -> bool:
        return any(piece.numpy().max() >= DARKEST_WHITE for piece in pieces(self.rows))

    def _image(self, index: int, white: float | None) -> Tensor:
        if self.process != os.getpid():  # a DataLoader's workers must not share one position in the file
            self.rows, self.process = _open_rows(self.path, self.key), os.getpid()
        x = self._channels_first(self.rows[index : index + 1])
        if white is None and not x.is_floating_point() and not self._are_bytes:
            raise ValueError(
                f"all the images' values are whole numbers under {DARKEST_WHITE}, so it is unclear which is white. "
                "Give --white-level, such as 1, 16 or 255."
            )
        if white is None and x.is_floating_point() and not x.max() > DARKEST_WHITE:
            return as_pixels(x)[0]
        if x.dtype == torch.uint8 and white in (None, 255):
            return x[0]
        white = white or (1 if x.is_floating_point() else 255)
        return torch.from_numpy((scaled_to_bytes if white == 255 else scaled)(x[0].numpy(), white))

    def read(self, index: int, framing: Framing) -> Tensor:
        with _errors_at(f"{self.name}, image {index}"):
            image = self._image(index, framing.white_level)
            if image.shape == framing.shape:  # then it has been prepared already
                return image
            if image.dtype != torch.uint8 and framing.white_level is None:
                raise ValueError(
                    f"it has the shape {tuple(image.shape)}, and the model takes {framing.shape}. "
                    "Floats are resized only with --white-level, such as 1, which rounds them to 8 bits."
                )
            pixels = (image if image.dtype == torch.uint8 else to_bytes(image)).permute(1, 2, 0).squeeze(2)
            if len(image) > 4:
                raise ValueError(f"it has {len(image)} channels, and only grey or colour images can be resized")
            return fitted(Image.fromarray(pixels.contiguous().numpy()), framing)

    def shape(self, index: int) -> Shape:
        return self._shape[1], self._shape[2], self._shape[3]


def _header(path: Path, key: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype]:
    """The array's file, read up to its values; its shape; whether it is stored by columns; and its type."""
    with zipfile.ZipFile(path) as archive:  # its file stays open for as long as the member is
        member = archive.open(f"{key}.npy")
    old = np.lib.format.read_magic(member) == (1, 0)
    return member, *(np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)


def _read_whole(path: Path, key: str) -> np.ndarray:
    member, shape, _, dtype = _header(path, key)
    with member:
        if math.prod(shape) * dtype.itemsize > LARGEST_READ:
            raise ValueError(
                f"{key} has to be read whole, and is larger than {LARGEST_READ >> 20} MB, which is the limit for that. "
                "Save images with np.ascontiguousarray, and labels as class indices."
            )
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


class _Member(DiskTensor):
    """An array inside an archive. It may be compressed, so it can't be mapped."""

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        rows = np.empty((len(numbers), self.row_bytes), np.uint8)
        for number, row in zip(numbers.tolist(), rows, strict=True):
            self.file.seek(self.offset + number * self.row_bytes)
            if self.file.readinto(row.data) < len(row):
                raise InputError(f"{self.place} is cut off.")
        return rows


def _open_rows(path: Path, key: str) -> Pixels:
    member, shape, by_column, dtype = _header(path, key)
    with ExitStack() as closing:
        closing.enter_context(member)
        if dtype.kind not in "uifb":
            raise ValueError(f"{key} holds {dtype}, not numbers")
        if len(shape) not in (3, 4):
            raise ValueError(
                f"{key} must have the shape (images, height, width), with or without channels, not {shape}."
            )
        if not math.prod(shape):
            raise ValueError(f"there are no images in {key}, whose shape is {shape}.")
        if shape[0] > MOST_IMAGES or math.prod(shape[1:]) * max(dtype.itemsize, 4) > LARGEST_READ:
            raise ValueError(
                f"{key} has the shape {shape}. The limits are {MOST_IMAGES:,} images, and {LARGEST_READ >> 20} MB for "
                "one image as floats. Scale them down."
            )
        if by_column or not dtype.isnative:
            return torch.from_numpy(_read_whole(path, key).astype(dtype.newbyteorder("="), order="C"))
        closing.pop_all()
    return _Member(member, member.tell(), shape, torch.from_numpy(np.empty(0, dtype)).dtype, path)


def _collection(path: Path, keys: dict[str, str]) -> Collection:
    with _errors_at(f"{path} can't be used"):
        if "labels" not in keys:
            raise UnlabelledError(f"{path} has {keys['images']}, but no labels for them.")
        images, values = Array(path, keys["images"]), _read_whole(path, keys["labels"])
        if values.dtype.kind in "US" and values.size != len(images.rows):
            raise ValueError(f"There are {len(images.rows)} images but {values.size} labels.")
        cells = values.astype(str).ravel() if values.dtype.kind in "US" else as_labels(values, len(images.rows))
        labels = [as_label(cell) or "" for cell in cells.tolist()]
        if not all(labels):
            kind = ValueError if any(labels) else UnlabelledError
            raise kind(f"image {labels.index('')} of {keys['images']} has no label.")
        return Collection(images, range(len(labels)), labels, [f"Image {number}" for number in range(len(labels))])


def read(path: Path, reading: Reading) -> Splits:
    """The arrays may be named `images` and `labels`, or `x` and `y`, and for splits `x_test` or `test_images`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is cut off, or is not an .npz file.")
    with _errors_at(f"{path} can't be used"), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    keys: dict[str | None, dict[str, str]] = {}
    for key in names:
        split = " ".join(word for word in words(key) if split_of_word(word)) + "".join(filter(str.isdecimal, key))
        rest = key if key in ROLES else " ".join(word for word in words(key) if not split_of_word(word))
        role = "labels" if key == reading.label_column else ROLES.get(rest)
        if not role or (role == "labels" and reading.label_column not in (None, key)):
            continue
        if (other := keys.setdefault(split_named(split) and split, {}).setdefault(role, key)) != key:
            advice = " Name one with --label-column." * (role == "labels")
            raise InputError(f"In {path}, {other} and {key} could each be the {role}.{advice}")
    found = {split: partial(_collection, path, pair) for split, pair in keys.items() if "images" in pair}
    if not found or (list(found) == [None] and len(keys[None]) < 2):
        raise InputError(f"{path} needs arrays named images and labels, or x and y, and has {', '.join(names)}")
    return {**found}
