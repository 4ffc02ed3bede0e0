"""The options that several commands share, the parsers of their values, and printing."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from fractions import Fraction
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import unfooled as uf
from unfooled.errors import InputError, choose

DEFAULT_NORM, NORMS = "linf", "linf, l2, l1, l0 or patch."

FORMS = (
    "A checkpoint of ours, an .onnx file, a save_pretrained folder, hf:NAME, timm:NAME, pt2:FILE, torchscript:FILE, "
    "file.py:function or package.module:function."
)

Model = Annotated[str, Argument(help=FORMS)]
Size = Annotated[str | None, Option(help="What image files are scaled to: 224, or HEIGHTxWIDTH.")]
WhiteLevel = Annotated[float | None, Option(help="The value of white in images of other than 8 bits, such as 4095.")]
DataDir = Annotated[Path | None, Option(help="Where named data sets are kept.", envvar="UNFOOLED_DATA")]
Effort = Annotated[str, Option(help="quick, standard or thorough.")]
Limit = Annotated[int | None, Option(min=1, help="How many test images: a named set's first, or spread over yours.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:1. By default, CUDA where there is one.")]
BatchSize = Annotated[int | None, Option(min=1, help="The most images that the network sees at once.")]
Rollouts = Annotated[int | None, Option(min=1, max=1000, help="attention: rollouts that a prediction averages.")]
Sigma = Annotated[float | None, Option(help="Smooth the model with Gaussian noise of this deviation, such as 0.25.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of the table.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace this command's earlier output, and start afresh.")]


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a group of options as one dataclass. Typer sees an option for each of its fields."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [each for name, each in declared.items() if name not in groups]
    flat += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]
    required_first = sorted(flat, key=lambda each: each.default is not each.empty)
    run.__signature__ = inspect.Signature(required_first)  # type: ignore[attr-defined]
    return run


def number(option: str, text: str) -> float:
    """Parse a decimal or a fraction."""
    try:
        top, _, bottom = text.partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except ValueError, ZeroDivisionError, OverflowError:
        raise InputError(f"{option} must be a number such as 0.3 or 8/255, not {text!r}.") from None


def numbers(option: str, text: str | None) -> list[float] | None:
    """Parse a number for each channel. Commas, spaces and brackets are accepted, as people copy them from code."""
    return None if text is None else [number(option, part) for part in re.split(r"[,;\s]+", text.strip("[](), "))]


def accuracy(option: str, text: str) -> float:
    """Parse an accuracy. 0.4, 40% and 40 all mean the same."""
    value = number(option, text.removesuffix("%"))
    value = round(value / 100 if text.endswith("%") or value > 1 else value, 12)  # in floats, 74.9 / 100 > 0.749
    if not 0 <= value <= 1:
        raise InputError(f"{option} must be an accuracy such as 0.4 or 40%, not {text!r}.")
    return value


def sides(text: str | None) -> tuple[int, int] | None:
    """Parse `--size` into a height and a width."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX×,]\s*(\d{1,9}))?\s*", text)):
        raise InputError(f"--size must be a side such as 224, or HEIGHTxWIDTH, not {text!r}.")
    return int(found[1]), int(found[2] or found[1])


def threat(norm: str, eps: str | None, mask: Any = None) -> uf.Threat:
    """Build the threat that one `--norm` and one `--eps` describe."""
    from unfooled import threats

    return choose("norm", norm.lower(), threats.NORMS)(None if eps is None else number("--eps", eps), mask=mask)


def smoothed(net: Any, sigma: float | None) -> Any:
    """Put randomized smoothing around the model, if `--sigma` asks for it. That replaces any that it has."""
    from unfooled.defenses import RandomizedSmoothing

    if sigma is None or not isinstance(net, RandomizedSmoothing):
        return net if sigma is None else RandomizedSmoothing(net, sigma)
    return RandomizedSmoothing(net.net, sigma, net.draws)


def typed(group: Any, *names: str) -> list[str]:
    """Spell the options `names` of a group as they would be typed, apart from those that have their default."""
    words = []
    for each in fields(group):
        if each.name in names and (value := getattr(group, each.name)) != each.default:
            words += [f"--{each.name.replace('_', '-')}", *([] if value is True else [without_own_folders(str(value))])]
    return words


def without_own_folders(text: str) -> str:
    """Shorten an absolute path for a page that others will read: from the working folder, or else to its name."""
    if not (path := Path(text)).is_absolute():
        return text
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def configured[T](
    what: str, name: str, kinds: dict[str, type[T]], flags: dict[str, str] | None = None, **given: Any
) -> T:
    """Build the dataclass `name` from the settings that were given. `flags` maps a setting to its option's name."""
    kind: Any = choose(what, name.lower(), kinds)
    settings = {setting: value for setting, value in given.items() if value is not None}
    known = {field.name for field in fields(kind)}
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The {what} {name} has no --{(flags or {}).get(unknown[0], unknown[0].replace('_', '-'))}.")
    return kind(**settings)


def require_free(path: Path | None, overwrite: bool) -> None:
    """Refuse an output file that would replace something without `--overwrite`."""
    if path and path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write.")
    if path and path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


def require_distinct(**paths: Path | str | None) -> None:
    """Refuse the first path, which will be written, if it is the same file as any of the others."""
    (option, written), *others = paths.items()
    for other, path in others:
        if written and path and os.path.normcase(Path(written).resolve()) == os.path.normcase(Path(path).resolve()):
            raise InputError(f"--{option} and the {other} are the same file, {written}. Give --{option} another.")


def tell(text: str) -> None:
    """Print a remark on the error stream, so that the command's result can still be parsed."""
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only the main process prints
        print(text, file=sys.stderr, flush=True)


def show(renderable: Any) -> None:
    """Print a table, without reading any of its text as markup."""
    from rich.console import Console

    Console(highlight=False, markup=False, emoji=False).print(renderable)
