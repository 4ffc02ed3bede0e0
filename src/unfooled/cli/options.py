"""The options that several commands share, and what they stand for."""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import unfooled as uf
from unfooled.errors import InputError, choose

if TYPE_CHECKING:
    from torch import nn

Checkpoint = Annotated[Path, typer.Argument(help="A network saved by `unfooled train` or uf.save.")]
DataName = Annotated[
    str,
    typer.Option(
        "--data", help="mnist, fashion-mnist, cifar10, mnist-translated, mnist-cluttered, or mnist-5k (offline)."
    ),
]
DataDir = Annotated[
    Path | None, typer.Option(help="Where data sets lie, or are downloaded to.", envvar="UNFOOLED_DATA")
]
Norm = Annotated[str, typer.Option(help="linf, l2 or l1.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Use only the first so many test images.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:1. By default, CUDA where there is one.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="The most images that the network sees at once.")]
Rollouts = Annotated[int | None, typer.Option(min=1, max=1000, help="attention: rollouts that a prediction averages.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def number(option: str, text: str) -> float:
    """A decimal or a fraction."""
    try:
        top, _, bottom = text.partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{option} must be a number such as 0.3 or 8/255, not {text!r}.") from None


def threat(norm: str, eps: str | None) -> "uf.Threat":
    from unfooled.threats import NORMS

    return choose("norm", norm.lower(), NORMS)(None if eps is None else number("--eps", eps))


def network(checkpoint: Path, device: str | None, rollouts: int | None = None) -> "nn.Module":
    from unfooled.state import pick_device

    net = uf.load(checkpoint)
    if rollouts is not None:
        if not isinstance(net, uf.models.RecurrentAttention):
            raise InputError(f"--rollouts is for attention networks, and {checkpoint} is not one.")
        net.rollouts = rollouts
    return net.to(pick_device(device))


def test_split(net: Any, name: str, data_dir: Path | None, limit: int | None) -> "uf.data.Split":
    """The data set's test images, if the network was made for them."""
    data = uf.data.load(name, data_dir)
    if net.shape != data.shape:
        raise InputError(f"The network takes images of shape {net.shape}, but {name} has {data.shape}.")
    if getattr(net, "class_names", data.classes) != data.classes:
        theirs, ours = (", ".join(names[:3]) for names in (data.classes, net.class_names))
        raise InputError(
            f"The network was trained on other classes ({ours}, ...) than those of {name} ({theirs}, ...)."
        )
    return data.test[:limit]


def show(renderable: Any) -> None:
    from rich.console import Console

    Console(highlight=False, markup=False, emoji=False).print(renderable)
