"""The audit's check on itself: far more effort, from every family of attack, on a random sample of the survivors.

An attack that breaks an image of the sample goes on to all the survivors, and the check starts again on a new sample.
The few survivors that are closest to breaking are attacked along with the sample, but are no part of its statistics.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import BaseModel
from torch import Tensor

from unfooled.attacks.engine import Job, where
from unfooled.evaluation import black_box
from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.report import Check
from unfooled.evaluation.schedule import RESTART, Effort, Round
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.stage_log import StageLog

RISK = 0.05  # the chance that a sample is clean although more images can be broken than the check rules out
CLOSE, MOST_CLOSE = 0.1, 8  # the share of its clean margin that a close survivor has left, and how many are added
LARGEST_POOL = 1000  # on more images than this, the sample grows with them and rules out a smaller share


class SelfCheckResult(BaseModel):
    """One shard's self-check. All but `samples` and `black_box_wins` describe its last sample."""

    samples: int = 0
    survivors: int = 0
    sampled: int = 0
    broken: int = 0
    passes: int = 0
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


def checks_from(results: Sequence[SelfCheckResult], images: int, *, advice: str) -> list[Check]:
    """The shards' results as checks of the whole audit of `images` images. `advice` ends the message of a failure."""
    if not results:
        return []
    wins = max(results, key=lambda each: each.black_box_wins)
    sampled, survivors = sum(each.sampled for each in results), sum(each.survivors for each in results)
    clean, missed = not any(each.broken for each in results), most_missed(results)
    outcome = "No image survived, so the figure can't be too high."
    if sampled:
        passes = sum(each.passes for each in results) / sampled
        effort = f"A further {passes:,.0f} passes an image, from every family of attack, broke none of"
        outcome = f"{effort} the {survivors:,} survivors."
        if missed:
            outcome = (
                f"{effort} a random {sampled:,} of {survivors:,} survivors. With 95% confidence, the same effort on "
                f"all of them would lower the figure by at most {100 * missed / images:.1f} points."
            )
    facts = {"outcome": outcome, "samples": max(each.samples for each in results), "advice": advice}
    return [
        check("white-box-wins", not wins.gradients_mislead, wins.black_box_wins),
        check("self-check", clean, (missed if clean else survivors) / images, **facts),
    ]


@dataclass(frozen=True)
class SelfCheck:
    """`schedulers` get all the check's gradient attacks, and `spares`, whose views seemed weaker, one each.

    `share` is the share of the survivors in a sample. If the model's scores are `altered` after its decision, a lower
    margin means nothing, and only breaks count against the gradients.
    """

    job: Job
    effort: Effort
    log: StageLog
    schedulers: Sequence[Scheduler]
    spares: Sequence[Scheduler]
    clean_margins: Tensor
    share: float
    altered: bool

    def run(self) -> SelfCheckResult:
        judge, result = self.job.judge, SelfCheckResult()
        while result.samples < self.effort.most_checks and not self.job.expired():
            survivors = where(~judge.broken)
            order = torch.randperm(len(survivors), generator=self.job.generator, device=survivors.device)
            # Few survivors are no reason to spend less: they are most often those of a model that is hard to attack.
            sample = (
                survivors[order[: math.ceil(self.share * max(len(survivors), len(judge.images) / 2))]].sort().values
            )
            before, result.passes = judge.fooled[sample], 0
            follow_ups = self._attack(sample, result) if len(sample) else []
            result.samples, result.survivors, result.sampled = result.samples + 1, len(survivors), len(sample)
            result.broken = int((judge.fooled[sample] - before >= 0.5).sum())
            for follow_up in follow_ups:
                follow_up()
            if not result.broken:
                break
        return result

    def _attack(self, sample: Tensor, result: SelfCheckResult) -> list[Callable[[], None]]:
        """Run every attack on `sample`. Return what is then to be run on other survivors."""
        judge, follow_ups = self.job.judge, list[Callable[[], None]]()
        attacked = torch.cat([sample, black_box.nearly_broken(judge, self.clean_margins, CLOSE)[:MOST_CLOSE]]).unique()
        others = torch.ones_like(judge.broken).index_fill_(0, attacked, False)

        def run(name: str, attack: Callable[[Tensor], float | None], scheduler: Scheduler | None = None) -> None:
            before, passes = judge.fooled[sample], judge.real.passes.total
            with self.log.stage(f"self-check: {name}"):
                fall = attack(attacked)
            result.passes += (judge.real.passes.total - passes) * len(sample) // len(attacked)
            if (judge.fooled[sample] - before >= 0.5).any():
                follow_ups.append(partial(extend, name, attack, lambda: where(~judge.broken)))
            elif scheduler and fall:  # margins that are smaller than those it took off might fall to 0
                follow_ups.append(partial(extend, name, attack, partial(scheduler.within, fall)))

        def extend(name: str, attack: Callable[[Tensor], object], choose: Callable[[], Tensor]) -> None:
            index = choose()
            with self.log.stage(name):
                attack(index[others[index]])

        margins, fooled = judge.cost[sample], judge.fooled[sample]
        run("black-box search", self._black_box)
        if not result.samples:
            result.black_box_wins = self._share_improved(sample, margins, fooled)
        gradient_attacks: list[tuple[Scheduler, Round]] = [
            *((scheduler, each) for scheduler in self.schedulers for each in self.effort.check),
            *((scheduler, RESTART) for scheduler in self.spares),
        ]
        for scheduler, each in gradient_attacks:
            run(each.name + scheduler.suffix, partial(scheduler.attack_images, each), scheduler)
        run("black-box search from the best point", partial(self._black_box, from_best=True))
        return follow_ups

    def _black_box(self, index: Tensor, *, from_best: bool = False) -> None:
        index = index[~self.job.judge.broken[index]]
        black_box.search_by_scores(self.job, index, self.effort.check_queries, from_best=from_best)

    def _share_improved(self, sample: Tensor, margins: Tensor, fooled: Tensor) -> float:
        """Where gradients work, a short search without them gets nowhere near the `margins` that they reached."""
        judge = self.job.judge
        better = judge.fooled[sample] - fooled > 0.5
        if judge.draws == 1 and not self.altered:
            better |= margins - judge.cost[sample] > 0.1 * (self.clean_margins[sample] - margins) + (
                self.job.slack or 0
            )
        return float(better.float().mean()) if better.sum() >= 2 else 0
