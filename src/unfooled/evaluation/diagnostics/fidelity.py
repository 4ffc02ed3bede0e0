"""How well a surrogate's gradient predicts the real model, by directional derivatives.

Along a random direction, the change in the real margin is measured and the surrogate's gradient predicts it. Over many
directions, the correlation of the two is the cosine between the surrogate's gradient and the real model's. Each
direction is tried at several nearby points. Only what those repeats have in common counts, so rounding, compression
noise and a random model's draws widen the estimate's error without lowering it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unfooled.attacks.base import LARGE_IMAGE
from unfooled.evaluation.diagnostics.paths import Paths
from unfooled.evaluation.diagnostics.probes import as_logits, seeded_scores, targets_for
from unfooled.gradients import losses
from unfooled.runtime.seeding import seeded
from unfooled.runtime.view import View
from unfooled.threats.geometry import uniform_noise

FAITHFUL = 0.95  # to first order, an attack along such a gradient gains as much as the best one with 95% of the radius
EXACT = 0.99  # what a gradient needs that should be the very derivative of continuous scores
DOUBT = 0.05  # the estimate less two standard errors may fall short by this much
MOST_ROUNDS, MOST_IF_PRESUMED = 16, 5  # large images get half of the first
HOPELESS = 2 * DOUBT  # twice the standard error with which even a cosine of 1 would be confirmed
LEAST_RESPONSE = 0.9  # the share of the directions along which the real scores must change at all


@dataclass(frozen=True)
class Cosine:
    """An estimate with its standard error. `response` is the share of the directions that changed the real scores."""

    value: float
    error: float
    response: float
    needed: float = FAITHFUL

    @property
    def confirmed(self) -> bool:
        precise = self.value - 2 * self.error >= self.needed - DOUBT
        return self.value >= self.needed and precise and self.response >= LEAST_RESPONSE

    @property
    def refuted(self) -> bool:
        return self.value + 3 * self.error < self.needed


def gradient_cosine(
    real: View,
    view: View,
    paths: Paths,
    step: float,
    repeats: int,
    generator: torch.Generator,
    *,
    presumed: bool = False,
    needed: float = FAITHFUL,
) -> Cosine:
    """Compare `view`'s gradient with `real`'s changes over `step` in every pixel, at points along `paths`.

    A round tries two directions on each path, `repeats` times each. Rounds are added until the cosine is confirmed or
    refuted, or until the rounds that are left could not confirm it. A gradient that is `presumed` right need only reach
    the `needed` cosine once, and gets more than two rounds only while its estimate is precise enough to refute it.
    """
    rounds, most = [], MOST_ROUNDS // (2 if paths.origin[0].numel() > LARGE_IMAGE else 1)
    for number in range(MOST_IF_PRESUMED if presumed else most):
        seeds = range(repeats * number, repeats * (number + 1))
        points = 2 if presumed or number < 2 else 8  # if two rounds have not decided, the surrogate may be steep
        rounds.append(_changes(real, view, paths, step, seeds, points, generator))
        cosine = replace(_estimate(torch.cat(rounds, 2)), needed=needed)
        enough = cosine.value >= needed or (number and cosine.error > DOUBT) if presumed else cosine.confirmed
        hopeless = number >= 3 and cosine.error * ((number + 1) / most) ** 0.5 > HOPELESS  # what all rounds would leave
        if enough or hopeless or (number and cosine.refuted) or cosine.response < LEAST_RESPONSE / 2:
            break
    return cosine


def _margin(scores: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    return losses.targeted_loss(as_logits(scores), classes, targets)


def _changes(
    real: View, view: View, paths: Paths, step: float, seeds: range, points: int, generator: torch.Generator
) -> Tensor:
    """Measured and predicted changes of the margin, by repeat, direction and path."""
    count = len(paths.origin)
    x = torch.cat([paths.at(uniform_noise(paths.origin[:, 0, 0, 0], generator).abs()) for _ in range(2)])
    classes, direction = paths.classes.repeat(2), step * uniform_noise(x, generator).sign()
    targets = targets_for(real.scores(x), classes, paths.abstain)
    repeats = []
    for seed in seeds:
        centre = x + step * uniform_noise(x, generator)
        behind, ahead = (centre - direction).clamp_(0, 1), (centre + direction).clamp_(0, 1)
        margins = [_margin(seeded_scores(real, end, seed), classes, targets) for end in (ahead, behind)]
        # Gradients at random points between the two predict the change without bias, however the model bends.
        share, gradient = uniform_noise(x[:, :1, :1, :1], generator).abs(), torch.zeros_like(x)
        for between in (torch.lerp(behind, ahead, (share + n) / points) for n in range(points)):
            with seeded(seed, x.device):
                gradient += view.gradient(between, _margin, classes, targets)[1] / points
        predicted = (gradient.nan_to_num(0, 0, 0) * (ahead - behind)).flatten(1).sum(1)
        repeats.append(torch.stack([margins[0] - margins[1], predicted]).nan_to_num(0, 0, 0))
    return torch.stack(repeats, 1).view(2, len(seeds), 2, count).cpu().double()


def _estimate(changes: Tensor) -> Cosine:
    """The standard error comes from resampling the directions."""
    response = float((changes[0] != 0).any(0).double().mean())
    size = changes[0].square().mean((0, 1)).sqrt()  # by path, so that a few steep ones don't decide for all
    measured, predicted = (changes / size.clamp_min(0.1 * size.mean() + 1e-100)).flatten(2)

    def shared(a: Tensor, b: Tensor) -> Tensor:
        return a.sum(0) * b.sum(0) - (a * b).sum(0)  # products of different repeats, whose noise is independent

    terms = torch.stack([shared(measured, predicted), shared(measured, measured), shared(predicted, predicted)])
    count = terms.shape[1]
    resampled = torch.randint(count, (200, count), generator=torch.Generator().manual_seed(0))
    resampled[0] = torch.arange(count)
    both, real, surrogate = terms[:, resampled].sum(2)
    cosines = torch.where((real > 0) & (surrogate > 0), both / (real * surrogate).sqrt(), 0).clamp(-1, 1.2)
    return Cosine(min(float(cosines[0]), 1), float(cosines.std()), response)
