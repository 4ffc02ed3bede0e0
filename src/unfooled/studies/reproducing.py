"""`reproduce`: run one study at one scale, into a folder.

A study is a module with a `TITLE`, an `INTRODUCTION`, a function `steps` that plans its measurements, and a class
`Analysis` that turns their results into departures from the paper, claims, tables and plots.
"""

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
from unfooled.studies.schedule import run_steps
from unfooled.studies.vote_steps import VoteExperiments

STUDIES = {"bio": bio, "kernel-vote": kernel_vote, "combined": combined}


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
    """Run a study, or finish one that was started in `out`, and write its page, plots and data there.

    Args:
        study: "bio", "kernel-vote" or "combined".
        out: The folder to write to. It must be new, empty, or from an earlier run of the same study at the same scale.
        scale: "smoke", "laptop", "paper", or a `Scale` of your own.
        networks: A folder of trained networks, which any run that needs the same ones reuses. By default it is
            `networks` inside `out`.
        data_dir: Where the named data sets are kept.
        device: The device to run on. By default it is CUDA where there is one.
        workers: How many processes share the steps. With more than one, the calling script must guard its work with
            `if __name__ == "__main__"`.
        say: A function that is given each line of progress.

    Returns:
        The study's claims with their verdicts, its tables, and the data of its plots.

    Raises:
        InputError: A name is unknown, a stored result is damaged, or `out` holds something else.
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
    cache = StudyCache(folder, Path(networks or folder / "networks"), Path(data_dir) if data_dir else None, place)
    analysis = chosen.Analysis(scale, run_steps(cache, chosen.steps(cache, scale), workers, say))
    record = Study(
        name=study,
        title=chosen.TITLE,
        scale=scale.name,
        introduction=chosen.INTRODUCTION,
        departures=list(analysis.departures()),
        claims=list(analysis.claims()),
        tables=list(analysis.tables()),
        plots=list(analysis.plots()),
    )
    record.save(folder, {"figure-4": VoteExperiments(cache, scale).figure_4()} if chosen is kernel_vote else {})
    return record
