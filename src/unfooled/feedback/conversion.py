"""Turning a network's layers into feedback layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

from unfooled.errors import InputError, choose
from unfooled.feedback.layers import CONVERTED, FeedbackLayer
from unfooled.feedback.rules import LAYERWISE, RULES, OutputError, direct_matrix
from unfooled.runtime.seeding import derive_seed

Net = TypeVar("Net", bound=nn.Module)

# These scale each unit by itself. They have no matrix to transpose, so there is nothing to replace.
UNITWISE = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


def convert(net: Net, rule: str = "fa", *, seed: int = 0, output: str | None = None) -> Net:
    """Make every Linear and Conv layer of `net` learn by `rule`, in place, and return `net`.

    The function that the network computes, and its parameters' names and order, stay as they are. In train mode
    the backward pass goes through B. In eval mode it gives the true gradient. For `dfa`, `output` names the layer
    that gives the scores, if that is not the last one to be registered.
    """
    choose("feedback rule", rule, RULES)
    for module in net.modules():
        if reason := getattr(module, "refused_rules", {}).get(rule):
            raise InputError(f"{type(module).__name__} can't learn by {rule}: {reason}. Use another rule.")
    if present := rule_of(net):
        raise InputError(f"This network already has the feedback rule {present!r}.")
    modules = {name: module for name, module in net.named_modules() if not isinstance(module, UNITWISE)}
    weighted: dict[str, Any] = {name: module for name, module in modules.items() if list(module.parameters(False))}
    unsupported = {name or "the network itself": type(m) for name, m in weighted.items() if type(m) not in CONVERTED}
    if others := [f"{name} ({kind.__name__})" for name, kind in unsupported.items()]:
        raise InputError(f"Only plain Linear and Conv layers can be converted. These are not: {', '.join(others)}.")
    if not weighted:
        raise InputError("The network has no Linear or Conv layer to convert.")
    if output is not None and rule != "dfa":
        raise InputError("Only the rule dfa has an output layer to name.")
    last = choose("output layer", list(weighted)[-1] if output is None else output, weighted)
    generator = torch.Generator().manual_seed(derive_seed("feedback", seed))
    shared = SimpleNamespace(output_error=OutputError())
    draw = partial(direct_matrix, len(last.weight)) if rule == "dfa" else LAYERWISE[rule].draw
    for layer in weighted.values():
        layer.__class__ = CONVERTED[type(layer)]
        layer.rule, layer.shared, layer.is_output = rule, shared, rule == "dfa" and layer is last
        layer.register_buffer("feedback", draw(layer, generator).to(layer.weight))
    return net


def layers(net: nn.Module) -> dict[str, FeedbackLayer]:
    return {name: module for name, module in net.named_modules() if isinstance(module, FeedbackLayer)}


def rule_of(net: nn.Module) -> str | None:
    """The rule that `net` was converted to, or None."""
    return next((layer.rule for layer in layers(net).values()), None)


def output_of(net: nn.Module) -> str | None:
    """The name of the layer whose error `dfa` sends to the others, or None."""
    return next((name for name, layer in layers(net).items() if layer.is_output), None)


@contextmanager
def false_gradients(net: nn.Module) -> Iterator[None]:
    """Send input gradients through B in eval mode too. This repeats Moskovitz 2018; it is no real attack."""
    before = {layer: layer.forced for layer in layers(net).values()}
    if not before:
        raise InputError("This network has no feedback layers. Convert it first, with uf.feedback.convert.")
    try:
        for layer in before:
            layer.forced = True
        yield
    finally:
        for layer, forced in before.items():
            layer.forced = forced
