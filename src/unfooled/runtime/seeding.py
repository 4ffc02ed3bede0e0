"""Seeding the global random generators for a while, and leaving them as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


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
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        for generator in global_generators(device):
            generator.manual_seed(seed)
        yield


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Like `seeded_torch`, and the same for NumPy and `random`: a model may draw from any of them."""
    with ExitStack() as undo, seeded_torch(seed, device):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def random_states(device: torch.device) -> list[Any]:
    """The states of the generators that `seeded` seeds, as plain values."""
    name, keys, *rest = np.random.get_state()
    numpy = [name, np.asarray(keys).tolist(), *rest]
    return [random.getstate(), numpy, *(generator.get_state().tolist() for generator in global_generators(device))]


def set_random_states(states: list[Any], device: torch.device) -> None:
    """Go back to what `random_states` gave."""
    random.setstate(states[0])
    np.random.set_state(tuple(states[1]))
    for generator, state in zip(global_generators(device), states[2:], strict=False):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))
