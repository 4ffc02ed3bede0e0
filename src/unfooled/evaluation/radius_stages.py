"""The stages of an audit with no radius, which seek each image's smallest adversarial example."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unfooled.attacks.hop_skip_jump import GuidedHopSkipJump, GuidedWalk
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import tighten
from unfooled.attacks.square import search_by_scores
from unfooled.evaluation.black_box import BlackBoxAttacks, with_budget
from unfooled.evaluation.diagnostics.plan import Plan
from unfooled.evaluation.positions import PositionSearch
from unfooled.evaluation.radius_scheduler import (
    FIRST_WAVE,
    RadiusScheduler,
    curve_falls,
    find_first_examples,
    improvable,
)
from unfooled.evaluation.sampling import SelfCheckResult
from unfooled.evaluation.self_check import SelfCheck, gradient_attacks, random_sample
from unfooled.evaluation.stage_log import radii_on_host
from unfooled.evaluation.stages import GradientAttacks, PixelExchange, RefinementOverDraws, RefinementThroughSpares
from unfooled.evaluation.state import AuditState, Stage
from unfooled.runtime.model_info import HALF_ROUNDING
from unfooled.runtime.prediction import magnitude
from unfooled.threats import Threat
from unfooled.threats.base import usual_radius
from unfooled.threats.geometry import where

CLOSED = 1.03  # a bisection ends when its bounds are within this factor
STEP_DOWN, JUST_BELOW = 0.6, 1 / 1.02  # shares of an example's radius at which a bisection tries next
CLEARLY_SMALLER = 0.9  # the share of an image's radius at which a check must not break it
REFINING_QUERIES = 150


def radius_stages(plan: Plan, threat: Threat, extra: Sequence[Stage], checked_share: float) -> list[Stage]:
    """The stages that each shard goes through. `extra` are the user's own, and are run at fixed radii."""
    bisected = [Undercutting(each.name, [each], 6) for each in extra]
    if threat.whole_numbers and not plan.brief:
        one_less = Undercutting("one pixel less", [PositionSearch(), PixelExchange()], 6)
        bisected = [*[one_less] * (1 + threat.movable), *bisected]  # a patch's grid has another offset each time
    if plan.bisects:
        refinement = RefinementThroughSpares() if plan.saves_calls else RefinementOverDraws()
        attacks: list[Stage] = [GradientAttacks(), *[BlackBoxAttacks()] * plan.black_box, refinement]
        bisection = Bisection("bisection", attacks, 9, brief=9 if plan.brief else 6)
        return [bisection, *bisected, *[CheckBelowTheRadii(checked_share)] * (not (plan.brief or plan.saves_calls))]
    if plan.brief:
        return [ShrinkingAttacks(), *bisected]
    attacks = [ShrinkingAttacks(), *[BlackBoxSearch()] * plan.black_box, *bisected, Tightening(), SquareRefinement()]
    return [*attacks, CurveCheck(checked_share), *[LateBlackBoxSearch()] * (not plan.black_box)]


def _open(job: Job) -> Tensor:
    """The images that have an example, and could have a smaller one."""
    return where(torch.from_numpy(improvable(job)).to(job.judge.images.device) & job.judge.broken)


class ShrinkingAttacks(Stage):
    """The whole schedule, through each of the plan's views."""

    name = "gradient attacks"

    def run(self, state: AuditState) -> None:
        for view in state.plan.views:
            state.schedulers.append(scheduler := state.scheduler(view))
            if not state.job.expired:
                scheduler.run()
        find_first_examples(state.job, state.log)


