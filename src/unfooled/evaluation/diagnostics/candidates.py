"""Gathering the views through which a model could be attacked, and ranking them in a short attack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.attacks.targeted import TargetedPGD, attack_targets
from unfooled.evaluation.diagnostics import surrogates
from unfooled.evaluation.diagnostics.checks import Reason, check
from unfooled.evaluation.diagnostics.plan import Source, Surrogate
from unfooled.evaluation.diagnostics.probes import GradientProbe, Points, as_logits, same_margins
from unfooled.evaluation.diagnostics.views import ViewBuilder
from unfooled.evaluation.records import Check
from unfooled.gradients import losses
from unfooled.gradients.tracing import Traced
from unfooled.runtime.model_info import HALF_ROUNDING
from unfooled.runtime.view import View
from unfooled.threats import Threat

STEADY = 0.9  # the cosine between two draws' gradients above which one draw is enough
ALIKE = 0.99  # the cosine above which two gradients count as one
FAR_FROM_UNDERFLOW = 1e-10  # for the least of the probed probabilities; float32 ends near 1e-38
ALWAYS_USED = Source.OFFERED, Source.CHEAP, Source.GIVEN
TRIAL = TargetedPGD(8, 1.5, width=1)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A surrogate with its plain view, and that view's gradient at the probe points."""

    surrogate: Surrogate
    view: View
    probe: GradientProbe


