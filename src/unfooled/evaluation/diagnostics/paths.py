"""Following a model's scores from clean images to adversarial ones, to find its jumps and its decision boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.evaluation.diagnostics.probes import as_logits, seeded_scores
from unfooled.gradients import losses
from unfooled.runtime.view import View
from unfooled.threats.geometry import per_image

INTERVALS = 12
HARD_DECISION = 0.01  # of a path's range of margins
CONTINUOUS = 0.002  # likewise
BEYOND_ROUNDING = 0.2  # likewise; a jump of this size is a hard decision, however many others there are
FEWEST_CROSSINGS = 8


@dataclass(frozen=True)
class Paths:
    """One path from each `origin`, of class `classes`, to its `end`.

    Each pixel sets out after its own `delay`, in 0..1, so that a threshold on the pixels is not crossed by all at once.
    """

    origin: Tensor
    end: Tensor
    delay: Tensor
    classes: Tensor
    abstain: int | None = None  # the class that rejects an image

    def at(self, time: Tensor) -> Tensor:
        """The point of each path at its `time`, in 0..1."""
        return torch.lerp(self.origin, self.end, (2 * per_image(time, self.origin) - self.delay).clamp_(0, 1))

    def grid(self) -> Tensor:
        """Evenly spaced times, with a column for each path."""
        return torch.linspace(0, 1, INTERVALS + 1).to(self.origin)[:, None].expand(-1, len(self.origin))


@dataclass(frozen=True)
class Jumps:
    """The jumps in a model's margin, as shares of its range along a path, on the paths where they are large.

    `isolated` is how far a path's largest jump stands out from the rest of the path. Rounding makes many small jumps,
    which a gradient can follow on average. A vote or a switch between networks makes a few large ones, of which no
    gradient knows. The scores are `continuous` if their steepest rise keeps shrinking with the interval.
    """

    continuous: bool
    isolated: float

    @property
    def hard_decision(self) -> bool:
        return self.isolated > HARD_DECISION


def find_jumps(view: View, paths: Paths) -> Jumps:
    """Bisect each path's most unusual interval, and an ordinary one for comparison, toward their steepest points."""

    def margin(time: Tensor) -> Tensor:
        return losses.margin_loss(as_logits(seeded_scores(view, paths.at(time))), paths.classes).nan_to_num(0, 0, 0)

    margins = torch.stack([margin(time) for time in paths.grid()])
    extent, rises = (margins.amax(0) - margins.amin(0)).clamp_min(1e-30), margins.diff(dim=0)
    usual = rises.median(0).values
    order = (rises - usual).abs().argsort(0, descending=True)

    def bisect(interval: Tensor, halvings: int) -> list[float]:
        """The size of what is left of the rise after each halving, at the 80th percentile of the paths."""
        low, high = margins.gather(0, torch.stack([interval, interval + 1]))
        start, sizes = interval.to(paths.origin) / INTERVALS, []
        for share in (2.0**-n for n in range(1, halvings + 1)):
            middle = margin(start + share / INTERVALS)
            later = (high - middle - share * usual).abs() > (middle - low - share * usual).abs()
            start = start + later * (share / INTERVALS)
            low, high = torch.where(later, middle, low), torch.where(later, high, middle)
            sizes.append((high - low).abs() / extent)
        return torch.stack(sizes).quantile(0.8, dim=1).tolist()

    steepest = bisect(order[0], 9)
    continuous = steepest[-1] < max(CONTINUOUS, steepest[5] / 3)  # three halvings leave an eighth of a steady rise
    if steepest[-1] > BEYOND_ROUNDING:
        return Jumps(False, steepest[-1])
    # A deep network can be steep along a fair part of a path. Unlike a soft switch, that rise halves from early on.
    if steepest[5] <= HARD_DECISION or steepest[-1] <= min(steepest[2] / 40, HARD_DECISION):
        return Jumps(continuous, 0)
    return Jumps(continuous, max(steepest[5] - 8 * bisect(order[3], 6)[-1], 0))


def boundary_agreement(real: View, view: View, paths: Paths) -> float:
    """The share of the paths on which `view` answers as `real` does, throughout and on both sides of its boundary.

    It is 0 if too few of the paths cross the boundary to tell.
    """

    def answers(of: View, time: Tensor) -> Tensor:
        return seeded_scores(of, paths.at(time)).argmax(1)

    low, high = paths.grid()[[0, -1]]
    first = answers(real, low)
    crossing = answers(real, high) != first
    if crossing.sum() < FEWEST_CROSSINGS:
        return 0
    for _ in range(10):
        middle = (low + high) / 2
        before = answers(real, middle) == first
        low, high = torch.where(before, middle, low), torch.where(before, high, middle)
    times = [*paths.grid()[::3], low - 2**-9, high + 2**-9]
    return float(torch.stack([answers(real, time) == answers(view, time) for time in times]).all(0).float().mean())
