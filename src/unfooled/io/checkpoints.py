"""Saving and loading a network as one safetensors file. Loading never runs or imports code that a file names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from unfooled import feedback, models
from unfooled.defenses import DEFENSES
from unfooled.errors import InputError, choose
from unfooled.io.weights import adapted, read_pickled, require_fit, state_in
from unfooled.models.catalogue import outline
from unfooled.runtime.failures import is_out_of_memory
from unfooled.runtime.files import PathLike, write_atomically
from unfooled.runtime.modes import to_eval
from unfooled.runtime.prediction import class_names_of
from unfooled.runtime.records import Versioned

KEY = "unfooled"
WRAPPERS: dict[str, type[models.Wrapper]] = {**DEFENSES, models.Prepared.name: models.Prepared}


class Wrapping(BaseModel):
    name: str
    settings: dict[str, int | float | str | list[int] | list[float] | list[str]]

    @classmethod
    def of(cls, wrapper: models.Wrapper) -> Wrapping:
        # As lists: pydantic would convert a tuple to the first kind that fits, and the layer "1.0" to the number 1.
        settings = {name: list(each) if isinstance(each, tuple) else each for name, each in wrapper.settings.items()}
        return cls(name=wrapper.name, settings=settings)


class Header(Versioned):
    """Version 2 adds `wrappers`. A file without any is written as version 1."""

    NEWEST: ClassVar[int] = 2

    architecture: str | None = None  # None for a network of the user's own
    settings: dict[str, bool | int | float | list[int]] = {}  # noqa: RUF012
    rule: str | None = None
    output: str | None = None
    class_names: list[str] | None = None
    wrappers: list[Wrapping] = Field(default=[], max_length=16)  # from the outermost in
    state_key: str | None = Field(default=None, exclude=True)  # where another program's file had the weights


def _unwrapped(net: nn.Module) -> tuple[list[models.Wrapper], nn.Module]:
    wrappers = []
    while isinstance(net, models.Wrapper) and type(net) in WRAPPERS.values():
        wrappers.append(net)
        net = net.net
    return wrappers, net


def save(net: nn.Module, path: PathLike, *, class_names: Sequence[str] | None = None) -> None:
    """Save a network as one safetensors file, with its feedback rule and any of this library's defences around it.

    An existing file is replaced only once the new one is complete.

    Args:
        net: Any module. For a class of your own, the file holds the weights but no code.
        path: The file to write.
        class_names: The names of the classes in order. By default they are the network's own, such as those that
            `uf.train` and `uf.load` leave on it.

    Raises:
        OSError: The file can't be written.
    """
    names = class_names_of(net) if class_names is None else class_names
    wrappers, inner = _unwrapped(net)
    header = Header(
        format_version=2 if wrappers else 1,
        rule=feedback.rule_of(inner),
        output=feedback.output_of(inner),
        class_names=None if names is None else list(names),
        wrappers=[Wrapping.of(wrapper) for wrapper in wrappers],
    )
    if isinstance(inner, models.Architecture) and type(inner) in models.ARCHITECTURES.values():
        header.architecture, header.settings = inner.name, inner.settings
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in net.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, {KEY: header.model_dump_json()}))


def load(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Load a checkpoint. No code in the file is ever run.

    Args:
        path: A file from `uf.save`. If `model` is given, it may also be a `state_dict` that safetensors or `torch.save`
            wrote, or a training script's checkpoint that holds one.
        model: For a network of your own class, a new instance, which is filled in place.

    Returns:
        The network in eval mode, inside any defences that were saved around it.

    Raises:
        InputError: The file is missing or damaged, holds Python objects, does not fit `model`, or needs a `model` and
            none is given.
    """
    header, tensors = read(Path(path), foreign=model is not None)
    layers = []
    for wrapping in header.wrappers:
        layers.append((wrapping, tensors))
        tensors = {name.removeprefix("net."): tensor for name, tensor in tensors.items() if name.startswith("net.")}
    net = to_eval(_filled(_unwrapped(model)[1] if model is not None and layers else model, header, tensors, path))
    net.weights_used = f"{path} ({header.state_key})" if header.state_key else str(path)  # type: ignore[assignment]
    if header.class_names is not None:
        net.class_names = tuple(header.class_names)  # type: ignore[assignment]
    for wrapping, own in reversed(layers):
        try:
            net = choose("defence", wrapping.name, WRAPPERS).restore(net, wrapping.settings, own)
        except (InputError, TypeError, KeyError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} describes a {wrapping.name} that can't be built: {error}") from error
    return to_eval(net)


def _filled(model: nn.Module | None, header: Header, tensors: dict[str, Tensor], path: PathLike) -> nn.Module:
    if model is None:
        if header.architecture is None:
            raise InputError(
                f"{path} holds weights but not their network. Load it with uf.load(path, model=MyNet()) or, on the "
                f"command line, with file.py:function --weights {path}. A timm: or hf: name works there too."
            )
        try:
            net: nn.Module = outline(header.architecture, **dict[str, Any](header.settings))
        except InputError as error:
            raise InputError(f"{path} describes a network that can't be built: {error}") from error
    else:
        net, tensors = model, adapted(tensors, model)
    present = feedback.rule_of(net)
    if present not in (None, header.rule):
        raise InputError(f"The network has the feedback rule {present}, but {path} has {header.rule or 'none'}.")
    convert = present != header.rule
    require_fit(net, {k: t for k, t in tensors.items() if not (convert and k.split(".")[-1] == "feedback")}, path)
    if convert and header.rule:
        require_fit(feedback.convert(net, header.rule, output=header.output), tensors, path)
    net.load_state_dict(tensors, assign=model is None)
    return net


def read(path: Path, foreign: bool) -> tuple[Header, dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is a whole ONNX model. Name it as the model, or open it with uf.open_model.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(KEY, '{"format_version": 1}')
            return Header.parse(text, path), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        if path.suffix == ".safetensors" or not (foreign or path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt")):
            raise InputError(f"{path} is cut off, or is not a safetensors file.") from error
    state_key, tensors = state_in(read_pickled(path), path)
    return Header(state_key=state_key), tensors
