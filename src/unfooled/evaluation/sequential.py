"""Proving how large a probability is, with no more draws than it takes.

The draws are counted at a fixed series of sizes, called looks. Each look gives a Clopper-Pearson bound with a share of
the error rate, so all the bounds hold together, and sampling may stop at any look. This is the confidence sequence by a
union bound of Voráček 2024.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

FIRST_LOOK, GROWTH = 12, 2**0.5
FUTILITY = 0.005  # at each look, the chance of giving up on a probability that all the draws would have proven


def looks(draws: int, error_rate: float) -> dict[int, float]:
    """The error rate at each number of draws. The last has half of it, and so is nearly as strong as a single test."""
    count = max(0, math.floor(math.log(draws / FIRST_LOOK, GROWTH)))
    earlier = {round(draws / GROWTH**n): error_rate / 2 / count for n in range(count, 0, -1)}
    return earlier | {draws: error_rate / 2 if earlier else error_rate}


def lower_bound(hits: np.ndarray, draws: int, error_rate: float) -> np.ndarray:
    """The one-sided Clopper-Pearson bound on the probability of a hit."""
    return np.where(hits > 0, special.betaincinv(np.maximum(hits, 1), draws - hits + 1, error_rate), 0)


def prove(
    count_hits: Callable[[np.ndarray, int], np.ndarray],
    wanted: np.ndarray,
    draws: int,
    error_rate: float,
    *,
    stop: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """A lower bound on each of several probabilities, and the draws that each took.

    `count_hits` makes more draws for those of some indices. Sampling ends where the bound is unlikely ever to pass the
    one that is `wanted` and, if `stop`, where it has passed it. Giving up can't make a bound wrong.
    """
    hits, made, bounds = np.zeros(len(wanted), int), np.zeros(len(wanted), int), np.zeros(len(wanted))
    schedule, left, done = looks(draws, error_rate), np.arange(len(wanted)), 0
    needed = special.bdtrik(1 - schedule[draws], draws, wanted) / draws  # the share of hits that the last look asks for
    needed[wanted >= schedule[draws] ** (1 / draws)] = math.inf  # not even a hit at every draw would do
    for size, rate in schedule.items():
        if not len(left):
            break
        hits[left] += count_hits(left, size - done)
        made[left] = done = size
        bounds[left] = np.maximum(bounds[left], lower_bound(hits[left], size, rate))
        hopeful = 1 - lower_bound(size - hits[left], size, FUTILITY) >= needed[left]
        left = left[hopeful & ~(stop & (bounds[left] > wanted[left]))]
    return bounds, made
