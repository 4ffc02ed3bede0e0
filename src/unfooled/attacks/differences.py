"""A search by finite differences of the scores, for models whose gradient is too fine for Square Attack's squares.

Each query changes one cell of the best example so far, and so measures that cell's effect on every class at once. After
each block of cells, the example moves to where those measurements promise the lowest margin.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.threats.base import radius_per_pixel
from unfooled.threats.geometry import per_image, where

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
    judge, (cells, count) = job.judge, cells_of(job.judge.images, most_cells)
    targets = judge.goal.candidates(job.view.scores(judge.examples[index]), judge.classes[index], CLASSES)[0]
    slopes = judge.images.new_zeros(*targets.shape, count)
    order = torch.randperm(count, generator=job.generator, device=index.device)
    if judge.threat.mask is not None:
        order = order[torch.isin(order, cells[judge.threat.mask.any(0, keepdim=True).expand_as(cells)])]
    for block in order.split(max(1, math.ceil(len(order) / BLOCKS))):
        index, targets, slopes = (each[where(~judge.broken[index])] for each in (index, targets, slopes))
        if not len(index) or job.expired or job.queries_left < len(index) * (len(block) + 1 + TRIED * len(STEPS)):
            return
        leads, slopes[:, :, block] = _measure(job, index, targets, cells, block)
        _step(job, index, leads, slopes, cells)


def _measure(job: Job, index: Tensor, targets: Tensor, cells: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's lead over the label, and its slope for one value of each of the cells `block`."""
    x, classes, threat = job.judge.examples[index], job.judge.classes[index], job.judge.threat.select(index)
    sizes, leads = cells.flatten().bincount().to(x), _leads(job, x, classes, targets)
    means = x.new_zeros(len(x), len(sizes)).index_add_(1, cells.flatten(), x.flatten(1)) / sizes
    change = per_image(radius_per_pixel(threat, x), means).clamp_min(LEAST_CHANGE)
    shifts, rises = change * torch.where(means < 0.5, 1, -1).to(x), []  # toward the middle, where there is room
    for some in block.split(max(1, job.view.batch_size // len(x))):
        masks = (cells == some[:, None, None, None]).to(x)
        points = torch.addcmul(x[:, None], masks, shifts[:, some, None, None, None]).clamp_(0, 1)
        repeated = (each.repeat_interleave(len(some), 0) for each in (classes, targets))
        rises.append(_leads(job, points.flatten(0, 1), *repeated).view(len(x), len(some), -1))
    slopes = (torch.cat(rises, 1) - leads[:, None]) / (shifts * sizes)[:, block, None]
    return leads, slopes.mT.nan_to_num(0, 0, 0)


def _step(job: Job, index: Tensor, leads: Tensor, slopes: Tensor, cells: Tensor) -> None:
    """Offer steps toward the targets that the `slopes` so far promise the largest lead."""
    judge, threat, rows = job.judge, job.judge.threat.select(index), torch.arange(len(index), device=index.device)
    x, origin, promised = judge.examples[index], judge.images[index], leads.clone()
    for rank in range(leads.shape[1]):
        gradient = slopes[:, rank, cells[0]]
        moved = threat.ascend(x, gradient, STEPS[0] * threat.radii, origin, 1)
        promised[:, rank] += (gradient * (moved - x)).sum((1, 2, 3))
    for ranks in promised.topk(min(TRIED, leads.shape[1]), dim=1).indices.T:
        for size in STEPS:
            judge.offer(index, threat.ascend(x, slopes[rows, ranks][:, cells[0]], size * threat.radii, origin, 1))


def _leads(job: Job, x: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    scores, toward = job.view.scores(x).to(x), job.judge.goal.toward
    return torch.stack([toward(scores, classes, each) for each in targets.T], 1)
