"""Deciding whether a surrogate is faithful: whether attacking it is as good as attacking the real model.

There are two ways to pass. Its scores are near the real ones, its gradient predicts those, and they make no hard
decision. Or it decides exactly as the real model does, and the same holds for its own scores, as with logits
behind a one-hot answer.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from unfooled.evaluation.diagnostics.candidates import Candidate
from unfooled.evaluation.diagnostics.checks import Reason, check
from unfooled.evaluation.diagnostics.fidelity import EXACT, FAITHFUL, LEAST_RESPONSE, gradient_cosine
from unfooled.evaluation.diagnostics.paths import Jumps, Paths, boundary_agreement, find_jumps
from unfooled.evaluation.diagnostics.plan import Source
from unfooled.evaluation.diagnostics.probes import (
    SMALL_STEP,
    TINY_STEP,
    are_probabilities,
    as_logits,
    differ,
    same_margins,
    seeded_scores,
)
from unfooled.evaluation.records import Check
from unfooled.runtime.model_info import HALF_ROUNDING
from unfooled.runtime.view import View
from unfooled.threats import Threat
from unfooled.threats.base import radius_per_pixel

SMALLEST_WIDE_STEP, LARGEST_STEP = 0.01, 0.25  # per pixel
MOST_TESTED = 2
OFFSET = 0.1  # the most by which a surrogate's margins may differ from the real ones, as a share of their size


class Vetting:
    """Tests along `paths`. A model is `repeatable` if seeding the global generators fixes its draws."""

    def __init__(self, real: View, paths: Paths, threat: Threat, generator: torch.Generator, repeatable: bool) -> None:
        self.real, self.paths, self.generator, self.repeatable = real, paths, generator, repeatable
        self.wide_step = max(float(radius_per_pixel(threat, paths.origin)), SMALLEST_WIDE_STEP)
        self.jumps = self._jumps(real)
        self._agreements: dict[Candidate, float] = {}
        self.found_same_boundary = False  # some surrogate decides as the model does, from other scores
        self._misleading: list[bool] = []

    @property
    def all_mislead(self) -> bool:
        """Whether gradients were compared with the real scores, and none predicted them well."""
        return bool(self._misleading) and all(self._misleading)

    def _jumps(self, view: View) -> Jumps | None:
        return find_jumps(view, self.paths) if self.repeatable else None

    def _agreement(self, candidate: Candidate) -> float:
        if candidate not in self._agreements:
            self._agreements[candidate] = boundary_agreement(self.real, candidate.view, self.paths)
        return self._agreements[candidate]

    def _same_scores(self, candidate: Candidate) -> bool:
        return not differ(*(seeded_scores(view, self.paths.end) for view in (self.real, candidate.view))).any()

    def _similar_scores(self, candidate: Candidate) -> bool:
        points = torch.cat([self.paths.origin, self.paths.end])
        real, own = (as_logits(seeded_scores(view, points)).nan_to_num(0, 0, 0) for view in (self.real, candidate.view))
        return same_margins(real, own.to(real), OFFSET)

    def check_jumps(self) -> list[Check]:
        if self.jumps is None:
            return []
        return [check("no-hard-decision", not self.jumps.hard_decision, self.jumps.isolated)]

    def check_unaltered(self, earlier: Sequence[Candidate]) -> Check:
        """A logarithm of probabilities, as many ensembles end with, does not count as altering them."""
        agreement = max((self._agreement(each) for each in earlier if not _shares(each.probe.scores)), default=0)
        return check("unaltered-scores", agreement < 1, agreement)

    def first_faithful(self, ranked: Sequence[Candidate], checks: list[Check], *, suspect: bool) -> Candidate | None:
        """Test the surrogates until one passes, and add the outcomes to `checks`.

        The own gradient of a model that is not `suspect` comes first, and passes unless it is refuted. Then come the
        strongest surrogates, and those of the rest that decide as the model does.
        """
        exact = (each for each in ranked[MOST_TESTED:] if self._agreement(each) == 1)
        presumed = [each for each in ranked if each.surrogate.source is Source.OWN and not suspect]
        for each in chain(presumed, (each for each in chain(ranked[:MOST_TESTED], exact) if each not in presumed)):
            checks += self._test(each, presumed=each in presumed)
            if checks[-1].passed:
                return each
        return None

    def _test(self, candidate: Candidate, *, presumed: bool) -> list[Check]:
        checks, reference, jumps, scores, offset = [], self.real, self.jumps, Reason.REAL_SCORES, False
        if candidate.surrogate.source not in (Source.OWN, Source.TRACED) and self.repeatable:
            agreement = self._agreement(candidate)
            agreement_helps = agreement == 1 and not self._same_scores(candidate)
            if agreement_helps or (jumps and jumps.hard_decision):
                checks.append(check("same-boundary", agreement == 1, agreement, candidate.surrogate.name))
                self.found_same_boundary |= agreement == 1
            if agreement_helps:
                reference, jumps, scores = candidate.view, self._jumps(candidate.view), Reason.OWN_SCORES
            offset = agreement < 1 and not (self.real.info.random or self._similar_scores(candidate))
        if (hard := jumps and jumps.hard_decision) or offset:
            facts: dict[str, Any] = {"scores": scores, "shortfall": Reason.JUMPS if hard else Reason.OFFSET}
            return [*checks, check("fidelity", False, 0, candidate.surrogate.name, **facts)]
        continuous = bool(jumps and jumps.continuous)
        presumed &= continuous or (self.repeatable and self.real.info.rounding >= HALF_ROUNDING)
        exact = presumed and continuous and self.real.info.rounding < HALF_ROUNDING
        more = [TINY_STEP] if exact else dict.fromkeys(min(self.wide_step * n, LARGEST_STEP) for n in (1, 4))
        needed = EXACT if exact else FAITHFUL
        for step in [*[SMALL_STEP] * continuous, *more]:
            repeats = 2 if step <= SMALL_STEP else 8  # only steps and random draws make noise to average out
            cosine = gradient_cosine(
                reference, candidate.view, self.paths, step, repeats, self.generator, presumed=presumed, needed=needed
            )
            passed = cosine.confirmed or (presumed and not cosine.refuted)
            if passed:
                break
        self._misleading.append(cosine.value < needed)
        shortfall = Reason.UNCERTAIN if cosine.value >= needed else Reason.LOW_COSINE
        facts = {"scores": scores, "error": cosine.error, "response": cosine.response, "needed": needed}
        facts["shortfall"] = Reason.COARSE if cosine.response < LEAST_RESPONSE else shortfall
        return [*checks, check("fidelity", passed, cosine.value, candidate.surrogate.name, **facts)]


def _shares(scores: Tensor | None) -> bool:
    """Whether the scores are probabilities, or a sum of several sets of them."""
    return scores is not None and are_probabilities(scores / scores[0].sum())
