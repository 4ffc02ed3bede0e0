"""The groups of options that say which models and which images a command works on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.errors import InputError, choose

if TYPE_CHECKING:
    from unfooled.runtime.processes import ProcessGroup

DATA = (
    "A folder with a folder for each class; a .csv, .npz or .parquet file; or mnist, fashion-mnist, cifar10, "
    "mnist-translated, mnist-cluttered or mnist-5k (offline)."
)


def process_group() -> ProcessGroup:
    """Join the other processes if `torchrun` started this one."""
    import torch.distributed

    from unfooled.runtime.processes import ProcessGroup

    return ProcessGroup(torch.distributed.is_available() and torch.distributed.is_torchelastic_launched())


@dataclass(frozen=True)
class ModelOptions:
    """The options that say how to load a model, and where to run it."""

    weights: Annotated[Path | None, Option(help="A .safetensors or .pt file for a model that is not a checkpoint.")] = (
        None
    )
    mean: Annotated[str | None, Option(help="The mean to normalise the input by, such as 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, Option(help="The standard deviation that goes with --mean.")] = None
    bgr: Annotated[bool, Option("--bgr", help="For a model that takes its colours in OpenCV's order.")] = False
    device: options.Device = None

    @property
    def any_given(self) -> bool:
        """Whether any of the options that are meant for a user's own model was given."""
        return bool(self.weights or self.mean or self.std or self.bgr)

    def open(self, name: str, rollouts: int | None = None, **more: Any) -> Any:
        """Load the model `name` onto the device, and say what was loaded."""
        from unfooled.runtime.devices import pick_device

        device = pick_device(self.device)
        mean, std = options.numbers("--mean", self.mean), options.numbers("--std", self.std)
        net = uf.open_model(name, weights=self.weights, mean=mean, std=std, bgr=self.bgr, **more)
        if rollouts is not None:
            if not (found := [each for each in net.modules() if isinstance(each, uf.models.RecurrentAttention)]):
                raise InputError(f"--rollouts is for attention networks, and {name} is not one.")
            found[0].rollouts = rollouts
        options.tell(f"Model: {name}, with {uf.reporting.wording.model_setup(net)}")
        return net.to(device)


@dataclass(frozen=True)
class ViaOptions:
    """The options for a second model, from which gradients are taken."""

    via: Annotated[str | None, Option(help="A second model to take gradients from, such as a twin.")] = None
    via_weights: Annotated[Path | None, Option(help="Like --weights, for the second model.")] = None
    via_mean: Annotated[str | None, Option(help="Like --mean, for the second model.")] = None
    via_std: Annotated[str | None, Option(help="Like --std, for the second model.")] = None
    via_bgr: Annotated[bool, Option("--via-bgr", help="Like --bgr, for the second model.")] = False

    def __post_init__(self) -> None:
        if self.via is None and (self.via_weights or self.via_mean or self.via_std or self.via_bgr):
            raise InputError("--via-weights, --via-mean, --via-std and --via-bgr are for the model that --via names.")

    def open(self, device: str | None, images: uf.data.Split) -> Any:
        """Load the model, if any. An untrained or wrongly set up one is refused, as any target would look robust."""
        from unfooled.evaluation.setup_faults import setup_faults
        from unfooled.models.digests import model_digest

        if (name := self.via) is None:
            return None
        net = ModelOptions(self.via_weights, self.via_mean, self.via_std, self.via_bgr, device).open(name)
        has_weights = self.via_weights or hasattr(net, "weights_used")
        if not has_weights and model_digest(uf.open_model(name, seed=0)) != model_digest(uf.open_model(name, seed=1)):
            raise InputError(f"--via {name} draws its weights at random. Give its trained ones with --via-weights.")
        if faults := setup_faults(net, images):
            raise InputError(f"--via {name}: " + re.sub(r"--(weights|mean|std|bgr)", r"--via-\1", faults[0]))
        return net


class TestImages(NamedTuple):
    """The images that a command works on, with their file names and their split's name if they have any."""

    images: "uf.data.Split"  # noqa: UP037, since a NamedTuple would import PyTorch to evaluate it
    names: list[str] | None
    split_name: str | None


