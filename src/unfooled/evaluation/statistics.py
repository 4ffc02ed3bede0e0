"""Intervals and paired tests. The unit is always the image, however many draws a random model was given."""

import math

import torch
from scipy import special
from torch import Tensor


def accuracy(right: Tensor) -> float:
    return float(right.double().sum()) / len(right)


def interval(right: Tensor) -> tuple[float, float]:
    """The Clopper-Pearson 95% interval. Shares of draws vary less than 0s and 1s do, so it covers them too."""
    hits = float(right.double().sum())
    misses = len(right) - hits
    low = float(special.betaincinv(hits, misses + 1, 0.025)) if hits else 0.0
    high = float(special.betaincinv(hits + 1, misses, 0.975)) if misses else 1.0
    return low, high


def median_interval(values: Tensor) -> tuple[float, float]:
    """A 95% interval for the median of sizes, between two of them in their order. A few values don't bound it."""
    count, ordered = len(values), [0.0, *values.sort().values.tolist(), math.inf]
    rank = int((special.bdtr(torch.arange(count // 2 + 1).numpy(), count, 0.5) <= 0.025).sum())
    return ordered[rank], ordered[count + 1 - rank]


def paired_test(first: Tensor, second: Tensor) -> float:
    """The two-sided p-value of no difference: McNemar's exact test on 0s and 1s, and a paired t-test on shares."""
    differences = (second - first).double()
    differing = differences[differences != 0]
    if not len(differing) or len(differences) < 2:
        return 1.0
    if (differing.abs() == 1).all():
        rarer = int(torch.minimum((differing > 0).sum(), (differing < 0).sum()))
        return min(1.0, 2 * float(special.bdtr(rarer, len(differing), 0.5)))
    t = differences.mean() / differences.std() * math.sqrt(len(differences))
    return 2 * float(special.stdtr(len(differences) - 1, -abs(float(t))))
