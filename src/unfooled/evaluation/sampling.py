"""The statistics of the self-check: how large its sample must be, and what a clean one rules out."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

from unfooled.evaluation.diagnostics.checks import Reason, check
from unfooled.evaluation.records import Check

RISK = 0.05  # the chance that a sample is clean although more images can be broken than the check rules out


LARGEST_POOL = 1000  # on more images than this, the sample grows with them and rules out a smaller share


class SelfCheckResult(BaseModel):
    """One shard's self-check. All but `samples` and `black_box_wins` describe its last sample."""

    samples: int = 0
    survivors: int = 0
    sampled: int = 0
    broken: int = 0
    passes: int = 0
    fall: float | None = None  # with no radius: by what share its attacks lowered the sample's curve, on average
    black_box_wins: float = 0  # the share of the first sample on which a short black-box search beat the gradients

    @property
    def gradients_mislead(self) -> bool:
        return self.black_box_wins >= 0.25


def sampled_share(images: int, resolution: float) -> float:
    """The share of the survivors that a sample needs, to rule out that `resolution` of all `images` were missed."""
    return 1 - RISK ** (1 / (resolution * min(images, LARGEST_POOL)))


def most_missed(results: Sequence[SelfCheckResult]) -> int:
    """The most survivors that the check's attacks could still break, given that every shard's last sample was clean.

    A sample of the share f of the survivors holds none of k given ones with a chance of at most (1 - f)^k.
    """
    unsampled = sum(each.survivors - each.sampled for each in results)
    if not unsampled:
        return 0
    share = min(each.sampled / each.survivors for each in results if each.survivors)
    return min(unsampled, math.floor(math.log(RISK) / math.log1p(-share)))


def self_check_outcome(results: Sequence[SelfCheckResult], images: int, *, most_effort: bool) -> list[Check]:
    """The shards' results as checks of the whole audit of `images` images, which may have been at the `most_effort`."""
    if not results:
        return []
    wins = max(results, key=lambda each: each.black_box_wins)
    sampled, survivors = sum(each.sampled for each in results), sum(each.survivors for each in results)
    clean, missed = not any(each.broken for each in results), most_missed(results)
    facts = {
        "outcome": Reason.NO_SURVIVORS if not sampled else Reason.CLEAN_SAMPLE if missed else Reason.ALL_CHECKED,
        "advice": Reason.NONE if most_effort else Reason.MORE_EFFORT,
        "passes": sum(each.passes for each in results) / max(sampled, 1),
        "samples": max(each.samples for each in results),
        "points": 100 * missed / images,
    }
    share, facts["gains"] = (missed if clean else survivors) / images, Reason.BROKE_IMAGES
    if falls := [each.fall * each.sampled for each in results if each.fall is not None]:
        share, facts["gains"] = sum(falls) / max(sampled, 1), Reason.LOWERED_CURVE
        facts |= {"outcome": Reason.STEADY_CURVE, "points": 100 * share}
    return [
        check("white-box-wins", not wins.gradients_mislead, wins.black_box_wins),
        check("self-check", clean, share, sampled=sampled, survivors=survivors, **facts),
    ]
