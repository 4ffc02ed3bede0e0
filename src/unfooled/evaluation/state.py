"""What the stages of an audit share, and what a stage is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.evaluation.diagnostics.plan import Plan, Source, Surrogate
from unfooled.evaluation.radius_scheduler import RadiusScheduler
from unfooled.evaluation.sampling import SelfCheckResult
from unfooled.evaluation.schedule import Schedule
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.stage_log import StageLog
from unfooled.runtime.view import View
from unfooled.threats.geometry import where


@dataclass
class AuditState:
    """The state of one shard of images in one threat. Every tensor has an entry for each of its images.

    In an audit with no radius, a user's stage gets a threat with a radius for each image.

    Attributes:
        job: Has the `judge`, with each image's status, margin and best example; a `view` of the model itself; and the
            `generator` to draw from.
        clean_margins: The margins before any attack.
        plan: What the diagnosis found out about the model.
        views: The view for each of the plan's surrogates.
        schedule: How much to spend.
        log: The passes and successes of the stages so far.
        queries: How many the black-box attacks may make for each image, on average.
        substitute: A network that was trained on the model's answers, if the plan calls for black-box attacks.
        progress: The forward passes so far and the number of broken images, after each part of those attacks.
        schedulers: The gradient attacks' progress through each view, for later stages to go on from.
        self_check: The self-check's outcome, once it has run.
    """

    job: Job
    clean_margins: Tensor
    plan: Plan
    views: Mapping[Surrogate, View]
    schedule: Schedule
    log: StageLog
    queries: float
    substitute: View | None = None
    progress: list[tuple[int, float]] = field(default_factory=list)
    schedulers: list[Scheduler] = field(default_factory=list)
    self_check: SelfCheckResult | None = None

    @property
    def judge(self) -> Judge:
        """The job's judge."""
        return self.job.judge

    def scheduler(self, surrogate: Surrogate) -> Scheduler:
        """Prepare the gradient attacks through one view.

        Args:
            surrogate: One of the plan's.

        Returns:
            A scheduler that has not attacked yet.
        """
        suffix = "" if surrogate.source is Source.OWN else f", through {surrogate.name}"
        kind = RadiusScheduler if self.judge.threat.radius is None else Scheduler
        return kind(replace(self.job, view=self.views[surrogate]), self.schedule, self.log, suffix)

    def within(self, index: Tensor, radii: Tensor) -> AuditState:
        """Set up an audit of some of the images at fixed radii, which begins with their examples so far.

        Args:
            index: Which images.
            radii: A radius for each.

        Returns:
            Its state, with a judge and a log of its own.
        """
        judge = self.judge.within(self.judge.threat.select(index).with_radius(radii), index, smallest=False)
        judge.offer(judge.indices, self.judge.examples[index])
        job, margins = replace(self.job, judge=judge), self.clean_margins[index]
        return AuditState(
            job, margins, self.plan, self.views, self.schedule, StageLog(judge), self.queries, self.substitute
        )

    def nearly_broken(self, share: float) -> Tensor:
        """Find the surviving images that are closest to breaking.

        Args:
            share: The most that they may have left of their clean margin.

        Returns:
            Their indices, the smallest margin first.
        """
        index = where(~self.judge.broken & (self.judge.cost < share * self.clean_margins))
        return index[self.judge.cost[index].argsort(stable=True)]


class Stage(ABC):
    """One step of an audit. A subclass defines `run`, and may set `name`.

    Attributes:
        name: What the report calls the stage. By default it is the class's name.
    """

    name: str

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def run(self, state: AuditState) -> None:
        """Attack the images that have survived so far.

        Args:
            state: The shard's state. Offer what is found to `state.judge`, which alone decides what is broken.
        """
