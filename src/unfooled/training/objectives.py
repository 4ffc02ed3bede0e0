"""What training minimises."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.models import RecurrentAttention
from unfooled.runtime.prediction import scores_of

Objective = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (network in train mode, images, labels) -> loss


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(scores_of(net(images), len(images)), labels, label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class Reinforce:
    """For `RecurrentAttention`: cross-entropy for the class, and REINFORCE with a learned baseline for the locations.

    The reward is the probability given to the right class. That is the mean of the paper's reward, 1 for a right
    answer drawn from those probabilities, without the noise of the draw.
    """

    policy_weight: float = 0.1
    label_smoothing: float = 0.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return self._loss_and_scores(net, images, labels)[0]

    def _loss_and_scores(self, net: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(net, RecurrentAttention):
            raise InputError(f"Reinforce trains a RecurrentAttention, not a {type(net).__name__}.")
        # REINFORCE differentiates the log probability of each location by its mean, so the location is held fixed.
        rollout = net.look(images, detach=True)
        logits = rollout.logits[:, 0].float()
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        if net.random_looks:
            return loss, logits
        reward = logits.detach().softmax(1).gather(1, labels[:, None])
        advantage = reward - net.baseline(rollout.states.detach())[:, 0, :, 0]
        log_probability = ((rollout.locations - rollout.means)[:, 0] / net.spread).square().sum(2) / -2
        policy = (log_probability * advantage.detach()).sum(1).mean()
        return loss + advantage.square().mean() - self.policy_weight * policy, logits


def loss_and_scores(net: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The ordinary training loss for this kind of network, and the scores that it came from."""
    if isinstance(net, RecurrentAttention):
        return Reinforce()._loss_and_scores(net, images, labels)
    scores = scores_of(net(images), len(images))
    return F.cross_entropy(scores, labels), scores
