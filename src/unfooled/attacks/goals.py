"""The attacker's goal, as a function from scores to a margin. Each image has one class, which the goal is about."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from unfooled.errors import InputError, require_count
from unfooled.gradients import losses
from unfooled.runtime.inputs import as_labels, require_classes
from unfooled.runtime.view import ClosedFormLoss, Loss

SOFTNESS = 0.5  # the temperature of a soft maximum of margins, as a share of the highest


@dataclass(frozen=True)
class Goal:
    """To make the model answer with anything but the image's class.

    A subclass mostly defines `reduced`, which turns its own goal into this one.
    """

    targeted: ClassVar[bool] = False
    top_k: int = 1
    abstain: int | None = None

    def reduced(self, scores: Tensor, classes: Tensor) -> Tensor:
        """Scores in which the image's class is the highest until the goal is met."""
        return scores

    def margin(self, scores: Tensor, classes: Tensor) -> Tensor:
        """How far the scores are from the goal; below 0 it is met. NaN is never a right answer."""
        return losses.margin_loss(self.reduced(scores, classes), classes).neg_().nan_to_num(-math.inf)

    def met(self, scores: Tensor, answers: Tensor, classes: Tensor) -> Tensor:
        """Whether the model's `scores`, with its `answers`, are what the attacker wants."""
        return answers != classes

    def loss(self, leaving: Loss) -> Loss:
        """The loss to raise, given one that grows as an image leaves its class."""
        return leaving

    def candidates(self, scores: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` target classes by which each image could meet the goal, nearest first, and their margins."""
        return losses.ranked_others(scores, classes, count)

    @property
    def toward(self) -> Loss:
        """From scores, classes and one of those targets each, to the negative margin of that way to the goal."""
        return losses.targeted_loss

    @property
    def error(self) -> Goal:
        """The goal that a clean image meets if the model gets it wrong."""
        return UNTARGETED

    def require_fit(self, classes: Tensor, count: int) -> None:
        """Refuse the goal, or the images' `classes`, if they don't suit a model with `count` classes."""
        require_classes(classes, count, "targets" if self.targeted else "labels")
        if self.top_k > 1 and self.top_k >= count:
            raise InputError(f"top_k is {self.top_k}, but the model has {count} classes, so every label is among them.")
        if self.abstain is not None and not (self.abstain < count and count > 2):
            raise InputError(
                f"abstain is {self.abstain}, but the model's classes are 0 to {count - 1}. It must be one of them, "
                "and there must be at least two others."
            )


class _Reducing(Goal):
    """Each of its `reduced` scores has `top_k - 1` classes, or the one for abstaining, out of the running."""

    def loss(self, leaving: Loss) -> Loss:
        return lambda scores, classes, *more: leaving(self.reduced(scores, classes), classes, *more)

    def candidates(self, scores: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        running = scores.shape[1] - self.top_k - (self.abstain is not None)
        return losses.ranked_others(self.reduced(scores, classes), classes, min(count, running))


class _OutOfTop(_Reducing):
    """To push the image's class out of the `top_k` highest scores."""

    def reduced(self, scores: Tensor, classes: Tensor) -> Tensor:
        return scores.scatter(1, losses.others(scores, classes).topk(self.top_k - 1).indices, -math.inf)

    def met(self, scores: Tensor, answers: Tensor, classes: Tensor) -> Tensor:
        own, columns = losses.score(scores, classes)[:, None], torch.arange(scores.shape[1], device=scores.device)
        ahead = (scores > own) | ((scores == own) & (columns < classes[:, None]))  # ties go as in `argmax`
        return (ahead.sum(1) >= self.top_k) | (answers < 0)

    def _needed(self, scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
        """The target and the highest other classes, all of which must pass the image's own."""
        return losses.others(scores, classes).scatter_(1, targets[:, None], math.inf).topk(self.top_k).indices

    @property
    def toward(self) -> Loss:
        def value(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
            return scores.gather(1, self._needed(scores, classes, targets)).amin(1) - losses.score(scores, classes)

        def slope(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
            needed = self._needed(scores, classes, targets)
            weights = _shares_of_the_highest(losses.score(scores, classes)[:, None] - scores.gather(1, needed))
            return torch.zeros_like(scores).scatter_(1, needed, weights).scatter_(1, classes[:, None], -1)

        return ClosedFormLoss(slope, value)

    @property
    def error(self) -> Goal:
        return self


class _Undetected(_Reducing):
    """To make the model answer with a wrong class, and not with the class `abstain`."""

    def reduced(self, scores: Tensor, classes: Tensor) -> Tensor:
        rejection = torch.full_like(classes, self.abstain or 0)
        safe = torch.maximum(losses.score(scores, classes), losses.score(scores, rejection))
        return losses.others(scores, rejection).scatter(1, classes[:, None], safe[:, None])

    def met(self, scores: Tensor, answers: Tensor, classes: Tensor) -> Tensor:
        return (answers != classes) & (answers != self.abstain)

    @property
    def toward(self) -> Loss:
        def harmless(scores: Tensor, classes: Tensor) -> Tensor:
            both = torch.stack([classes, torch.full_like(classes, self.abstain or 0)], 1)
            return torch.full_like(scores, -math.inf).scatter(1, both, scores.gather(1, both))

        return _passing(harmless)


class _Targeted(Goal):
    """To make the model answer with the image's class, which is a target and not its label."""

    targeted = True

    def margin(self, scores: Tensor, classes: Tensor) -> Tensor:
        return losses.margin_loss(scores, classes).nan_to_num(math.inf)

    def met(self, scores: Tensor, answers: Tensor, classes: Tensor) -> Tensor:
        return answers == classes

    def loss(self, leaving: Loss) -> Loss:
        def negated(function: Loss) -> Loss:
            return lambda *arguments: -function(*arguments)

        if isinstance(leaving, ClosedFormLoss):
            return ClosedFormLoss(negated(leaving.slope), negated(leaving))
        return negated(leaving)

    def candidates(self, scores: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return classes[:, None], self.margin(scores, classes)[:, None]

    @property
    def toward(self) -> Loss:
        return _passing(losses.others)


def _passing(to_pass: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    """The loss of a target that must pass several classes. `to_pass` gives their scores, and -inf for the rest."""

    def margins(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
        return to_pass(scores, classes) - losses.score(scores, targets)[:, None]

    def slope(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
        return _shares_of_the_highest(margins(scores, classes, targets)).neg_().scatter_(1, targets[:, None], 1)

    return ClosedFormLoss(slope, lambda *arguments: -margins(*arguments).amax(1))


def _shares_of_the_highest(margins: Tensor) -> Tensor:
    """A soft version of the gradient of each row's maximum, which gets exact as that maximum nears 0.

    Following only the highest of several margins that must all fall would raise the others in turn.
    """
    highest = margins.amax(1, keepdim=True)
    return ((margins - highest) / (SOFTNESS * highest.abs()).clamp_min_(1e-12)).softmax(1)


UNTARGETED = Goal()


def goal_of(labels: Tensor, targets: Any, top_k: int, abstain: int | None) -> tuple[Goal, Tensor]:
    """The goal that a caller's options describe, and the class of each image that it is about."""
    require_count("top_k", top_k)
    if abstain is not None:
        require_count("abstain", abstain, 0)
    if top_k > 1 and (targets is not None or abstain is not None):
        raise InputError(f"top_k can't be combined with {'abstain' if targets is None else 'targets'}. Give only one.")
    if targets is not None:
        return _Targeted(abstain=abstain), _as_targets(targets, labels, abstain)
    return _OutOfTop(top_k) if top_k > 1 else UNTARGETED if abstain is None else _Undetected(abstain=abstain), labels


def _as_targets(targets: Any, labels: Tensor, abstain: int | None) -> Tensor:
    """One class for all images may be some images' own. Otherwise a target that is the label is a mistake."""
    one = not isinstance(targets, list | tuple) and getattr(targets, "ndim", 0) == 0
    classes = as_labels([targets] if one else targets, 1 if one else len(labels), "targets")
    classes = classes.to(labels.device).expand(len(labels)).contiguous()
    same = int((classes == labels).sum())
    if same == len(labels) or (same and len(classes.unique()) > 1):
        raise InputError(
            f"{same} of the {len(labels)} targets are their image's own label, and would count as successes. "
            "Give each image another class, such as (labels + 1) % classes, or leave targets out."
        )
    if abstain is not None and (classes == abstain).any():
        raise InputError(f"Class {abstain} is a target, and also the class for abstaining, which is no success.")
    return classes
