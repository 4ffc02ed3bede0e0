"""An audit's folder: which run it belongs to, and the blocks that are finished.

A stored result is used only if the model, the data, the settings and the library are those that made it, and if the
model still gives its examples the stored answers.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.report import RECORD, RUN, Report
from unfooled.evaluation.shard import Notes, Outcome
from unfooled.runtime.files import write_atomically
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.records import Versioned, digest

VERSION = "version of unfooled"
V = TypeVar("V", bound=Versioned)


class Run(Versioned):
    """What must be the same for an audit to go on where another stopped, and what it has found out on the way.

    `answers` are the scores of a few clean and noisy images. They show a change that no digest covers, such as that of
    a threshold in a global variable.
    """

    settings: dict[str, str] = Field(min_length=1)
    answers: list[Annotated[list[float], Field(min_length=2)]] = Field(min_length=1)
    block_size: int | None = None
    random: bool = False
    batch_size: int | None = Field(default=None, gt=0)  # the largest that fits in memory, if a larger one did not
    finished: str | None = None  # the digest of this run's complete report

    @property
    def digest(self) -> str:
        return digest([], self.model_dump_json(include={"settings", "answers", "block_size"}))

    def answers_as(self, other: "Run") -> bool:
        if [len(row) for row in self.answers] != [len(row) for row in other.answers]:
            return False
        return not probes.differ(torch.tensor(self.answers), torch.tensor(other.answers)).any()


def _digest(report: Report) -> str:
    return digest([], report.model_dump_json(exclude={"seconds"}))


class Folder:
    """Only the group's leader touches the files, so the others need not see them."""

    def __init__(self, path: Path, run: Run, group: ProcessGroup, *, overwrite: bool) -> None:
        self.path, self.group, self.blocks, self.overwrite = path, group, path / "progress", overwrite
        self.run = group.on_main(partial(self._open, run))

    def refusal(self, *what: str) -> InputError:
        return InputError(
            f"{self.path} holds an audit with another {' and '.join(what)}. "
            "Choose a new folder, or start afresh with --overwrite (overwrite=True in Python)."
        )

    def _open(self, run: Run) -> Run:
        if (stored := self.path / RUN).exists() and not self.overwrite:
            earlier = self._parse(Run, stored)
            other = [name for name, value in run.settings.items() if earlier.settings.get(name) != value]
            if other or not run.answers_as(earlier):
                raise self.refusal(*([VERSION] if VERSION in other else other or ["model"]))
            if earlier.block_size == run.block_size:
                return earlier
        elif not self.overwrite and (report := self._stored_report()):  # it is made again, unless it is another's
            made_for = {"model": report.model_digest, "data set": report.data_digest, VERSION: report.version}
            if other := [name for name, value in made_for.items() if run.settings[name] != value]:
                raise self.refusal(*([VERSION] if VERSION in other else other))
        shutil.rmtree(self.blocks, ignore_errors=True)
        self._store(run)
        return run

    @staticmethod
    def _parse(kind: type[V], path: Path) -> V:
        try:
            return kind.parse(path.read_bytes(), path)
        except InputError as error:
            raise InputError(f"{error} Start afresh with --overwrite (overwrite=True in Python).") from error

    def _store(self, run: Run) -> None:
        write_atomically(self.path / RUN, run.model_dump_json().encode())

    def _stored_report(self) -> Report | None:
        return self._parse(Report, path) if (path := self.path / RECORD).exists() else None

    def finished_report(self, holds: Callable[[Report], bool]) -> Report | None:
        """This run's complete report, if there is one. `holds` judges its examples again."""

        def finished() -> bool:
            report = self._stored_report() if self.run.finished else None
            if not (report and _digest(report) == self.run.finished):
                return False
            if not holds(Report.load(self.path)):
                raise self.refusal("model, or its examples are damaged")
            shutil.rmtree(self.blocks, ignore_errors=True)
            return True

        if not self.group.on_main(finished):
            return None
        shared = self.group.on_main(self._stored_report)
        return Report.load(self.path) if self.group.is_main else shared

    def start_over_as_random(self) -> None:
        self.run.random = True
        if self.group.is_main:
            shutil.rmtree(self.blocks, ignore_errors=True)
            self._store(self.run)

    def load(self, number: int) -> Outcome | None:
        return self.group.on_main(partial(self._load, number))

    def _checksum(self, number: int, tensors: dict[str, Tensor], notes: str) -> str:
        return digest((tensors[name] for name in sorted(tensors)), f"{self.run.digest} {number} {notes}")

    def _load(self, number: int) -> Outcome | None:
        """None for a block that is missing or damaged, which is simply done again."""
        try:
            with safetensors.safe_open(self.blocks / f"{number:05}.safetensors", "pt") as file:
                stored, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (FileNotFoundError, safetensors.SafetensorError):
            return None
        if stored.get("checksum") != self._checksum(number, tensors, stored.get("notes", "")):
            return None
        return Outcome(tensors, Notes.model_validate_json(stored["notes"]))

    def save(self, number: int, outcome: Outcome) -> None:
        if not self.group.is_main:
            return
        if outcome.notes.batch_size not in (None, self.run.batch_size):
            self.run.batch_size = outcome.notes.batch_size
            self._store(self.run)
        notes = outcome.notes.model_dump_json()
        stored = {"notes": notes, "checksum": self._checksum(number, outcome.tensors, notes)}
        write_atomically(self.blocks / f"{number:05}.safetensors", safetensors.torch.save(outcome.tensors, stored))

    def finish(self, report: Report) -> None:
        """Save `report`, which from then on reads its images from the folder."""
        if not self.group.is_main:
            return
        report.write(self.path)
        report.attach_file(self.path)
        if report.complete:
            self.run.finished = _digest(report)
            self._store(self.run)
            shutil.rmtree(self.blocks, ignore_errors=True)
