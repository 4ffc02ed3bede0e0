"""Spending gradient steps where they can still lower the security curve, in an audit with no radius.

Here every image is close to the radius that it is attacked at, so margins can't tell which to skip. A round takes the
most promising pairs first, and ends once its latest waves have lowered the curve too little for what they cost.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from unfooled.attacks.boundary import misclassified_starts
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import tighten
from unfooled.attacks.shrinking import shrink_toward_targets
from unfooled.attacks.targeted import TargetedPGD
from unfooled.evaluation.schedule import Round, Schedule
from unfooled.evaluation.scheduler import HUGE, NEGLIGIBLE, Scheduler
from unfooled.evaluation.stage_log import StageLog, radii_on_host

LEAST_STEEPNESS = 0.4  # of the curve, in shares of the images for each factor of e in the radius
FIRST_WAVE = 32  # pairs
NEAR = 0.05  # pairs whose estimates are within this share of their image's radius are about equally promising


def curve_falls(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each image whose radius shrank, the share of all the images' radii that it passed.

    Their sum is the number of images by which the curve fell, on average over those radii. So that it means something
    on a few images too, the curve counts as at least as steep as curves usually are.
    """
    known, (high, low) = np.sort(before[before > 0]), np.log(np.clip([before, after], 1 / HUGE, HUGE))
    places, shares = np.log(known.clip(max=HUGE)), np.arange(len(known)) / len(before)
    passed = np.interp(high, places, shares) - np.interp(low, places, shares) if len(known) else 0
    return np.maximum(passed, LEAST_STEEPNESS * (high - low)).clip(0, 1)


def improvable(job: Job) -> np.ndarray:
    """Which images could have a smaller example than they have."""
    return radii_on_host(job.judge) > (1 if job.judge.threat.whole_numbers else 0)


def find_first_examples(job: Job, log: StageLog) -> None:
    """Give each image that has no example one on the way to another image, or to noise."""
    job = replace(job, view=job.judge.real, slack=None)
    if len(job.judge.survivors) and not job.expired:
        with log.record("first examples from other images"):
            index, starts = misclassified_starts(job, job.judge.survivors)
            job.judge.offer(index, starts)
            job.judge.offer(index, tighten(job, index, starts, 0, 8))


class RadiusScheduler(Scheduler):
    """`estimates` has the radius at which each pair would succeed, and `margins` its logarithm over the image's radius.

    A pair is the more promising the smaller that margin is, the fewer `steps` it has had, and the more its image has
    `gained` of late.
    """

    def __init__(self, job: Job, schedule: Schedule, log: StageLog, suffix: str = "") -> None:
        super().__init__(job, schedule, log, suffix)
        self.clean_margins, self.steps = self.margins.clip(1 / HUGE), np.zeros(self.margins.shape)
        seed = torch.randint(2**31, (), generator=job.generator, device=job.generator.device)
        self.chance = np.random.default_rng(int(seed))
        self._guess(radii_on_host(self.judge))

    def _guess(self, radii: np.ndarray) -> None:
        """Begin anew, as if all of an image's margins fell as fast as that of its likeliest wrong class."""
        self.falls, self.gained = np.zeros((2, len(radii)))
        self.estimates = radii[:, None] * self.clean_margins / self.clean_margins[:, :1]
        self._update(radii)

    def _update(self, radii: np.ndarray) -> None:
        self.margins = np.log(self.estimates.clip(1 / HUGE, HUGE) / radii.clip(1 / HUGE, HUGE)[:, None]).clip(0)

    @property
    def alive(self) -> np.ndarray:
        return improvable(self.job)

    @property
    def progress(self) -> np.ndarray:
        return self.falls.copy()

    @property
    def _few(self) -> float:
        return NEGLIGIBLE * len(self.margins)

    def _first_steps(self) -> None:
        settings = self.schedule.first_steps
        with self.log.record(f"first steps{self.suffix}"):
            self._attack(replace(settings, steps=2 * settings.steps + 2), np.flatnonzero(self.alive) * self.width)
        find_first_examples(self.job, self.log)
        self._guess(radii_on_host(self.judge))

        def survey(pairs: np.ndarray) -> None:
            self.estimates.flat[pairs] = np.inf  # the guess gives way to what is found
            self._attack(settings, pairs)

        with self.log.record(f"other classes{self.suffix}"):
            self._sweep(np.where(np.arange(self.width) > 0, self.margins, np.inf), survey, settings.steps)

    def _round(self, each: Round, *, broad: bool = False) -> float:
        before, radii = self.falls.sum(), radii_on_host(self.judge)
        worth = np.sqrt(curve_falls(radii, 0.98 * radii).clip(1e-6)) * (
            1 + self.gained / (2 * self.gained.mean() + 1e-9)
        )
        luck = np.exp(0.2 * self.chance.normal(size=self.margins.shape))  # so that each round begins with other images
        order = (self.margins + NEAR) * np.sqrt(self.steps + 10) * luck / worth[:, None]
        order[self._tried(each.settings)] = np.inf
        np.put_along_axis(order, self.margins.argsort(1, kind="stable")[:, each.targets :], np.inf, 1)
        with self.log.record(each.name + self.suffix):
            self._sweep(order, partial(self._repeat, each), each.repeats * each.settings.steps)
        return float(self.falls.sum() - before)

    def _sweep(self, order: np.ndarray, attack: Callable[[np.ndarray], object], steps: int) -> None:
        """Attack the pairs in their `order`, each with so many `steps`. Each wave counts twice as much as the last."""
        keys, size = order.ravel(), max(FIRST_WAVE, self.first_wave)
        queue, largest = keys.argsort(kind="stable"), max(len(order) // 3, 2 * FIRST_WAVE, size)
        queue, gained, spent = queue[self.alive[queue // self.width] & (keys[queue] < np.inf)], 0.0, 0.0
        while len(queue) and not self.job.expired and gained >= self.schedule.worthwhile * spent:
            wave, queue, before = queue[:size], queue[size:], self.falls.sum()
            attack(wave)
            gained, spent = gained / 2 + self.falls.sum() - before, spent / 2 + len(wave) * (steps + 1)
            size = min(size * 3 // 2, largest)

    def _attack(self, settings: TargetedPGD, pairs: np.ndarray) -> np.ndarray:
        if not len(pairs):
            return np.empty(0)
        on_device, before = torch.from_numpy(pairs).to(self.targets.device), radii_on_host(self.judge)
        index, targets = on_device // self.width, self.targets.flatten()[on_device]
        clean_margins = torch.from_numpy(self.clean_margins.flat[pairs]).to(self.judge.images)
        found = shrink_toward_targets(self.job, index, targets, settings, self.answers, clean_margins)
        self.estimates.flat[pairs] = np.minimum(self.estimates.flat[pairs], found.double().cpu().numpy())
        self._update(radii := radii_on_host(self.judge))
        falls, images = curve_falls(before, radii), np.unique(pairs // self.width)
        self.falls += falls
        self.gained[images] = self.gained[images] / 2 + falls[images]
        self.steps.flat[pairs] += settings.steps
        self._tried(settings).flat[pairs] = settings.start == "clean"
        return self.margins.flat[pairs]
