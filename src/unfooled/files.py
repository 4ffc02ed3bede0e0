"""Writing files so that a crash never leaves half of one, and nothing of the user's is replaced."""

import glob
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from unfooled.errors import InputError

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes | Iterable[bytes | memoryview], *, durable: bool = True) -> None:
    """Make `path` hold all of `content`, or leave it as it was. If `durable`, also across a power cut."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sweep(path: Path) -> None:
    """Remove what a killed process left while it wrote `path` or, if that is a folder, anything in it."""
    name = f".{glob.escape(path.name[:40])}.{'?' * 32}.partial"
    for partial in path.rglob(f".*.{'?' * 32}.partial") if path.is_dir() else path.parent.glob(name):
        partial.unlink(missing_ok=True)


def claim_folder(folder: Path, purpose: str) -> None:
    """Take `folder` for a command's output, if it is new, empty, or from an earlier run of that command."""
    mark = folder / f".unfooled-{purpose}"
    if folder.exists() and not mark.exists():
        if not folder.is_dir():
            raise InputError(f"{folder} is a file. The output needs a folder.")
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} already holds something else. Choose a new or empty folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()
    sweep(folder)
