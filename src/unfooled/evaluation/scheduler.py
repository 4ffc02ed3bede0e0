"""Spending gradient steps where they can still change the answer.

A table holds the lowest margin so far of each image over each of its likely wrong classes. Every round takes the pairs
with the smallest margins first, in growing batches called waves. It ends once the next margin is larger than the attack
was seen to remove. So a nearly linear model gets a few steps an image, and one that rewards more search gets more.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.targeted import Settings, attack_targets
from unfooled.evaluation.schedule import Round, Schedule
from unfooled.evaluation.stage_log import StageLog, broken_count
from unfooled.gradients import losses
from unfooled.threats.geometry import where

NEGLIGIBLE = 0.002  # breaking less than this share of the images is no reason to go on
UNDERRATED = 0.1  # the first steps missed much, if later rounds break this share of their survivors


class Scheduler:
    """The gradient attacks on one shard, through one view. A pair is a place in the flattened table of `margins`."""

    def __init__(self, job: Job, schedule: Schedule, log: StageLog, suffix: str = "") -> None:
        """`suffix` names the view in the log."""
        self.job, self.judge, self.schedule, self.log, self.suffix = job, job.judge, schedule, log, suffix
        scores = job.view.scores(self.judge.images).to(self.judge.images.dtype)
        job.margin(scores, self.judge.classes)  # sets the slack from clean scores
        self.answers, self.width = scores.argmax(1), min(schedule.targets, scores.shape[1] - 1)
        top, self.targets = losses.others(scores, self.judge.classes).topk(self.width, dim=1)
        self.margins = (losses.score(scores, self.judge.classes)[:, None] - top).nan_to_num(0)
        self.tried: dict[Settings, Tensor] = {}  # the pairs that have had each attack with no randomness in it
        self.first_wave = max(12, round(schedule.first_wave * int((~self.judge.broken).sum())))

    def run(self, *, backup: bool = False) -> None:
        """Attack until more effort stops paying.

        A `backup` view, which is costly and follows another, ends after its first round unless it broke some image.
        """
        few = max(0.5, NEGLIGIBLE * len(self.margins))
        enough = broken_count(self.judge) + few
        if self.schedule.before:
            Scheduler(self.job, self.schedule.before, self.log, self.suffix).run()
        self._first_steps()
        left = len(self.margins) - broken_count(self.judge)
        for each in self.schedule.rounds:
            self._round(
                each, broad=each.broad and len(self.margins) - broken_count(self.judge) < (1 - UNDERRATED) * left
            )
            if backup and not self.schedule.before and broken_count(self.judge) < enough:
                return
        recent: list[float] = []
        for each in islice(cycle(self.schedule.restarts), self.schedule.most_restarts):
            recent = [*recent, self._round(each)][-self.schedule.patience :]
            if len(recent) == self.schedule.patience and sum(recent) < few:
                return

    def attack_images(self, each: Round, index: Tensor) -> float:
        """Run `each` on all the images `index` that survive. Return the 90th percentile of their margins' falls."""
        index = index[~self.judge.broken[index]]
        if not len(index) or self.job.expired:
            return 0
        before, closest = self.margins[index].sort(dim=1, stable=True)
        pairs = (index[:, None] * self.width + closest[:, : each.targets]).flatten()
        for part in pairs.split(max(len(self.margins), 256)):  # no more rows at once than the first steps had
            self._repeat(each, part)
        return float((before[:, 0] - self.margins[index].amin(1)).nan_to_num(0, 0, 0).quantile(0.9))

    def within(self, reach: float) -> Tensor:
        """The surviving images whose smallest margin is at most `reach`."""
        return where(~self.judge.broken & (self.margins.amin(1) <= reach))

    def _first_steps(self) -> None:
        """A few steps toward each image's likeliest wrong class, and then toward the others that might win."""
        at_first, attack = self.margins.clone(), partial(self._attack, self.schedule.first_steps)
        with self.log.record(f"first steps{self.suffix}"):
            attack(self.judge.survivors * self.width)
        expected = at_first - (at_first - self.margins)[:, :1]  # as if each margin could fall as far as the first did
        self.margins[:, 1:], expected[:, 0] = expected[:, 1:], torch.inf

        def survey(pairs: Tensor) -> Tensor:
            self.margins.view(-1)[pairs] = torch.inf  # the guess gives way to what is found
            return attack(pairs)

        with self.log.record(f"other classes{self.suffix}"):
            self._waves(expected, survey, broad=True)

    def _round(self, each: Round, *, broad: bool = False) -> float:
        before = broken_count(self.judge)
        margins = self.margins.masked_fill(self._tried(each.settings), torch.inf)
        margins.scatter_(1, margins.argsort(dim=1, stable=True)[:, each.targets :], torch.inf)
        with self.log.record(each.name + self.suffix):
            self._waves(margins, partial(self._repeat, each), broad=broad)
        return broken_count(self.judge) - before

    def _tried(self, settings: Settings) -> Tensor:
        return self.tried.setdefault(settings, torch.zeros_like(self.margins, dtype=torch.bool))

    def _waves(self, margins: Tensor, attack: Callable[[Tensor], Tensor], *, broad: bool) -> None:
        """Attack the pairs in the order of their margins. The usual fall is a high quantile of the last wave's."""
        size, quantile = (max(96, len(margins) // 4), 0.98) if broad else (self.first_wave, 0.85)
        margins = margins.flatten()
        queue, reach = margins.argsort(stable=True), torch.inf
        while not self.job.expired:
            queue = queue[~self.judge.broken[queue // self.width] & (margins[queue] < torch.inf)]
            if not len(queue) or margins[queue[0]] > reach:
                return
            # The closest pairs have often converged, so a few from further back show how far the rest might fall.
            chosen = torch.arange(len(queue), device=queue.device) < size
            if reach == torch.inf and len(queue) > size:
                chosen[size :: max(1, 3 * (len(queue) - size) // size)] = True
            wave, queue, before = queue[chosen], queue[~chosen], self.judge.fooled.clone()
            falls = margins[wave] - attack(wave)
            reach = self.schedule.caution * max(float(falls.quantile(quantile)), 0)
            # Successes in the later part of a wave show that the order alone does not tell which can be broken.
            if ((self.judge.fooled - before.clamp_min(0))[wave[len(wave) // 2 :] // self.width] >= 0.5).any():
                reach = torch.inf
            size = min(size * 3 // 2, max(len(self.margins), self.first_wave))

    def _repeat(self, each: Round, pairs: Tensor) -> Tensor:
        """Run `each` on the `pairs` that survive, and return the lowest margin that it reached on each."""
        lowest = self.margins.new_full(pairs.shape, torch.inf)
        for _ in range(each.repeats):
            if len(left := where(~self.judge.broken[pairs // self.width])):
                lowest[left] = torch.minimum(lowest[left], self._attack(each.settings, pairs[left]))
        return lowest

    def _attack(self, settings: Settings, pairs: Tensor) -> Tensor:
        """Attack `pairs`, and return the margin that each is left with."""
        margins = attack_targets(self.job, pairs // self.width, self.targets.flatten()[pairs], settings, self.answers)
        self._tried(settings).view(-1)[pairs] = settings.start == "clean"
        table = self.margins.view(-1)
        table[pairs] = torch.minimum(table[pairs], margins)
        return margins.nan_to_num(0, 0, 0)
