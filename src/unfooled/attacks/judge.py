"""The judge: the only code that may call an image broken."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfooled.attacks.goals import UNTARGETED, Goal
from unfooled.runtime.view import View
from unfooled.threats import Threat
from unfooled.threats.geometry import where, where_images


class Verdict(NamedTuple):
    """For each image: the share of draws that are fooled, their mean margin, and the commonest answer (-1 for NaN)."""

    fooled: Tensor
    margin: Tensor
    answer: Tensor


class Judge:
    """Projects proposals into the threat, runs the real model on them, and keeps the worst case of each image.

    Its verdicts can be read, but only `offer` and `rescore` change them.

    Args:
        real: The real model.
        images: The clean images.
        classes: The labels or, for a targeted goal, the classes to reach.
        threat: What a proposal may change.
        goal: What counts as fooling the model.
        smallest: Among an image's adversarial examples, keep the nearest and not the strongest.
        draws: How often a random model is run on a proposal. An image is broken when all draws are fooled, and the
            share that are decides between proposals. If the threat has no radius, fooling most of the draws is enough.
    """

    def __init__(
        self,
        real: View,
        images: Tensor,
        classes: Tensor,
        threat: Threat,
        *,
        goal: Goal = UNTARGETED,
        smallest: bool = False,
        draws: int = 1,
    ) -> None:
        self.real, self.images, self.classes, self.threat = real, images, classes, threat
        self.goal, self.smallest, self.draws, self.saw_all = goal, smallest, draws, False
        self.indices = torch.arange(len(images), device=images.device)
        self._examples, self._predictions = images.clone(), classes.clone()
        self._fooled = images.new_full((len(images),), -1)
        self._cost, self._margins = (torch.full_like(self._fooled, math.inf) for _ in range(2))
        self._on_host: np.ndarray | None = np.full(len(images), -1.0)

    @property
    def examples(self) -> Tensor:
        """The worst case so far of each image."""
        return self._examples

    @property
    def predictions(self) -> Tensor:
        """The model's answer to each example, or -1 where its scores are NaN."""
        return self._predictions

    @property
    def fooled(self) -> Tensor:
        """The share of the draws that each example fools, or -1 until a proposal has been judged."""
        return self._fooled

    @property
    def cost(self) -> Tensor:
        """Each example's margin or, for the nearest adversarial example, its distance."""
        return self._cost

    @property
    def margins(self) -> Tensor:
        """Each example's margin."""
        return self._margins

    @property
    def broken(self) -> Tensor:
        """Whether each image has an adversarial example."""
        return self._fooled == 1

    @property
    def radii(self) -> Tensor:
        """The size of each image's adversarial example, or infinity. A random model must be fooled on most draws."""
        sizes = self._cost if self.smallest and self.draws == 1 else self.threat.measure(self._examples - self.images)
        return sizes.masked_fill(self._fooled <= 0.5, math.inf)

    @property
    def survivors(self) -> Tensor:
        """The indices of the images that are not broken."""
        return torch.from_numpy(np.flatnonzero(self.fooled_on_host < 1)).to(self.images.device)

    @property
    def fooled_on_host(self) -> np.ndarray:
        """`fooled` as an array. It waits for the device only once after each change."""
        if self._on_host is None:
            self._on_host = self._fooled.double().cpu().numpy().copy()
        return self._on_host

    def within(self, threat: Threat, index: Tensor, *, smallest: bool | None = None) -> Judge:
        """Make a judge for some of the images in another threat, which has seen no proposal yet.

        Args:
            threat: The threat for those images.
            index: Which images.
            smallest: Keep the nearest adversarial example. By default it does so if this judge does.

        Returns:
            The new judge.
        """
        shard, nearest = (self.images[index], self.classes[index]), self.smallest if smallest is None else smallest
        return Judge(self.real, *shard, threat, goal=self.goal, smallest=nearest, draws=self.draws)

    def verdict(self, x: Tensor, classes: Tensor, draws: int = 1) -> Verdict:
        """Run the real model, and record nothing.

        Args:
            x: Any images.
            classes: Their classes.
            draws: How often to run it.

        Returns:
            For each image, the share of draws that are fooled, their mean margin, and the commonest answer.
        """
        if draws > 1:
            most = max(1, self.real.batch_size // max(1, len(x))) if self.real.info.independent_draws else 1
            stacks = (min(most, draws - done) for done in range(0, draws, most))
            runs = (self.verdict(x.repeat(count, 1, 1, 1), classes.repeat(count)) for count in stacks)
            fooled, margin, answer = (torch.cat(column).view(draws, len(x)) for column in zip(*runs, strict=True))
            return Verdict(fooled.mean(0), margin.mean(0), answer.cpu().mode(0).values.to(x.device))
        scores = self.real.scores(x)
        top, answer = scores.max(1)
        answer.masked_fill_(top.isnan(), -1)
        fooled, margin = self.goal.met(scores, answer, classes), self.goal.margin(scores, classes)
        return Verdict(fooled.to(x.dtype), margin.to(x.dtype), answer)

    def _screened(self, x: Tensor, classes: Tensor) -> Verdict:
        """The verdict on all the draws, or on just two where both fail by far more than draws differ."""
        if self.draws <= 2:
            return self.verdict(x, classes, self.draws)
        (fooled, margin, answer), other = self.verdict(x, classes), self.verdict(x, classes).margin
        spread = (margin - other).abs()
        close = where(~(torch.minimum(margin, other) > 4 * torch.maximum(spread, spread.nanmedian())))
        margin = (margin + other) / 2
        if len(close):
            fooled[close], margin[close], answer[close] = self.verdict(x[close], classes[close], self.draws)
        return Verdict(fooled, margin, answer)

    def offer(self, index: Tensor, proposals: Tensor) -> Tensor:
        """Judge proposals, and keep each that is worse for the model than its image's example so far.

        Args:
            index: Which images they are for. No image may appear twice.
            proposals: One changed image for each. They may lie outside the threat.

        Returns:
            Whether each proposal, once projected, is an adversarial example.
        """
        if not len(index):
            return index.bool()
        threat = self.threat.select(index)
        origin = self.images if index is self.indices else self.images.index_select(0, index)
        x = (
            threat.confined(proposals.clamp(0, 1), origin)
            if threat.radius is None
            else threat.project(proposals, origin)
        )
        # NaN is no image, so such a proposal counts as no change.
        x = where_images(x.sum((1, 2, 3)).isfinite(), x.nan_to_num(0, 0, 0).to(origin), origin)
        fooled, margin, answer = self._screened(x, self.classes[index])
        if threat.radius is None and self.draws > 1:
            fooled = (fooled > 0.5).to(fooled)
        broke, before = fooled == 1, self._fooled[index]
        cost = torch.where(broke, threat.measure(x - origin), margin) if self.smallest else margin
        better = (fooled > before) | ((fooled == before) & (cost < self._cost[index]))
        if threat.radius is None:  # a change that fails is of no use: the image stays as it was
            better &= broke | (threat.measure(x - origin) == 0)
        self._examples.index_copy_(0, index, where_images(better, x, self._examples.index_select(0, index)))
        for whole, part in (
            (self._fooled, fooled),
            (self._cost, cost),
            (self._margins, margin),
            (self._predictions, answer),
        ):
            whole.index_copy_(0, index, torch.where(better, part, whole[index]))
        self._on_host, self.saw_all = None, self.saw_all or len(index) == len(self.images)
        return broke

    def offer_clean(self, index: Tensor) -> None:
        """Judge images as they are.

        Args:
            index: Which images.
        """
        self.offer(index, self.images if index is self.indices else self.images.index_select(0, index))

    def keep_clean_mistakes(self, index: Tensor) -> None:
        """Let an image that was wrong from the start stay broken, even where its example repaired it.

        Args:
            index: The images to look at.
        """
        if len(index):
            self.offer_clean(index[self.verdict(self.images[index], self.classes[index]).fooled == 1])

    def rescore(self, draws: int = 1) -> Verdict:
        """Score the examples on fresh draws, since the draws that chose them favour the attacker.

        Args:
            draws: How often to run the model.

        Returns:
            The new verdict, which replaces `fooled`, `margins` and `predictions`.
        """
        self._fooled, self._margins, self._predictions = verdict = self.verdict(self._examples, self.classes, draws)
        self._on_host = None
        return verdict
