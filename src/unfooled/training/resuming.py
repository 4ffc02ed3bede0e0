"""The file beside a checkpoint from which an unfinished training run is resumed."""

import io
import time
import zipfile
from dataclasses import asdict, is_dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from unfooled import __version__, feedback
from unfooled.data import Split
from unfooled.defenses import RandomizedSmoothing
from unfooled.errors import InputError
from unfooled.io.weights import read_pickled
from unfooled.models import Normalize
from unfooled.models.digests import code_digest
from unfooled.runtime.files import PathLike, sweep, write_atomically
from unfooled.runtime.records import digest
from unfooled.runtime.storage import pieces
from unfooled.training.history import Epoch, History
from unfooled.training.trainer import Trainer

SAVE_INTERVAL = 20.0  # seconds between two saves within an epoch


def progress_file(out: PathLike) -> Path:
    return Path(out).with_name(f"{Path(out).name}.progress")


def _intact(path: Path) -> bool:
    """`torch.save` stores a checksum with each tensor, which `torch.load` does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile, ValueError, EOFError:
        return False


def read_progress(out: PathLike) -> dict[str, Any] | None:
    """What an unfinished run has stored beside `out`, if there is one."""
    sweep(Path(out))
    sweep(path := progress_file(out))
    if not path.exists():
        return None
    if not _intact(path):
        raise InputError(f"{path} is damaged: it fails its checksum. Remove it, or pass --overwrite, to start afresh.")
    stored = read_pickled(path)
    if not (isinstance(stored, dict) and stored.get("format_version") == 1 and "trainer" in stored):
        raise InputError(f"{path} was not written by this version of unfooled. Move it, or choose another out.")
    return stored


class Progress:
    """Stores `trainer`, `history` and the `best` weights so far in the file that belongs to `out`."""

    def __init__(
        self, out: PathLike, trainer: Trainer, history: History, best: dict[str, Tensor], validation: Split, seed: int
    ) -> None:
        self.out, self.path, self.group = Path(out), progress_file(out), trainer.group
        self.trainer, self.history, self.best, self.saved_at = trainer, history, best, time.monotonic()
        net, recipe, splits = trainer.net, dict(vars(trainer.recipe)), (trainer.split, validation)
        objective = recipe.pop("objective")
        # The initial weights are left out, since they differ between two runs of a program that does not seed them.
        layout = [(name, tuple(tensor.shape)) for name, tensor in net.state_dict().items()], feedback.rule_of(net)
        self.settings = {
            "network": digest([], repr(layout) + code_digest(net)),
            "normalisation": digest(t for m in net.modules() if isinstance(m, Normalize) for t in m.buffers()),
            "data set": digest(t for split in splits for t in chain(pieces(split.pixels), [split.labels])),
            "objective": repr(objective) if is_dataclass(objective) else getattr(objective, "__qualname__", ""),
            **{name.replace("_", " "): repr(value) for name, value in recipe.items()},
            "noise": repr([module.sigma for module in net.modules() if isinstance(module, RandomizedSmoothing)]),
            "seed": str(seed),
            **({} if trainer.chooses_precision else {"precision": str(trainer.bfloat16)}),
            "version of unfooled": __version__,
            "number of processes": str(self.group.size),
        }

    def resume(self, stored: dict[str, Any]) -> None:
        """Restore the run from what `read_progress` has read."""
        if other := [name for name, value in self.settings.items() if stored["settings"].get(name) != value]:
            raise InputError(
                f"{self.path} holds an unfinished run with another {' and '.join(other)}. "
                "Run that again to finish it, or remove the file to start afresh."
            )
        self.trainer.restore(stored["trainer"])
        self.trainer.bfloat16 = stored["settings"]["precision"] == "True"
        self.history.epochs[:] = [Epoch(**epoch) for epoch in stored["epochs"]]
        self.history.alignments[:] = [feedback.Alignment(**each) for each in stored["alignments"]]
        self.best.update(stored["best"])

    def save(self) -> None:
        stored = {
            "format_version": 1,
            "settings": self.settings | {"precision": str(self.trainer.bfloat16)},
            "trainer": self.trainer.state(),
            "epochs": [asdict(epoch) for epoch in self.history.epochs],
            "alignments": [asdict(each) for each in self.history.alignments],
            "best": self.best,
            "weight size": self.history.weight_size,
        }
        if self.group.is_main:
            with serialization.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
                torch.save(stored, buffer := io.BytesIO())
            write_atomically(self.path, [buffer.getbuffer()])
        self.saved_at = time.monotonic()

    def save_if_due(self) -> None:
        if self.trainer.step % 8 == 0 and self.group.broadcast(time.monotonic() - self.saved_at > SAVE_INTERVAL):
            self.save()

    def remove(self) -> None:
        if self.group.is_main:
            self.path.unlink(missing_ok=True)
