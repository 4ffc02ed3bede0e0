"""FGSM (Goodfellow et al. 2015) and its iterated form, BIM (Kurakin et al. 2017)."""

from dataclasses import dataclass

import torch

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import Job, where
from unfooled.gradients import losses


def _last_iterate(job: Job, steps: int, size: float) -> None:
    """Take every step on every image. With no best point to keep and no image to drop, this needs no search."""
    judge, threat = job.judge, job.judge.threat
    x, loss = judge.images, job.toward_goal(losses.cross_entropy)
    maybe_wrong = torch.ones_like(judge.classes, dtype=torch.bool)
    for step in range(steps):
        if step:
            x = threat.project(x, judge.images)
        scores, gradient = job.view.gradient(x, loss, judge.classes)
        if step == 0 and job.view.exact:
            maybe_wrong = (scores.argmax(1) == judge.classes) == judge.targeted
        x = threat.step(x, gradient.nan_to_num(0, 0, 0), size)
    failed = ~judge.offer(judge.everyone, x)
    judge.keep_clean_mistakes(where(failed & maybe_wrong))


@dataclass(frozen=True)
class FGSM(Attack):
    """One step of the whole radius, up the cross-entropy."""

    name = "fgsm"
    drops = False

    def run(self, job: Job) -> None:
        _last_iterate(job, 1, job.judge.threat.eps)


@dataclass(frozen=True)
class BIM(Attack):
    """Projected steps from the clean image; returns the last. `step_size` defaults to 2 radii over `steps`."""

    name = "bim"
    drops = False

    steps: int = 10
    step_size: float | None = None

    def run(self, job: Job) -> None:
        _last_iterate(job, self.steps, self.step_size or 2 * job.judge.threat.eps / self.steps)
