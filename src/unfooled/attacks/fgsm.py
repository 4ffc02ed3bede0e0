"""FGSM (Goodfellow et al. 2015) and its iterated form, BIM (Kurakin et al. 2017)."""

from dataclasses import dataclass

import torch

from unfooled.attacks.base import Attack
from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.threats.geometry import Size, where


def _last_iterate(job: Job, steps: int, size: Size) -> None:
    """Take every step on every image. With no best point to keep and no image to drop, this needs no search."""
    judge, threat = job.judge, job.judge.threat
    x, loss = judge.images, job.judge.goal.loss(losses.cross_entropy)
    maybe_wrong = torch.ones_like(judge.classes, dtype=torch.bool)
    for number in range(steps):
        if number:
            x = threat.project(x, judge.images)
        scores, gradient = job.view.gradient(x, loss, judge.classes)
        if number == 0 and job.view.exact:
            maybe_wrong = judge.goal.met(scores, scores.argmax(1), judge.classes)
        x = threat.step(x, gradient.nan_to_num(0, 0, 0), size)
    failed = ~judge.offer(judge.indices, x)
    judge.keep_clean_mistakes(where(failed & maybe_wrong))


@dataclass(frozen=True)
class FGSM(Attack):
    """The fast gradient sign method: one step of the whole radius, up the cross-entropy."""

    name = "fgsm"
    compacts = False

    def run(self, job: Job) -> None:
        _last_iterate(job, 1, job.judge.threat.radii)


@dataclass(frozen=True)
class BIM(Attack):
    """The basic iterative method: projected steps from the clean image. Its example is the last point.

    Args:
        steps: The number of gradient steps.
        step_size: The size of each, in the threat's norm. By default all steps add up to 2 radii.

    Raises:
        InputError: A setting is out of range.
    """

    name = "bim"
    compacts = False

    steps: int = 10
    step_size: float | None = None

    def run(self, job: Job) -> None:
        _last_iterate(job, self.steps, self.step_size or 2 * job.judge.threat.radii / self.steps)
