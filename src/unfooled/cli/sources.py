"""From the options to a model, and to the images that fit it."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import unfooled as uf
from unfooled.cli import options
from unfooled.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from unfooled.team import Team


def team() -> "Team":
    import torch.distributed

    from unfooled.team import Team

    return Team(torch.distributed.is_available() and torch.distributed.is_torchelastic_launched())


def network(
    name: str,
    device: str | None,
    weights: Path | None = None,
    mean: str | None = None,
    std: str | None = None,
    rollouts: int | None = None,
    **more: Any,
) -> "nn.Module":
    from unfooled.state import pick_device

    place = pick_device(device)
    net = uf.open_model(
        name, weights=weights, mean=options.numbers("--mean", mean), std=options.numbers("--std", std), **more
    )
    if rollouts is not None:
        if not (looking := [module for module in net.modules() if isinstance(module, uf.models.RecurrentAttention)]):
            raise InputError(f"--rollouts is for attention networks, and {name} is not one.")
        looking[0].rollouts = rollouts
    return net.to(place)


def title(name: str) -> str:
    """A model's or a data set's name for a page, without the folders that lead to it."""
    from unfooled.data.collection import printable

    return printable(name if name.startswith("timm:") else Path(name).resolve().name)


@dataclass(frozen=True)
class Source:
    """`--data`, with the options that say how to read it."""

    name: str
    data_dir: Path | None
    classes: Path | None
    size: str | None

    def __post_init__(self) -> None:
        if not (self.is_named or Path(self.name).exists()):
            raise InputError(
                f"There is no folder or file {self.name!r}. The named data sets are: {', '.join(uf.data.NAMES)}."
            )
        if self.is_named and self.size:
            raise InputError(f"--size is for your own image files. {self.name} is used at its own size.")

    @property
    def is_named(self) -> bool:
        return self.name in uf.data.NAMES

    @property
    def _reading(self) -> dict[str, Any]:
        return {"classes": self.classes and uf.data.read_classes(self.classes), "size": options.sides(self.size)}

    def class_names(self) -> tuple[str, ...]:
        return uf.data.load(self.name, self.data_dir).classes if self.is_named else uf.data.classes_in(self.name)

    def splits(self, net: Any) -> "uf.data.Data":
        """All of the data, in memory, for `net` or for a network that is yet to be built."""
        if self.is_named:
            data = uf.data.load(self.name, self.data_dir)
            return data if net is None else uf.data.relabelled(data, net, self._reading["classes"])
        return uf.data.read_splits(self.name, net, **self._reading)

    def to_learn_from(self, net: Any) -> "uf.data.Data":
        """The splits, for a network that will be saved. A user's own gets their shape, to be saved with it."""
        data = self.splits(net)
        if isinstance(net, uf.models.Prepared):
            net.shape = data.shape
        return data

    def test(self, net: Any, limit: int | None) -> tuple[Any, Any, list[str] | None]:
        """The images and labels for an attack or an audit, and the images' names. `net` gets its classes' names."""
        if self.is_named:
            data = self.splits(net)
            net.class_names = data.classes
            return data.test[:limit].pixels, data.test[:limit].labels, None
        pictures = uf.data.read(self.name, net, limit=limit, **self._reading)
        net.class_names = tuple(pictures.class_names)
        if pictures.guessed and team().leads:
            order = ", ".join(f"{name} = {index}" for index, name in enumerate(net.class_names[:5]))
            more = ", ..." * (len(net.class_names) > 5)
            print(
                f"The model does not name its classes, so they are taken in order: {order}{more}. "
                "--classes sets another.",
                file=sys.stderr,
            )
        return pictures, None, pictures.names
