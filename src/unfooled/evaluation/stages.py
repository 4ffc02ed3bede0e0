"""The stages of an audit, in their order. docs/algorithm.md describes them."""

from collections.abc import Sequence

import numpy as np

from unfooled.attacks.square import search_by_scores
from unfooled.evaluation.black_box import BlackBoxAttacks, LateBlackBoxAttacks
from unfooled.evaluation.diagnostics.plan import Plan
from unfooled.evaluation.positions import PositionSearch
from unfooled.evaluation.schedule import OVER_DRAWS, THROUGH_SPARES
from unfooled.evaluation.self_check import SelfCheck
from unfooled.evaluation.state import AuditState, Stage

REFINED, REFINING_QUERIES = 12, 250  # images at a time, and queries for each
MOST_OVER_DRAWS = 3  # rounds
COSTLY_WAVE, COSTLY_SHARE = 4, 0.05  # the fewest images that a costly view gets at a time, and their share of all
NEARLY = 0.03  # the share of its clean margin that an image has left, if it is to be refined without gradients
NEARLY_BY_PIXELS, EXCHANGED = 0.4, 16  # the same where whole pixels change, and the images at a time


def stages_for(plan: Plan, extra: Sequence[Stage], checked_share: float) -> list[Stage]:
    """The stages that each shard goes through at a fixed radius. `extra` are the user's own."""
    if plan.brief:
        return [GradientAttacks(), *extra]
    if plan.saves_calls:
        return [GradientAttacks(), PositionSearch(), RefinementThroughSpares(), *extra]
    attacks = [
        GradientAttacks(),
        PositionSearch(),
        *([BlackBoxAttacks()] if plan.black_box else []),
        RefinementOverDraws(),
        BlackBoxRefinement(),
        PixelExchange(),
        *extra,
    ]
    return [*attacks, SelfCheck(checked_share), *([] if plan.black_box else [LateBlackBoxAttacks()])]


class GradientAttacks(Stage):
    """The whole schedule, through each of the plan's views."""

    name = "gradient attacks"

    def run(self, state: AuditState) -> None:
        state.schedulers = [state.scheduler(each) for each in state.plan.views]
        for number, scheduler in enumerate(state.schedulers):
            if len(state.judge.survivors) and not state.job.expired:
                scheduler.run(backup=number > 0 and state.plan.model.random)


class RefinementOverDraws(Stage):
    """For a random model, improve the examples that fool it on some draws and not on others."""

    name = "refinement over draws"

    def run(self, state: AuditState) -> None:
        judge = state.judge
        for _ in range(min(state.schedule.patience, MOST_OVER_DRAWS)):
            partly_fooled = np.flatnonzero((judge.fooled_on_host > 0) & (judge.fooled_on_host < 1))
            if not (len(partly_fooled) and state.schedulers) or state.job.expired:
                return
            judge.rescore(judge.draws)  # or an example that was lucky in its draws would keep out a better one
            state.schedulers[0].attack_images(OVER_DRAWS, partly_fooled)


class RefinementThroughSpares(Stage):
    """Attack ever further survivors through each of a costly model's other views, for as long as that gains."""

    name = "refinement through other views"

    def run(self, state: AuditState) -> None:
        if not (state.schedulers and state.plan.spares) or state.job.expired:
            return
        first, judge = state.schedulers[0], state.judge
        judge.rescore(judge.draws)  # so few draws often take an example for better than it is
        for spare in state.plan.spares:
            scheduler = state.scheduler(spare)
            scheduler.targets, scheduler.margins = first.targets, first.margins.copy()
            queue = np.lexsort([first.margins.min(1), -scheduler.progress])
            size = max(COSTLY_WAVE, round(COSTLY_SHARE * len(queue)))
            while len(queue := queue[scheduler.alive[queue]]) and not state.job.expired:
                before, wave = scheduler.progress, queue[:size]
                scheduler.attack_images(THROUGH_SPARES, wave)
                if not len(gained := wave[(scheduler.progress > before)[wave]]):
                    break
                queue = np.concatenate([gained, queue[size:]])


class BlackBoxRefinement(Stage):
    """Flip squares of the examples that all but succeed. Where units are inactive, no gradient points that way."""

    name = "refinement without gradients"

    def run(self, state: AuditState) -> None:
        while state.judge.threat.separable and state.judge.draws == 1:
            index = state.nearly_broken(NEARLY)[:REFINED].sort().values
            search_by_scores(state.job, index, REFINING_QUERIES, from_best=True)
            if not state.judge.broken[index].any():
                break


class PixelExchange(Stage):
    """Exchange pixels at random, or move a patch, on ever further survivors for as long as that breaks one.

    A gradient says little about a pixel's whole range, so on some networks this finds much that it missed.
    """

    name = "exchange of pixels"

    def run(self, state: AuditState) -> None:
        threat = state.judge.threat
        if threat.whole_numbers and state.judge.draws == 1:
            queries = min(state.schedule.queries // (12 if threat.movable else 5), 2000)
            for wave in state.nearly_broken(NEARLY_BY_PIXELS).split(EXCHANGED):
                search_by_scores(state.job, wave, queries, from_best=True)
                if not state.judge.broken[wave].any():
                    return
                if not threat.movable:
                    search_by_scores(state.job, wave[~state.judge.broken[wave]], 2 * queries)
