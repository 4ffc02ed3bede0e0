"""Measurements of a model's scores and gradients, on a few images."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from unfooled.gradients import losses
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.prediction import live_classes, magnitude
from unfooled.runtime.seeding import seeded
from unfooled.runtime.view import NoGradientError, View
from unfooled.threats.geometry import l1_norm, unit

Points = tuple[Tensor, Tensor, Tensor]  # images, their classes, and a target class for each
SMALL_STEP = 1e-3  # per pixel, for finite differences
TINY_STEP = 1e-4  # for a deep network that bends even within that


def differ(first: Tensor, second: Tensor, *, rounding: float = 0) -> Tensor:
    """Where two runs gave other values than the rounding of floats, or that `rounding`, explains.

    `first` has one row per image.
    """
    first, second = (values.reshape(len(values), -1).nan_to_num(0, 0, 0) for values in (first, second))
    errors = (first - second).abs() * live_classes(first)
    return errors.amax(1) > max(2e-3 if first.is_cuda else 1e-4, rounding) * magnitude(first).max()


def _add_up_to_one(scores: Tensor) -> Tensor:
    return (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-2).all()


def are_probabilities(scores: Tensor) -> bool:
    return bool(_add_up_to_one(scores))


def as_logits(scores: Tensor) -> Tensor:
    """The logarithm of probabilities, and any other scores as they are."""
    return torch.where(_add_up_to_one(scores), scores.clamp_min(torch.finfo(scores.dtype).tiny).log(), scores)


def are_coarse(scores: Tensor) -> bool:
    """Whether the scores say only which class won, as a one-hot row or a vote's tally does."""
    return len(scores.unique()) <= 16


def same_margins(first: Tensor, second: Tensor, rounding: float = 0) -> bool:
    """Whether the scores differ only by one scale, a shift for each image, and the relative error `rounding`."""
    live = live_classes(first) & live_classes(second)
    a, b = (unit((each - each.mean(1, keepdim=True)).reshape(1, -1)) for each in (first[:, live], second[:, live]))
    return bool((a - b).norm() < 1e-2 + rounding)


class _PrecisionWatch(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        self.seen |= func.namespace == "quantized"
        return result


def uses_low_precision(view: View, images: Tensor) -> bool:
    """Whether any of the model's operations is quantised, or gives 16-bit floats, as autocast's do."""
    with _PrecisionWatch() as watch:
        view.scores(images)
    return watch.seen


def has_independent_draws(view: View, image: Tensor) -> bool:
    """Whether copies of `image` in one batch vary as much as they do between runs, by an analysis of variance.

    A model that draws anything once for a whole batch fails.
    """
    scores = torch.stack([view.scores(image.expand(16, *image.shape)) for _ in range(16)]).nan_to_num(0, 0, 0)
    return bool(16 * scores.mean(1).var(0).sum() < 2 * scores.var(1).mean(0).sum())


def targets_for(scores: Tensor, classes: Tensor, abstain: int | None) -> Tensor:
    """The likeliest other class. Where a class rejects images, two of three probes test that class's gradient."""
    targets = losses.others(scores, classes).argmax(1)
    if abstain is None:
        return targets
    return targets.masked_fill(
        (torch.arange(len(classes), device=classes.device) % 3 > 0) & (classes != abstain), abstain
    )


def seeded_scores(view: View, x: Tensor, seed: int = 0) -> Tensor:
    """The scores with a random model's draws fixed, so that two nearby batches can be compared."""
    with seeded(seed, x.device):
        return view.scores(x)


@dataclass(frozen=True)
class GradientProbe:
    """A view's gradient of the target classes' margins, at some points. If there is none, `error` may say why."""

    gradient: Tensor | None
    scores: Tensor | None = None
    error: str = ""

    @classmethod
    def of(cls, view: View, points: Points, seed: int = 0) -> GradientProbe:
        # A view is a guess, and the model's own backward pass may fail in any way.
        with model_may_fail() as failures, seeded(seed, points[0].device):
            scores, gradient = view.gradient(points[0], losses.targeted_loss, *points[1:])
            return cls(gradient, scores)
        (error,) = failures
        return cls(
            None, error="" if isinstance(error, NoGradientError) else f"{error}\n{error!r}".strip().split("\n")[0]
        )

    @property
    def not_finite(self) -> float:
        """The share of the points with NaN or infinity in their gradient."""
        return 0 if self.gradient is None else float((~l1_norm(self.gradient).isfinite()).float().mean())

    @property
    def zero(self) -> float:
        """The share of the points whose gradient is zero."""
        if self.gradient is None:
            return 1
        return float((l1_norm(self.gradient.nan_to_num(0, 0, 0)) == 0).float().mean())

    def cosine(self, other: GradientProbe) -> float:
        """The mean cosine between the two gradients; two that are both zero count as equal."""
        if self.gradient is None or other.gradient is None:
            return 0
        a, b = (unit(gradient.nan_to_num(0, 0, 0)).flatten(1) for gradient in (self.gradient, other.gradient))
        return float(torch.where((a == b).all(1), 1, (a * b).sum(1)).mean())


def finite_difference_error(view: View, probe: GradientProbe, points: Points, size: float) -> float:
    """The median error of the gradient along random directions: 0 if it is right, and near 1 if it is unrelated."""
    if probe.gradient is None or probe.scores is None:
        return 1
    x, classes, targets = points
    step = torch.empty_like(x).uniform_(-size, size)
    ahead, behind = (
        losses.targeted_loss(seeded_scores(view, point), classes, targets) for point in (x + step, x - step)
    )
    measured, predicted = (ahead - behind) / 2, (probe.gradient.nan_to_num(0, 0, 0) * step).flatten(1).sum(1)
    rounding = 30 * torch.finfo(torch.float32).eps * magnitude(probe.scores)
    error = (measured - predicted).abs() / (measured.abs() + predicted.abs() + rounding)
    return float(error.nan_to_num(0).median())
