"""The diagnosis: test a model before attacking it, and choose the views through which it will be attacked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from unfooled.attacks.targeted import TargetedPGD
from unfooled.errors import InputError
from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.candidates import ALWAYS_USED, TRIAL, Candidates
from unfooled.evaluation.diagnostics.checks import CHECKS, Remedy, Topic, check
from unfooled.evaluation.diagnostics.model_checks import check_gradient, check_randomness, check_scores
from unfooled.evaluation.diagnostics.paths import Paths
from unfooled.evaluation.diagnostics.plan import Plan, Source
from unfooled.evaluation.diagnostics.probes import GradientProbe
from unfooled.evaluation.diagnostics.setup import check_setup, checked_count
from unfooled.evaluation.diagnostics.vetting import Vetting
from unfooled.evaluation.diagnostics.views import PROBED, ViewBuilder
from unfooled.evaluation.records import Check
from unfooled.evaluation.schedule import Schedule
from unfooled.evaluation.subject import Subject
from unfooled.runtime.devices import without_tf32
from unfooled.runtime.model_info import HALF_ROUNDING
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.threats import Linf, Threat
from unfooled.threats.geometry import where

CONTESTED = 64  # images that the views compete on
UNBOUNDED = TargetedPGD(12, 0.3, width=1), TargetedPGD(40, 0.5, width=2, start="random")


def diagnose(subject: Subject, threat: Threat, schedule: Schedule, seed: int, random: bool) -> Plan:
    """Make the plan for an audit. `random` says that the model is known to be so, though few images may not show it."""
    before = subject.real.runner.passes
    with seeded(derive_seed("diagnosis", seed), subject.device), without_tf32(subject.device):
        checked = subject.read(subject.spread(checked_count(subject.sample.shape[1:])))
        setup = check_setup(subject.model, subject.real, *checked)
        diagnosis = _Diagnosis(subject, threat, schedule, random)
        plan = diagnosis.plan() if all(each.passed for each in setup) or schedule.before else diagnosis.brief_plan()
    plan.checks, plan.passes = setup + plan.checks, subject.real.runner.passes - before
    plan.queries = subject.meter.count if subject.meter else 0
    return plan


class _Diagnosis:
    """Images that the model gets right are used first. A few are repeated, so that every probe has as many points."""

    def __init__(self, subject: Subject, threat: Threat, schedule: Schedule, random: bool) -> None:
        self.subject, self.threat, self.schedule, real = subject, threat, schedule, subject.real
        images, labels = subject.read(chosen := subject.spread(CONTESTED))
        scores = real.scores(images)
        order = (scores.argmax(1) != labels).argsort(stable=True)
        order = order[torch.arange(max(len(order), PROBED), device=order.device) % len(order)]
        self.indices, self.images, self.scores = chosen[order.cpu()].tolist(), images[order], scores[order]
        self.generator = torch.Generator(images.device).manual_seed(torch.initial_seed())
        # Off the clean images, where flat backgrounds put many units exactly at a kink, and inside [0, 1].
        x = Linf(10 * probes.SMALL_STEP).sample(self.images[:PROBED], self.generator).mul_(0.98).add_(0.01)
        classes = self.scores[:PROBED].argmax(1)
        self.points = x, classes, probes.targets_for(self.scores[:PROBED], classes, subject.goal.abstain)
        if probes.uses_low_precision(real, x[:2]):
            real = replace(real, info=real.info.updated(rounding=HALF_ROUNDING))
        self.repeatable = not probes.differ(*(probes.seeded_scores(real, x) for _ in range(2))).any()
        self.checks, self.info = check_randomness(real, self.images[:PROBED], random)
        self.own = GradientProbe.of(real, self.points)

    def _candidates(self, schedule: Schedule) -> Candidates:
        builder = ViewBuilder(self.subject, self.info, self.images, self.threat, schedule.draws)
        return Candidates(builder, self.scores.argmax(1), self.points, self.generator)

    def brief_plan(self) -> Plan:
        """For a model whose set-up seems wrong: its own gradient, if it has one, and no search for its faults."""
        views = [self._candidates(self.schedule).own(self.own).surrogate] if self.own.zero < 1 else []
        return Plan(model=self.info, images=self.indices, views=views, checks=self.checks, brief=True)

    def plan(self) -> Plan:
        of_scores, decisions_only = check_scores(self.subject.real, self.images, self.scores, self.generator)
        if decisions_only and self.subject.goal.top_k > 1:
            raise InputError("top_k needs a score for each class, and this model gives only its decision.")
        exists, classes = self.own.gradient is not None, self.scores.shape[1]
        self.info = self.info.updated(gives="decisions" if decisions_only else "gradients" if exists else "scores")
        found = self._candidates(self.schedule)
        checks = found.checks  # the search adds its own
        checks += [*self.checks, *of_scores, *check_gradient(found.real, self.own, self.points, self.repeatable)]
        plan = partial(Plan, model=self.info, images=self.indices, checks=checks)
        if not _doubts(checks) and (frugal := self._plan_for_costly_model(checks)):
            return frugal
        probabilities = bool(of_scores) and not of_scores[0].passed
        found.add(found.first(self.own, repeatable=self.repeatable, probabilities=probabilities), classes)
        nearby = exists and Topic.FALSE_GRADIENT in _doubts(checks)
        further = partial(found.further, nearby=nearby, shares=probabilities or decisions_only)
        if not found.views:
            found.add(further(), classes)
        if not found.views:
            return plan(causes=found.causes, black_box=True)

        paths, unbroken = self._paths(found)
        vetting = Vetting(found.real, paths, self.threat, self.generator, self.repeatable)
        checks += [check("unbounded-attack", not unbroken, unbroken), *vetting.check_jumps()]
        if _doubts(checks) or self.info.random:
            found.add(further(), classes)
        ranked = found.ranked()
        if not (Topic.SCORES in _doubts(checks) or self.info.random):
            checks.append(vetting.check_unaltered([each for each in ranked if each.surrogate.source is Source.EARLIER]))
        faithful = vetting.first_faithful(ranked, checks, suspect=bool(_doubts(checks)))
        chosen = [faithful, ranked[0]] if faithful else [next(iter(found.views)), *ranked[:2]]
        views = [each.surrogate for each in ranked if each in chosen or each.surrogate.source in ALWAYS_USED]
        from_outside = all(each.surrogate.source in (Source.OWN, Source.GIVEN) for each in ranked)
        return plan(
            views=views,
            spares=[each.surrogate for each in ranked if each.surrogate not in views],
            causes=found.causes,
            black_box=bool(unbroken) or ((from_outside or vetting.all_mislead) and not (faithful or self.info.random)),
            altered_scores=vetting.found_same_boundary,
        )

    def _plan_for_costly_model(self, checks: Sequence[Check]) -> Plan | None:
        """None if the model has no usable cheap view, or if the effort is the highest, which spares no model."""
        found = self._candidates(self.schedule.for_costly_model())
        found.add([] if self.schedule.before else found.cheap(), self.scores.shape[1])
        if not found.views:
            return None
        first, *spares = (each.surrogate for each in found.views)
        found.add(found.given(), self.scores.shape[1])
        views = [first, *(each.surrogate for each in found.views if each.surrogate.source is Source.GIVEN)]
        checks = [*checks, *found.checks, check("tested-views", False, len(found.views))]
        return Plan(model=self.info, images=self.indices, checks=checks, views=views, spares=spares, saves_calls=True)

    def _paths(self, found: Candidates) -> tuple[Paths, float]:
        """Attack with ever larger radii until every probed image is misclassified, as a working attack must manage.

        Returns the paths from the images to those examples, and the share of the images that were never broken.
        """
        origin, ranked = self.images[:PROBED], found.ranked()
        end, left = origin.clone(), torch.ones(PROBED, dtype=torch.bool, device=origin.device)
        attempts = [(ranked[0], self.threat.scaled(3), TRIAL)] if self.threat.eps else []
        for candidate, threat, settings in attempts + [(c, Linf(1), each) for c in ranked[:3] for each in UNBOUNDED]:
            if len(index := where(left)):
                judge = found.attack(candidate, index, threat, settings)
                end[index], left[index] = judge.examples, judge.fooled <= 0.5
        delay = torch.rand(origin.shape, generator=self.generator, device=origin.device, dtype=origin.dtype)
        return Paths(origin, end, delay, self.points[1], self.subject.goal.abstain), float(left.float().mean())


def _doubts(checks: Sequence[Check]) -> set[Topic]:
    """The topics of the failed checks that only a faithful surrogate can make up for."""
    failed = (CHECKS[each.name] for each in checks if not each.passed)
    return {kind.topic for kind in failed if kind.remedy is Remedy.SURROGATE}