class Bisection(Stage):
    """Run `stages` at a fixed radius for each image, which lies between its smallest example and its largest failure.

    So many of the `rounds` as `brief` says get the brief schedule. They all share the `budget`, a share of the queries.
    """

    def __init__(self, name: str, stages: Sequence[Stage], rounds: int, *, brief: int = 0, budget: float = 1) -> None:
        self.name, self.stages, self.rounds = name, stages, rounds
        self.brief, self.budget = brief, budget

    def run(self, state: AuditState) -> None:
        find_first_examples(state.job, state.log)
        black_box = any(isinstance(each, BlackBoxAttacks) for each in self.stages)
        job, low = with_budget(state) if black_box else state.job, torch.zeros_like(state.judge.cost)
        spare = (1 - self.budget) * job.queries_left if job.count_queries else 0
        with state.log.record(self.name):
            for number in range(self.rounds):
                index, radii = self._next_radii(state, low, number)
                if not len(index) or job.expired:
                    return
                fixed = replace(state, job=job).within(index, radii)
                if job.count_queries:
                    share = (job.queries_left - spare) / (self.rounds - number)
                    fixed.job.last_query = job.count_queries() + int(share)
                fixed.schedule = state.schedule.brief() if number < self.brief else state.schedule
                for stage in self.stages:
                    stage.run(fixed)
                low[index] = torch.where(state.judge.offer(index, fixed.judge.examples), low[index], radii)

    def _next_radii(self, state: AuditState, low: Tensor, number: int) -> tuple[Tensor, Tensor]:
        threat, images = state.judge.threat, state.judge.images
        high = state.judge.radii.clamp_max(CLOSED * threat.measure(torch.ones_like(images[:1])))
        untried = self._before_any_failure(state, high, number)
        radii = torch.where(low > 0, (low * torch.minimum(high, 16 * low)).sqrt(), untried)
        if threat.whole_numbers:
            radii = torch.maximum(radii.floor(), low + 1)
        index = where((high > CLOSED * low) & (radii < high))
        return index, radii[index]

    def _before_any_failure(self, state: AuditState, high: Tensor, number: int) -> Tensor:
        """The radii for round `number`, for images that have been broken at every radius so far, down to `high`."""
        most = math.inf if number else 2 * usual_radius(state.judge.threat, state.judge.images)
        return (STEP_DOWN * high).clamp_max(most)


class Undercutting(Bisection):
    """A bisection for examples that are already small, which first asks whether they can be beaten at all.

    In a threat that counts pixels, such a small step follows each success.
    """

    def _before_any_failure(self, state: AuditState, high: Tensor, number: int) -> Tensor:
        return (JUST_BELOW if number == 0 or state.judge.threat.whole_numbers else STEP_DOWN) * high


class BlackBoxSearch(Stage):
    """Follow the substitute's gradients, bisect with the attacks by scores, and then walk along the boundary."""

    name = "black-box attacks"

    def run(self, state: AuditState) -> None:
        state, judge = replace(state, job=with_budget(state)), state.judge
        job, pixels = state.job, judge.threat.whole_numbers
        if state.substitute:
            on_substitute = replace(job, view=state.substitute, slack=None)
            RadiusScheduler(on_substitute, state.schedule.brief(), state.log, " on a substitute").run()
        find_first_examples(job, state.log)
        if pixels or state.plan.model.gives != "decisions":
            bisection = Bisection("bisection by scores", [BlackBoxAttacks()], 4, budget=1 if pixels else 0.6)
            bisection.run(replace(state, substitute=None))
        if len(index := _open(job)) and not pixels and not job.expired:
            with state.log.record("HopSkipJump"):
                walk = GuidedWalk(job, index, judge.examples[index], GuidedHopSkipJump.spread)
                walk.run(int(job.queries_left / len(index)))


class LateBlackBoxSearch(BlackBoxSearch):
    """The same with no substitute, if it was the self-check that showed the gradients to mislead."""

    def run(self, state: AuditState) -> None:
        if state.self_check and state.self_check.gradients_mislead:
            super().run(state)


class Tightening(Stage):
    """Take the last percent off every example, by bisection.

    At low precision the search has kept well clear of the boundary, which would leave the curve points too high.
    """

    name = "tightening"

    def run(self, state: AuditState) -> None:
        job, judge, least, halvings = state.job, state.judge, 0.985, 6
        if not len(index := _open(job)) or judge.threat.whole_numbers:
            return
        if judge.real.info.rounding >= HALF_ROUNDING:
            size = magnitude(judge.real.scores(judge.images[index])).median()
            job, least, halvings = replace(job, view=judge.real, slack=size * judge.real.info.rounding / 10), 0.5, 10
        judge.offer(index, tighten(job, index, judge.examples[index], least, halvings))


