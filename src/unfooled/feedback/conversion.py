"""Turning a network's layers into feedback layers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from unfooled.errors import InputError, choose
from unfooled.feedback.layers import CONVERTED, FeedbackLayer
from unfooled.feedback.rules import LAYERWISE, RULES, OutputError, direct_matrix
from unfooled.runtime.modes import overridden
from unfooled.runtime.seeding import derive_seed

# These scale each unit by itself, or look up a row. They have no matrix to transpose, so there is nothing to replace.
UNITWISE = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.PReLU, nn.Embedding)
MULTIPLYING = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
ADDED = re.compile(r"(^|_)(pe|pos|posemb|position|positional|positions|tokens?|bias|biases)(_|$)", re.IGNORECASE)


def _has_matrix(module: nn.Module) -> bool:
    """Whether any of the module's own parameters could multiply its input as a matrix.

    A layer scale, a token or a position embedding can't. It is a vector, has a batch axis of 1, or is named as such.
    """
    if isinstance(module, (*UNITWISE, *MULTIPLYING)):
        return isinstance(module, MULTIPLYING)
    return any(
        each.squeeze().ndim > 1 and not (each.ndim > 2 and len(each) == 1) and not ADDED.search(name)
        for name, each in module.named_parameters(recurse=False)
    )


def _is_convertible(module: nn.Module) -> bool:
    packed = not isinstance(module, nn.MultiheadAttention) or module.in_proj_weight is not None
    return type(module) in CONVERTED and packed


def convert[Net: nn.Module](net: Net, rule: str = "fa", *, seed: int = 0, output: str | None = None) -> Net:
    """Make every Linear, Conv and attention layer of a network learn by a feedback rule, in place.

    In train mode the backward pass then sends the error through feedback weights, B, in place of the layer's own
    weights, W. In eval mode it gives the true gradient. The function that the network computes, and its parameters'
    names and order, stay as they are.

    Args:
        net: A network whose weight matrices are all in plain Linear, Conv or MultiheadAttention layers. Normalisation,
            layer scales, tokens and position embeddings have no such matrix, and stay as they are.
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
        if rule == "dfa" and isinstance(module, nn.MultiheadAttention) and not module.batch_first:
            raise InputError("dfa needs the images along the first axis. Build attention with batch_first=True.")
    if present := rule_of(net):
        raise InputError(f"This network already has the feedback rule {present!r}.")
    weighted: dict[str, Any] = {name: module for name, module in net.named_modules() if _has_matrix(module)}
    unsupported = {name or "the network itself": type(m) for name, m in weighted.items() if not _is_convertible(m)}
    if others := [f"{name} ({kind.__name__})" for name, kind in unsupported.items()]:
        raise InputError(
            "Only plain Linear and Conv layers, and attention whose inputs have one size, can be converted. "
            f"These are not: {', '.join(others)}."
        )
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