class Candidates:
    """`views` has each usable candidate's view as attacks use it. `checks` and `causes` gather what the search finds.

    `classes` are the answers to the builder's images.
    """

    def __init__(self, builder: ViewBuilder, classes: Tensor, points: Points, generator: torch.Generator) -> None:
        self.builder, self.real, self.model = builder, builder.real, builder.model
        self.classes, self.points, self.generator = classes, points, generator
        self.views: dict[Candidate, View] = {}
        self.checks, self.causes = list[Check](), list[str]()
        self._trials: dict[Candidate, tuple[int, float]] = {}  # lower is stronger

    def _probed(self, surrogate: Surrogate) -> Candidate:
        view = self.builder.plain(surrogate)
        probe = GradientProbe.of(view, self.points)
        varies = view.info.random and probe.cosine(GradientProbe.of(view, self.points, seed=1)) <= STEADY
        return Candidate(surrogate.model_copy(update={"averaged": varies}), view, probe)

    def own(self, probe: GradientProbe) -> Candidate:
        """The model with its own gradient, `probe`. TorchScript is replayed, if that leaves the gradient as it is."""
        own = partial(Surrogate, name="the model itself", source=Source.OWN)
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            visible = self._probed(own(traced=True))
            if visible.probe.cosine(probe) >= ALIKE - self.real.info.rounding:
                return visible
        return self._probed(own()) if self.real.info.random else Candidate(own(), self.builder.plain(own()), probe)

    def given(self) -> list[Candidate]:
        """The caller's second model, if there is one."""
        second = Surrogate(name="the second model", source=Source.GIVEN)
        return [self._probed(second)] if self.builder.subject.via else []

    def cheap(self) -> list[Candidate]:
        """The views that spare a costly model's calls."""
        return list(map(self._probed, surrogates.cheap(self.model)))

    def first(self, probe: GradientProbe, *, repeatable: bool, probabilities: bool) -> list[Candidate]:
        """The views that every model is searched for, the most repaired first. `probe` is the model's own gradient."""
        mend, x = probe.not_finite > 0, self.points[0]
        recovered = self._probed(Surrogate(name="the traced model", source=Source.TRACED, traced=True, mend=mend))
        traced = cast(Traced, recovered.view.model)
        cosine, custom = probe.cosine(recovered.probe), surrogates.custom_backward_passes(self.real, x)
        # Without fixed draws any two gradients differ, so then there must be a cause as well.
        explained = repeatable or bool(traced.causes or custom) or probe.zero > 0.5
        differs = cosine < ALIKE - self.real.info.rounding and explained
        better = differs and recovered.probe.zero <= 0.5
        self.checks.append(check("traced-gradient", not better, cosine))
        if differs:
            self.causes = [f"a custom backward pass ({name})" for name in custom if better] or list(traced.causes)
        found = [*surrogates.offered(self.model), *surrogates.cheap(self.model)]
        if probe.zero == 1 and self.real.info.rounding >= HALF_ROUNDING:
            found.append(Surrogate(name="its float twin", source=Source.FLOAT_TWIN))
        inner = list(surrogates.earlier_scores(traced, self.real, x))
        if probabilities:
            # Far from underflow, the logarithm is as good as the logits, and spares attacks the cost of tracing.
            safe = probe.scores is not None and bool(probe.scores.min() > FAR_FROM_UNDERFLOW)
            logarithm = Surrogate(name="the logarithm of the scores", source=Source.LOGARITHM, traced=better, mend=mend)
            inner.insert(0 if safe and self.real.info.rounding < HALF_ROUNDING else len(inner), logarithm)
        found += inner
        # Activations inside a custom autograd function can be softened only when they are traced.
        return [*self.given(), *map(self._probed, found), *([recovered] if differs or custom else []), self.own(probe)]

    def further(self, *, nearby: bool, shares: bool) -> list[Candidate]:
        """The views that only a model under suspicion is searched for, among them the mean gradient `nearby`.

        `shares` says that its scores are probabilities or votes.
        """
        softened = Surrogate(name="the model with soft choices", source=Source.SOFTENED, logarithm=shares)
        found = list(surrogates.parts(self.model, self.real, self.builder.images))
        found += [softened] if self.builder.soft_choices(softened).count else []
        found += [Surrogate(name="the mean gradient nearby", source=Source.NEARBY)] * nearby
        return list(map(self._probed, found))

    def add(self, found: Sequence[Candidate], classes: int) -> None:
        """Keep those that have scores for as many `classes`, and that are not like an earlier one."""
        for each in found:
            probe, source, name = each.probe, each.surrogate.source, each.surrogate.name
            fits = probe.scores is not None and probe.scores.shape[1] == classes
            # A gradient of zero is still worth having: soft activations may find a slope behind it.
            flat = source is Source.OWN and not self.causes and self.real.info.gives != "decisions"
            usable = fits and (probe.zero < 1 or flat)
            if any(name == other.surrogate.name for other in self.views):
                continue
            new = not any(self._alike(probe, other.probe) for other in self.views)
            if source in ALWAYS_USED:
                reason = Reason.ERROR if probe.error else Reason.NO_GRADIENT
                self.checks.append(check("usable-view", usable, usable, name, reason=reason, error=probe.error))
            if usable and (new or source in ALWAYS_USED):
                self.views[each] = self.builder.for_attacks(each.surrogate, each.view)

    def _alike(self, first: GradientProbe, second: GradientProbe) -> bool:
        """The same gradient is not enough: with another bias for each class, attacks would aim at the wrong classes."""
        if first.scores is None or second.scores is None or first.cosine(second) < ALIKE:
            return False
        return same_margins(as_logits(first.scores), as_logits(second.scores), self.real.info.rounding)

    def attack(self, candidate: Candidate, index: Tensor, threat: Threat, settings: TargetedPGD) -> Judge:
        """Attack the images `index` through a candidate, toward their likeliest wrong classes."""
        view, draws = self.views[candidate], 2 * self.builder.draws if self.real.info.random else 1
        judge = Judge(self.real, self.builder.images[index], self.classes[index], threat, draws=draws)
        scores = view.scores(judge.images)
        targets = losses.others(scores, judge.classes).argmax(1)
        attack_targets(Job(judge, view, self.generator), judge.indices, targets, settings, scores.argmax(1))
        return judge

    def ranked(self) -> list[Candidate]:
        """The candidates, by how well they do in a short attack on the real model."""
        index = torch.arange(len(self.classes), device=self.classes.device)
        for each in self.views if len(self.views) > 1 else ():
            if each not in self._trials:
                judge = self.attack(each, index, self.builder.threat, TRIAL)
                self._trials[each] = -round(float(judge.fooled.sum())), float(judge.cost.nan_to_num(0, 0, 0).mean())
        return sorted(self.views, key=lambda each: self._trials.get(each, (0, 0)))
