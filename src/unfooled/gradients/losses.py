"""Losses of scores and classes, one value per image. They grow as an image leaves its class."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.runtime.prediction import live_classes
from unfooled.runtime.view import ClosedFormLoss, Loss


def score(scores: Tensor, classes: Tensor) -> Tensor:
    """Each image's score for its class."""
    return scores.gather(1, classes[:, None])[:, 0]


def others(scores: Tensor, classes: Tensor) -> Tensor:
    """The scores with each image's own class taken out of the running."""
    return scores.scatter(1, classes[:, None], -math.inf)


def _closed_form(slope: Callable[..., Tensor]) -> Callable[[Loss], ClosedFormLoss]:
    return partial(ClosedFormLoss, slope)


def _minus_own(slope: Tensor, classes: Tensor) -> Tensor:
    return slope.scatter_add_(1, classes[:, None], slope.new_full((len(slope), 1), -1))


def _targeted_slope(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    return _minus_own(torch.zeros_like(scores).scatter_(1, targets[:, None], 1), classes)


@_closed_form(lambda scores, classes: _targeted_slope(scores, classes, others(scores, classes).argmax(1)))
def margin_loss(scores: Tensor, classes: Tensor) -> Tensor:
    """The highest other score minus the class's own, which is the negative margin (Carlini and Wagner 2017)."""
    return others(scores, classes).max(1).values - score(scores, classes)


@_closed_form(_targeted_slope)
def targeted_loss(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    """The score of one target class minus the class's own."""
    return score(scores, targets) - score(scores, classes)


@_closed_form(lambda scores, classes: _minus_own(scores.softmax(1), classes))
def cross_entropy(scores: Tensor, classes: Tensor) -> Tensor:
    """The usual training loss, for each image."""
    return F.cross_entropy(scores, classes, reduction="none")


def log_odds(scores: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy's gradient direction, without its underflow on confident images."""
    return others(scores, classes).logsumexp(1) - score(scores, classes)


def logit_ratio(scores: Tensor, classes: Tensor) -> Tensor:
    """The margin over the spread of the top three scores: the DLR loss of Croce and Hein 2020."""
    if scores.shape[1] < 3:
        return margin_loss(scores, classes)
    top = scores.topk(3, dim=1).values
    spread = top[:, 0] - top[:, 2] + torch.finfo(scores.dtype).eps
    return margin_loss(scores, classes) / torch.where(live_classes(top.detach())[2], spread, 1)


def targeted_logit_ratio(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    """The targeted loss over the spread of the top four scores: the targeted DLR loss of Croce and Hein 2020."""
    if scores.shape[1] < 4:
        return targeted_loss(scores, classes, targets)
    top = scores.topk(4, dim=1).values
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + torch.finfo(scores.dtype).eps
    return targeted_loss(scores, classes, targets) / torch.where(live_classes(top.detach())[3], spread, 1)


def ranked_others(scores: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` other classes for each image, the likeliest first, and the class's margin over each."""
    top, ranked = others(scores, classes).topk(min(count, scores.shape[1] - 1), dim=1)
    return ranked, score(scores, classes)[:, None] - top
