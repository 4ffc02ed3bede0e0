"""Measurements of a model's scores and gradients, on a few images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks import losses
from unfooled.attacks.view import View
from unfooled.state import seeded
from unfooled.threats import L1, unit

NUDGE = 1e-3  # per pixel, for finite differences


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Where two runs gave other values than rounding explains. `first` has one row per image."""
    first, second = (values.reshape(len(values), -1).nan_to_num(0, 0, 0) for values in (first, second))
    return (first - second).abs().amax(1) > (2e-3 if first.is_cuda else 1e-4) * first.abs().max()


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all())


def are_coarse(scores: Tensor) -> bool:
    """Whether the scores say only which class won, as a one-hot row or a vote's tally does."""
    return len(scores.unique()) <= 16


def same_margins(first: Tensor, second: Tensor) -> bool:
    """Whether the scores differ only by one scale, and a shift for each image."""
    a, b = (unit((scores - scores.mean(1, keepdim=True)).reshape(1, -1)) for scores in (first, second))
    return bool((a - b).norm() < 1e-2)


@dataclass(frozen=True)
class Slope:
    """A view's gradient of the lead of `rivals`, at the points `x`. `failure` says why, if there is none."""

    gradient: Tensor | None
    scores: Tensor | None = None
    failure: str = ""

    @classmethod
    def of(cls, view: View, x: Tensor, classes: Tensor, rivals: Tensor, seed: int = 0) -> "Slope":
        try:
            with seeded(seed, x.device):
                scores, gradient = view.gradient(x, losses.lead, classes, rivals)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a view is a guess, and the model's own backward pass may fail in any way
            return cls(None, failure=str(error).splitlines()[0] if str(error) else type(error).__name__)
        return cls(gradient, scores)

    @property
    def not_finite(self) -> float:
        """The share of the images with NaN or infinity in their gradient."""
        return 0 if self.gradient is None else float((~L1.measure(self.gradient).isfinite()).float().mean())

    @property
    def zero(self) -> float:
        return (
            1 if self.gradient is None else float((L1.measure(self.gradient.nan_to_num(0, 0, 0)) == 0).float().mean())
        )

    def likeness(self, other: "Slope") -> float:
        """The mean cosine between the two gradients; two that are both zero are alike."""
        if self.gradient is None or other.gradient is None:
            return 0
        a, b = (unit(gradient.nan_to_num(0, 0, 0)).flatten(1) for gradient in (self.gradient, other.gradient))
        return float(torch.where((a == b).all(1), 1, (a * b).sum(1)).mean())


def mismatch(view: View, slope: Slope, x: Tensor, classes: Tensor, rivals: Tensor) -> float:
    """How far the gradient is from finite differences along random directions: 0 if they agree, 1 if unrelated."""
    if slope.gradient is None or slope.scores is None or view.precision in (torch.float16, torch.bfloat16):
        return 0
    nudge = torch.empty_like(x).uniform_(-NUDGE, NUDGE)
    leads, tf32 = [], torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False  # its rounding would drown the differences
    try:
        for point in x + nudge, x - nudge:
            with seeded(0, x.device):  # a random model makes the same draws as it did for the gradient
                leads.append(losses.lead(view.scores(point), classes, rivals))
    finally:
        torch.backends.cudnn.allow_tf32 = tf32
    measured, predicted = (leads[0] - leads[1]) / 2, (slope.gradient.nan_to_num(0, 0, 0) * nudge).flatten(1).sum(1)
    rounding = 30 * torch.finfo(x.dtype).eps * slope.scores.nan_to_num(0, 0, 0).abs().amax(1)
    error = (measured - predicted).abs() / (measured.abs() + predicted.abs() + rounding)
    return float(error.nan_to_num(0).median())
