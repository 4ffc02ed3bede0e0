"""Turning a network's layers into feedback layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from unfooled.errors import InputError, choose
from unfooled.feedback.layers import CONVERTED, FeedbackLayer
from unfooled.state import derive_seed

Net = TypeVar("Net", bound=nn.Module)

RULES = {"fa": "B is random and fixed (Lillicrap et al. 2016)"}

# These scale each unit by itself. They have no matrix to transpose, so there is nothing to replace.
UNITWISE = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


def convert(net: Net, rule: str = "fa", *, seed: int = 0) -> Net:
    """Make every Linear and Conv layer of `net` learn by `rule`, in place, and return `net`.

    The function that the network computes, and its parameters' names and order, stay as they are. In train mode
    the backward pass goes through B. In eval mode it gives the true gradient.
    """
    choose("feedback rule", rule, RULES)
    if present := rule_of(net):
        raise InputError(f"This network already has the feedback rule {present!r}.")
    weighted: dict[str, Any] = {
        name: module
        for name, module in net.named_modules()
        if any(True for _ in module.parameters(recurse=False)) and not isinstance(module, UNITWISE)
    }
    if others := [
        f"{name or 'the network itself'} ({type(m).__name__})"
        for name, m in weighted.items()
        if type(m) not in CONVERTED
    ]:
        raise InputError(f"Only plain Linear and Conv layers can be converted. These are not: {', '.join(others)}.")
    if not weighted:
        raise InputError("The network has no Linear or Conv layer to convert.")
    generator = torch.Generator().manual_seed(derive_seed("feedback", seed))
    for layer in weighted.values():
        bound = layer.weight.shape[1:].numel() ** -0.5  # as PyTorch draws W
        random = torch.empty(layer.weight.shape).uniform_(-bound, bound, generator=generator)
        layer.__class__ = CONVERTED[type(layer)]
        layer.rule = rule
        layer.register_buffer("feedback", random.to(layer.weight))
    return net


def _layers(net: nn.Module) -> list[FeedbackLayer]:
    return [module for module in net.modules() if isinstance(module, FeedbackLayer)]


def rule_of(net: nn.Module) -> str | None:
    """The rule that `net` was converted to, or None."""
    return next((layer.rule for layer in _layers(net)), None)


@contextmanager
def false_gradients(net: nn.Module) -> Iterator[None]:
    """Send input gradients through B in eval mode too. This repeats Moskovitz 2018; it is no real attack."""
    before = {layer: layer.forced for layer in _layers(net)}
    if not before:
        raise InputError("This network has no feedback layers. Convert it first, with uf.feedback.convert.")
    try:
        for layer in before:
            layer.forced = True
        yield
    finally:
        for layer, forced in before.items():
            layer.forced = forced
