"""Models that are stored as programs. Opening one runs its code, so it is done only for an explicit prefix."""

import logging
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.jit import _serialization

from unfooled.errors import InputError
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.modes import overridden

PREFIXES = {"pt2": "an exported program", "torchscript": "TorchScript"}


class _OnCpu(nn.Module):
    """A frozen or quantised program. Its weights are constants, which `to` would leave behind."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Any:
        return self.net(x.cpu())


def prefix_for(path: Path) -> str | None:
    """The prefix under which the file could be opened, if it is a program. Only the archive's index is read."""
    if not zipfile.is_zipfile(path):
        return None
    with model_may_fail(), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return "torchscript"
        return "pt2" if names & {"archive_format", "serialized_exported_program.json"} else None
    return None


def open_program(prefix: str, path: Path) -> tuple[nn.Module, dict[str, Any]]:
    """The module, and the arguments of `Prepared` that the file implies."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if (actual := prefix_for(path)) != prefix:
        advice = f"Name it as {actual}:{path}." if actual else "It may be cut off, or hold weights alone."
        raise InputError(f"{path} is not {PREFIXES[prefix]}. {advice}")
    quiet = overridden([logging.getLogger("torch.export")], "disabled", True)
    with model_may_fail() as failures, warnings.catch_warnings(action="ignore"), quiet, path.open("rb") as file:
        net, preparation = _scripted(file) if prefix == "torchscript" else _exported(file)
        net = net if any(True for _ in net.parameters()) else _OnCpu(net)
        vars(net)["weights_used"] = str(path)
        return net, preparation
    raise InputError(f"{path} can't be read as {PREFIXES[prefix]}: {failures[0]}") from failures[0]


def _scripted(file: IO[bytes]) -> tuple[nn.Module, dict[str, Any]]:
    return _serialization.load(file, "cpu"), {}  # PyTorch has no public name for this any more


def _exported(file: IO[bytes]) -> tuple[nn.Module, dict[str, Any]]:
    program = torch.export.load(file)
    names = program.graph_signature.user_inputs
    sides = [node.meta["val"].shape[1:] for node in program.graph.nodes if node.name in names]
    fixed = len(sides) == 1 and len(sides[0]) == 3 and all(type(side) is int for side in sides[0])
    return program.module(), {"shape": tuple(sides[0])} if fixed else {}
