"""Writing files so that a crash never leaves half of one, and nothing of the user's is replaced."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from unfooled.errors import InputError

PathLike = str | os.PathLike[str]
MARK = ".unfooled-"  # and then the command, in the name of an empty file in each output folder
STAGING = ".unfooled.staging"  # the folder for new outputs while they are written
STAGED = ".unfooled.staged"  # and once all are


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Give `path` to an error of the system's that names no file, as that of a failed write does not."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: PathLike, content: bytes | Iterable[bytes | memoryview], *, durable: bool = True) -> None:
    """Make `path` hold all of `content`, or leave it as it was. If `durable`, also across a power cut."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        with naming(Path(*(part for part in path.parts if part != STAGING))), partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replaced_together(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty folder to write to. If the block ends well, what it holds replaces all the `names` of `folder`.

    The first name is the record. It is removed first and put in place last, so it never stands beside another run's
    files. If the process is killed in between, `finish_replacing` completes the change.
    """
    finish_replacing(folder)
    (staging := folder / STAGING).mkdir(parents=True)
    try:
        yield staging
        write_atomically(staging / ".removing", "\n".join(names).encode())
        staging.rename(folder / STAGED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    finish_replacing(folder)


def write_together(folder: PathLike, purpose: str, texts: Mapping[str, str]) -> None:
    """Claim `folder` for a command, and replace its files by these `texts`, of which the first is the record."""
    claim_folder(Path(folder), purpose)
    with replaced_together(Path(folder), list(texts)) as staging:
        for name, text in texts.items():
            write_atomically(staging / name, text.encode())


def finish_replacing(folder: Path) -> None:
    """Complete a change of `replaced_together` whose files were all written, and drop one whose files were not."""
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    staged = folder / STAGED
    removing, moving = staged / ".removing", staged / ".moving"  # the list of names, which also tells the phase
    if removing.exists():
        names = removing.read_text().split("\n")
        for old in sorted((e for e in folder.iterdir() if e.name in names), key=lambda entry: entry.name != names[0]):
            old.rename(staged / f".old-{old.name}")
        removing.rename(moving)
    if moving.exists():
        record = moving.read_text().split("\n")[0]
        for new in sorted(staged.glob("[!.]*"), key=lambda entry: entry.name == record):
            new.replace(folder / new.name)
    shutil.rmtree(staged, ignore_errors=True)


def sweep(path: Path) -> None:
    """Remove what a killed process left while it wrote `path` or, if that is a folder, anything in it."""
    name = f".{glob.escape(path.name[:40])}.{'?' * 32}.partial"
    for partial in path.rglob(f".*.{'?' * 32}.partial") if path.is_dir() else path.parent.glob(name):
        partial.unlink(missing_ok=True)


def claim_folder(folder: Path, purpose: str) -> None:
    """Take `folder` for a command's output, if it is new, empty, or from an earlier run of that command."""
    mark = folder / f"{MARK}{purpose}"
    if folder.exists() and not mark.exists():
        if not folder.is_dir():
            raise InputError(f"{folder} is a file. The output needs a folder.")
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} already holds something else. Choose a new or empty folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()
    finish_replacing(folder)
    sweep(folder)
