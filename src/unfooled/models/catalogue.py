"""The architectures that have names."""

import inspect
from typing import Any

import torch

from unfooled.errors import InputError, choose
from unfooled.models.attention import RecurrentAttention
from unfooled.models.base import Architecture
from unfooled.models.convolutional import CNN, Table1CIFAR, Table1MNIST
from unfooled.models.resnet import ResNet18
from unfooled.state import derive_seed, seeded_torch

ARCHITECTURES: dict[str, type[Architecture]] = {
    kind.name: kind for kind in (CNN, Table1MNIST, Table1CIFAR, ResNet18, RecurrentAttention)
}


def build(name: str, *, seed: int = 0, **settings: Any) -> Architecture:
    """A new network with weights drawn from `seed`. `settings` are its class's, such as `shape` and `classes`."""
    kind = choose("model", name, ARCHITECTURES)
    known = inspect.signature(kind).parameters
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The model {name} has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    with seeded_torch(derive_seed("weights", seed), torch.device("cpu")):
        return kind(**settings)
