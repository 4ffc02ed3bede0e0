"""`reproduce`: run one study at one scale, into a folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from unfooled import __version__
from unfooled.errors import InputError, choose, require_count
from unfooled.reporting.studies import Study
from unfooled.runtime.devices import pick_device
from unfooled.runtime.files import PathLike, claim_folder, write_atomically
from unfooled.studies import bio, combined, kernel_vote
from unfooled.studies.cache import StudyCache
from unfooled.studies.scales import SCALES, Scale
from unfooled.studies.schedule import finish

STUDIES = {"bio": bio, "kernel-vote": kernel_vote, "combined": combined}  # each has `steps` and `report`


def reproduce(
    study: str,
    out: PathLike,
    *,
    scale: str | Scale = "laptop",
    networks: PathLike | None = None,
    data_dir: PathLike | None = None,
    device: str | None = None,
    workers: int = 1,
    say: Callable[[str], None] = partial(print, flush=True),  # noqa: B008
) -> Study:
    """Run a study, or finish one that was started in `out`, and write its page and data there.

    Trained networks are kept in the folder `networks`, and reused by any run that needs the same ones. Several
    `workers` are processes that share the steps; a script that asks for them needs `if __name__ == "__main__"`.
    """
    require_count("workers", workers, most=64)
    chosen, folder, place = choose("study", study, STUDIES), Path(out), pick_device(device)
    scale = scale if isinstance(scale, Scale) else choose("scale", scale, SCALES)
    claim_folder(folder, "reproduce")
    mark, settings = folder / "steps" / "settings.txt", f"{study}\n{scale!r}\n{__version__}\n".encode()
    if mark.exists() and mark.read_bytes() != settings:
        raise InputError(
            f"{folder} holds another study, another scale or another version of unfooled. Choose a new folder; "
            f"--networks {folder / 'networks'} reuses what was trained."
        )
    write_atomically(mark, settings)
    shop = StudyCache(folder, Path(networks or folder / "networks"), Path(data_dir) if data_dir else None, place)
    record, pictures = chosen.report(shop, scale, finish(shop, chosen.steps(shop, scale), workers, say))
    record.save(folder, pictures)
    return record
