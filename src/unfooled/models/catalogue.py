"""The architectures that have names."""

import inspect
from typing import Any

import torch

from unfooled.errors import InputError, choose
from unfooled.models.attention import RecurrentAttention
from unfooled.models.base import Architecture
from unfooled.models.convolutional import CNN, ResNet18, Table1CIFAR, Table1MNIST
from unfooled.runtime.seeding import derive_seed, seeded_torch

ARCHITECTURES = {kind.name: kind for kind in (CNN, Table1MNIST, Table1CIFAR, ResNet18, RecurrentAttention)}
MOST_WEIGHTS = 300_000_000


def build(name: str, *, seed: int = 0, **settings: Any) -> Architecture:
    """Build one of this library's networks, with new weights.

    Args:
        name: "cnn", "table1-mnist", "table1-cifar", "resnet18" or "attention".
        seed: Fixes the initial weights. PyTorch's global generator is left as it was.
        **settings: Arguments of the network's class, such as `shape`, `classes` and `width`.

    Returns:
        The network, in train mode.

    Raises:
        InputError: The name or a setting is unknown or out of range, or there would be over 300 million weights.
    """
    require_buildable(name, **settings)
    with seeded_torch(derive_seed("weights", seed), torch.device("cpu")):
        return ARCHITECTURES[name](**settings)


def outline(name: str, **settings: Any) -> Architecture:
    """The network with no memory behind its weights, whatever sizes the `settings` claim."""
    kind = choose("model", name, ARCHITECTURES)
    known = inspect.signature(kind).parameters
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The model {name} has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    try:
        with torch.device("meta"):
            return kind(**settings)
    except (RuntimeError, OverflowError, TypeError) as error:  # sizes that are no numbers, or too large to count
        raise InputError(f"The model {name} can't be built with {settings}: {str(error).splitlines()[0]}") from error


def require_buildable(name: str, **settings: Any) -> None:
    if (count := sum(weight.numel() for weight in outline(name, **settings).parameters())) > MOST_WEIGHTS:
        raise InputError(
            f"That {name} would have {count:,} weights, and the limit is {MOST_WEIGHTS:,}. "
            "Give a smaller --width or --size."
        )