@dataclass(frozen=True)
class DataOptions:
    """`--data`, and the options that say how to read it."""

    data: Annotated[str, Option(help=DATA)]
    size: options.Size = None
    classes: Annotated[Path | None, Option(help="A file with the model's classes in order, or a JSON mapping.")] = None
    split: Annotated[str | None, Option(help="The split to take. Give none if the data has no real splits.")] = None
    label_column: Annotated[str | None, Option(help="The column or array of labels, if its name is unusual.")] = None
    white_level: options.WhiteLevel = None
    data_dir: options.DataDir = None

    def __post_init__(self) -> None:
        if not (self.is_named or Path(self.data).exists()):
            named = ", ".join(uf.data.NAMES)
            raise InputError(f"There is no folder or file {self.data!r}. The named data sets are: {named}.")
        for name in "size", "label_column", "white_level":
            if self.is_named and getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} is for your own data. {self.data} is used as it is.")

    @property
    def is_named(self) -> bool:
        """Whether `--data` names one of the library's data sets, and not a user's files."""
        return self.data in uf.data.NAMES

    def _reading(self) -> dict[str, Any]:
        classes, size = self.classes and uf.data.read_classes(self.classes), options.sides(self.size)
        layout = {"split": self.split, "label_column": self.label_column}
        return {"classes": classes, "size": size, "white_level": self.white_level, **layout}

    def _named(self, net: Any) -> uf.data.Data:
        data = uf.data.load(self.data, self.data_dir)
        return data if net is None else uf.data.relabelled(data, net, self._reading()["classes"])

    def class_names(self) -> tuple[str, ...]:
        """List the data's classes."""
        if self.is_named:
            return self._named(None).classes
        return uf.data.classes_in(self.data, split=self.split, label_column=self.label_column)

    def all_splits(self, net: Any, folder: Path) -> uf.data.Data:
        """Read every split, for `net` or, if that is None, for a network that is yet to be built.

        Data that is too large for memory is kept in `folder`. A user's own network is given the images' shape, so that
        it is saved with it.
        """
        if not self.is_named:
            data = uf.data.read_splits(self.data, net, folder=folder, **self._reading())
        elif self.split in (None, "train"):
            data = self._named(net)
        else:
            raise InputError(f"{self.data} is learned from its training split. Leave --split out.")
        if isinstance(net, uf.models.Prepared):
            net.shape = data.shape
        counts = f"{len(data.train):,} training, {len(data.validation):,} validation and {len(data.test):,} test images"
        options.tell(f"Data: {self.data}, {counts}; {uf.reporting.wording.data_summary(data.shape, data.classes)}")
        return data

    def test_split(self, net: Any, limit: int | None, folder: Path | None) -> TestImages:
        """Read the images for an attack or an audit. `net` is given its classes' names."""
        if self.is_named:
            data, names = self._named(net), None
            name: str | None = self.split or "test"
            classes = data.classes
            whole = choose("split", name or "", {"train": data.train, "validation": data.validation, "test": data.test})
            images, total = whole[:limit], len(whole)
        else:
            pictures = uf.data.read(self.data, net, limit=limit, **self._reading())
            images, names, classes = pictures.split(folder), pictures.names, tuple(pictures.class_names)
            total, name = len(pictures.labels), pictures.split_name
        net.class_names, wording = classes, uf.reporting.wording
        count = f"{len(images):,} of {total:,}" if len(images) < total else f"{total:,}"
        summary = wording.data_summary(images.pixels.shape[1:], [classes[n] for n in images.labels.unique().tolist()])
        options.tell(f"Data: {self.data}, {f'split {name}' if name else 'no splits'}, {count} images; {summary}")
        if not self.is_named and pictures.guessed:
            order = wording.listing([f"{name} = {index}" for index, name in enumerate(classes)], 5)
            options.tell(f"The model names no classes, so they are taken in order: {order}. --classes sets another.")
        return TestImages(images, names, name or None)
