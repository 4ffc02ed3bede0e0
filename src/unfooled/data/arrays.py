"""Images and labels in a NumPy `.npz` file, read as they are needed."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unfooled.data.collection import Collection, Images, Shape, split_named
from unfooled.data.pictures import fitted
from unfooled.errors import InputError
from unfooled.inputs import as_labels, as_pixels
from unfooled.storage import Rows, Shelf

ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data", "arr 0"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "arr 1"), "labels"),
}


class Array(Images):
    """Images as NCHW, as NHWC or, if they are grey, as NHW."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key, self.name = path, key, f"{path}: {key}"
        self.rows = rows = _rows(path, key)
        self.process = os.getpid()
        if len(rows.shape) not in (3, 4):
            raise InputError(
                f"{self.name} must have the shape (images, height, width), with or without channels, "
                f"not {tuple(rows.shape)}."
            )

    def _image(self, index: int) -> Tensor:
        if self.process != os.getpid():  # a DataLoader's workers must not share one place in the file
            self.rows, self.process = _rows(self.path, self.key), os.getpid()
        try:
            x = self.rows[index : index + 1]
            x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2) if x.shape[1] > 4 >= x.shape[3] else x
            if not x.is_floating_point() and 0 <= x.long().min() <= x.long().max() <= 255:
                x = x.to(torch.uint8)
            return as_pixels(x)[0]
        except (InputError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{self.name}, image {index}: {error}") from error

    def read(self, index: int, shape: Shape, crop: float) -> Tensor:
        image = self._image(index)
        if image.shape == shape:  # then it has been prepared already
            return image
        if image.dtype != torch.uint8:
            raise InputError(
                f"{self.name} has images of shape {tuple(image.shape)}, and the model takes {shape}. "
                "Only uint8 images are resized."
            )
        return fitted(Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy()), shape, crop)

    def shapes(self) -> Iterable[Shape]:
        channels, height, width = self._image(0).shape
        return [(channels, height, width)]


def _rows(path: Path, key: str) -> Rows:
    with zipfile.ZipFile(path) as archive:  # its file stays open for as long as the member is
        member = archive.open(f"{key}.npy")
    old = np.lib.format.read_magic(member) == (1, 0)
    shape, by_column, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        member
    )
    if dtype.kind not in "uif":
        member.close()
        raise ValueError(f"{key} holds {dtype}, not numbers")
    if by_column or not dtype.isnative:
        with member:
            member.seek(0)
            return torch.from_numpy(np.lib.format.read_array(member).astype(dtype.newbyteorder("="), order="C"))
    return Shelf(member, member.tell(), shape, torch.from_numpy(np.empty(0, dtype)).dtype)


def _labels(values: np.ndarray, count: int) -> list[str]:
    if values.dtype.kind not in "US":
        return list(map(str, as_labels(values, count).tolist()))
    if values.size != count:
        raise InputError(f"There are {count} images but {values.size} labels.")
    return values.astype(str).ravel().tolist()


def read(path: Path) -> dict[str | None, Collection]:
    """The arrays may be named `images` and `labels`, or `x` and `y`, and for splits `x_test` or `test_images`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is cut off, or is not an .npz file.")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            keys: dict[str | None, dict[str, str]] = {}
            for key in arrays.files:
                words = re.split("[_ -]", key.lower())
                if role := ROLES.get(" ".join(word for word in words if not split_named(word))):
                    keys.setdefault(next(filter(None, map(split_named, words)), None), {})[role] = key
            found = {}
            for split, pair in keys.items():
                if len(pair) == 2:
                    images = Array(path, pair["images"])
                    names = [f"Image {number}" for number in range(len(images.rows))]
                    found[split] = Collection(images, _labels(arrays[pair["labels"]], len(names)), names)
            if not found:
                raise ValueError(
                    f"it needs arrays named images and labels, or x and y, and has {', '.join(arrays.files)}"
                )
            return found
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} can't be used: {error}") from error
