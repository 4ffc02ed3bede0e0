"""Deciding whether a surrogate is faithful: whether attacking it is as good as attacking the real model.

There are two ways to pass. Its gradient predicts the real scores, and those make no hard decision. Or it decides
exactly as the real model does, and the same holds for its own scores, as with logits behind a one-hot answer.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from unfooled.evaluation.diagnostics.checks import check
from unfooled.evaluation.diagnostics.fidelity import FAITHFUL, LEAST_RESPONSE, Cosine, gradient_cosine
from unfooled.evaluation.diagnostics.paths import Jumps, Paths, boundary_agreement, find_jumps
from unfooled.evaluation.diagnostics.probes import SMALL_STEP, are_probabilities, differ, seeded_scores
from unfooled.evaluation.diagnostics.surrogates import Source, Surrogate
from unfooled.evaluation.report import Check
from unfooled.runtime.view import HALF_ROUNDING, View
from unfooled.threats import Threat

SMALLEST_WIDE_STEP, LARGEST_STEP = 0.01, 0.25  # per pixel
MOST_TESTED = 2


class Vetting:
    """Tests along `paths`. A model is `repeatable` if seeding the global generators fixes its draws."""

    def __init__(self, real: View, paths: Paths, threat: Threat, generator: torch.Generator, repeatable: bool) -> None:
        self.real, self.paths, self.generator, self.repeatable = real, paths, generator, repeatable
        ones = torch.ones_like(paths.origin[:1])
        self.wide_step = max(threat.eps / float(threat.measure(ones)), SMALLEST_WIDE_STEP)
        self.jumps = self._jumps(real)
        self._agreements: dict[str, float] = {}

    def _jumps(self, view: View) -> Jumps | None:
        return find_jumps(view, self.paths) if self.repeatable else None

    def _agreement(self, surrogate: Surrogate) -> float:
        if surrogate.name not in self._agreements:
            self._agreements[surrogate.name] = boundary_agreement(self.real, surrogate.view, self.paths)
        return self._agreements[surrogate.name]

    def _same_scores(self, surrogate: Surrogate) -> bool:
        return not differ(*(seeded_scores(view, self.paths.end) for view in (self.real, surrogate.view))).any()

    def check_jumps(self) -> list[Check]:
        if self.jumps is None:
            return []
        return [check("no-hard-decision", not self.jumps.hard_decision, self.jumps.isolated)]

    def check_unaltered(self, earlier: Sequence[Surrogate]) -> Check:
        """A logarithm of probabilities, as many ensembles end with, is no disguise."""
        agreement = max((self._agreement(each) for each in earlier if not _shares(each.probe.scores)), default=0)
        return check("unaltered-scores", agreement < 1, agreement)

    def first_faithful(self, ranked: Sequence[Surrogate], checks: list[Check], *, suspect: bool) -> Surrogate | None:
        """Test the surrogates until one passes, and add the outcomes to `checks`.

        The own gradient of a model that is not `suspect` comes first, and passes unless it is refuted. Then come the
        strongest surrogates, and those of the rest that decide as the model does.
        """
        exact = (each for each in ranked[MOST_TESTED:] if self._agreement(each) == 1)
        presumed = [each for each in ranked if each.source is Source.OWN and not suspect]
        for each in chain(presumed, (each for each in chain(ranked[:MOST_TESTED], exact) if each not in presumed)):
            checks += self._test(each, presumed=each in presumed)
            if checks[-1].passed:
                return each
        return None

    def _test(self, surrogate: Surrogate, *, presumed: bool) -> list[Check]:
        checks, reference, jumps, scores = [], self.real, self.jumps, "the model's scores"
        if surrogate.source in (Source.EARLIER, Source.OFFERED, Source.DERIVED) and self.repeatable:
            agreement = self._agreement(surrogate)
            agreement_helps = agreement == 1 and not self._same_scores(surrogate)
            if agreement_helps or (jumps and jumps.hard_decision):
                checks.append(check("same-boundary", agreement == 1, agreement, surrogate.name))
            if agreement_helps:
                reference, jumps, scores = surrogate.view, self._jumps(surrogate.view), "its own scores"
        if jumps and jumps.hard_decision:
            shortfall = "they jump where no gradient can follow"
            return [*checks, check("fidelity", False, 0, surrogate.name, scores=scores, shortfall=shortfall)]
        continuous = bool(jumps and jumps.continuous)
        presumed &= continuous or (self.repeatable and self.real.rounding >= HALF_ROUNDING)
        steps = [SMALL_STEP] if continuous else []
        for step in [*steps, *dict.fromkeys(min(self.wide_step * n, LARGEST_STEP) for n in (1, 4))]:
            repeats = 2 if step == SMALL_STEP else 8  # only steps and random draws make noise to average out
            cosine = gradient_cosine(
                reference, surrogate.view, self.paths, step, repeats, self.generator, presumed=presumed
            )
            passed = cosine.confirmed or (presumed and not cosine.refuted)
            if passed:
                break
        facts = {"scores": scores, "error": cosine.error, "shortfall": _shortfall(cosine)}
        return [*checks, check("fidelity", passed, cosine.value, surrogate.name, **facts)]


def _shares(scores: Tensor | None) -> bool:
    """Whether the scores are probabilities, or a sum of several sets of them."""
    return scores is not None and are_probabilities(scores / scores[0].sum())


def _shortfall(cosine: Cosine) -> str:
    if cosine.response < LEAST_RESPONSE:
        return f"they are too coarse to test, since they changed along only {cosine.response:.0%} of the directions"
    if cosine.value >= FAITHFUL:
        return f"the cosine, {cosine.value:.2f} ± {cosine.error:.2f}, is too uncertain"
    return f"the cosine is {cosine.value:.2f} ± {cosine.error:.2f}, where {FAITHFUL} is needed"
