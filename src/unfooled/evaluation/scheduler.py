"""Spending gradient steps where they can still change the answer.

A table holds the lowest margin so far of each image over each of its likely wrong classes. Every round takes the pairs
with the smallest margins first, in growing batches called waves. It ends once the next margin is larger than the attack
was seen to remove. So a nearly linear model gets a few steps an image, and one that rewards more search gets more.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from unfooled.attacks.job import Job
from unfooled.attacks.targeted import TargetedPGD, attack_targets
from unfooled.evaluation.schedule import Round, Schedule
from unfooled.evaluation.stage_log import StageLog

FREE_ROWS = {"cuda": 256}  # by the type of device
HUGE = 1e30  # stands for an infinite margin in the table
NEGLIGIBLE = 0.002  # breaking less than this share of the images is no reason to go on
UNDERRATED = 0.1  # the first steps missed much, if later rounds break this share of their survivors


class Scheduler:
    """The gradient attacks on one shard, through one view. A pair is a place in the flattened table of `margins`.

    The table and the choice of pairs are NumPy's, so that they never wait for the device.
    """

    def __init__(self, job: Job, schedule: Schedule, log: StageLog, suffix: str = "") -> None:
        """`suffix` names the view in the log."""
        self.job, self.judge, self.schedule, self.log, self.suffix = job, job.judge, schedule, log, suffix
        scores = job.view.scores(self.judge.images).to(self.judge.images.dtype)
        job.margin(scores, self.judge.classes)  # sets the slack from clean scores
        self.targets, margins = self.judge.goal.candidates(scores, self.judge.classes, schedule.targets)
        self.answers, self.width = scores.argmax(1), margins.shape[1]
        self.margins = margins.nan_to_num(0, HUGE, -HUGE).double().cpu().numpy()
        self.tried: dict[TargetedPGD, np.ndarray] = {}  # the pairs that have had each attack with no randomness in it
        # So many rows cost the device no more time than one does.
        self.free_rows = min(FREE_ROWS.get(scores.device.type, 0), job.view.batch_size // 2)
        self.first_wave = max(12, self.free_rows, round(schedule.first_wave * self.alive.sum()))

    @property
    def alive(self) -> np.ndarray:
        """Which images are still worth attacking."""
        return self.judge.fooled_on_host < 1

    @property
    def progress(self) -> np.ndarray:
        """How far each image has lowered the figure, from 0 to 1."""
        return self.judge.fooled_on_host.clip(0)

    @property
    def _few(self) -> float:
        """The progress that is no reason to go on."""
        return max(0.5, NEGLIGIBLE * len(self.margins))

    def run(self, *, backup: bool = False) -> None:
        """Attack until more effort stops paying.

        A `backup` view, which is costly and follows another, ends after its first round unless it broke some image.
        """
        enough = self.progress.sum() + self._few
        if self.schedule.before:
            type(self)(self.job, self.schedule.before, self.log, self.suffix).run()
        self._first_steps()
        left = (1 - self.progress).sum()
        for each in self.schedule.rounds:
            self._round(each, broad=each.broad and (1 - self.progress).sum() < (1 - UNDERRATED) * left)
            if backup and not self.schedule.before and self.progress.sum() < enough:
                return
        recent: list[float] = []
        for each in islice(cycle(self.schedule.restarts), self.schedule.most_restarts):
            recent = [*recent, self._round(each)][-self.schedule.patience :]
            if len(recent) == self.schedule.patience and sum(recent) < self._few:
                return

    def attack_images(self, each: Round, index: np.ndarray) -> float:
        """Run `each` on all the images `index` that survive. Return the 90th percentile of their margins' falls."""
        index = index[self.alive[index]]
        if not len(index) or self.job.expired:
            return 0
        before, closest = self.margins[index].min(1), self.margins[index].argsort(1, kind="stable")
        pairs, most = (index[:, None] * self.width + closest[:, : each.targets]).ravel(), max(len(self.margins), 256)
        for start in range(0, len(pairs), most):  # no more rows at once than the first steps had
            self._repeat(each, pairs[start : start + most])
        return float(np.quantile(before - self.margins[index].min(1), 0.9))

    def within(self, reach: float) -> np.ndarray:
        """The surviving images whose smallest margin is at most `reach`."""
        return np.flatnonzero(self.alive & (self.margins.min(1) <= reach))

    def _first_steps(self) -> None:
        """A few steps toward each image's likeliest wrong class, and then toward the others that might win."""
        at_first, attack = self.margins.copy(), partial(self._attack, self.schedule.first_steps)
        with self.log.record(f"first steps{self.suffix}"):
            attack(np.flatnonzero(self.alive) * self.width)
        expected = at_first - (at_first - self.margins)[:, :1]  # as if each margin could fall as far as the first did
        self.margins[:, 1:], expected[:, 0] = expected[:, 1:], np.inf

        def survey(pairs: np.ndarray) -> np.ndarray:
            self.margins.flat[pairs] = np.inf  # the guess gives way to what is found
            return attack(pairs)

        with self.log.record(f"other classes{self.suffix}"):
            self._waves(expected, survey, broad=True)

    def _round(self, each: Round, *, broad: bool = False) -> float:
        before, margins = self.progress.sum(), np.where(self._tried(each.settings), np.inf, self.margins)
        np.put_along_axis(margins, margins.argsort(1, kind="stable")[:, each.targets :], np.inf, 1)
        with self.log.record(each.name + self.suffix):
            self._waves(margins, partial(self._repeat, each), broad=broad)
        return float(self.progress.sum() - before)

    def _tried(self, settings: TargetedPGD) -> np.ndarray:
        return self.tried.setdefault(settings, np.zeros(self.margins.shape, bool))

    def _waves(self, table: np.ndarray, attack: Callable[[np.ndarray], np.ndarray], *, broad: bool) -> None:
        """Attack the pairs in the order of their margins. The usual fall is a high quantile of the last wave's."""
        size, quantile = (max(96, self.free_rows, len(table) // 4), 0.98) if broad else (self.first_wave, 0.85)
        margins, reach = table.ravel(), np.inf
        queue = margins.argsort(kind="stable")
        while not self.job.expired:
            queue = queue[self.alive[queue // self.width] & (margins[queue] < np.inf)]
            if not len(queue) or margins[queue[0]] > reach:
                return
            # The closest pairs have often converged, so a few from further back show how far the rest might fall.
            chosen = np.arange(len(queue)) < size
            if reach == np.inf and len(queue) > size:
                chosen[size :: max(1, 3 * (len(queue) - size) // size)] = True
            wave, queue, before = queue[chosen], queue[~chosen], self.progress
            falls = margins[wave] - attack(wave)
            reach = self.schedule.caution * max(float(np.quantile(falls, quantile)), 0)
            # Successes in the later part of a wave show that the order alone does not tell which can be broken.
            if ((self.judge.fooled_on_host - before)[wave[len(wave) // 2 :] // self.width] >= 0.5).any():
                reach = np.inf
            size = min(size * 3 // 2, max(len(self.margins), self.first_wave))

    def _repeat(self, each: Round, pairs: np.ndarray) -> np.ndarray:
        """Run `each` on the `pairs` that survive, and return the lowest margin that it reached on each."""
        lowest = np.full(len(pairs), np.inf)
        for _ in range(each.repeats):
            if len(left := np.flatnonzero(self.alive[pairs // self.width])):
                lowest[left] = np.minimum(lowest[left], self._attack(each.settings, pairs[left]))
        return lowest

    def _attack(self, settings: TargetedPGD, pairs: np.ndarray) -> np.ndarray:
        """Attack `pairs`, and return the margin that each is left with. Free rows go to more random starts."""
        if not len(pairs):
            return np.empty(0)
        starts = 1 if settings.start in ("clean", "best") else max(1, self.free_rows // len(pairs))
        rows, repeats = np.tile(pairs, starts), starts > 1 or len(np.unique(pairs // self.width)) < len(pairs)
        on_device = torch.from_numpy(rows).to(self.targets.device)
        index, targets = on_device // self.width, self.targets.flatten()[on_device]
        found = attack_targets(self.job, index, targets, settings, self.answers, repeats=repeats)
        margins = found.view(starts, -1).amin(0).double().cpu().numpy()
        self._tried(settings).flat[pairs] = settings.start == "clean"
        self.margins.flat[pairs] = np.minimum(self.margins.flat[pairs], margins).clip(-HUGE, HUGE)
        return np.nan_to_num(margins, nan=0, posinf=0, neginf=0)
