"""What the caller of an audit asked for, checked."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.evaluation.schedule import EFFORTS, Schedule
from unfooled.evaluation.state import Stage
from unfooled.models.digests import code_in
from unfooled.runtime.records import digest
from unfooled.threats import Threat
from unfooled.threats.base import require_threat

FEWEST_QUERIES = 20  # for each image


@dataclass(frozen=True)
class AuditSettings:
    """`threats` go from the largest radius to the smallest. `began` is on the clock of `time.monotonic`."""

    threats: Sequence[Threat]
    effort: str
    seed: int
    extra_stages: Sequence[Stage]
    time_limit: float | None
    queries: int | None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        choose("effort", self.effort, EFFORTS)
        if self.time_limit is not None:
            require_size("time_limit", self.time_limit)
        if self.queries is not None:
            require_count("queries", self.queries, FEWEST_QUERIES)
        stages = self.extra_stages
        if not (isinstance(stages, list | tuple) and all(isinstance(each, Stage) for each in stages)):
            raise InputError(f"extra_stages must be a list of instances of uf.evaluation.Stage, not {stages!r}.")

    @property
    def schedule(self) -> Schedule:
        return EFFORTS[self.effort].sparse() if self.threats[0].sparse else EFFORTS[self.effort]

    @property
    def deadline(self) -> float:
        return self.began + (self.time_limit or math.inf)

    def identity(self) -> dict[str, str]:
        """What must be the same for stored work to be used, by the names that a refusal gives."""
        threats, stages = (digest([], "".join(map(_described, each))) for each in (self.threats, self.extra_stages))
        named = {"threat": threats, "effort": self.effort, "seed": str(self.seed), "list of extra stages": stages}
        return named | {"budget of queries": str(self.queries)}


def _described(value: object) -> str:
    """An object's settings and, if its class is a user's own, the code."""
    return repr((type(value).__qualname__, vars(value), *code_in(type(value), set())))


def ordered_threats(given: object) -> list[Threat]:
    """One threat or several, from the largest radius to the smallest."""
    threats = [require_threat(each) for each in (given if isinstance(given, list | tuple) and given else [given])]
    if len({each.norm for each in threats}) > 1:
        raise InputError("The threats of one audit must share a norm. Run an audit for each norm.")
    by_radius = {each.eps: each for each in threats}
    return [by_radius[radius] for radius in sorted(by_radius, reverse=True)]
