"""The loop that every attack shares. It keeps each image's best point, drops finished images and calls the judge."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from unfooled.attacks.judge import Judge
from unfooled.gradients import losses
from unfooled.runtime.prediction import magnitude
from unfooled.runtime.view import Loss, View
from unfooled.threats import L2
from unfooled.threats.geometry import l1_norm, per_image, unblocked


class Rows:
    """Named tensors with one row for each search under way. Several rows may belong to one image.

    The loop's own are `index` (the image), `origin`, `classes`, `x` (the point), its `scores`, `gradient` and `gap`,
    `best` and its `cost`, `improved` (whether `x` has just become `best`) and `first_gap`. A rule adds its state,
    and all of it is dropped together. Image-sized tensors may be shared between names: never change one in place.
    """

    def __init__(self, **columns: Tensor) -> None:
        self.__dict__.update(columns)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...

    def __len__(self) -> int:
        return self.index.shape[0]

    def take(self, positions: Tensor, *names: str) -> "Rows":
        """Some rows, with all columns or only `names`."""
        return Rows(**{name: vars(self)[name].index_select(0, positions) for name in names or vars(self)})

    @staticmethod
    def join(parts: list["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def where(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def pick(mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` over whole images, which is many times slower on a CPU than this."""
    return torch.lerp(otherwise, chosen, per_image(mask, chosen))


@dataclass
class Job:
    """One block of images under attack: who judges, which view gives directions, and where chance comes from."""

    judge: Judge
    view: View
    generator: torch.Generator
    slack: float | None = None
    confidence: float = 0.0  # how far past the boundary the attacker wants to be
    deadline: float = math.inf  # on the clock of time.monotonic

    def expired(self) -> bool:
        return time.monotonic() > self.deadline

    def rows(self, index: Tensor, x: Tensor | None = None) -> Rows:
        origin = self.judge.images.index_select(0, index)
        return Rows(index=index, origin=origin, classes=self.judge.classes[index], x=origin if x is None else x)

    def rows_of(self, found: Rows, chosen: Tensor) -> Rows:
        """Fresh rows for the `chosen` of a search's results, with their `best` points."""
        found = found.take(where(chosen), "index", "best")
        rows = self.rows(found.index)
        rows.best = found.best
        return rows

    def gap(self, scores: Tensor, classes: Tensor) -> Tensor:
        """The judge's gap, aimed far enough past the boundary that rounding at another batch size can't undo it."""
        if self.slack is None:
            self.slack = self.view.rounding * float(magnitude(scores).median())
        return self.judge.gap(scores, classes).add_(self.slack + self.confidence)

    def toward_goal(self, loss: Loss) -> Loss:
        """Turn a loss for leaving a class into one for reaching it, if that is the goal."""
        return (lambda *arguments: -loss(*arguments)) if self.judge.targeted else loss

    def standing(self) -> Tensor:
        """The images that are not broken as they are. Those that are go to the judge."""
        judge = self.judge
        if self.view.exact:
            gap = self.gap(self.view.scores(judge.images), judge.classes)
            judge.offer_clean(where(gap <= 2 * (self.slack or 0)))
        else:
            judge.offer_clean(judge.everyone)
        return where(~judge.broken)


class Rule(ABC):
    """What makes one attack differ from another: its loss, its step, and when an image is finished."""

    early_stop = False  # finish an image at its first break
    needs_gradient = True

    def __init__(self, job: Job, steps: int) -> None:
        self.job, self.steps, self.threat = job, steps, job.judge.threat

    def loss(self, rows: Rows) -> tuple[Loss, *tuple[Tensor, ...]]:
        """The function to raise, and its per-image arguments."""
        return self.job.toward_goal(losses.margin_loss), rows.classes

    def evaluate(self, rows: Rows, step: int) -> None:
        """Set `scores` and, unless no step will follow, `gradient`."""
        if self.needs_gradient and step < self.steps:
            rows.scores, gradient = self.job.view.gradient(rows.x, *self.loss(rows))
            rows.gradient = gradient.nan_to_num(0, 0, 0)
        else:
            rows.scores = self.job.view.scores(rows.x)

    def cost(self, rows: Rows) -> Tensor:
        """What the best point has least of."""
        return rows.gap

    def finished(self, rows: Rows, step: int) -> Tensor | None:
        """Which rows have no use for more steps."""
        return None

    @abstractmethod
    def advance(self, rows: Rows, step: int) -> Tensor:
        """The next point."""


