"""Spending gradient steps where they can still change the answer.

For each image and each likely rival class, a table holds how much that class still lacks to win. Every round takes
the pairs that lack least first, in growing waves, and ends once a wave shows that the rest are out of its reach. So a
nearly linear model gets a few steps an image, and one where deeper search keeps paying gets as many as it rewards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice

import torch
from torch import Tensor

from unfooled.attacks import losses
from unfooled.attacks.judge import Judge
from unfooled.attacks.loop import Job, search, where
from unfooled.evaluation.aimed import Aimed, Course
from unfooled.evaluation.effort import Effort, Round
from unfooled.evaluation.record import Stage


def breaks(judge: Judge) -> float:
    return float(judge.fooled.clamp_min(0).double().sum())


class Ledger:
    """Which attack spent how many passes, and broke how many images."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.stages: list[Stage] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        passes, before = self.judge.real.passes.total, breaks(self.judge)
        yield
        if spent := self.judge.real.passes.total - passes:
            self.stages.append(Stage(name=name, passes=spent, breaks=breaks(self.judge) - before))


class Triage:
    def __init__(self, job: Job, effort: Effort, ledger: Ledger, suffix: str = "") -> None:
        """`suffix` names the view in the ledger."""
        self.job, self.judge, self.effort, self.ledger, self.suffix = job, job.judge, effort, ledger, suffix
        scores = job.view.scores(self.judge.images).to(self.judge.images.dtype)
        job.gap(scores, self.judge.classes)  # sets the slack from clean scores
        top, self.rivals = losses.others(scores, self.judge.classes).topk(
            min(effort.rivals, scores.shape[1] - 1), dim=1
        )
        self.lacking = (losses.score(scores, self.judge.classes)[:, None] - top).nan_to_num(0)
        self.tried: dict[Course, Tensor] = {}  # the pairs that each course without chance in it has had
        self.first_wave = max(12, round(effort.wave * int((~self.judge.broken).sum())))

    def run(self, *, backup: bool = False) -> float:
        """Attack until more effort stops paying. Return the breaks of the last rounds if it had not stopped by then.

        A `backup` view, which is costly and follows another, ends after its first round unless it has added breaks.
        """
        enough = breaks(self.judge) + max(0.5, len(self.lacking) / 500)
        if self.effort.before:
            Triage(self.job, self.effort.before, self.ledger, self.suffix).run()
        self.open()
        for each in self.effort.rounds:
            self._round(each)
            if backup and not self.effort.before and breaks(self.judge) < enough:
                return 0
        recent: list[float] = []
        for each in islice(cycle(self.effort.encores), self.effort.most_encores):
            recent = [*recent, self._round(each)][-self.effort.patience :]
            if len(recent) == self.effort.patience and sum(recent) < 0.5:
                return 0
        return sum(recent)

    def open(self) -> None:
        """A few steps toward each image's likeliest rival, and then toward the others that might win."""
        at_first, width = self.lacking.clone(), self.lacking.shape[1]
        with self.ledger.stage(f"first steps{self.suffix}"):
            self._attack(where(~self.judge.broken) * width, self.effort.opening)
        expected = at_first - (at_first - self.lacking)[:, :1]  # as if each rival could gain what the first did
        self.lacking[:, 1:], expected[:, 0] = expected[:, 1:], torch.inf

        def survey(pairs: Tensor) -> Tensor:
            self.lacking.view(-1)[pairs] = torch.inf  # the guess gives way to what is found
            return self._attack(pairs, self.effort.opening)

        with self.ledger.stage(f"other classes{self.suffix}"):
            self._waves(expected, survey, max(96, len(expected) // 4), 0.98)

    def _round(self, turn: Round) -> float:
        before = breaks(self.judge)
        lacking = self.lacking.masked_fill(self._tried(turn.course), torch.inf)
        lacking.scatter_(1, lacking.argsort(dim=1, stable=True)[:, turn.rivals :], torch.inf)
        with self.ledger.stage(turn.name + self.suffix):
            self._waves(lacking, lambda pairs: self._attack(pairs, turn.course), self.first_wave, 0.85)
        return breaks(self.judge) - before

    def _tried(self, course: Course) -> Tensor:
        return self.tried.setdefault(course, torch.zeros_like(self.lacking, dtype=torch.bool))

    def _waves(self, lacking: Tensor, attack: Callable[[Tensor], Tensor], size: int, quantile: float) -> None:
        """Attack the pairs in the order of what they lack. The usual gain is this `quantile` of the last wave's."""
        width, lacking = lacking.shape[1], lacking.flatten()
        queue, reach = lacking.argsort(stable=True), torch.inf
        while not self.job.expired():
            queue = queue[~self.judge.broken[queue // width] & (lacking[queue] < torch.inf)]
            if not len(queue) or lacking[queue[0]] > reach:
                return
            # The closest pairs have often converged, so some scouts from further back show what the rest might gain.
            chosen = torch.arange(len(queue), device=queue.device) < size
            if reach == torch.inf and len(queue) > size:
                chosen[size :: max(1, 3 * (len(queue) - size) // size)] = True
            wave, queue, before = queue[chosen], queue[~chosen], self.judge.fooled.clone()
            gains = lacking[wave] - attack(wave)
            reach = self.effort.caution * max(float(gains.quantile(quantile)), 0)
            # Breaks in the later part of a wave show that the order alone does not tell who can be broken.
            if ((self.judge.fooled - before.clamp_min(0))[wave[len(wave) // 2 :] // width] >= 0.5).any():
                reach = torch.inf
            size = min(size * 3 // 2, max(len(self.lacking), self.first_wave))

    def _attack(self, pairs: Tensor, course: Course) -> Tensor:
        """Run `course` on pairs, given as places in the table. Return what each then lacks."""
        rows = self.job.rows(pairs // self.lacking.shape[1])
        rows.rival = self.rivals.flatten()[pairs]
        if course.start == "random":
            rows.x = self.judge.threat.sample(rows.origin, self.job.generator)
        elif course.start == "best":
            rows.x = self.judge.examples[rows.index]
        found = search(Aimed(self.job, course), rows)
        lacking = torch.empty_like(found.cost).index_copy_(0, found.position, found.cost)
        self._tried(course).view(-1)[pairs] = course.start == "clean"
        table = self.lacking.view(-1)
        table[pairs] = torch.minimum(table[pairs], lacking)
        return lacking.nan_to_num(0, 0, 0)
