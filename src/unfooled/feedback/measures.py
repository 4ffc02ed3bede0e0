"""How far a feedback rule's gradients are from the true ones."""

import math
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from unfooled.errors import InputError
from unfooled.feedback.conversion import false_gradients, layers
from unfooled.runtime.devices import place, precision_of
from unfooled.runtime.inputs import as_labelled, require_classes
from unfooled.runtime.modes import borrowed
from unfooled.runtime.prediction import run
from unfooled.runtime.seeding import seeded

BATCH = 256


@dataclass(frozen=True)
class Alignment:
    """How close a feedback rule's gradients are to the true ones.

    Attributes:
        angles: For each layer, the angle in degrees between the rule's weight update and the true gradient. An update
            helps if the angle is under 90. Layers that are frozen or have no true gradient are left out.
        sign_agreement: The share of pixels at which the gradient through the feedback weights has the true sign. Pixels
            whose true gradient is 0 do not count, and if all are, this is NaN.
    """

    angles: dict[str, float]
    sign_agreement: float


def alignment(net: nn.Module, images: Any, labels: Any = None) -> Alignment:
    """Compare a feedback rule's gradients of the cross-entropy with the true ones, in eval mode.

    Args:
        net: A network that `convert` has converted. It is left as it was.
        images: Images as a tensor or an array, or a Dataset or DataLoader.
        labels: Their classes, unless `images` brings its own.

    Returns:
        The angle for each layer, and the agreement of the signs at the input.

    Raises:
        InputError: The network has no feedback layers or bypasses one, or the images or labels do not fit it.
    """
    learning = {name: layer.weight for name, layer in layers(net).items() if layer.weight.requires_grad}
    false, true = ({name: torch.zeros_like(weight) for name, weight in learning.items()} for _ in range(2))
    agreeing, nonzero, called = 0, 0, set[nn.Module]()
    with torch.inference_mode(False), borrowed(net), ExitStack() as hooks:
        for layer in layers(net).values():
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: called.add(module)))
        x, y = as_labelled(images, labels)
        for batch, classes in zip(x.split(BATCH), y.split(BATCH), strict=True):
            batch, signs = place(batch, net).requires_grad_(), []
            for context, sums in (false_gradients(net), false), (nullcontext(), true):
                with context, seeded(0, batch.device):  # a random network makes the same draws both times
                    scores = run(net, batch, precision_of(net))
                    require_classes(classes, scores.shape[1])
                    loss = F.cross_entropy(scores, classes.to(batch.device), reduction="sum")
                    found = torch.autograd.grad(loss, [batch, *learning.values()], materialize_grads=True)
                signs.append(found[0].sign())
                sums.update({name: sums[name] + update for name, update in zip(learning, found[1:], strict=True)})
            agreeing += int((signs[0] * signs[1] > 0).sum())
            nonzero += int(signs[1].count_nonzero())
    angles = {}
    for name in (name for name in learning if true[name].any()):
        if layers(net)[name] not in called:
            raise InputError(
                f"The network uses the weights of {name} without calling that layer, so no rule reaches it."
            )
        cosine = F.cosine_similarity(false[name].double().flatten(), true[name].double().flatten(), 0, eps=1e-100)
        angles[name] = float(cosine.clamp(-1, 1).acos().rad2deg())
    return Alignment(angles, agreeing / nonzero if nonzero else math.nan)
