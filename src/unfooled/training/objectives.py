"""What training minimises."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.models import RecurrentAttention
from unfooled.runtime.outputs import scores_of

Objective = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (network in train mode, images, labels) -> loss


@dataclass(frozen=True)
class CrossEntropy:
    """The ordinary loss for classification.

    Args:
        label_smoothing: The share of the target probability that is spread evenly over all classes.
    """

    label_smoothing: float = 0.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            net: The network, in train mode.
            images: A batch of images in [0, 1].
            labels: Their classes.

        Returns:
            The mean loss over the images.
        """
        return F.cross_entropy(scores_of(net(images), len(images)), labels, label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class Reinforce:
    """The loss for `RecurrentAttention`: cross-entropy for the class, and REINFORCE for where it looks.

    REINFORCE uses a learned baseline. Its reward is the probability given to the correct class. That is the expected
    value of the paper's reward, which is 1 if an answer drawn from those probabilities is correct.

    Args:
        policy_weight: The weight of the REINFORCE term.
        label_smoothing: The share of the target probability that is spread evenly over all classes.
    """

    policy_weight: float = 0.1
    label_smoothing: float = 0.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch, from one sequence of glimpses for each image.

        Args:
            net: The network, in train mode.
            images: A batch of images in [0, 1].
            labels: Their classes.

        Returns:
            The mean loss over the images.

        Raises:
            InputError: The network is not a `RecurrentAttention`.
        """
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
