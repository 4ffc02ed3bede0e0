"""A search by finite differences of the scores, for models whose gradient is too fine for Square Attack's squares.

Each query changes one cell of the best example so far, and so measures that cell's effect on every class at once. After
each block of cells, the example moves to where those measurements promise the lowest margin.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.gradients import losses
from unfooled.threats.geometry import where

CLASSES, TRIED = 9, 2  # the likeliest wrong classes whose slopes are kept, and those that a step is tried toward
BLOCKS = 12  # in one pass over all the cells
STEPS = 2, 0.5  # in radii
LEAST_CHANGE = 1.5 / 255  # of a pixel in a query, so that a model which rounds its input still sees it


def cells_of(image: Tensor, most: int) -> tuple[Tensor, int]:
    """The number of the cell that each value of `image` lies in, and their count, which is at most about `most`."""
    channels, height, width = image.shape[1:]
    side = max(1, math.ceil(math.sqrt(channels * height * width / max(most, 4 * channels))))
    grid = channels, math.ceil(height / side), math.ceil(width / side)
    numbers = torch.arange(math.prod(grid), device=image.device, dtype=torch.float32).view(1, *grid)
    return F.interpolate(numbers, (height, width)).long(), math.prod(grid)


def search_by_differences(job: Job, index: Tensor, most_cells: int) -> None:
    """One pass over the cells of the images `index`, from their examples so far."""
    judge, threat = job.judge, job.judge.threat
    cells, count = cells_of(judge.images, most_cells)
    sizes = cells.flatten().bincount().to(judge.images)
    change = max(threat.eps / float(threat.measure(torch.ones_like(judge.images[:1]))), LEAST_CHANGE)
    scores = job.view.scores(judge.examples[index]).to(sizes)
    targets = losses.ranked_others(scores, judge.classes[index], CLASSES)[0]
    slopes = sizes.new_zeros(*targets.shape, count)  # of each target's lead over the label, for one value of a cell
    order = torch.randperm(count, generator=job.generator, device=index.device)
    for block in order.split(math.ceil(count / BLOCKS)):
        index, targets, slopes = (each[where(~judge.broken[index])] for each in (index, targets, slopes))
        if not len(index) or job.expired or job.queries_left < len(index) * (len(block) + 1 + TRIED * len(STEPS)):
            return
        x, origin, classes = judge.examples[index], judge.images[index], judge.classes[index]
        leads = _leads(job.view.scores(x).to(x), classes, targets)
        # Each cell is moved toward the middle of the range of pixels, where there is room.
        shifts = change * torch.where(_by_cell(x, cells, count) < sizes / 2, 1, -1).to(x)
        for some in block.split(max(1, job.view.batch_size // len(index))):
            masks = (cells == some[:, None, None, None]).to(x)
            points = torch.addcmul(x[:, None], masks, shifts[:, some, None, None, None]).clamp_(0, 1)
            found = job.view.scores(points.flatten(0, 1)).to(x)
            rises = _leads(found, *(each.repeat_interleave(len(some), 0) for each in (classes, targets)))
            slopes[:, :, some] = (
                (rises.view(len(x), len(some), -1) - leads[:, None]) / (shifts * sizes)[:, some, None]
            ).mT.nan_to_num(0, 0, 0)

        def gradient(rank: Tensor, slopes: Tensor = slopes) -> Tensor:
            return slopes[torch.arange(len(rank), device=rank.device), rank][:, cells[0]]

        promised = []
        for rank in torch.arange(targets.shape[1], device=index.device):
            toward = gradient(rank.expand(len(x)))
            promised.append((toward * (threat.ascend(x, toward, STEPS[0] * threat.eps, origin, 1) - x)).sum((1, 2, 3)))
        for ranks in (leads + torch.stack(promised, 1)).topk(min(TRIED, targets.shape[1]), dim=1).indices.T:
            for size in STEPS:
                judge.offer(index, threat.ascend(x, gradient(ranks), size * threat.eps, origin, 1))


def _leads(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    return scores.gather(1, targets) - scores.gather(1, classes[:, None])


def _by_cell(x: Tensor, cells: Tensor, count: int) -> Tensor:
    return x.new_zeros(len(x), count).index_add_(1, cells.flatten(), x.flatten(1))
