"""Which attack spent how many passes, and broke how many images."""

from collections.abc import Iterator
from contextlib import contextmanager

from unfooled.attacks.judge import Judge
from unfooled.evaluation.report import Stage


def breaks(judge: Judge) -> float:
    """The number of misclassified images; for a random model, the expected number."""
    return float(judge.fooled.clamp_min(0).double().sum())


class StageLog:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.stages: list[Stage] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        passes, before = self.judge.real.passes.total, breaks(self.judge)
        yield
        if spent := self.judge.real.passes.total - passes:
            self.stages.append(Stage(name=name, passes=spent, breaks=breaks(self.judge) - before))
