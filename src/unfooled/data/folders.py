"""A folder with a folder of images for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from unfooled.data.collection import Collection, Encoded, printable, split_named
from unfooled.errors import InputError

# With those that can't be read, such as an iPhone's, so that they are refused by name and not silently left out.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
SUFFIXES |= {".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm"}
DEEPEST = 16


class Files(Encoded):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__([printable(path) for path in paths])
        self.paths = paths

    def source(self, index: int) -> Path:
        return self.paths[index]


def is_image(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders and the files in `folder`, in order, without those that systems leave behind."""
    with os.scandir(folder) as listing:
        found = sorted(
            (entry.name, entry.is_dir())
            for entry in listing
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "__pycache__", "@eaDir")
        )
    return [folder / name for name, is_dir in found if is_dir], [folder / name for name, is_dir in found if not is_dir]


def _images_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > DEEPEST:
        raise InputError(f"{folder} lies more than {DEEPEST} folders deep. Does a link lead in a circle?")
    folders, files = entries(folder)
    yield from (file for file in files if is_image(file.name))
    for inner in folders:
        yield from _images_under(inner, depth + 1)


def read(folder: Path) -> dict[str | None, Collection]:
    """The folder's splits, if it has folders such as `train` and `test` with the classes inside; else all of it."""
    folders, _ = entries(folder)
    splits = {split_named(inner.name): inner for inner in folders}
    if None in splits or len(splits) < len(folders) or not any(entries(inner)[0] for inner in folders):
        return {None: _classes(folder)}
    return {split: _classes(inner) for split, inner in splits.items() if entries(inner)[0]}


def _classes(folder: Path) -> Collection:
    folders, files = entries(folder)
    if loose := [file for file in files if is_image(file.name)]:
        raise InputError(
            f"{loose[0]} is in no class's folder. Put each image in a folder named after its class, "
            "or list the images with their labels in a CSV file, and name that."
        )
    found = [(path, printable(inner.name)) for inner in folders for path in _images_under(inner)]
    if not found:
        raise InputError(f"There are no images in {folder}. It needs a folder of images for each class.")
    paths, labels = zip(*found, strict=True)
    names = [printable(path.relative_to(folder).as_posix()) for path in paths]
    return Collection(Files(paths), labels, names, [printable(inner.name) for inner in folders])
