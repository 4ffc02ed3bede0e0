"""An audit's folder: which run it belongs to, its plan, and the shards that are finished.

A stored result is used only if the model, the data, the settings and the library are those that made it, and if the
model still gives its examples the stored answers.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.plan import Plan
from unfooled.evaluation.report import RECORD, RUN, Report
from unfooled.evaluation.shard import ShardResult, ShardStats, Verdicts
from unfooled.evaluation.substitute import Substitute
from unfooled.runtime.files import write_atomically
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.records import Versioned, digest

VERSION, PLAN, SUBSTITUTE = "version of unfooled", "plan.json", "substitute.safetensors"


class Run(Versioned):
    """What must be the same for an audit to go on where another stopped, and what it has found out on the way.

    `answers` are the scores of a few clean and noisy images. They show a change that no digest covers, such as that of
    a threshold in a global variable.
    """

    settings: dict[str, str] = Field(min_length=1)
    answers: list[Annotated[list[float], Field(min_length=2)]] = Field(min_length=1)
    shard_size: int | None = None
    random: bool = False
    batch_size: int | None = Field(default=None, gt=0)  # the largest that fits in memory, if a larger one did not
    finished: str | None = None  # the digest of this run's complete report

    @property
    def digest(self) -> str:
        return digest([], self.model_dump_json(include={"settings", "answers", "shard_size"}))

    def answers_as(self, other: Run) -> bool:
        if [len(row) for row in self.answers] != [len(row) for row in other.answers]:
            return False
        return not probes.differ(torch.tensor(self.answers), torch.tensor(other.answers)).any()


class _StoredPlan(BaseModel):
    plan: Plan
    checksum: str


def _digest(report: Report) -> str:
    return digest([], report.model_dump_json(exclude={"seconds"}))


class Store:
    """Only the main process touches the files, so the others need not see them."""

    def __init__(self, path: Path, run: Run, group: ProcessGroup, *, overwrite: bool) -> None:
        self.path, self.group, self.progress, self.overwrite = path, group, path / "progress", overwrite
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
            if earlier.shard_size == run.shard_size:
                return earlier
        elif not self.overwrite and (report := self._stored_report()):  # it is made again, unless it is another's
            made_for = {"model": report.model_digest, "data set": report.data_digest, VERSION: report.version}
            if other := [name for name, value in made_for.items() if run.settings[name] != value]:
                raise self.refusal(*([VERSION] if VERSION in other else other))
        shutil.rmtree(self.progress, ignore_errors=True)
        self._store(run)
        return run

    @staticmethod
    def _parse[V: Versioned](kind: type[V], path: Path) -> V:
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
            shutil.rmtree(self.progress, ignore_errors=True)
            return True

        if not self.group.on_main(finished):
            return None
        shared = self.group.on_main(self._stored_report)
        return Report.load(self.path) if self.group.is_main else shared

    def start_over_as_random(self) -> None:
        self.run.random = True
        if self.group.is_main:
            shutil.rmtree(self.progress, ignore_errors=True)
            self._store(self.run)

    def _checksum(self, name: str, tensors: dict[str, Tensor], text: str) -> str:
        return digest((tensors[key] for key in sorted(tensors)), f"{self.run.digest} {name} {text}")

    def load_plan(self) -> Plan | None:
        """For the main process alone. None if the plan is missing or damaged, and so has to be made again."""
        with suppress(FileNotFoundError, ValidationError):
            stored = _StoredPlan.model_validate_json((self.progress / PLAN).read_bytes())
            if stored.checksum == self._checksum(PLAN, {}, stored.plan.model_dump_json()):
                return stored.plan
        return None

    def save_plan(self, plan: Plan) -> None:
        stored = _StoredPlan(plan=plan, checksum=self._checksum(PLAN, {}, plan.model_dump_json()))
        write_atomically(self.progress / PLAN, stored.model_dump_json().encode())

    def load_shard(self, number: int) -> ShardResult | None:
        """None for a shard that is missing or damaged, which is simply audited again."""
        return self.group.on_main(partial(self._load_shard, f"{number:05}.safetensors"))

    def _load_shard(self, name: str) -> ShardResult | None:
        if not (stored := self._read(name)):
            return None
        tensors, stats = stored
        examples = tensors.pop("examples")
        return ShardResult(Verdicts(**tensors), examples, ShardStats.model_validate_json(stats))

    def _read(self, name: str) -> tuple[dict[str, Tensor], str] | None:
        """The tensors and the text that `_write` stored, unless they are missing or damaged."""
        try:
            with safetensors.safe_open(self.progress / name, "pt") as file:
                stored, tensors = file.metadata() or {}, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except FileNotFoundError, safetensors.SafetensorError:
            return None
        text = stored.get("text", "")
        return (tensors, text) if stored.get("checksum") == self._checksum(name, tensors, text) else None

    def _write(self, name: str, tensors: dict[str, Tensor], text: str) -> None:
        stored = {"text": text, "checksum": self._checksum(name, tensors, text)}
        write_atomically(self.progress / name, safetensors.torch.save(tensors, stored))

    def load_substitute(self) -> Substitute | None:
        """For the main process alone."""
        return Substitute(stored[0], int(stored[1])) if (stored := self._read(SUBSTITUTE)) else None

    def save_substitute(self, substitute: Substitute) -> None:
        self._write(SUBSTITUTE, substitute.weights, str(substitute.queries))

    def save_shard(self, number: int, result: ShardResult) -> None:
        if not self.group.is_main:
            return
        if result.stats.batch_size not in (None, self.run.batch_size):
            self.run.batch_size = result.stats.batch_size
            self._store(self.run)
        tensors = {**result.verdicts._asdict(), "examples": result.examples}
        self._write(f"{number:05}.safetensors", tensors, result.stats.model_dump_json())

    def finish(self, report: Report) -> None:
        """Save `report`, which from then on reads its images from the folder."""
        if not self.group.is_main:
            return
        report._write(self.path)
        report._attach_file(self.path)
        if report.complete:
            self.run.finished = _digest(report)
            self._store(self.run)
            shutil.rmtree(self.progress, ignore_errors=True)
