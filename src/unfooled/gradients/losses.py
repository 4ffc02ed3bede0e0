"""Losses of scores and classes, one value per image. They grow as an image leaves its class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.runtime.prediction import live_classes


def score(scores: Tensor, classes: Tensor) -> Tensor:
    """Each image's score for its class."""
    return scores.gather(1, classes[:, None])[:, 0]


def others(scores: Tensor, classes: Tensor) -> Tensor:
    """The scores with each image's own class taken out of the running."""
    return scores.scatter(1, classes[:, None], -math.inf)


def margin_loss(scores: Tensor, classes: Tensor) -> Tensor:
    """The highest other score minus the class's own, which is the negative margin (Carlini and Wagner 2017)."""
    return others(scores, classes).max(1).values - score(scores, classes)


def targeted_loss(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    """The score of one target class minus the class's own."""
    return score(scores, targets) - score(scores, classes)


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
