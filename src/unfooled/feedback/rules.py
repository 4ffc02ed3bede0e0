"""The six feedback rules: what each stores, and how it turns a layer's error into the error of its input."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfooled.errors import InputError

Transpose = Callable[[Tensor], Tensor]  # sends the layer's error back through weights of W's shape
Backward = Callable[[Transpose, Tensor, Tensor], Tensor]  # (transpose, W, the stored buffer) -> the input's error


def _uniform(shape: tuple[int, ...], fan: int, generator: torch.Generator) -> Tensor:
    return torch.empty(shape).uniform_(-(fan**-0.5), fan**-0.5, generator=generator)  # as PyTorch draws W


def _random(layer: Any, generator: torch.Generator) -> Tensor:
    return _uniform(layer.weight.shape, 1, generator).to(layer.weight) * (2 * _mean_magnitude(layer, generator))


def _mean_magnitude(layer: Any, _generator: torch.Generator) -> Tensor:
    """W's own, since a larger B would drown the error that a skip connection carries. W may be all zeros."""
    mean = layer.weight.detach().abs().mean()
    return torch.where(mean > 0, mean, layer.weight.shape[1:].numel() ** -0.5 / 2)


def _signs_with_norm(back: Transpose, weight: Tensor, _stored: Tensor) -> Tensor:
    signs = weight.sign()
    return back(signs) * (weight.norm() / signs.norm().clamp_min(1))


def _rescaled(back: Transpose, weight: Tensor, stored: Tensor) -> Tensor:
    through_b = back(stored)
    return through_b * (back(weight).norm() / through_b.norm().clamp_min(1e-30))


class Rule(NamedTuple):
    draw: Callable[[Any, torch.Generator], Tensor]  # makes the layer's buffer `feedback`
    backward: Backward


LAYERWISE = {
    "fa": Rule(_random, lambda back, _, stored: back(stored)),
    "sign": Rule(_mean_magnitude, lambda back, weight, scale: back(weight.sign()) * scale),
    "sign-init": Rule(lambda *given: _random(*given).abs(), lambda back, weight, sizes: back(weight.sign() * sizes)),
    "sign-norm": Rule(lambda *_: torch.empty(0), _signs_with_norm),
    "fa-norm": Rule(_random, _rescaled),
}
RULES = {
    "fa": "B is random and fixed (Lillicrap et al. 2016)",
    "dfa": "the output error goes straight to each hidden layer, through a fixed random matrix (Nøkland 2016)",
    "sign": "B has the signs of W, at a fixed scale (Liao et al. 2016)",
    "sign-init": "B has the signs of W, with the magnitudes of a fixed random matrix",
    "sign-norm": "B has the signs of W, scaled to W's Frobenius norm",
    "fa-norm": "fa, with each layer's error rescaled to the norm that W would have given it",
}


class OutputError:
    """The output error of one pass, which `dfa` sends to the hidden layers. The output layer's backward sets it."""

    value: Tensor | None = None

    def project(self, matrix: Tensor, x: Tensor, spatial: int) -> Tensor:
        """The output error, sent through `matrix` to the shape of `x`, which has `spatial` axes after its channels."""
        if self.value is None:
            raise InputError(
                "dfa needs the output layer to run last, but another layer came after it. "
                "Name the one that gives the scores: convert(net, 'dfa', output='head')."
            )
        if len(x) != len(self.value):
            raise InputError(
                f"dfa needs the {len(self.value)} images along the first axis of each layer's input, but one has the "
                f"shape {tuple(x.shape)}. Use another rule."
            )
        error = (self.value.to(matrix.dtype) @ matrix.flatten(1)).view(-1, *matrix.shape[1:])
        if not spatial:  # a Linear layer may have further axes before its features
            return error.view(len(error), *[1] * (x.ndim - 2), -1).expand_as(x)
        repeats = [-(-have // period) for have, period in zip(x.shape[2:], matrix.shape[2:], strict=True)]
        error = error.repeat(1, 1, *repeats) if max(repeats) > 1 else error
        return torch.empty_like(x).copy_(error[tuple(map(slice, x.shape))])


def direct_matrix(outputs: int, layer: Any, generator: torch.Generator) -> Tensor:
    """The random matrix through which `dfa` sends the output error to a layer's input.

    The size of a convolution's input is not known before it runs, so its matrix covers a patch of up to 256 positions
    (16 × 16), which repeats over larger inputs.
    """
    spatial, inputs = layer.weight.ndim - 2, layer.weight.shape[1] * getattr(layer, "groups", 1)
    positions = min(256, max(1, 2**22 // (outputs * inputs)))
    period = [math.floor(positions ** (1 / spatial) + 1e-9) for _ in range(spatial)]
    return _uniform((outputs, inputs, *period), inputs * math.prod(period), generator)
