"""Testing a model before attacking it, and choosing the views through which it will be attacked."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from unfooled.attacks.engine import Job, where
from unfooled.attacks.judge import Judge
from unfooled.attacks.targeted import Settings, attack_targets, softened
from unfooled.evaluation.diagnostics import probes, surrogates
from unfooled.evaluation.diagnostics.checks import CHECKS, Remedy, check
from unfooled.evaluation.diagnostics.paths import Paths
from unfooled.evaluation.diagnostics.probes import GradientProbe
from unfooled.evaluation.diagnostics.surrogates import Source, Surrogate
from unfooled.evaluation.diagnostics.vetting import Vetting
from unfooled.evaluation.report import Check
from unfooled.evaluation.schedule import Effort
from unfooled.gradients import losses
from unfooled.gradients.adaptive import averaged
from unfooled.gradients.replay import replayed
from unfooled.gradients.tracing import Traced
from unfooled.runtime.seeding import random_states
from unfooled.runtime.view import HALF_ROUNDING, NoGradientError, View
from unfooled.threats import Linf, Threat

PROBED, CONTESTED = 16, 64  # images that the probes use, and that the views compete on
MISMATCH = 0.3  # true gradients of ReLU networks stay under 0.1
SATURATED = 50  # at such a margin, cross-entropy's gradient has underflowed long before
STEADY = 0.9  # the cosine between two draws' gradients above which one draw is enough
ALIKE = 0.99  # the cosine above which two gradients count as one
OWN = "the model itself"
TRIAL = Settings(8, 1.5, width=1)


@dataclass
class Plan:
    """How to attack a model, and what was found out on the way.

    Attributes:
        views: Each gets the whole schedule, the strongest first. With none, there is no gradient to follow.
        spares: Views that seemed weaker. The self-check gives them another chance.
        checks: The diagnosis's checks.
        causes: What tracing found to hide the gradient.
        random: The model's scores vary from run to run.
        decisions_only: The scores show nothing but the decision.
        black_box: The gradients lead nowhere, so attacks without them get their full budget.
        brief: The set-up seems wrong, so only a short attack is worth its time.
    """

    views: dict[str, View] = field(default_factory=dict)
    spares: dict[str, View] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    random: bool = False
    decisions_only: bool = False
    black_box: bool = False
    brief: bool = False


class Diagnosis:
    """`fast` is the tuned copy of `real`. Of `images`, those that the model gets right are used first.

    A few images are repeated, so that every probe has as many points however small the audit is.
    """

    def __init__(
        self, model: nn.Module, real: View, fast: View, images: Tensor, labels: Tensor, threat: Threat, effort: Effort
    ) -> None:
        self.model, self.real, self.fast, self.threat, self.effort = model, real, fast, threat, effort
        scores = real.scores(images)
        order = (scores.argmax(1) != labels).argsort(stable=True)
        order = order[torch.arange(max(len(order), PROBED), device=order.device) % len(order)]
        self.images, self.scores = images[order], scores[order]
        self.classes = self.scores.argmax(1)
        self.generator = torch.Generator(images.device).manual_seed(torch.initial_seed())
        # Off the clean images, where flat backgrounds put many units exactly at a kink, and inside [0, 1].
        x = Linf(10 * probes.SMALL_STEP).sample(self.images[:PROBED], self.generator).mul_(0.98).add_(0.01)
        classes = self.classes[:PROBED]
        self.points = x, classes, losses.others(self.scores[:PROBED], classes).argmax(1)
        self.half_precision = probes.uses_half_precision(real, x[:2])
        if self.half_precision:
            real.rounding = fast.rounding = HALF_ROUNDING
        self.repeatable = not probes.differ(*(probes.seeded_scores(real, x) for _ in range(2))).any()
        self.plan = Plan()
        self.candidates: dict[Surrogate, View] = {}  # each with its view as attacks use it
        self.trials: dict[Surrogate, tuple[int, float]] = {}  # lower is stronger

    def run(self, *, random: bool = False) -> Plan:
        """`random` says that the model is known to be so, although these images may not show it."""
        plan = self.plan
        self._check_randomness(random)
        self._check_scores()
        own = GradientProbe.of(self.real, *self.points)
        self._check_gradient(own)
        self._add(self._first_candidates(own))
        if not self.candidates:
            self._add(self._further_candidates())
        if not self.candidates:
            plan.black_box = True
            return plan
        vetting = Vetting(self.real, self._paths(), self.threat, self.generator, self.repeatable)
        plan.checks += vetting.check_jumps()
        if self._failed() or plan.random:
            self._add(self._further_candidates())
        ranked = self._ranked()
        if not ({"logits", "graded-scores", "unsaturated"} & self._failed() or plan.random):
            plan.checks.append(vetting.check_unaltered([each for each in ranked if each.source is Source.EARLIER]))
        faithful = vetting.first_faithful(ranked, plan.checks, suspect=bool(self._failed()))
        chosen = [faithful, ranked[0]] if faithful else [next(iter(self.candidates)), *ranked[:2]]
        for each in ranked:
            views = plan.views if each in chosen or each.source is Source.OFFERED else plan.spares
            views[each.name] = self.candidates[each]
        plan.black_box |= not (faithful or plan.random) and all(each.source is Source.OWN for each in ranked)
        return plan

    def brief_plan(self, *, random: bool = False) -> Plan:
        """For a model whose set-up seems wrong: its own gradient, if it has one, and no search for its faults."""
        self._check_randomness(random)
        own = self._own(GradientProbe.of(self.real, *self.points))
        return replace(self.plan, brief=True, views={OWN: self._prepared(own)} if own.probe.zero < 1 else {})

    def _failed(self) -> set[str]:
        """The failed checks that only a faithful surrogate can make up for."""
        return {c.name for c in self.plan.checks if not c.passed and CHECKS[c.name].remedy is Remedy.SURROGATE}

    def _check_randomness(self, known: bool) -> None:
        few, plan = self.images[:PROBED], self.plan
        first, state = self.real.scores(few), random_states(few.device)
        varying = probes.differ(first, self.real.scores(few))
        evidence = None
        if varying.any():
            evidence = f"two runs gave different scores on {int(varying.sum())} of {len(varying)} images"
        elif state != random_states(few.device):  # its draws may change the scores only near the boundary
            evidence = "it draws random numbers each time it runs"
        elif known:
            evidence = "its examples scored differently when they were run again"
        plan.random, draws = evidence is not None, self.effort.draws
        facts = {"evidence": evidence, "draws": draws, "scoring_draws": 8 * draws}
        plan.checks.append(check("deterministic", not plan.random, float(varying.float().mean()), **facts))
        if not plan.random:
            # The company changes and the batch's size does not, so not even half precision rounds another way.
            other = torch.cat([few[: PROBED // 2], few[PROBED // 2 :].flip(2) / 2])
            changed = float(probes.differ(first[: PROBED // 2], self.real.scores(other)[: PROBED // 2]).float().mean())
            plan.checks.append(check("batch-independent", changed <= 0.5, changed))

    def _check_scores(self) -> None:
        scores, checks = self.scores[~self.scores.isnan().any(1)], self.plan.checks
        if not len(scores):
            return
        one_hot, probabilities = bool(((scores == 0) | (scores == 1)).all()), probes.are_probabilities(scores)
        varied = scores
        if probes.are_coarse(scores) and not one_hot:  # a few images, or equal ones, have few values in any model
            noisy = Linf(0.05).sample(self.images[torch.arange(CONTESTED) % len(self.images)], self.generator)
            varied = torch.cat([scores, self.real.scores(noisy)])
        self.plan.decisions_only = probes.are_coarse(varied)
        so_sure = ", and all are 0 or 1, so they show decisions alone" if one_hot else ""
        checks.append(check("logits", not probabilities, float(scores.sum(1).median()), one_hot=so_sure))
        if not probabilities:
            margin = float(losses.margin_loss(scores, scores.argmax(1)).neg().median())
            checks.append(check("graded-scores", not self.plan.decisions_only, len(varied.unique())))
            checks.append(check("unsaturated", margin <= SATURATED, min(margin, 1e38)))

    def _check_gradient(self, own: GradientProbe) -> None:
        checks, exists = self.plan.checks, own.gradient is not None
        reason = "" if own.failure == str(NoGradientError()) else f" ({own.failure})"
        checks.append(check("gradient-exists", exists, exists, reason=reason))
        if exists:
            checks.append(check("gradient-finite", not own.not_finite, own.not_finite))
        if exists and not own.not_finite:
            checks.append(check("gradient-nonzero", own.zero <= 0.5, own.zero))
            # Half precision and unseeded draws drown such small differences. The fidelity check takes larger ones.
            if own.zero <= 0.5 and self.repeatable and not self.half_precision:
                error = probes.finite_difference_error(self.real, own, *self.points)
                checks.append(check("finite-differences", error <= MISMATCH, error))

    def _surrogate(self, name: str, source: Source, model: surrogates.Function, *, exact: bool = False) -> Surrogate:
        view = self.real.showing(model, exact=exact)
        return Surrogate(name, source, view, GradientProbe.of(view, *self.points))

    def _own(self, probe: GradientProbe) -> Surrogate:
        """The model with its own gradient. TorchScript is replayed, if that leaves the gradient as it is."""
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            visible = self._surrogate(OWN, Source.OWN, partial(replayed, self.model), exact=True)
            if visible.probe.cosine(probe) >= ALIKE - self.real.rounding:
                return visible
        return Surrogate(OWN, Source.OWN, self.fast, probe)

    def _first_candidates(self, own_probe: GradientProbe) -> list[Surrogate]:
        """The views that every model is searched for, the most repaired first."""
        traced = Traced(self.model, mend=own_probe.not_finite > 0)
        # Its first pass fits the tracer's stand-ins, which need some change in every direction.
        GradientProbe.of(self.real.showing(traced), Linf(0.08).sample(self.points[0], self.generator), *self.points[1:])
        own = self._own(own_probe)
        recovered = self._surrogate("the traced model", Source.TRACED, traced, exact=True)
        cosine, custom = own_probe.cosine(recovered.probe), surrogates.custom_backward_passes(self.real, self.points[0])
        # Without fixed draws any two gradients differ, so then there must be a cause as well.
        explained = self.repeatable or bool(traced.causes or custom) or own_probe.zero > 0.5
        differs = cosine < ALIKE - self.real.rounding and explained
        better = differs and recovered.probe.zero <= 0.5
        self.plan.checks.append(check("traced-gradient", not better, cosine))
        if differs:
            custom_causes = [f"a custom backward pass ({name})" for name in custom]
            self.plan.causes = (better and custom_causes) or list(traced.causes)
        found = [self._surrogate(f"the view {n}", Source.OFFERED, view) for n, view in surrogates.offered(self.model)]
        earlier = surrogates.earlier_scores(traced, self.real, self.points[0])
        found += [self._surrogate(name, Source.EARLIER, view) for name, view in earlier]
        if "logits" in self._failed():
            logarithm = partial(surrogates.logarithm, traced if better else self.fast.model)
            found.append(self._surrogate("the logarithm of the scores", Source.DERIVED, logarithm))
        # Activations inside a custom autograd function can be softened only when they are traced.
        return [*found, recovered, own] if differs or custom else [*found, own]

    def _further_candidates(self) -> list[Surrogate]:
        """The views that only a model under suspicion is searched for."""
        parts = surrogates.parts(self.model, self.real, self.images)
        found = [self._surrogate(name, Source.DERIVED, part) for name, part in parts]
        if {"finite-differences", "traced-gradient"} & self._failed() and "gradient-exists" not in self._failed():
            jittered = partial(surrogates.jittered, self.model, self.threat)
            found.append(self._surrogate("the mean gradient nearby", Source.DERIVED, jittered, exact=True))
        return found

    def _add(self, found: list[Surrogate]) -> None:
        """Make candidates of those that have a gradient, unless an earlier candidate has the same one."""
        for each in found:
            probe = each.probe
            fits = probe.scores is not None and probe.scores.shape[1] == self.scores.shape[1]
            # A gradient of zero is still worth having: soft activations may find a slope behind it.
            flat = each.source is Source.OWN and not self.plan.causes and not self.plan.decisions_only
            usable = fits and (probe.zero < 1 or flat)
            new = all(each.name != other.name and probe.cosine(other.probe) < ALIKE for other in self.candidates)
            if each.source is Source.OFFERED:
                reason = probe.failure or "it has no gradient"
                self.plan.checks.append(check("usable-view", usable, usable, each.name, reason=reason))
            if usable and (new or each.source is Source.OFFERED):
                self.candidates[each] = self._prepared(each)

    def _prepared(self, surrogate: Surrogate) -> View:
        """The view as attacks use it: averaged over draws if its gradient varies, and with soft activations."""
        view = surrogate.view
        if self.plan.random:
            view = replace(view, exact=False)
            if surrogate.probe.cosine(GradientProbe.of(view, *self.points, seed=1)) <= STEADY:
                mean = partial(averaged, view.model, self.effort.draws, stacked=view.stacks_draws)
                view = view.showing(mean, batch_size=max(1, view.batch_size // self.effort.draws))
        return softened(view, self.images, self.generator)

    def _trial(self, view: View, index: Tensor, threat: Threat, settings: Settings) -> Judge:
        """Attack the images `index` through `view`, toward their likeliest wrong classes."""
        draws = 2 * self.effort.draws if self.plan.random else 1
        judge = Judge(self.real, self.images[index], self.classes[index], threat, draws=draws)
        scores = view.scores(judge.images)
        targets = losses.others(scores, judge.classes).argmax(1)
        attack_targets(Job(judge, view, self.generator), judge.everyone, targets, settings, scores.argmax(1))
        return judge

    def _ranked(self) -> list[Surrogate]:
        """The candidates, by how well they do in a short attack on the real model."""
        everyone = torch.arange(len(self.images), device=self.images.device)
        for each, view in self.candidates.items() if len(self.candidates) > 1 else ():
            if each not in self.trials:
                judge = self._trial(view, everyone, self.threat, TRIAL)
                self.trials[each] = -round(float(judge.fooled.sum())), float(judge.cost.nan_to_num(0, 0, 0).mean())
        return sorted(self.candidates, key=lambda each: self.trials.get(each, (0, 0)))

    def _paths(self) -> Paths:
        """Attack with ever larger radii until every probed image is misclassified, as a working attack must manage."""
        origin, views = self.images[:PROBED], [self.candidates[each] for each in self._ranked()]
        end, left = origin.clone(), torch.ones(PROBED, dtype=torch.bool, device=origin.device)
        attempts = [(views[0], self.threat.scaled(3), TRIAL)] if self.threat.eps else []
        unbounded = Settings(12, 0.3, width=1), Settings(40, 0.5, width=2, start="random")
        for view, threat, settings in attempts + [(view, Linf(1), each) for view in views[:3] for each in unbounded]:
            if len(index := where(left)):
                judge = self._trial(view, index, threat, settings)
                end[index], left[index] = judge.examples, judge.fooled <= 0.5
        self.plan.checks.append(check("unbounded-attack", not left.any(), float(left.float().mean())))
        self.plan.black_box = bool(left.any())
        delay = torch.rand(origin.shape, generator=self.generator, device=origin.device, dtype=origin.dtype)
        return Paths(origin, end, delay, self.classes[:PROBED])
