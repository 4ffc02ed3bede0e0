"""The options that several commands share, and what they stand for."""

import dataclasses
import os
import re
import sys
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import unfooled as uf
from unfooled.errors import InputError, choose

T = TypeVar("T")

Model = Annotated[
    str, typer.Argument(help="A checkpoint of ours, file.py:function, package.module:function or timm:NAME.")
]
Weights = Annotated[Path | None, typer.Option(help="Weights for a function's or timm's model: .safetensors or .pt.")]
Mean = Annotated[str | None, typer.Option(help="For a model that expects normalised input, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, typer.Option(help="The spread that goes with --mean.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="For a model that takes its colours in OpenCV's order.")]
Size = Annotated[str | None, typer.Option(help="What image files are scaled to: 224, or HEIGHTxWIDTH.")]
Classes = Annotated[
    Path | None, typer.Option(help="A file with the model's classes in order, or a JSON mapping from labels to them.")
]
DataName = Annotated[
    str,
    typer.Option(
        "--data",
        help="A folder with a folder for each class; a .csv, .npz or .parquet file; or mnist, fashion-mnist, cifar10, "
        "mnist-translated, mnist-cluttered or mnist-5k (offline).",
    ),
]
Split = Annotated[
    str | None,
    typer.Option(help="The split of your data to take, by its name; or none, if it only seems to have splits."),
]
LabelColumn = Annotated[str | None, typer.Option(help="The column or array of labels, if its name does not show it.")]
WhiteLevel = Annotated[
    float | None, typer.Option(help="The value of white in images that don't have 8 bits, such as 4095 for 12.")
]
DataDir = Annotated[
    Path | None, typer.Option(help="Where named data sets lie, or are downloaded to.", envvar="UNFOOLED_DATA")
]
Norm = Annotated[str, typer.Option(help="linf, l2 or l1.")]
Effort = Annotated[str, typer.Option(help="quick, standard or thorough.")]
Limit = Annotated[
    int | None, typer.Option(min=1, help="Use so many test images: a named set's first, or spread over your own.")
]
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


def numbers(option: str, text: str | None) -> list[float] | None:
    """One for each channel, as people copy them from code: with commas, spaces or brackets."""
    return None if text is None else [number(option, part) for part in re.split(r"[,;\s]+", text.strip("[](), "))]


def share(option: str, text: str) -> float:
    """0.4, 40% and 40 are the same."""
    value = number(option, text.removesuffix("%"))
    value = round(value / 100 if text.endswith("%") or value > 1 else value, 12)  # 74.9 / 100 is above 0.749
    if not 0 <= value <= 1:
        raise InputError(f"{option} must be an accuracy such as 0.4 or 40%, not {text!r}.")
    return value


def sides(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX×,]\s*(\d{1,9}))?\s*", text)):
        raise InputError(f"--size must be a side such as 224, or HEIGHTxWIDTH, not {text!r}.")
    return int(found[1]), int(found[2] or found[1])


def threat(norm: str, eps: str | None) -> "uf.Threat":
    from unfooled.threats import NORMS

    return choose("norm", norm.lower(), NORMS)(None if eps is None else number("--eps", eps))


def configured(what: str, name: str, kinds: dict[str, type[T]], flags: dict[str, str] | None = None, **given: Any) -> T:
    """The dataclass called `name`, with the settings that are not None. `flags` has the options' other names."""
    kind: Any = choose(what, name.lower(), kinds)
    settings = {setting: value for setting, value in given.items() if value is not None}
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The {what} {name} has no --{(flags or {}).get(unknown[0], unknown[0].replace('_', '-'))}.")
    return kind(**settings)


def require_free(path: Path | None, overwrite: bool) -> None:
    if path and path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write.")
    if path and path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


def require_distinct(**paths: Path | str | None) -> None:
    """The files of these options must not be one, or writing the first would destroy another."""
    (option, written), *others = paths.items()
    for other, path in others:
        if written and path and os.path.normcase(Path(written).resolve()) == os.path.normcase(Path(path).resolve()):
            raise InputError(f"--{option} and the {other} are the same file, {written}. Give --{option} another.")


def tell(text: str) -> None:
    """A remark beside a command's result. It goes to the error stream, so that the result can be parsed."""
    if os.environ.get("RANK", "0") == "0":  # under torchrun
        print(text, file=sys.stderr, flush=True)


def show(renderable: Any) -> None:
    from rich.console import Console

    Console(highlight=False, markup=False, emoji=False).print(renderable)
