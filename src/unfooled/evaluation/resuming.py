"""An audit's folder: which run it belongs to, and the blocks that are finished."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.evaluation import probes
from unfooled.evaluation.block import Notes, Outcome
from unfooled.evaluation.record import RECORD, RUN, Report
from unfooled.files import claim_folder, write_atomically
from unfooled.records import Versioned


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    state = hashlib.sha256(text.encode())
    for tensor in tensors:
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        state.update(plain.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()


def model_digest(model: nn.Module) -> str:
    layout = [(name, type(module).__qualname__, module.training) for name, module in model.named_modules()]
    return digest((t for t in model.state_dict().values() if isinstance(t, Tensor)), repr(layout))


class Run(Versioned):
    """What must be the same for an audit to go on where another stopped."""

    settings: dict[str, str]
    answers: list[list[float]]  # for the first images; they change with the model's code, as its weights do not
    random: bool = False  # found out on the way, so that a resumed run need not find it again


class Folder:
    def __init__(self, path: Path, run: Run) -> None:
        self.path, self.run, self.blocks = path, run, path / "progress"
        claim_folder(path, "audit")
        if not (stored := path / RUN).exists():
            self._store()
            return
        earlier = Run.parse(stored.read_bytes(), stored)
        other = [name for name, value in run.settings.items() if earlier.settings.get(name) != value]
        if not other and probes.differ(torch.tensor(run.answers), torch.tensor(earlier.answers)).any():
            other = ["model"]
        if other:
            raise InputError(
                f"{path} holds an audit with another {' and '.join(other)}. Choose a new folder, or remove it."
            )
        self.run = earlier

    def _store(self) -> None:
        write_atomically(self.path / RUN, self.run.model_dump_json().encode())

    def finished_report(self) -> Report | None:
        report = Report.load(self.path) if (self.path / RECORD).exists() else None
        return report if report and report.complete else None

    def start_over_as_random(self) -> None:
        shutil.rmtree(self.blocks, ignore_errors=True)
        self.run.random = True
        self._store()

    def load(self, number: int) -> Outcome | None:
        try:
            with safetensors.safe_open(self.blocks / f"{number:05}.safetensors", "pt") as file:
                notes = Notes.model_validate_json(file.metadata()["notes"])
                return Outcome({name: file.get_tensor(name).clone() for name in file.keys()}, notes)  # noqa: SIM118
        except (FileNotFoundError, safetensors.SafetensorError):  # a damaged block is simply done again
            return None

    def save(self, number: int, outcome: Outcome) -> None:
        content = safetensors.torch.save(outcome.tensors, {"notes": outcome.notes.model_dump_json()})
        write_atomically(self.blocks / f"{number:05}.safetensors", content)

    def finish(self, report: Report) -> None:
        report.save(self.path)
        if report.complete:
            shutil.rmtree(self.blocks, ignore_errors=True)
