"""Saving and loading a network as one safetensors file. Loading never runs or imports code that a file names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from unfooled import feedback, models
from unfooled.errors import InputError
from unfooled.files import PathLike, write_atomically
from unfooled.records import Versioned

KEY = "unfooled"


class Header(Versioned):
    architecture: str | None = None  # None for a network of the user's own
    settings: dict[str, bool | int | float | list[int]] = {}  # noqa: RUF012
    rule: str | None = None
    output: str | None = None
    class_names: list[str] | None = None


def save(net: nn.Module, path: PathLike, *, class_names: Sequence[str] | None = None) -> None:
    """Write `net` to `path`, atomically. `class_names` defaults to those that `uf.train` or `uf.load` left on it."""
    names = getattr(net, "class_names", None) if class_names is None else class_names
    header = Header(
        rule=feedback.rule_of(net), output=feedback.output_of(net), class_names=None if names is None else list(names)
    )
    if isinstance(net, models.Architecture) and type(net) in models.ARCHITECTURES.values():
        header.architecture, header.settings = net.name, net.settings
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in net.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, {KEY: header.model_dump_json()}))


def load(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Read a checkpoint, in eval mode. For a network of your own, pass a new one as `model`, to be filled."""
    header, tensors = _read(Path(path))
    if model is None:
        if header.architecture is None:
            raise InputError(f"{path} holds weights but not their network. Load it with uf.load(path, model=MyNet()).")
        try:
            with torch.device("meta"):  # takes no memory, whatever sizes the file claims
                net: nn.Module = models.build(header.architecture, **dict[str, Any](header.settings))
        except (InputError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} describes a network that can't be built: {error}") from error
    else:
        net = model
    present = feedback.rule_of(net)
    if present not in (None, header.rule):
        raise InputError(f"The network has the feedback rule {present}, but {path} has {header.rule or 'none'}.")
    convert = present != header.rule
    _require_fit(net, {k: t for k, t in tensors.items() if not (convert and k.split(".")[-1] == "feedback")}, path)
    if convert and header.rule:
        _require_fit(feedback.convert(net, header.rule, output=header.output), tensors, path)
    net.load_state_dict(tensors, assign=model is None)
    if header.class_names is not None:
        net.class_names = tuple(header.class_names)  # type: ignore[assignment]
    return net.eval()


def _read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(KEY, '{"format_version": 1}')
            return Header.parse(text, path), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file.") from error


def _require_fit(net: nn.Module, tensors: dict[str, Tensor], path: PathLike) -> None:
    wanted = net.state_dict()
    problems = {
        "missing from the file": [name for name in wanted if name not in tensors],
        "not in the network": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and wanted[name].shape != tensors[name].shape],
    }
    if told := [f"{len(names)} {what} ({', '.join(names[:5])})" for what, names in problems.items() if names]:
        raise InputError(f"The weights in {path} don't fit the network: {'; '.join(told)}.")
