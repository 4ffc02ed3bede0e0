"""The checks of a model as it is: whether it is random, what its scores are, and whether its gradient is true."""

import torch
from torch import Tensor

from unfooled.evaluation.diagnostics import probes
from unfooled.evaluation.diagnostics.checks import Reason, check
from unfooled.evaluation.diagnostics.probes import GradientProbe, Points
from unfooled.evaluation.records import Check
from unfooled.gradients import losses
from unfooled.runtime.model_info import HALF_ROUNDING, ModelInfo
from unfooled.runtime.seeding import random_states
from unfooled.runtime.view import View
from unfooled.threats import Linf

MISMATCH = 0.3  # true gradients of small ReLU networks stay under 0.1
UNRELATED = 0.55  # an error of this size is not put down to the network's bending
SATURATED = 50  # at such a margin, cross-entropy's gradient has underflowed long before
VARIED = 64  # images whose scores must take few values, for the scores to count as decisions


def check_randomness(real: View, images: Tensor, known: bool) -> tuple[list[Check], ModelInfo]:
    """The checks, and the model's description with their outcome. It may be `known` to be random on other images."""
    first, state, half = real.scores(images), random_states(images.device), len(images) // 2
    varying = probes.differ(first, real.scores(images))
    drew = state != random_states(images.device)  # its draws may change the scores only near the boundary
    random = bool(varying.any()) or drew or known
    evidence = Reason.RUNS_DIFFER if varying.any() else Reason.DRAWS_NUMBERS if drew else Reason.EXAMPLES_DIFFER
    facts = {"varying": int(varying.sum()), "count": len(images)}
    checks = [check("deterministic", not random, float(varying.float().mean()), evidence=evidence, **facts)]
    if random:  # only a GPU has room to gain from running several draws at once
        independent = images.is_cuda and probes.has_independent_draws(real, images[0])
        return checks, real.info.updated(random=True, independent_draws=independent)
    # The other images change and the batch's size does not, so not even half precision rounds another way.
    # Dynamic quantisation does, since it takes its ranges from the batch.
    other = real.scores(torch.cat([images[:half], images[half:].flip(2) / 2]))
    changed = float(probes.differ(first[:half], other[:half], rounding=2 * real.info.rounding).float().mean())
    checks.append(check("batch-independent", changed <= 0.5, changed))
    return checks, real.info.updated(batch_independent=not changed)


def check_scores(real: View, images: Tensor, scores: Tensor, generator: torch.Generator) -> tuple[list[Check], bool]:
    """The checks of the `scores` of `images`, and whether they show nothing but decisions."""
    varied = scores = scores[~scores.isnan().any(1)]
    if not len(scores):
        return [], False
    one_hot, probabilities = bool(((scores == 0) | (scores == 1)).all()), probes.are_probabilities(scores)
    if probes.are_coarse(scores) and not one_hot:  # a few images, or equal ones, have few values in any model
        noisy = Linf(0.05).sample(images[torch.arange(VARIED) % len(images)], generator)
        varied = torch.cat([scores, real.scores(noisy)])
    coarse, total = probes.are_coarse(varied), float(scores.sum(1).median())
    checks = [check("logits", not probabilities, total, one_hot=Reason.ONE_HOT if one_hot else Reason.NONE)]
    if not probabilities:
        margin = float(losses.margin_loss(scores, scores.argmax(1)).neg().median())
        checks.append(check("graded-scores", not coarse, len(varied.unique())))
        checks.append(check("unsaturated", margin <= SATURATED, min(margin, 1e38)))
    return checks, coarse


def check_gradient(real: View, own: GradientProbe, points: Points, repeatable: bool) -> list[Check]:
    """The checks of the model's `own` gradient at `points`. It is `repeatable` if a seed fixes its draws."""
    exists, reason = own.gradient is not None, Reason.AFTER_ERROR if own.error else Reason.NONE
    checks = [check("gradient-exists", exists, exists, reason=reason, error=own.error)]
    if exists:
        checks.append(check("gradient-finite", not own.not_finite, own.not_finite))
    if exists and not own.not_finite:
        checks.append(check("gradient-nonzero", own.zero <= 0.5, own.zero))
        # Half precision and unseeded draws drown such small differences. The fidelity check takes larger ones.
        if own.zero <= 0.5 and repeatable and real.info.rounding < HALF_ROUNDING:
            error = probes.finite_difference_error(real, own, points, probes.SMALL_STEP)
            if MISMATCH < error < UNRELATED:  # a true gradient's error falls with the step
                closer = probes.finite_difference_error(real, own, points, probes.TINY_STEP)
                error = closer if closer < 0.7 * MISMATCH else error
            checks.append(check("finite-differences", error <= MISMATCH, error))
    return checks