class SmallestChange(Rule):
    """A rule whose best point is the nearest break or, until there is one, the latest point."""

    def cost(self, rows: Rows) -> Tensor:
        rows.distance = self.threat.measure(rows.x - rows.origin)
        return rows.distance.masked_fill(rows.gap >= 0, math.inf)

    def heading(self, rows: Rows) -> Tensor:
        """The part of the gradient that [0, 1] lets an image follow, or faint noise where that is nothing."""
        gradient = unblocked(rows.x, rows.gradient)
        flat = l1_norm(gradient) == 0
        if not flat.any():
            return gradient
        return pick(flat, (L2(1e-3).sample(rows.x, self.job.generator) - rows.x), gradient)


def search(rule: Rule, rows: Rows) -> Rows:
    """Run `rule` on `rows`, offer the best points to the judge, and return `index`, `best`, `cost` and `first_gap`.

    `position` says which of the given rows each returned row is.
    """
    job, done = rule.job, []
    kept = ("index", "position", "best", "cost", "first_gap", "gap")
    rows.position = torch.arange(len(rows), device=rows.x.device)
    rows.best, rows.cost = rows.x, rows.x.new_full((len(rows),), math.inf)
    rows.first_gap = rows.gap = rows.cost
    if not len(rows):
        return rows
    shared = len(rows) > 1 and bool((rows.index[1:] <= rows.index[:-1]).any())
    for step in range(rule.steps + 1):
        rule.evaluate(rows, step)
        rows.gap = job.gap(rows.scores, rows.classes).to(rows.x.dtype)
        if step == 0:
            rows.first_gap = rows.gap
        cost = rule.cost(rows)
        rows.improved = cost < rows.cost
        rows.best = pick(rows.improved | rows.cost.isposinf(), rows.x, rows.best)
        rows.cost = torch.minimum(cost, rows.cost)
        if step == rule.steps or job.expired():
            break
        finished = rule.finished(rows, step)
        if rule.early_stop:
            broken = _broken(job, rows, shared)
            finished = broken if finished is None else finished | broken
        if finished is not None and finished.any():
            done.append(rows.take(where(finished), *kept))
            rows = rows.take(where(~finished))
            if not len(rows):
                break
        rows.x = rule.advance(rows, step)
    result = Rows.join([*done, Rows(**{name: vars(rows)[name] for name in kept})])
    best = result.take(lowest(result.index, result.cost), "index", "best") if shared else result
    job.judge.offer(best.index, best.best)
    return result


def _broken(job: Job, rows: Rows, shared: bool) -> Tensor:
    """The rows whose image is broken. An exact view is believed until the search ends; another is checked now."""
    claimed = rows.gap < 0
    if job.view.exact and not shared:
        return claimed
    if not claimed.any():
        return claimed
    if job.view.exact:
        return torch.isin(rows.index, rows.index[claimed])
    claims = rows.take(where(claimed), "index", "x", "gap")
    claims = claims.take(lowest(claims.index, claims.gap))
    job.judge.offer(claims.index, claims.x)
    return job.judge.broken[rows.index]


def lowest(index: Tensor, values: Tensor) -> Tensor:
    """The position of each image's lowest value."""
    order = values.argsort(stable=True)
    order = order[index[order].argsort(stable=True)]
    return order[torch.diff(index[order], prepend=index.new_full((1,), -1)) != 0]


def tighten(job: Job, rows: Rows, least: float, halvings: int) -> Tensor:
    """Shrink the breaks `rows.best` by bisection, to no less than the share `least` of their distance."""
    threat, best = job.judge.threat, rows.best
    high = threat.measure(best - rows.origin)
    low = least * high
    for _ in range(halvings if len(rows) else 0):
        middle = (low + high) / 2
        x = threat.with_radius(middle).project(rows.best, rows.origin)
        fooled = job.gap(job.view.scores(x), rows.classes) < 0
        low, high, best = torch.where(fooled, low, middle), torch.where(fooled, middle, high), pick(fooled, x, best)
    return best


def refine(job: Job, found: Rows) -> None:
    """Take the last few percent off the breaks that a search for the smallest change has found."""
    rows = job.rows_of(found, found.cost.isfinite())
    job.judge.offer(rows.index, tighten(job, rows, 0.92, 5))
