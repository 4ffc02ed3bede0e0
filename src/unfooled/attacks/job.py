"""What an attack is given to work with."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.judge import Judge
from unfooled.runtime.prediction import magnitude
from unfooled.runtime.view import View


@dataclass
class Job:
    """One shard of images under attack.

    Attributes:
        judge: Holds the images, the threat and the verdicts.
        view: Gives scores and gradients.
        generator: The source of the attack's randomness.
        slack: How far past the decision boundary a search aims, so that rounding at another batch size can't undo an
            adversarial example. It is set from the first scores.
        confidence: How much further the attacker wants to be.
        deadline: When to stop, on the clock of `time.monotonic`.
        count_queries: Tells how many images the model has been shown, if those have a budget.
        last_query: The count at which to stop.
    """

    judge: Judge
    view: View
    generator: torch.Generator
    slack: Tensor | None = None
    confidence: float = 0.0
    deadline: float = math.inf
    count_queries: Callable[[], int] | None = None
    last_query: int = 0

    @property
    def out_of_time(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self.deadline

    @property
    def queries_left(self) -> float:
        """How many more images the model may be shown."""
        return self.last_query - self.count_queries() if self.count_queries else math.inf

    @property
    def expired(self) -> bool:
        """Whether the time or the queries have run out."""
        return self.out_of_time or self.queries_left <= 0

    def margin(self, scores: Tensor, classes: Tensor) -> Tensor:
        """Measure how far a search still has to go.

        Args:
            scores: The view's scores.
            classes: The images' classes.

        Returns:
            The goal's margin, plus `slack` and `confidence`.
        """
        if self.slack is None:
            self.slack = self.view.info.rounding * magnitude(scores).median()
        return self.judge.goal.margin(scores, classes).add_(
            self.slack + self.confidence if self.confidence else self.slack
        )

    def judge_clean(self) -> Tensor:
        """Let the judge see the images as they are.

        Returns:
            The indices of the images that are left to attack.
        """
        self.judge.offer_clean(self.judge.indices)
        return self.judge.survivors
