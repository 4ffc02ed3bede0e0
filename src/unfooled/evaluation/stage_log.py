"""Which stage spent how many passes, and broke how many images."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from unfooled.attacks.judge import Judge
from unfooled.evaluation.report import StageRecord


def broken_count(judge: Judge) -> float:
    """The number of misclassified images; for a random model, the expected number."""
    return float(judge.fooled_on_host.clip(0).sum())


class StageLog:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.records: list[StageRecord] = []

    @contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Record what happens inside under `name`, unless it spends nothing or records its parts by itself."""
        runner, count = self.judge.real.runner, len(self.records)
        passes, before = runner.passes.total, broken_count(self.judge)
        yield
        if (spent := runner.passes.total - passes) and len(self.records) == count:
            self.records.append(StageRecord(name=name, passes=spent, breaks=broken_count(self.judge) - before))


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
