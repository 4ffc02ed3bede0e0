"""The judge: the only code that may call an image broken."""

import math

import torch
from torch import Tensor

from unfooled.gradients import losses
from unfooled.runtime.view import View
from unfooled.threats import Threat


class Judge:
    """Projects proposals into the threat, runs the real model on them, and keeps the worst case of each image.

    `classes` are the labels to leave or, if `targeted`, the classes to reach. Among an image's breaks the judge
    keeps the strongest or, if `smallest`, the nearest. With several `draws` of a random model, an image is broken
    when all of them go wrong, and the share that do decides between proposals.
    """

    def __init__(
        self,
        real: View,
        images: Tensor,
        classes: Tensor,
        threat: Threat,
        *,
        targeted: bool = False,
        smallest: bool = False,
        draws: int = 1,
    ) -> None:
        self.real, self.images, self.classes, self.threat = real, images, classes, threat
        self.targeted, self.smallest, self.draws = targeted, smallest, draws
        self.everyone = torch.arange(len(images), device=images.device)
        self.examples = images.clone()
        self.predictions = classes.clone()
        self.fooled = images.new_full((len(images),), -1)  # share of draws; -1 until a proposal has been judged
        self.cost = torch.full_like(self.fooled, math.inf)  # the example's gap or, for a nearest break, its distance

    @property
    def broken(self) -> Tensor:
        return self.fooled == 1

    def gap(self, scores: Tensor, classes: Tensor) -> Tensor:
        """How far the scores are from the attacker's goal; below 0 it is met. NaN is never a right answer."""
        margin = losses.margin_loss(scores, classes)
        if self.targeted:
            return margin.nan_to_num(math.inf)
        return margin.neg_().nan_to_num(-math.inf)

    def verdict(self, x: Tensor, classes: Tensor, draws: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The share of fresh draws that are fooled, their mean gap, and the commonest answer (-1 for NaN)."""
        if draws > 1:
            most = max(1, self.real.fitting_size // max(1, len(x))) if self.real.stacks_draws else 1
            stacks = (min(most, draws - done) for done in range(0, draws, most))
            runs = (self.verdict(x.repeat(count, 1, 1, 1), classes.repeat(count)) for count in stacks)
            share, gap, answer = (torch.cat(column).view(draws, len(x)) for column in zip(*runs, strict=True))
            return share.mean(0), gap.to(x.dtype).mean(0), answer.cpu().mode(0).values.to(x.device)
        scores = self.real.scores(x)
        top, answer = scores.max(1)
        answer.masked_fill_(top.isnan(), -1)
        fooled = answer == classes if self.targeted else answer != classes
        return fooled.to(x.dtype), self.gap(scores, classes).to(x.dtype), answer

    def _screened(self, x: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The verdict on all the draws, or on just two where both fail by far more than draws differ."""
        if self.draws <= 2:
            return self.verdict(x, classes, self.draws)
        (fooled, gap, answer), (_, other, _) = self.verdict(x, classes), self.verdict(x, classes)
        spread = (gap - other).abs()
        close = ~(torch.minimum(gap, other) > 4 * torch.maximum(spread, spread.nanmedian()))
        gap = (gap + other) / 2
        if close.any():
            fooled[close], gap[close], answer[close] = self.verdict(x[close], classes[close], self.draws)
        return fooled, gap, answer

    def offer(self, index: Tensor, proposals: Tensor) -> Tensor:
        """Judge one proposal for each image of `index`, which has no repeats. Return which proposals broke theirs."""
        if not len(index):
            return index.bool()
        origin = self.images if index is self.everyone else self.images.index_select(0, index)
        x = proposals.clamp(0, 1) if self.threat.radius is None else self.threat.project(proposals, origin)
        if not x.sum().isfinite():  # NaN is no image, so such a proposal counts as no change
            x = torch.where(x.isfinite().flatten(1).all(1).view(-1, 1, 1, 1), x, origin)
        fooled, cost, answer = self._screened(x, self.classes[index])
        broke, before = fooled == 1, self.fooled[index]
        if self.smallest:
            cost = torch.where(broke, self.threat.measure(x - origin), cost)
        better = (fooled > before) | ((fooled == before) & (cost < self.cost[index]))
        if self.threat.radius is None:  # a change that fails is of no use: the image stays as it was
            better &= broke | (self.threat.measure(x - origin) == 0)
        if not better.all():
            index, x, fooled, cost, answer = (each[better] for each in (index, x, fooled, cost, answer))
        self.examples.index_copy_(0, index, x)
        self.fooled[index], self.cost[index], self.predictions[index] = fooled, cost, answer
        return broke

    def offer_clean(self, index: Tensor) -> Tensor:
        return self.offer(index, self.images.index_select(0, index))

    def keep_clean_mistakes(self, index: Tensor) -> None:
        """An image of `index` that was wrong from the start stays broken, even where its example repaired it."""
        if len(index):
            self.offer_clean(index[self.verdict(self.images[index], self.classes[index])[0] == 1])

    def rescore(self, draws: int = 1) -> None:
        """Score the examples on fresh draws: the draws that chose them favour the attacker."""
        self.fooled, _, self.predictions = self.verdict(self.examples, self.classes, draws)
