"""The audit's check on itself: far more effort, from every family of attack, on a random sample of the survivors.

An attack that breaks an image of the sample goes on to all the survivors, and the check starts again on a new sample.
The few survivors that are closest to breaking are attacked along with the sample, but are no part of its statistics.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.square import search_by_scores
from unfooled.evaluation.positions import search_positions
from unfooled.evaluation.sampling import SelfCheckResult
from unfooled.evaluation.schedule import RESTART, Round
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.state import AuditState, Stage

CLOSE, MOST_CLOSE = 0.1, 8  # the share of its clean margin that a close survivor has left, and how many are added


class SelfCheck(Stage):
    """It runs only where some view has a gradient. `share` is the share of the survivors that a sample holds."""

    name = "self-check"

    def __init__(self, share: float) -> None:
        self.share = share

    def run(self, state: AuditState) -> None:
        if state.schedulers and not state.job.expired:
            result = _Sampling(state).run(self.share)
            state.self_check = None if state.job.expired else result


def gradient_attacks(state: AuditState) -> list[tuple[Scheduler, Round]]:
    """The plan's views get all the check's gradient attacks, and those that seemed weaker get one each."""
    full = 1 if state.plan.model.random else len(state.schedulers)  # a random model's views are costly
    spares = [*state.schedulers[full:], *map(state.scheduler, state.plan.spares)]
    return [
        *((scheduler, each) for scheduler in state.schedulers[:full] for each in state.schedule.check),
        *((scheduler, RESTART) for scheduler in spares),
    ]


def random_sample(job: Job, images: np.ndarray, size: float) -> np.ndarray:
    """At most `size` of the `images`, rounded up."""
    order = torch.randperm(len(images), generator=job.generator, device=job.generator.device).tolist()
    return np.sort(images[order[: math.ceil(size)]])


class _Sampling:
    def __init__(self, state: AuditState) -> None:
        self.state, self.job, self.schedule, self.log = state, state.job, state.schedule, state.log
        self.gradient_attacks = gradient_attacks(state)

    def run(self, share: float) -> SelfCheckResult:
        judge, result = self.job.judge, SelfCheckResult()
        while result.samples < self.schedule.most_checks and not self.job.expired:
            survivors = np.flatnonzero(judge.fooled_on_host < 1)
            # Few survivors are no reason to spend less: they are most often those of a model that is hard to attack.
            sample = random_sample(self.job, survivors, share * max(len(survivors), len(judge.images) / 2))
            before, result.passes = judge.fooled_on_host[sample], 0
            follow_ups = self._attack(sample, result) if len(sample) else []
            result.samples, result.survivors, result.sampled = result.samples + 1, len(survivors), len(sample)
            result.broken = int((judge.fooled_on_host[sample] - before >= 0.5).sum())
            for follow_up in follow_ups:
                follow_up()
            if not result.broken:
                break
        return result

    def _attack(self, sample: np.ndarray, result: SelfCheckResult) -> list[Callable[[], None]]:
        """Run every attack on `sample`. Return what is then to be run on other survivors."""
        judge, follow_ups = self.job.judge, list[Callable[[], None]]()
        attacked = np.union1d(sample, self.state.nearly_broken(CLOSE)[:MOST_CLOSE].tolist()).astype(int)

        def run(name: str, attack: Callable[[np.ndarray], float | None], scheduler: Scheduler | None = None) -> None:
            before, passes = judge.fooled_on_host[sample], judge.real.runner.passes.total
            with self.log.record(f"self-check: {name}"):
                fall = attack(attacked)
            result.passes += (judge.real.runner.passes.total - passes) * len(sample) // len(attacked)
            if (judge.fooled_on_host[sample] - before >= 0.5).any():
                follow_ups.append(partial(extend, name, attack, lambda: np.flatnonzero(judge.fooled_on_host < 1)))
            elif scheduler and fall:  # margins that are smaller than those it took off might fall to 0
                follow_ups.append(partial(extend, name, attack, partial(scheduler.within, fall)))

        def extend(name: str, attack: Callable[[np.ndarray], object], choose: Callable[[], np.ndarray]) -> None:
            with self.log.record(name):
                attack(np.setdiff1d(choose(), attacked))

        margins, fooled = judge.cost[sample], judge.fooled_on_host[sample]
        run("black-box search", self._black_box)
        if not result.samples:
            result.black_box_wins = self._share_improved(sample, margins, fooled)
        for scheduler, each in self.gradient_attacks:
            run(each.name + scheduler.suffix, partial(scheduler.attack_images, each), scheduler)
        run("positions", lambda index: search_positions(self.state, self._alive(index)))
        run("black-box search from the best point", partial(self._black_box, from_best=True))
        return follow_ups

    def _alive(self, index: np.ndarray) -> Tensor:
        return torch.from_numpy(index[self.job.judge.fooled_on_host[index] < 1]).to(self.job.judge.images.device)

    def _black_box(self, index: np.ndarray, *, from_best: bool = False) -> None:
        search_by_scores(self.job, self._alive(index), self.schedule.check_queries, from_best=from_best)

    def _share_improved(self, sample: np.ndarray, margins: Tensor, fooled: np.ndarray) -> float:
        """Where gradients work, a short search without them gets nowhere near the `margins` that they reached.

        If the model changes its scores after its decision, a lower margin means nothing, and only successes count.
        So it is where whole pixels change: a gradient says little about so long a step, and luck often does better.
        """
        judge = self.job.judge
        better = judge.fooled_on_host[sample] - fooled > 0.5
        if judge.draws == 1 and not (self.state.plan.altered_scores or judge.threat.whole_numbers):
            gained = self.state.clean_margins[sample] - margins
            slack = 0 if self.job.slack is None else self.job.slack
            better |= (margins - judge.cost[sample] > 0.1 * gained + slack).cpu().numpy()
        return float(better.mean()) if better.sum() >= 2 else 0
