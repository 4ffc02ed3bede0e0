"""An audit's folder: which run it belongs to, and the blocks that are finished."""

import shutil
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.evaluation.block import Notes, Outcome
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.record import RECORD, RUN, Report
from unfooled.files import write_atomically
from unfooled.models import Wrapper
from unfooled.records import Versioned, digest
from unfooled.team import Team


def model_digest(model: nn.Module) -> str:
    layout = [(name, type(module).__qualname__, module.training) for name, module in model.named_modules()]
    settings = "".join(repr(module.settings) for module in model.modules() if isinstance(module, Wrapper))
    return digest((t for t in model.state_dict().values() if isinstance(t, Tensor)), repr(layout) + settings)


class Run(Versioned):
    """What must be the same for an audit to go on where another stopped, and what it has found out on the way."""

    settings: dict[str, str]
    answers: list[list[float]]  # for the first images; they change with the model's code, as its weights do not
    block_size: int | None = None
    random: bool = False
    batch_size: int | None = None  # the largest that fits in memory, if a larger one did not


class Folder:
    """Only the team's leader touches the files, so the others need not see them."""

    def __init__(self, path: Path, run: Run, team: Team) -> None:
        self.path, self.team, self.blocks = path, team, path / "progress"
        self.run = team.lead(partial(self._open, run))

    def _open(self, run: Run) -> Run:
        if (stored := self.path / RUN).exists():
            earlier = Run.parse(stored.read_bytes(), stored)
            other = [name for name, value in run.settings.items() if earlier.settings.get(name) != value]
            if not other and probes.differ(torch.tensor(run.answers), torch.tensor(earlier.answers)).any():
                other = ["model"]
            if other:
                raise InputError(
                    f"{self.path} holds an audit with another {' and '.join(other)}. Choose a new folder, or remove it."
                )
            if earlier.block_size == run.block_size:
                return earlier
        shutil.rmtree(self.blocks, ignore_errors=True)
        self._store(run)
        return run

    def _store(self, run: Run) -> None:
        write_atomically(self.path / RUN, run.model_dump_json().encode())

    def finished_report(self) -> Report | None:
        path = self.path / RECORD
        report = self.team.lead(lambda: Report.parse(path.read_bytes(), path) if path.exists() else None)
        if not (report and report.complete):
            return None
        if self.team.leads:
            shutil.rmtree(self.blocks, ignore_errors=True)
        return Report.load(self.path) if self.team.leads else report

    def start_over_as_random(self) -> None:
        self.run.random = True
        if self.team.leads:
            shutil.rmtree(self.blocks, ignore_errors=True)
            self._store(self.run)

    def load(self, number: int) -> Outcome | None:
        return self.team.lead(partial(self._load, number))

    def _load(self, number: int) -> Outcome | None:
        try:
            with safetensors.safe_open(self.blocks / f"{number:05}.safetensors", "pt") as file:
                notes = Notes.model_validate_json(file.metadata()["notes"])
                return Outcome({name: file.get_tensor(name).clone() for name in file.keys()}, notes)  # noqa: SIM118
        except (FileNotFoundError, safetensors.SafetensorError):  # a damaged block is simply done again
            return None

    def save(self, number: int, outcome: Outcome) -> None:
        if not self.team.leads:
            return
        if outcome.notes.batch_size not in (None, self.run.batch_size):
            self.run.batch_size = outcome.notes.batch_size
            self._store(self.run)
        content = safetensors.torch.save(outcome.tensors, {"notes": outcome.notes.model_dump_json()})
        write_atomically(self.blocks / f"{number:05}.safetensors", content)

    def finish(self, report: Report) -> None:
        """Save `report`, which from then on reads its images from the folder."""
        if not self.team.leads:
            return
        (self.path / RECORD).unlink(missing_ok=True)  # a partial one, which the new examples would not match
        report.save(self.path)
        report.attach_file(self.path)
        if report.complete:
            shutil.rmtree(self.blocks, ignore_errors=True)
