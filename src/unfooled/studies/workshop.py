"""Running a study's steps: training each network once, keeping each result, and saying how long it will take."""

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import unfooled as uf
from unfooled.files import PathLike, write_atomically
from unfooled.progress import bar
from unfooled.training.resuming import progress_file

Results = dict[str, dict[str, list[Any]]]  # by step, and then by column
PART = 400_000  # passes after which a long step's results so far are kept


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

    `passes` is a rough count of the gradient passes that it spends on an image.
    """

    name: str
    networks: Sequence[Network]
    images: int
    passes: float
    measure: Callable[..., Mapping[str, Any]]
    divisible: bool = True


def right(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return uf.predict(model, images, seed=0).argmax(1) == labels


class Workshop:
    def __init__(
        self, out: Path, networks: Path, data_dir: PathLike | None, device: torch.device, say: Callable[[str], None]
    ) -> None:
        self.out, self.networks, self.device, self.say = out, networks, device, say
        self.data = cache(lambda name: uf.data.load(name, data_dir))
        self.results: Results = {}

    def untrained(self, network: Network) -> nn.Module:
        data = self.data(network.data)
        net = uf.models.build(
            network.model, seed=network.seed, shape=data.shape, classes=len(data.classes), **network.sizes
        )
        return (uf.feedback.convert(net, network.rule, seed=network.seed) if network.rule else net).to(self.device)

    def _is_trained(self, network: Network) -> bool:
        return (path := self.networks / network.file).exists() and not progress_file(path).exists()

    def trained(self, network: Network) -> nn.Module:
        path, data = self.networks / network.file, self.data(network.data)
        if not self._is_trained(network):
            self.say(f"Training {path.name}")
            if count := network.trained_on:
                data = replace(data, train=data.train[:count], validation=data.validation[: count // 40])
            with warnings.catch_warnings(action="ignore", category=uf.training.CollapseWarning):  # the figures show it
                uf.train(
                    self.untrained(network), data, network.objective, seed=network.seed, out=path, **network.recipe
                )
        return uf.load(path).to(self.device)

    def _parts(self, step: Step) -> dict[Path, slice]:
        size = max(16, int(PART / step.passes)) if step.divisible else step.images
        key = hashlib.sha256(step.name.encode()).hexdigest()[:12]
        starts = range(0, step.images, size)
        return {self.out / "steps" / f"{key}-{n}.json": slice(n, min(n + size, step.images)) for n in starts}

    def _pace(self, network: Network) -> float:
        """Seconds for one image's gradient pass."""
        net, some = self.untrained(network), self.data(network.data).test[:64].to(self.device)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            net(some.images).sum().backward()
            float(next(net.parameters()).detach().sum())  # waits for a GPU
            times.append(time.perf_counter() - began)
        return min(times) / len(some) / 2  # attacks skip the weights' gradients, and training has bfloat16

    def expected_seconds(self, steps: Sequence[Step]) -> float:
        paces: dict[str, float] = {}
        pending: dict[str, Network] = {}

        def pace(network: Network) -> float:
            key = repr((network.model, network.data, network.sizes))
            return paces.get(key) or paces.setdefault(key, self._pace(network))

        total = 0.0
        for step in steps:
            if left := sum(part.stop - part.start for path, part in self._parts(step).items() if not path.exists()):
                total += left * step.passes * pace(step.networks[0])
                pending |= {network.file: network for network in step.networks if not self._is_trained(network)}
        for network in pending.values():
            count = len(self.data(network.data).train[: network.trained_on])
            seen = (
                network.recipe.get("steps", 0) * network.recipe.get("batch_size", 128)
                or network.recipe["epochs"] * count
            )
            total += 2 * seen * network.cost * pace(network)
        return total

    def run(self, steps: Sequence[Step]) -> Results:
        """Do the steps that are not done. A step may read the `results` of those before it."""
        self.say(f"This should take about {max(1, round(self.expected_seconds(steps) / 60)):,} minute(s).")
        for number, step in enumerate(steps, start=1):
            parts = self._parts(step)
            if missing := [path for path in parts if not path.exists()]:
                nets, test = [self.trained(each) for each in step.networks], self.data(step.networks[0].data).test
                self.say(f"Step {number} of {len(steps)}: {step.name}")
                with bar(step.name, len(missing), len(missing) > 1) as update:
                    for path in missing:
                        some = test[parts[path]].to(self.device)
                        found = step.measure(*nets, some.images, some.labels)
                        columns = {n: c.float().tolist() if isinstance(c, Tensor) else c for n, c in found.items()}
                        write_atomically(path, json.dumps({"step": step.name, "columns": columns}).encode())
                        update(advance=1)
            stored = [json.loads(path.read_bytes())["columns"] for path in parts]
            self.results[step.name] = {name: [entry for part in stored for entry in part[name]] for name in stored[0]}
        return self.results
