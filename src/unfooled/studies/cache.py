"""What a study is made of, and the folders that keep it: each network is trained once, and each result stored."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import unfooled as uf
from unfooled.errors import InputError
from unfooled.runtime.files import write_atomically
from unfooled.training.resuming import progress_file

Columns = dict[str, list[Any]]
Results = dict[str, Columns]  # by step
PART = 800_000  # passes on a CPU after which a long step's results so far are kept

_load = lru_cache(maxsize=2)(uf.data.load)


@dataclass(frozen=True)
class Network:
    """Everything that decides a trained network. `cost` is the passes that training spends on an image of a batch."""

    model: str
    data: str
    seed: int = 0
    rule: str | None = None
    objective: Any = None
    sizes: Mapping[str, Any] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)
    trained_on: int | None = None
    cost: float = field(default=1, repr=False)

    @property
    def file(self) -> str:
        return f"{self.model}-{self.data}-{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}.safetensors"


@dataclass(frozen=True)
class Step:
    """`measure` gets the `networks`, some test images and their labels, and returns columns with an entry for each.

    `passes` is a rough count of the gradient passes that it spends on an image. It may read the results of the steps
    that it comes `after`. A step that takes a time runs `alone`.
    """

    name: str
    networks: Sequence[Network]
    images: int
    passes: float
    measure: Callable[..., Mapping[str, Any]]
    divisible: bool = True
    after: Sequence["Step"] = ()
    alone: bool = False


def _checksum(columns: Columns) -> str:
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()


def read_columns(path: Path) -> Columns:
    try:
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == _checksum(stored["columns"]):
            return stored["columns"]
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} is damaged. Remove it, and run the study again to repeat that step.")


def right(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return uf.predict(model, images, seed=0).argmax(1) == labels


@dataclass(frozen=True)
class StudyCache:
    out: Path
    networks: Path
    data_dir: Path | None
    device: torch.device

    def data(self, name: str) -> uf.data.Data:
        return _load(name, self.data_dir)

    def untrained(self, network: Network) -> nn.Module:
        data = self.data(network.data)
        net = uf.models.build(
            network.model, seed=network.seed, shape=data.shape, classes=len(data.classes), **network.sizes
        )
        return (uf.feedback.convert(net, network.rule, seed=network.seed) if network.rule else net).to(self.device)

    def is_trained(self, network: Network) -> bool:
        return (path := self.networks / network.file).exists() and not progress_file(path).exists()

    def train(self, network: Network, *, progress: bool = False) -> None:
        data, net, out = self.data(network.data), self.untrained(network), self.networks / network.file
        if count := network.trained_on:
            data = replace(data, train=data.train[:count], validation=data.validation[: count // 40])
        with warnings.catch_warnings(action="ignore", category=uf.training.CollapseWarning):  # the figures show it
            uf.train(net, data, network.objective, seed=network.seed, out=out, progress=progress, **network.recipe)

    def trained(self, network: Network) -> nn.Module:
        if not self.is_trained(network):
            self.train(network)
        return uf.load(self.networks / network.file).to(self.device)

    def parts(self, step: Step) -> dict[Path, range]:
        """The files that hold a step's results, each with its images. Those that are there keep their sizes."""
        size = max(16, int(PART * (1 if self.device.type == "cpu" else 4) / step.passes))
        key = hashlib.sha256(step.name.encode()).hexdigest()[:12]
        names = (path.stem.split("-") for path in self.out.glob(f"steps/{key}-*-*.json"))
        stored = {int(start): int(stop) for _, start, stop in names}
        parts, start = {}, 0
        while start < step.images:
            ends = step.images, start + (size if step.divisible else step.images), *(n for n in stored if n > start)
            stop = stored.get(start, min(ends))
            parts[self.out / "steps" / f"{key}-{start}-{stop}.json"], start = range(start, stop), stop
        return parts

    def measure(self, step: Step, path: Path) -> None:
        """Do the part of `step` that belongs in `path`."""
        part = self.parts(step)[path]
        some = self.data(step.networks[0].data).test[part.start : part.stop].to(self.device)
        found = step.measure(*map(self.trained, step.networks), some.images, some.labels)
        columns = {name: c.float().tolist() if isinstance(c, Tensor) else c for name, c in found.items()}
        write_atomically(
            path, json.dumps({"step": step.name, "columns": columns, "checksum": _checksum(columns)}).encode()
        )

    def result(self, step: Step) -> Columns:
        stored = [read_columns(path) for path in self.parts(step)]
        return {name: [entry for part in stored for entry in part[name]] for name in stored[0]}
