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
    """Adversarial training has gone wrong. The best epoch is still the one that is kept."""


@dataclass(frozen=True)
class Epoch:
    """With an adversarial objective, `robust_accuracy` is under PGD, and `collapse` says what has gone wrong."""

    number: int
    loss: float
    validation_accuracy: float
    seconds: float
    robust_accuracy: float | None = None
    collapse: str | None = None


@dataclass
class History:
    """For a network with a feedback rule, `alignments` has an entry from before training and one for each epoch."""

    recipe: Recipe
    epochs: list[Epoch] = field(default_factory=list)
    alignments: list[feedback.Alignment] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        """The epoch whose weights were kept: by robust accuracy if it was watched, then by clean, then the latest."""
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
    return int((predict(net, split.pixels, seed=0).argmax(1).cpu() == split.labels.cpu()).sum()) / len(split)


def robust_accuracy(net: nn.Module, split: Split, threat: Threat) -> float:
    """The accuracy under 20 steps of PGD, on images from all over the split. It serves only to compare epochs."""
    some = split.spread(ATTACKED_IMAGES)
    return int((~PGD(steps=20)(net, some.pixels, some.labels, threat).success).sum()) / len(some)
