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
from unfooled.runtime.modes import overridden
from unfooled.runtime.seeding import derive_seed

Net = TypeVar("Net", bound=nn.Module)

# These scale each unit by itself. They have no matrix to transpose, so there is nothing to replace.
UNITWISE = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


def convert(net: Net, rule: str = "fa", *, seed: int = 0, output: str | None = None) -> Net:
    """Make every Linear and Conv layer of a network learn by a feedback rule, in place.

    In train mode the backward pass then sends the error through feedback weights, B, in place of the layer's own
    weights, W. In eval mode it gives the true gradient. The function that the network computes, and its parameters'
    names and order, stay as they are.

    Args:
        net: A network whose weights are all in plain Linear, Conv, normalisation or PReLU layers.
        rule: "fa", "dfa", "sign", "sign-init", "sign-norm" or "fa-norm". `RULES` describes each.
        seed: Fixes the random part of B.
        output: For "dfa", the name of the layer that gives the scores. By default it is the last to be registered.

    Returns:
        `net` itself.

    Raises:
        InputError: The rule or the output layer is unknown, the network already has a rule, or it has layers that can't
            learn by this one.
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
    """Find out which feedback rule a network learns by.

    Args:
        net: Any module.

    Returns:
        The rule's name, or None if the network has not been converted.
    """
    return next((layer.rule for layer in layers(net).values()), None)


def output_of(net: nn.Module) -> str | None:
    """Find the layer whose error the rule "dfa" sends to the other layers.

    Args:
        net: Any module.

    Returns:
        The layer's name, or None if the network does not learn by "dfa".
    """
    return next((name for name, layer in layers(net).items() if layer.is_output), None)


@contextmanager
def false_gradients(net: nn.Module) -> Iterator[None]:
    """Within a `with` block, send gradients through the feedback weights in eval mode too.

    This repeats the attack of Moskovitz 2018. It follows a false gradient, so the network looks more robust than it is.

    Args:
        net: A network that `convert` has converted.

    Yields:
        Nothing.

    Raises:
        InputError: The network has no feedback layers.
    """
    if not (found := layers(net)):
        raise InputError("This network has no feedback layers. Convert it first, with uf.feedback.convert.")
    with overridden(found.values(), "forced", True):
        yield
