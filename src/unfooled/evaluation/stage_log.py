"""Which stage spent how many passes, and broke which images."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from unfooled.attacks.judge import Judge
from unfooled.evaluation.records import StageRecord

SMALLER = 0.99  # with no radius, a stage is credited with an example that is less than this share of the last


def broken_count(judge: Judge) -> float:
    """The number of misclassified images; for a random model, the expected number."""
    return float(judge.fooled_on_host.clip(0).sum())


def radii_on_host(judge: Judge) -> np.ndarray:
    """The size of each image's adversarial example so far, or infinity."""
    return judge.radii.double().cpu().numpy()


class StageLog:
    """`found_by` has the place in `records` of the stage that found each image's example, or -1."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self.found_by = judge, np.full(len(judge.images), -1)
        self.records: list[StageRecord] = []

    def _sizes(self) -> np.ndarray:
        """With a radius, all adversarial examples count as equally small."""
        if self.judge.threat.radius is None:
            return radii_on_host(self.judge)
        return np.where(self.judge.fooled_on_host > 0.5, 1, np.inf)

    @contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Record what happens inside under `name`, unless it spends nothing or records its parts by itself."""
        runner, count = self.judge.real.runner, len(self.records)
        passes, before, sizes = runner.passes.total, broken_count(self.judge), self._sizes()
        yield
        if not (spent := runner.passes.total - passes) or len(self.records) > count:
            return
        self.records.append(StageRecord(name=name, passes=spent, breaks=broken_count(self.judge) - before))
        self.found_by[self._sizes() < SMALLER * sizes] = count
        if self.judge.threat.radius is None:
            for number, each in enumerate(self.records):
                each.breaks = int((self.found_by == number).sum())


def merged(logs: Iterable[Sequence[StageRecord]]) -> list[StageRecord]:
    """The shards' records as one list. The first runs of a stage in all shards make one record, as do its second."""
    totals: dict[tuple[str, int], StageRecord] = {}
    for records in logs:
        runs = Counter[str]()
        for each in records:
            runs[each.name] += 1
            total = totals.setdefault((each.name, runs[each.name]), StageRecord(name=each.name, passes=0, breaks=0))
            total.passes, total.breaks = total.passes + each.passes, total.breaks + each.breaks
    return list(totals.values())
