"""Randomized smoothing (Cohen et al. 2019): the answer that a network gives most often under Gaussian noise."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

import torch
from torch import Tensor, nn

from unfooled.defenses.counting import overruled
from unfooled.errors import require_count, require_size
from unfooled.models import Wrapper
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.prediction import default_batch_size

FIRST_DRAWS, MOST_DRAWS = 16, 10**6
VIEW_DRAWS, REFINING_DRAWS = 4, 32  # for one gradient
CLEAR_LEAD = 2 * math.log(1000)  # by Hoeffding's bound, a lead whose square is this × the votes is luck once in 1,000


class RandomizedSmoothing(Wrapper):
    """A defence that answers with the class that a network gives most often under Gaussian noise.

    `uf.certify` can prove that no small change alters that class. The network must have been trained with such noise:
    in train mode this module adds one draw of it, so give the module to `uf.train`.

    In eval mode each image gets 16 draws, and then twice as many again and again, until one class has a lead that luck
    would give once in 1,000. The scores are the logarithms of the mean probabilities over the first 16 draws. Where the
    votes choose another class than those do, its score is raised above the rest.

    Args:
        net: The network to defend. It is not copied. It gets images that the noise has taken outside [0, 1].
        sigma: The noise's standard deviation, with pixels that run from 0 to 1. A larger one certifies larger radii,
            and costs more accuracy.
        draws: The most draws for an answer.

    Raises:
        InputError: A setting is out of range.
    """

    name = "smoothing"

    def __init__(self, net: nn.Module, sigma: float = 0.25, draws: int = 1024) -> None:
        super().__init__(net)
        require_size("sigma", sigma, most=10)
        require_count("draws", draws, most=MOST_DRAWS)
        self.sigma, self.draws = float(sigma), draws

    def _noisy_scores(self, x: Tensor, draws: int) -> Iterator[Tensor]:
        """The network's scores, in parts of the shape (draws, images, classes). Few images share a batch's draws."""
        exact, most = torch.promote_types(x.dtype, torch.float32), max(1, default_batch_size(x) // max(1, len(x)))
        for done in range(0, draws, most):
            count = min(most, draws - done)
            noise = torch.randn(count, *x.shape, dtype=exact, device=x.device)
            noisy = torch.add(x, noise, alpha=self.sigma).flatten(0, 1).to(x.dtype)
            yield scores_of(self.net(noisy), len(noisy)).unflatten(0, (count, len(x)))

    def count_votes(self, x: Tensor, draws: int) -> Tensor:
        """Classify noisy copies of images, in the network's present mode.

        Args:
            x: A batch of images in [0, 1].
            draws: How many copies each image gets.

        Returns:
            For each image and class, the number of copies that got that class. Scores with NaN count for no class.
        """
        with torch.no_grad():
            return reduce(torch.add, map(_votes, self._noisy_scores(x, draws)))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return next(self._noisy_scores(x, 1))[0]
        first = torch.cat(list(self._noisy_scores(x, done := min(FIRST_DRAWS, self.draws))))
        scores = _mean_probabilities(first)
        with torch._C.DisableTorchFunction():  # counting is no part of what the audit's tracer should soften
            votes = _votes(first.detach())
            while done < self.draws and len(unclear := _unclear(votes)):
                more = min(done, self.draws - done)
                votes[unclear] += self.count_votes(x.detach()[unclear], more)
                done += more
            answers = scores.detach().masked_fill(votes < votes.amax(1, keepdim=True), -math.inf).argmax(1)
        return overruled(scores, answers)

    def _soft(self, draws: int, x: Tensor) -> Tensor:
        return _mean_probabilities(torch.cat(list(self._noisy_scores(x, draws))))

    def attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Offer the audit a function to take gradients from, since votes have none.

        Returns:
            The logarithm of the mean probabilities over a few draws, which Salman et al. 2019 attack.
        """
        return {"mean probabilities": partial(self._soft, VIEW_DRAWS)}

    def cheap_attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Tell the audit that this model is costly, since a call near its boundary takes all its draws.

        Returns:
            The same view, and one with more draws for the images that are closest to breaking.
        """
        return self.attack_views() | {"mean probabilities over more draws": partial(self._soft, REFINING_DRAWS)}


def _mean_probabilities(scores: Tensor) -> Tensor:
    return scores.log_softmax(2).logsumexp(0) - math.log(len(scores))


def _votes(scores: Tensor) -> Tensor:
    top, answers = scores.max(2)
    return answers.new_zeros(scores.shape[1:]).scatter_add_(1, answers.T, top.T.isnan().logical_not().long())


def _unclear(votes: Tensor) -> Tensor:
    """The images whose two leading classes could still change places."""
    first, second = votes.topk(2).values.unbind(1)
    return ((first - second).square() < CLEAR_LEAD * (first + second)).nonzero()[:, 0]
