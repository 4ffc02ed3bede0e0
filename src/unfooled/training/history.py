"""What training records after each epoch, and which epoch is the best."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from unfooled import feedback
from unfooled.attacks import PGD
from unfooled.data import Split
from unfooled.runtime.prediction import predict
from unfooled.threats import Threat
from unfooled.training.recipes import Recipe

ATTACKED_IMAGES = 1000  # validation images that are attacked after each epoch


class CollapseWarning(UserWarning):
    """Adversarial training has lost much of its accuracy. The best epoch is still the one that is kept."""


@dataclass(frozen=True)
class Epoch:
    """The results of one epoch of training. Accuracies run from 0 to 1.

    Attributes:
        number: The epoch's number, from 1.
        loss: The mean training loss.
        validation_accuracy: The accuracy on clean validation images. A smoothed model gets one draw of its noise.
        seconds: The time that the epoch took, with its validation.
        robust_accuracy: The accuracy under 20 steps of PGD on up to 1,000 validation images, or None if the objective
            is not adversarial.
        collapse: A warning in words if adversarial training has gone wrong, and otherwise None.
        total: The number of epochs in the run.
    """

    number: int
    loss: float
    validation_accuracy: float
    seconds: float
    robust_accuracy: float | None = None
    collapse: str | None = None
    total: int | None = None


@dataclass
class History:
    """The record of a training run.

    Attributes:
        recipe: The settings that were used.
        epochs: The results of each epoch, in order.
        alignments: For a network with a feedback rule, its alignment before training and after each epoch.
        weight_size: If the network had been trained before, the root mean square of a typical layer's weights, which
            the default learning rate follows. It is None for a new network.
    """

    recipe: Recipe
    epochs: list[Epoch] = field(default_factory=list)
    alignments: list[feedback.Alignment] = field(default_factory=list)
    weight_size: float | None = None

    @property
    def best(self) -> Epoch:
        """The epoch whose weights were kept. Robust accuracy decides, then clean accuracy; in a tie, the later wins."""
        return max(self.epochs, key=lambda epoch: (epoch.robust_accuracy or 0, epoch.validation_accuracy, epoch.number))


def find_collapse(earlier: Sequence[Epoch], clean: float, robust: float, validation: Split) -> str | None:
    """A warning if these accuracies show that training has gone wrong since the `earlier` epochs, and else None."""
    if earlier and clean <= int(validation.labels.bincount().max()) / len(validation):
        return (
            f"Training has collapsed: a validation accuracy of {clean:.1%} is no better than always giving one "
            "answer. Use a longer ramp, a lower learning rate or a wider network."
        )
    best = max((epoch.robust_accuracy or 0 for epoch in earlier), default=0)
    if robust < best / 2 and best - robust > 0.1:
        return (
            f"Robust accuracy has fallen from {best:.1%} to {robust:.1%}: the network may have overfitted to its "
            "training attack. Use more attack steps."
        )
    return None


def accuracy(net: nn.Module, split: Split) -> float:
    """Measure a network's accuracy on clean images, in eval mode. A random network gets a fixed seed.

    Args:
        net: A module from images in [0, 1] to class scores.
        split: The images and their labels, such as `data.test`.

    Returns:
        The share of the images that is classified correctly.
    """
    return int((predict(net, split.pixels, seed=0).argmax(1).cpu() == split.labels.cpu()).sum()) / len(split)


def robust_accuracy(net: nn.Module, split: Split, threat: Threat) -> float:
    """The accuracy under 20 steps of PGD, on images from all over the split. It serves only to compare epochs."""
    some = split.spread(ATTACKED_IMAGES)
    return int((~PGD(steps=20, give_up=True)(net, some.pixels, some.labels, threat).success).sum()) / len(some)
