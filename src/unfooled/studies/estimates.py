"""From each image's results, over one seed or several, to a figure with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from unfooled.evaluation import statistics
from unfooled.reporting.studies import Estimate


def _half_width(values: Tensor) -> float:
    """Half the width of Student's 95% interval of the mean."""
    count = len(values)
    return float(special.stdtrit(count - 1, 0.975) * values.std()) / math.sqrt(count) if count > 1 else 0


@dataclass(frozen=True)
class Outcomes:
    """Per-image results, from which an accuracy or a difference between two accuracies is estimated.

    Attributes:
        correct: How often each image was classified correctly, with a row for each seed.
        baseline: For a difference, the same for the system that is subtracted.
    """

    correct: Tensor
    baseline: Tensor | None = None

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> Outcomes:
        """Collect one list of per-image results for each seed."""
        return cls(torch.tensor(runs, dtype=torch.float64))

    def first(self, images: int) -> Outcomes:
        """Keep only the first `images`."""
        return Outcomes(self.correct[:, :images])

    def __sub__(self, other: Outcomes) -> Outcomes:
        """Pair two systems' results by image, over the first images, which both were measured on."""
        count = min(self.correct.shape[1], other.correct.shape[1])
        return Outcomes(self.correct[:, :count], other.correct[:, :count])

    @property
    def estimate(self) -> Estimate:
        """The mean and its interval, which treats the images and the seeds as independent sources of error."""
        values = self.correct if self.baseline is None else self.correct - self.baseline
        mean, (seeds, images), p_value = float(values.mean()), values.shape, None
        if self.baseline is None:
            low, high = statistics.interval(values.mean(0))
        else:
            width = max(_half_width(values.mean(0)), 3 / images)  # the rule of three, for when no image differs
            low, high = mean - width, mean + width
            p_value = statistics.paired_test(self.baseline[0], self.correct[0]) if seeds == 1 else None
        spread, least = _half_width(values.mean(1)), 0 if self.baseline is None else -1
        low, high = mean - math.hypot(mean - low, spread), mean + math.hypot(high - mean, spread)
        return Estimate(mean, max(low, least), min(high, 1), images, self.baseline is not None, p_value)

    def __str__(self) -> str:
        return str(self.estimate)
