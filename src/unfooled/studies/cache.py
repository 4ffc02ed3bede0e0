"""A study's networks and steps, and the cache that lets it train each network and run each step only once."""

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
from unfooled.runtime.files import write_atomically
from unfooled.studies.scales import Scale
from unfooled.training.resuming import progress_file

Columns = dict[str, list[Any]]
Results = dict[str, Columns]  # by the step's name
SHARD_PASSES = 800_000  # on a CPU, a long step is cut into shards of about this many passes, which are stored apart

_load = lru_cache(maxsize=2)(uf.data.load)


@dataclass(frozen=True)
class Network:
    """Everything that decides a trained network. Its `repr` is hashed into the name of its checkpoint.

    Attributes:
        model: The name of the architecture.
        data: The name of the data set.
        seed: The seed of the weights and of training.
        rule: The feedback rule, or None for backpropagation.
        objective: The objective of adversarial training, or None for ordinary training.
        sizes: Further arguments of `uf.models.build`.
        recipe: Further arguments of `uf.train`.
        trained_on: How many training images to use, or None for all.
        cost: The passes that training spends on each image of a batch. It serves only to estimate the time.
    """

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
        """The name of the network's checkpoint."""
        return f"{self.model}-{self.data}-{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}.safetensors"


@dataclass(frozen=True)
class Step:
    """One measurement of a study.

    Attributes:
        name: The step's name, which identifies its stored results.
        networks: The networks that it needs.
        images: How many test images it measures, from the first on.
        passes: A rough count of the gradient passes that it spends on an image.
        measure: A function of the trained networks, some test images and their labels. It returns named columns, each
            with an entry for each image.
        divisible: Whether its images may be cut into shards.
        after: The steps whose results it reads.
        alone: Whether nothing else may run at the same time, because it measures a time.
    """

    name: str
    networks: Sequence[Network]
    images: int
    passes: float
    measure: Callable[..., Mapping[str, Any]]
    divisible: bool = True
    after: Sequence[Step] = ()
    alone: bool = False


@dataclass(frozen=True)
class BaseAnalysis:
    """What a study's claims, tables and plots are computed from."""

    scale: Scale
    results: Results


def _checksum(columns: Columns) -> str:
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()


def read_columns(path: Path) -> Columns:
    """Read a shard's stored results, and raise `InputError` if they do not match their checksum."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == _checksum(stored["columns"]):
            return stored["columns"]
    except ValueError, KeyError, TypeError, RecursionError:
        pass
    raise uf.InputError(f"{path} is damaged. Remove it, and run the study again to repeat that step.")


def correct(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Tell which images the model classifies correctly."""
    return uf.predict(model, images, seed=0).argmax(1) == labels


@dataclass(frozen=True)
class StudyCache:
    """The trained networks and the stored results of one run.

    Attributes:
        out: The study's folder.
        networks: The folder of trained networks.
        data_dir: The folder of the named data sets, or None for the default.
        device: Where the networks run.
    """

    out: Path
    networks: Path
    data_dir: Path | None
    device: torch.device

    def data(self, name: str) -> uf.data.Data:
        """Load a named data set."""
        return _load(name, self.data_dir)

    def untrained(self, network: Network) -> nn.Module:
        """Build the network as it is before training."""
        data = self.data(network.data)
        settings = {"shape": data.shape, "classes": len(data.classes), **network.sizes}
        net = uf.models.build(network.model, seed=network.seed, **settings)
        return (uf.feedback.convert(net, network.rule, seed=network.seed) if network.rule else net).to(self.device)

    def is_trained(self, network: Network) -> bool:
        """Tell whether the network's training has run to its end."""
        return (path := self.networks / network.file).exists() and not progress_file(path).exists()

    def train(self, network: Network, *, progress: bool = False) -> None:
        """Train the network, or resume its training, and store it."""
        data, net, out = self.data(network.data), self.untrained(network), self.networks / network.file
        if count := network.trained_on:
            data = replace(data, train=data.train[:count], validation=data.validation[: count // 40])
        with warnings.catch_warnings(action="ignore", category=uf.training.CollapseWarning):  # the results will show it
            uf.train(net, data, network.objective, seed=network.seed, out=out, progress=progress, **network.recipe)

    def trained(self, network: Network) -> nn.Module:
        """Load the network, after training it if need be."""
        if not self.is_trained(network):
            self.train(network)
        return uf.load(self.networks / network.file).to(self.device)

    def shards(self, step: Step) -> dict[Path, range]:
        """Map each file of a step's results to its images. Files that exist keep their ranges, even on a new device."""
        size = max(16, int(SHARD_PASSES * (1 if self.device.type == "cpu" else 4) / step.passes))
        key = hashlib.sha256(step.name.encode()).hexdigest()[:12]
        names = (path.stem.split("-") for path in self.out.glob(f"steps/{key}-*-*.json"))
        stored = {int(start): int(stop) for _, start, stop in names}
        shards, start = {}, 0
        while start < step.images:
            ends = step.images, start + (size if step.divisible else step.images), *(n for n in stored if n > start)
            stop = stored.get(start, min(ends))
            shards[self.out / "steps" / f"{key}-{start}-{stop}.json"], start = range(start, stop), stop
        return shards

    def measure(self, step: Step, path: Path) -> None:
        """Run `step` on the shard whose results belong in `path`."""
        shard = self.shards(step)[path]
        some = self.data(step.networks[0].data).test[shard.start : shard.stop].to(self.device)
        found = step.measure(*map(self.trained, step.networks), some.images, some.labels)
        columns = {name: c.float().tolist() if isinstance(c, Tensor) else c for name, c in found.items()}
        record = {"step": step.name, "columns": columns, "checksum": _checksum(columns)}
        write_atomically(path, json.dumps(record).encode())

    def result(self, step: Step) -> Columns:
        """Join the stored results of all of a step's shards."""
        stored = [read_columns(path) for path in self.shards(step)]
        return {name: [entry for shard in stored for entry in shard[name]] for name in stored[0]}
