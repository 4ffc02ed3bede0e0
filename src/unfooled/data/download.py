"""Fetching a data set's files, and telling whole ones from damaged ones."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from unfooled.errors import InputError
from unfooled.runtime.progress import bar


class _Meter:
    """Our progress bar, in the shape that pooch drives."""

    total = 0

    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update

    def update(self, count: int) -> None:
        self._update(advance=count, total=self.total or None)

    def reset(self) -> None:
        self._update(completed=0)

    def close(self) -> None:
        """The bar's own context closes it."""


def download(url: str, checksum: str, path: Path) -> Path:
    """Fetch `url` to `path`. A file that fails its checksum never gets that name."""
    import pooch
    import requests

    try:
        with bar(f"Downloading {path.name}", None) as update:
            downloader = pooch.HTTPDownloader(progressbar=_Meter(update), chunk_size=1 << 16)
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
    except requests.RequestException as error:
        raise InputError(
            f"Could not download {path.name} from {url} ({type(error).__name__}). Check the connection, "
            f"or put the file in {path.parent}, or name a folder that has the data with --data-dir."
        ) from error
    except ValueError as error:
        raise InputError(f"The download of {path.name} from {url} failed its checksum and was discarded.") from error
    return path


def verified(content: bytes, md5: str, path: Path) -> bytes:
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise damaged(path)
    return content


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} does not match the official checksum: it is cut off, damaged or from another data set. "
        "Remove it, or use another --data-dir, and the data will be downloaded."
    )
