"""Differentiable stand-ins for steps that have no useful gradient of their own."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_CHANNELS = 4  # a tensor with more is taken for features, not an image
FILTER_SIDE, FITTED_SIDE = 7, 48  # pixels of a fitted filter, and of the part of each image that it is fitted on


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    """`value` in the forward pass, and `stand_in` in the backward pass."""
    return value.detach() + (stand_in - stand_in.detach())


def regress(source: Tensor, value: Tensor) -> tuple[float, float]:
    """The least-squares slope of `value` on `source`, and the size of their correlation."""
    a, b = (t.detach().flatten().to(torch.float32) for t in (source, value))
    a, b = a - a.mean(), b - b.mean()
    covariance, variance_a, variance_b = float((a * b).sum()), float(a.square().sum()), float(b.square().sum())
    if not (variance_a > 0 and variance_b > 0):
        return 1.0, 0.0
    return covariance / variance_a, abs(covariance) / (variance_a * variance_b) ** 0.5


def median(images: Tensor, size: int) -> Tensor:
    """The median filter, with the edges repeated."""
    padded = F.pad(images, [(size - 1) // 2, size // 2] * 2, "replicate")
    if size > 2:
        return padded.unfold(2, size, 1).unfold(3, size, 1).flatten(4).median(4).values
    low, high = (end(padded[..., :-1], padded[..., 1:]) for end in (torch.minimum, torch.maximum))
    return (torch.maximum(low[:, :, :-1], low[:, :, 1:]) + torch.minimum(high[:, :, :-1], high[:, :, 1:])) / 2


def fit_linear(source: Tensor, value: Tensor) -> Callable[[Tensor], Tensor]:
    """A linear stand-in for the step that turned the images `source` into `value`, which has the same shape.

    It is a small convolution if that explains much more than one factor does. That covers shifts,
    blurs, changes of colour and JPEG's coarser colour channels.
    """
    slope, _ = regress(source, value)
    if min(source.shape[2:]) > 2 * FILTER_SIDE:
        weight = _fit_filter(_details(source.detach()), _details(value.detach()), slope)
        if weight is not None:
            return lambda x: F.conv2d(x, weight.to(x), padding=FILTER_SIDE // 2)
    return partial(torch.mul, other=slope)


def _details(images: Tensor) -> Tensor:
    """The middle of the images, as differences of diagonal neighbours.

    A filter acts on these as on the pixels, but can't seem to fit just because large areas have one colour.
    """
    top, left = (max(side - FITTED_SIDE, 0) // 2 for side in images.shape[2:])
    middle = images[:, :, top : top + FITTED_SIDE, left : left + FITTED_SIDE].cpu().double()
    return middle[:, :, 1:, 1:] - middle[:, :, :-1, :-1]


def _fit_filter(source: Tensor, value: Tensor, slope: float) -> Tensor | None:
    """The least-squares convolution, or None if multiplying by `slope` is nearly as good."""
    channels, edge = source.shape[1], FILTER_SIDE // 2
    windows = F.unfold(source, FILTER_SIDE).mT.flatten(0, 1)
    rest = (value - slope * source)[:, :, edge:-edge, edge:-edge].permute(0, 2, 3, 1).flatten(0, 2)
    windows, rest = windows - windows.mean(0), rest - rest.mean(0)
    gram = windows.T @ windows
    ridge = 1e-7 * gram.diagonal().mean() + 1e-30
    weight = torch.linalg.solve(gram + ridge * torch.eye(len(gram)).to(gram), windows.T @ rest)
    if not (rest - windows @ weight).square().sum() < 0.8 * rest.square().sum():
        return None
    weight = weight.T.reshape(channels, channels, FILTER_SIDE, FILTER_SIDE)
    weight[:, :, edge, edge] += slope * torch.eye(channels)
    return weight
