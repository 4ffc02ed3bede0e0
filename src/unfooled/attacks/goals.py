"""The attacker's goal, as a function from scores to a margin. Each image has one class, which the goal is about."""

import math

from torch import Tensor

from unfooled.gradients import losses
from unfooled.runtime.view import ClosedFormLoss, Loss


class Goal:
    """To make the model answer with anything but the image's class."""

    targeted = False

    def margin(self, scores: Tensor, classes: Tensor) -> Tensor:
        """How far the scores are from the goal; below 0 it is met. NaN is never a right answer."""
        return losses.margin_loss(scores, classes).neg_().nan_to_num(-math.inf)

    def met(self, answers: Tensor, classes: Tensor) -> Tensor:
        """Whether each of the model's `answers` is what the attacker wants."""
        return answers != classes

    def loss(self, leaving: Loss) -> Loss:
        """The loss to raise, given one that grows as an image leaves its class."""
        return leaving


class Targeted(Goal):
    """To make the model answer with the image's class, which is a target and not its label."""

    targeted = True

    def margin(self, scores: Tensor, classes: Tensor) -> Tensor:
        return losses.margin_loss(scores, classes).nan_to_num(math.inf)

    def met(self, answers: Tensor, classes: Tensor) -> Tensor:
        return answers == classes

    def loss(self, leaving: Loss) -> Loss:
        def negated(function: Loss) -> Loss:
            return lambda *arguments: -function(*arguments)

        return (
            ClosedFormLoss(negated(leaving.slope), negated(leaving))
            if isinstance(leaving, ClosedFormLoss)
            else negated(leaving)
        )


UNTARGETED, TARGETED = Goal(), Targeted()
