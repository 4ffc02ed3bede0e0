"""Using the caller's model and random generators, and leaving them as they were."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.reachable import reachable_modules, roots_of

MODAL = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)  # these behave differently in train mode


def derive_seed(*parts: object) -> int:
    """A seed that is unrelated to the seed of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def global_generators(device: torch.device) -> list[torch.Generator]:
    """The generators that PyTorch's random functions draw from by default, on the CPU and on `device`."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators, and put their states back afterwards."""
    states = {generator: generator.get_state() for generator in global_generators(device)}
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Like `seeded_torch`, and the same for NumPy and `random`: a model may draw from any of them."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with seeded_torch(seed, device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_states(device: torch.device) -> list[Any]:
    """The states of the generators that `seeded` seeds, as plain values."""
    name, keys, *rest = np.random.get_state()
    numpy = [name, np.asarray(keys).tolist(), *rest]
    return [random.getstate(), numpy, *(generator.get_state().tolist() for generator in global_generators(device))]


def set_random_states(states: list[Any], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(tuple(states[1]))
    for generator, state in zip(global_generators(device), states[2:], strict=False):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module from images to scores, not {type(model).__name__}.")


@contextmanager
def borrowed(model: nn.Module, *, keep_modes: bool = False) -> Iterator[None]:
    """Put `model` in eval mode, unless `keep_modes`. Its modes, and what they do to buffers, are undone afterwards."""
    require_module(model)
    modes = {module: module.training for module in reachable_modules(model)}
    training = any(modes.values())
    buffers = (
        {buffer: buffer.clone() for module in modes for buffer in module.buffers(False)}
        if keep_modes and training
        else {}
    )
    try:
        if training and not keep_modes:
            for root in roots_of(model):
                root.eval()
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:
                module.training = mode
        for buffer, before in buffers.items():
            buffer.data.copy_(before)


def first_weight(model: nn.Module) -> Tensor | None:
    """A float tensor of the model's, which tells its device and precision."""
    return next((t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or CUDA where there is one. Under `torchrun`, plain "cuda" is this process's own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if name == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(name)!r} can't be used: {str(error).splitlines()[0]}") from error
