"""What the caller of an audit asked for, checked."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from unfooled.attacks.goals import UNTARGETED, Goal
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.evaluation.corruptions import corruptions_for
from unfooled.evaluation.schedule import EFFORTS, Schedule
from unfooled.evaluation.state import Stage
from unfooled.models.digests import code_in
from unfooled.runtime.records import digest
from unfooled.threats import Threat, require_threat
from unfooled.threats.base import usual_radius

FEWEST_QUERIES = 20  # for each image


@dataclass(frozen=True)
class AuditSettings:
    """`threats` has a list for each member of a union, from its largest radius to its smallest.

    `began` is on the clock of `time.monotonic`.
    """

    threats: Sequence[Sequence[Threat]]
    effort: str
    seed: int
    extra_stages: Sequence[Stage]
    time_limit: float | None
    queries: int | None
    corruptions: bool
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        choose("effort", self.effort, EFFORTS)
        if self.time_limit is not None:
            require_size("time_limit", self.time_limit)
        if self.queries is not None:
            require_count("queries", self.queries, FEWEST_QUERIES + self.corruptions * len(corruptions_for((3, 1, 1))))
        stages = self.extra_stages
        if not (isinstance(stages, list | tuple) and all(isinstance(each, Stage) for each in stages)):
            raise InputError(f"extra_stages must be a list of instances of uf.evaluation.Stage, not {stages!r}.")

    @property
    def threat(self) -> Threat:
        """The threat that the report is about."""
        return require_threat([radii[0] for radii in self.threats])

    def probed_threat(self, images: Tensor) -> Threat:
        """The threat in which the model is diagnosed. It has a radius, and no mask."""
        threat = self.threats[0][0].with_mask(None)
        return threat.with_radius(usual_radius(threat, images)) if threat.radius is None else threat

    def scores_examples(self, goal: Goal) -> bool:
        """Whether an image counts as robust just as far as its example is classified correctly."""
        return goal == UNTARGETED and self.threat.radius is not None

    @property
    def schedule(self) -> Schedule:
        return EFFORTS[self.effort]

    @property
    def deadline(self) -> float:
        return self.began + (self.time_limit or math.inf)

    def identity(self) -> dict[str, str]:
        """What must be the same for stored work to be used, by the names that a refusal gives."""
        listed = [each for radii in self.threats for each in radii], self.extra_stages
        threats, stages = (digest([], "".join(map(_described, each))) for each in listed)
        named = {"threat": threats, "effort": self.effort, "seed": str(self.seed), "list of extra stages": stages}
        return named | {"budget of queries": str(self.queries), "choice about corruptions": str(self.corruptions)}


def _described(value: object) -> str:
    """An object's settings and, if its class is a user's own, the code."""
    settings = {name: (v.shape, digest([v])) if isinstance(v, Tensor) else v for name, v in vars(value).items()}
    return repr((type(value).__qualname__, settings, *code_in(type(value), set())))


def ordered_threats(given: object) -> list[list[Threat]]:
    """The threats that differ only in their radius, each kind in a list from the largest radius to the smallest."""
    members = require_threat(given).members
    if members[0].radius is None:
        return [[members[0]]]
    kinds: dict[str, dict[float, Threat]] = {}
    for each in members:
        kinds.setdefault(_described(each.with_radius(None)), {})[each.eps] = each
    return [[by_radius[radius] for radius in sorted(by_radius, reverse=True)] for by_radius in kinds.values()]
