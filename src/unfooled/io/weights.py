"""Weights as other programs save them. Nothing in such a file is ever run."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.files import PathLike

# A running average of the weights comes first, as in timm.
STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net", "network", "weights")
PREFIXES = ("module.", "_orig_mod.", "model.")  # added by DataParallel, torch.compile and Lightning
LEGACY_MARK = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def read_pickled(path: Path) -> Any:
    """A file from `torch.save` that holds only tensors and plain values."""
    # Training scripts such as timm's store their arguments, in an object that only holds values.
    allowed = torch.serialization.safe_globals([argparse.Namespace])
    with model_may_fail() as failures, warnings.catch_warnings(action="ignore"), allowed:
        return torch.load(path, "cpu", weights_only=True)
    if isinstance(error := failures[0], OSError) and error.filename:
        raise error
    if (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)) or "TorchScript" in str(error):
        raise InputError(
            f"{path} holds Python objects, and opening those would run their code. "
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    with path.open("rb") as file:
        if LEGACY_MARK in file.read(32):
            raise InputError(
                f"{path} is in PyTorch's format from before version 1.6, which it can't read without running code. "
                "If you trust the file, convert it: torch.save(torch.load(path, weights_only=False), new_path)."
            ) from error
    raise InputError(f"{path} is cut off, or is not a file of weights.") from error


def state_in(stored: Any, path: PathLike) -> tuple[str | None, dict[str, Tensor]]:
    """The key under which a training script's checkpoint holds its `state_dict`, if any, and that `state_dict`."""
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds a {type(stored).__name__}, not a state_dict.")
    if stored and all(isinstance(value, Tensor) for value in stored.values()):
        return None, {str(name): tensor for name, tensor in stored.items()}
    for name in STATE_KEYS:
        inner = stored.get(name)
        if isinstance(inner, Mapping) and inner and all(isinstance(value, Tensor) for value in inner.values()):
            return name, state_in(inner, path)[1]
    found = ", ".join(map(str, list(stored)[:8])) or "nothing"
    raise InputError(f"{path} is no state_dict, and has none under {', '.join(STATE_KEYS)}. It has: {found}.")


def adapted(tensors: dict[str, Tensor], net: nn.Module) -> dict[str, Tensor]:
    """`tensors` under the names that `net` has for them, if the two differ only by a wrapper's prefix."""
    wanted = net.state_dict()
    prefixes = ["", *PREFIXES, *(outer + inner for outer in PREFIXES for inner in PREFIXES)]
    forms = [{name.removeprefix(prefix): tensor for name, tensor in tensors.items()} for prefix in prefixes]
    forms += [{prefix + name: tensor for name, tensor in tensors.items()} for prefix in PREFIXES]
    counters = {name: tensor for name, tensor in wanted.items() if name.endswith("num_batches_tracked")}
    return counters | max(forms, key=lambda form: len(form.keys() & wanted.keys()))  # old files lack the counters


def require_fit(net: nn.Module, tensors: Mapping[str, Tensor], path: PathLike) -> None:
    wanted = net.state_dict()
    problems = {
        "missing from the file": [name for name in wanted if name not in tensors],
        "not in the network": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and wanted[name].shape != tensors[name].shape],
    }
    if details := [f"{len(names)} {what} ({', '.join(names[:5])})" for what, names in problems.items() if names]:
        raise InputError(f"The weights in {path} don't fit the network: {'; '.join(details)}.")
