"""From each image's results, over one seed or several, to a figure with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from unfooled.evaluation import statistics
from unfooled.reporting.studies import Estimate


def _margin(values: Tensor) -> float:
    """Half the width of Student's 95% interval of the mean."""
    count = len(values)
    return float(special.stdtrit(count - 1, 0.975) * values.std()) / math.sqrt(count) if count > 1 else 0


@dataclass(frozen=True)
class Shares:
    """How often each image was right, with a row for each seed. A difference keeps what it was taken `against`."""

    right: Tensor
    against: Tensor | None = None

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> "Shares":
        return cls(torch.tensor(runs, dtype=torch.float64))

    def first(self, images: int) -> "Shares":
        return Shares(self.right[:, :images])

    def __sub__(self, other: "Shares") -> "Shares":
        """Paired by image, over the first images, which both have."""
        count = min(self.right.shape[1], other.right.shape[1])
        return Shares(self.right[:, :count], other.right[:, :count])

    @property
    def estimate(self) -> Estimate:
        """The uncertainties from the choice of images and from the seeds are added as independent ones."""
        values = self.right if self.against is None else self.right - self.against
        mean, (seeds, images), p_value = float(values.mean()), values.shape, None
        if self.against is None:
            low, high = statistics.interval(values.mean(0))
        else:
            margin = max(_margin(values.mean(0)), 3 / images)  # even where no image differs, 3 in so many might
            low, high = mean - margin, mean + margin
            p_value = statistics.paired_test(self.against[0], self.right[0]) if seeds == 1 else None
        spread, least = _margin(values.mean(1)), 0 if self.against is None else -1
        low, high = mean - math.hypot(mean - low, spread), mean + math.hypot(high - mean, spread)
        change = self.against is not None
        return Estimate(
            value=mean, low=max(low, least), high=min(high, 1), images=images, change=change, p_value=p_value
        )

    def __str__(self) -> str:
        return str(self.estimate)
