"""The search over the positions of a patch. Gradients alone miss the best one on many networks, so a grid is tried."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.targeted import TargetedPGD, attack_targets
from unfooled.evaluation.state import AuditState, Stage
from unfooled.threats import Linf, Patch

WAVE = 16  # images
# So many of an image's best positions get each attack in turn, at a fixed position. The steps are in pixel values.
ATTACKS = (
    (8, TargetedPGD(6, 0.7, width=0, momentum=0.3, start="best")),
    (2, TargetedPGD(14, 0.5, width=0, momentum=0.5, start="best")),
)


class PositionSearch(Stage):
    """Take the survivors with the smallest margins first, until the next is larger than what the search has removed."""

    name = "positions"

    def run(self, state: AuditState) -> None:
        judge, reach = state.judge, 0.0
        queue = state.nearly_broken(np.inf) if judge.threat.movable else judge.indices[:0]
        for wave in queue.split(WAVE) if len(queue) else ():
            before = judge.margins[wave]
            if state.job.expired or (reach and before[0] > 2 * state.schedule.caution * reach):
                return
            search_positions(state, wave)
            reach = max(reach, float((before - judge.margins[wave]).nan_to_num(0, 0, 0).max()), 1e-30)


def search_positions(state: AuditState, index: Tensor) -> None:
    """Invert the pixels at each place of a grid on the images `index`, and attack where that does most."""
    views = state.plan.views
    job = replace(state.job, view=state.views[views[0]], slack=None) if views else state.job
    for some in index.split(WAVE) if len(index) and job.judge.threat.movable else ():
        threat = cast(Patch, job.judge.threat.select(some))
        corners = threat.places(job.judge.images, state.schedule.places, job.generator)
        if job.expired or state.job.queries_left < len(some) * len(corners):
            return
        margins = torch.cat([_margins(state.job, some, part) for part in corners.split(WAVE)], 1)
        best = margins.topk(min(ATTACKS[0][0], len(corners)), largest=False).indices
        rows = some.repeat_interleave(best.shape[1])
        x, masks = _inverted(job, rows, corners[best.flatten()])
        for count, settings in ATTACKS if views else ():
            kept = torch.arange(len(rows), device=rows.device).view(len(some), -1)[:, :count].flatten()
            rows, x, masks = _attacked(job, rows[kept], x[kept], masks[kept], settings)
        job.judge.offer(some, x[:: len(rows) // len(some)])


def _inverted(job: Job, rows: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """The images `rows` with a patch of the opposite shades at `corners`, and what may change there."""
    origin = job.judge.images[rows]
    masks = cast(Patch, job.judge.threat.select(rows)).placed(origin, corners)
    return torch.where(masks, 1 - origin.round(), origin), masks


def _margins(job: Job, index: Tensor, corners: Tensor) -> Tensor:
    rows = index.repeat_interleave(len(corners))
    x, _ = _inverted(job, rows, corners.repeat(len(index), 1))
    return job.judge.goal.margin(job.view.scores(x), job.judge.classes[rows]).view(len(index), -1)


def _attacked(job: Job, rows: Tensor, x: Tensor, masks: Tensor, settings: TargetedPGD) -> tuple[Tensor, Tensor, Tensor]:
    """The `rows` after an attack within their `masks`, with each image's in the order of their margins."""
    judge = job.judge.within(Linf(1).with_mask(masks), rows, smallest=False)
    judge.offer(judge.indices, x)
    if len(left := judge.survivors):
        scores = job.view.scores(judge.examples[left])
        targets = judge.goal.candidates(scores, judge.classes[left], 1)[0][:, 0]
        attack_targets(replace(job, judge=judge), left, targets, settings, judge.predictions)
    order = judge.margins.argsort(stable=True)
    order = order[torch.unique_consecutive(rows, return_inverse=True)[1][order].argsort(stable=True)]
    return rows[order], judge.examples[order], masks[order]