class SquareRefinement(Stage):
    """Flip squares of the examples where the curve is steepest, in waves, for as long as that lowers it enough."""

    name = "refinement without gradients"

    def run(self, state: AuditState) -> None:
        judge, radii = state.judge, radii_on_host(state.judge)
        steepness = curve_falls(radii, 0.995 * radii) * np.isfinite(radii)
        # Elsewhere even a success would not repay the queries.
        worthwhile = state.schedule.worthwhile * REFINING_QUERIES / 2
        queue = (-steepness).argsort(kind="stable")[: (steepness > 5 * worthwhile).sum() * judge.threat.separable]
        for start in range(0, len(queue), FIRST_WAVE):
            index, before = torch.from_numpy(queue[start : start + FIRST_WAVE]).to(judge.indices), radii_on_host(judge)
            fixed = state.within(index, judge.radii[index])
            search_by_scores(fixed.job, fixed.judge.indices, REFINING_QUERIES, from_best=True, early_stop=False)
            judge.offer(index, tighten(state.job, index, fixed.judge.examples, 0.96, 7))
            if curve_falls(before, radii_on_host(judge)).sum() < worthwhile * len(index) or state.job.expired:
                return


class CurveCheck(SelfCheck):
    """The self-check, with no radius. A sample is clean if its curve falls by less than a fifth of the resolution."""

    name = "self-check"

    def run(self, state: AuditState) -> None:
        if not state.schedulers or state.job.expired:
            return
        result, attacks = SelfCheckResult(fall=0), gradient_attacks(state)
        judge, tolerance = state.judge, state.schedule.resolution / 5
        while result.samples < state.schedule.most_checks and len(images := np.flatnonzero(improvable(state.job))):
            sample = random_sample(state.job, images, max(self.share * len(judge.images) / 2, 1))
            first, passes, useful = radii_on_host(judge), judge.real.runner.passes.total, []
            if not result.samples:
                result.black_box_wins = self._share_broken_by_scores(state, sample)
            for scheduler, each in attacks:
                before = radii_on_host(judge)
                with state.log.record(f"self-check: {each.name}{scheduler.suffix}"):
                    scheduler.attack_images(each, sample)
                if curve_falls(before, radii_on_host(judge))[sample].mean() > tolerance / len(attacks):
                    useful.append((scheduler, each))
            result.samples, result.survivors, result.sampled = result.samples + 1, len(images), len(sample)
            result.fall = fall = float(curve_falls(first, radii_on_host(judge))[sample].mean())
            result.broken, result.passes = math.floor(fall / tolerance), judge.real.runner.passes.total - passes
            if not result.broken or state.job.expired:
                break
            for scheduler, each in useful:
                with state.log.record(each.name + scheduler.suffix):
                    scheduler.attack_images(each, np.setdiff1d(images, sample))
        state.self_check = None if state.job.expired else result

    def _share_broken_by_scores(self, state: AuditState, sample: np.ndarray) -> float:
        """Where gradients work, a short search without them finds no clearly smaller example."""
        index, judge = torch.from_numpy(sample).to(state.judge.indices), state.judge
        index = index[judge.broken[index]]
        with state.log.record("self-check: black-box search"):
            fixed = state.within(index, CLEARLY_SMALLER * judge.radii[index]) if len(index) else None
            if fixed is None:
                return 0
            search_by_scores(fixed.job, fixed.judge.survivors, state.schedule.check_queries)
            wins = int(judge.offer(index, fixed.judge.examples).sum())
        return wins / len(sample) if wins >= 2 else 0


class CheckBelowTheRadii(SelfCheck):
    """For a random model, the self-check of a fixed radius, which for each image is clearly below its example's."""

    name = "self-check"

    def run(self, state: AuditState) -> None:
        if len(index := _open(state.job)) and state.plan.views:
            fixed = state.within(index, CLEARLY_SMALLER * state.judge.radii[index])
            fixed.schedule = state.schedule.brief()
            for stage in GradientAttacks(), SelfCheck(self.share):
                stage.run(fixed)
            state.judge.offer(index, fixed.judge.examples)
            state.self_check = fixed.self_check
