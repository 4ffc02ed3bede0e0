"""A folder with a folder of images for each class, or with one such folder for each split."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unicodedata import normalize

from unfooled.data.choosing import NO_SPLITS, Reading, Splits
from unfooled.data.collection import Collection, Encoded, UnlabelledError
from unfooled.data.columns import divided
from unfooled.data.names import plain, printable, split_named
from unfooled.errors import InputError
from unfooled.runtime.files import MARK, PathLike

# These include formats that can't be read, such as raw photographs, so that those are refused and not silently skipped.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
SUFFIXES |= {".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".dcm"}
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
OUTPUTS = ("audit", "attack", "compare", "demo", "reproduce")  # the commands that write a folder
UNLABELLED = ("images", "unknown", "unlabeled", "unlabelled", "test")  # the one folder of a split that has no classes
DEEPEST = 16


def image_files(paths: Sequence[PathLike]) -> Encoded:
    if not paths:
        raise InputError("There are no images.")
    return Encoded(list(map(printable, paths)), list(map(Path, paths)).__getitem__)


def listed_files(names: Sequence[str], roots: Sequence[Path], places: Callable[[int], str]) -> Encoded:
    """The files that a table lists, from the first of `roots` that has them. `places` names a row in a message."""
    paths = []
    for row, name in enumerate(names):
        spellings = name, normalize("NFC", name), normalize("NFD", name)  # macOS writes an accent as a second character
        files = (root / Path(each.replace("\\", "/")).expanduser() for each in spellings for root in roots)
        if (file := next(filter(Path.is_file, files), None)) is None:
            raise InputError(f"{places(row)}: there is no file {name!r}. Paths start from the folder {roots[0]}.")
        paths.append(file)
    return image_files(paths)


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES  # noqa: PTH122  # many times faster than a Path


def _is_output(folder: Path) -> bool:
    has_examples = (folder / "examples.safetensors").exists()
    saved_report = has_examples and all(e.is_file() and not is_image(e.name) for e in folder.iterdir())
    return saved_report or any((folder / f"{MARK}{name}").exists() for name in OUTPUTS)


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders and the files in `folder`, in order, without our own outputs and hidden or system files."""
    with os.scandir(folder) as listing:
        found = sorted((e for e in listing if e.name[0] != "." and e.name not in SYSTEM_FOLDERS), key=lambda e: e.name)
    if dangling := [entry.path for entry in found if entry.is_symlink() and not Path(entry).exists()]:
        raise InputError(f"{printable(dangling[0])} is a link that leads nowhere. Mend it, or remove it.")
    folders = [folder / entry.name for entry in found if entry.is_dir()]
    return [each for each in folders if not _is_output(each)], [folder / e.name for e in found if not e.is_dir()]


def _images_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > DEEPEST:
        raise InputError(f"{folder} lies more than {DEEPEST} folders deep. Does a link lead in a circle?")
    folders, files = entries(folder)
    yield from (file for file in files if is_image(file.name))
    for inner in folders:
        yield from _images_under(inner, depth + 1)


def _with_images(folder: Path) -> list[Path]:
    """The folders in `folder` that hold an image, at any depth."""
    return [inner for inner in entries(folder)[0] if next(_images_under(inner), None)]


def _unwrapped(folder: Path) -> Path:
    """An archive often puts all it holds in one more folder, as in `photos/photos/` or `seg_test/seg_test/`."""
    for _ in range(DEEPEST):
        inner = _with_images(folder)
        if len(inner) != 1 or any(is_image(file.name) for file in entries(folder)[1]):
            break
        below = _with_images(inner[0])
        holds_splits = not split_named(inner[0].name) and any(split_named(each.name) for each in below)
        if not (holds_splits or (below and inner[0].name == folder.resolve().name)):
            break
        folder = inner[0]
    return folder


def read(folder: Path, reading: Reading) -> Splits:
    """The folder's splits, if it has folders such as `train` and `test` with the classes inside; else all of it."""
    if not reading.finds_splits:
        return _classes(folder, reading)
    folder = _unwrapped(folder)
    inner = _with_images(folder)
    named = [each for each in inner if split_named(each.name)]
    divisions, wanted = {split_named(each.name) for each in named}, reading.split or ""
    asked = split_named(wanted) in divisions or plain(wanted) in {plain(each.name) for each in inner}
    nested = [each for each in named if _with_images(each)]
    if asked or (nested and (len(named) == len(inner) or (len(divisions) > 1 and 2 * len(named) >= len(inner)))):
        return {printable(each.name): partial(_split, each) for each in inner}
    if nested or (len(divisions) > 1 and 2 * len(named) > len(inner)):
        names = ", ".join(repr(printable(each.name)) for each in [*named, *(e for e in inner if e not in named)][:6])
        raise InputError(
            f"The folders in {folder} ({names}) could be splits or classes. If they are splits, each needs a "
            "folder for each class; choose one with --split. If they are classes, pass --split none."
        )
    return _classes(folder, reading)


def _split(folder: Path) -> Collection:
    if len(inner := _with_images(folder)) == 1 and plain(inner[0].name) in UNLABELLED and not _with_images(inner[0]):
        raise UnlabelledError(f"the images in {inner[0]} have no labels.")
    return _classes(_unwrapped(folder), Reading(NO_SPLITS))[None]()


def _classes(folder: Path, reading: Reading) -> Splits:
    folders, files = entries(folder)
    found = [(path, printable(inner.name)) for inner in folders for path in _images_under(inner)]
    if loose := [file for file in files if is_image(file.name)]:
        raise (InputError if found else UnlabelledError)(
            f"{printable(loose[0])} is in no class's folder. Put each image in a folder named after its class, "
            "or list the images with their labels in a CSV file, and name that."
        )
    if not found:
        raise InputError(f"There are no images in {folder}. It needs a folder of images for each class.")
    paths, labels = zip(*found, strict=True)
    names = [printable(path.relative_to(folder).as_posix()) for path in paths]
    classes = [printable(inner.name) for inner in folders]
    return divided(image_files(paths), labels, names, names.__getitem__, None, reading, classes)
