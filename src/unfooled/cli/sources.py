"""From the options to a model, and to the images that fit it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import unfooled as uf
from unfooled.cli import options
from unfooled.errors import InputError, choose

if TYPE_CHECKING:
    from torch import nn

    from unfooled.runtime.processes import ProcessGroup


def group() -> "ProcessGroup":
    import torch.distributed

    from unfooled.runtime.processes import ProcessGroup

    return ProcessGroup(torch.distributed.is_available() and torch.distributed.is_torchelastic_launched())


def network(
    name: str,
    device: str | None,
    weights: Path | None = None,
    mean: str | None = None,
    std: str | None = None,
    bgr: bool = False,
    rollouts: int | None = None,
    **more: Any,
) -> "nn.Module":
    from unfooled.runtime.devices import pick_device

    place = pick_device(device)
    net = uf.open_model(
        name, weights=weights, mean=options.numbers("--mean", mean), std=options.numbers("--std", std), bgr=bgr, **more
    )
    if rollouts is not None:
        if not (looking := [module for module in net.modules() if isinstance(module, uf.models.RecurrentAttention)]):
            raise InputError(f"--rollouts is for attention networks, and {name} is not one.")
        looking[0].rollouts = rollouts
    options.tell(f"Model: {name}, with {_weights(net)} and {_normalisation(net)}")
    return net.to(place)


def _weights(net: "nn.Module") -> str:
    used = getattr(net, "weights_used", None)
    return (
        "the weights that its code gives it"
        if used is None
        else used
        if used.startswith("timm's")
        else f"the weights in {used}"
    )


def _normalisation(net: "nn.Module") -> str:
    prepared = next((module for module in net.modules() if isinstance(module, uf.models.Prepared)), None)
    if prepared is None:
        return "its own normalisation"
    mean, std = (",".join(f"{value:g}" for value in values) for values in (prepared.mean, prepared.std))
    order = "BGR " * ("bgr" in prepared.settings)
    return (
        f"{order}images in [0, 1] as they are"
        if (mean, std) == ("0", "1")
        else f"{order}images normalised by mean {mean} and std {std}"
    )


def size_of(shape: Sequence[int]) -> str:
    colours = {1: "grey", 3: "RGB"}.get(shape[0], f"{shape[0]} channels")
    return f"{shape[2]} × {shape[1]} pixels, {colours}"


def setup_faults(net: "nn.Module", images: "uf.data.Split", batch_size: int | None = None) -> list[str]:
    """What the audit's check of the clean result finds wrong."""
    from unfooled.evaluation.diagnostics.setup import check_setup, checked_count
    from unfooled.runtime.devices import place
    from unfooled.runtime.seeding import seeded
    from unfooled.runtime.view import View

    some = images.spread(checked_count(images.pixels.shape[1:]))
    x = place(some.pixels[:], net)
    with seeded(0, x.device):
        checks = check_setup(net, View.of(net, x, batch_size), x, some.labels.to(x.device))
    return [each.message for each in checks if not each.passed]


def title(name: str) -> str:
    """A model's or a data set's name for a page, without the folders that lead to it."""
    from unfooled.data.names import printable

    return printable(name if name.startswith("timm:") else Path(name).resolve().name)


@dataclass(frozen=True)
class Source:
    """`--data`, with the options that say how to read it."""

    name: str
    data_dir: Path | None
    classes: Path | None
    size: str | None
    split: str | None
    label_column: str | None
    white_level: float | None

    def __post_init__(self) -> None:
        if not (self.is_named or Path(self.name).exists()):
            raise InputError(
                f"There is no folder or file {self.name!r}. The named data sets are: {', '.join(uf.data.NAMES)}."
            )
        given = {"size": self.size, "label-column": self.label_column, "white-level": self.white_level}
        for option in (option for option, value in given.items() if value is not None and self.is_named):
            raise InputError(f"--{option} is for your own data. {self.name} is used as it is.")

    @property
    def is_named(self) -> bool:
        return self.name in uf.data.NAMES

    @property
    def _layout(self) -> dict[str, Any]:
        return {"split": self.split, "label_column": self.label_column}

    @property
    def _reading(self) -> dict[str, Any]:
        classes = self.classes and uf.data.read_classes(self.classes)
        return {"classes": classes, "size": options.sides(self.size), "white_level": self.white_level, **self._layout}

    def class_names(self) -> tuple[str, ...]:
        return self._named(None).classes if self.is_named else uf.data.classes_in(self.name, **self._layout)

    def _named(self, net: Any) -> "uf.data.Data":
        data = uf.data.load(self.name, self.data_dir)
        return data if net is None else uf.data.relabelled(data, net, self._reading["classes"])

    def to_learn_from(self, net: Any, folder: Path) -> "uf.data.Data":
        """All the splits, for `net` or for a network that is yet to be built. Many images are kept in `folder`.

        A user's own network gets their shape, to be saved with it.
        """
        if self.is_named and self.split not in (None, "train"):
            raise InputError(f"{self.name} is learned from its training split. Leave --split out.")
        data = (
            self._named(net) if self.is_named else uf.data.read_splits(self.name, net, folder=folder, **self._reading)
        )
        if isinstance(net, uf.models.Prepared):
            net.shape = data.shape
        counts = f"{len(data.train):,} training, {len(data.validation):,} validation and {len(data.test):,} test images"
        options.tell(f"Data: {self.name}, {counts}; {size_of(data.shape)}; {_classes(data.classes)}")
        return data

    def test(self, net: Any, limit: int | None, folder: Path | None) -> tuple["uf.data.Split", list[str] | None]:
        """The images for an attack or an audit, and their names. `net` gets its classes' names."""
        if self.is_named:
            data, names = self._named(net), None
            name, classes = self.split or "test", data.classes
            whole = choose("split", name, {"train": data.train, "validation": data.validation, "test": data.test})
            images, total, part = whole[:limit], len(whole), f"split {name}"
        else:
            pictures = uf.data.read(self.name, net, limit=limit, **self._reading)
            images, names, classes = pictures.split(folder), pictures.names, tuple(pictures.class_names)
            total, part = len(pictures.labels), f"split {pictures.split_name}" if pictures.split_name else "no splits"
        count = f"{len(images):,}" + f" of {total:,}" * (len(images) < total)
        present = _classes([classes[label] for label in images.labels.unique().tolist()])
        options.tell(f"Data: {self.name}, {part}, {count} images; {size_of(images.pixels.shape[1:])}; {present}")
        net.class_names = classes
        if not self.is_named and pictures.guessed:
            order = ", ".join(f"{name} = {index}" for index, name in enumerate(classes[:5])) + ", ..." * (
                len(classes) > 5
            )
            options.tell(
                f"The model does not name its classes, so they are taken in order: {order}. --classes sets another."
            )
        return images, names


def _classes(names: Sequence[str]) -> str:
    return f"{len(names):,} class{'es' * (len(names) != 1)} ({', '.join(names[:10])}{', ...' * (len(names) > 10)})"
