"""How far a feedback rule's gradients are from the true ones."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from unfooled.feedback.conversion import false_gradients, layers
from unfooled.inputs import as_labelled, require_classes
from unfooled.prediction import place, precision_of, run
from unfooled.state import borrowed, seeded
from unfooled.threats import unit


@dataclass(frozen=True)
class Alignment:
    """`angles` are in degrees, between each layer's update and its true gradient; under 90, the update helps.

    `sign_agreement` is the share of pixels whose gradient through B has the true sign, of those that have one.
    """

    angles: dict[str, float]
    sign_agreement: float


def alignment(net: nn.Module, images: Any, labels: Any = None) -> Alignment:
    """Compare the two gradients of the cross-entropy on one batch, in eval mode."""
    learning = {name: layer.weight for name, layer in layers(net).items() if layer.weight.requires_grad}
    both = []
    with torch.inference_mode(False), borrowed(net):
        x, y = as_labelled(images, labels)
        x = place(x, net).requires_grad_()
        for context in false_gradients(net), nullcontext():
            with context, seeded(0, x.device):  # a random network makes the same draws both times
                scores = run(net, x, precision_of(net))
                require_classes(y, scores.shape[1])
                loss = F.cross_entropy(scores, y.to(x.device))
                both.append(torch.autograd.grad(loss, [x, *learning.values()], allow_unused=True))
    (false_pixels, true_pixels), *updates = zip(*both, strict=True)
    angles = {}
    for name, (false, true) in zip(learning, updates, strict=True):
        if false is not None and true is not None and true.any():
            cosine = (unit(false.double()[None]) * unit(true.double()[None])).sum()
            angles[name] = float(cosine.clamp(-1, 1).acos().rad2deg())
    agree = false_pixels.sign() == true_pixels.sign()
    return Alignment(angles, float(agree[true_pixels != 0].double().mean()))
