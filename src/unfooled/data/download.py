"""Fetching a data set's files, and checking them against their official checksums."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

from unfooled.errors import InputError
from unfooled.runtime.progress import bar


def download(url: str, checksum: str, path: Path) -> Path:
    """Fetch `url` to `path`. A download that fails its checksum is discarded."""
    import pooch
    import requests

    try:
        with bar(f"Downloading {path.name}", None) as update:
            # Our progress bar, behind the part of tqdm's interface that pooch uses.
            meter = SimpleNamespace(total=0, reset=lambda: update(completed=0), close=lambda: None)
            meter.update = lambda count: update(advance=count, total=meter.total or None)
            downloader = pooch.HTTPDownloader(progressbar=meter, chunk_size=1 << 16)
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
