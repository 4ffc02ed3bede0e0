"""Training settings, and their defaults for each data set and model."""

import math
from dataclasses import dataclass

from torch import nn

from unfooled import feedback
from unfooled.data import Data
from unfooled.errors import require_count, require_size
from unfooled.models import ResNet18

EPOCHS = {"mnist": 6, "mnist-5k": 12, "fashion-mnist": 15, "cifar10": 30}


@dataclass(frozen=True)
class Recipe:
    """Settings for AdamW. `learning_rate` is the peak of the schedule."""

    epochs: int = 20
    batch_size: int = 128
    learning_rate: float = 2e-3
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        require_size("learning_rate", self.learning_rate)
        require_size("weight_decay", self.weight_decay, zero=True)

    def rate(self, done: float) -> float:
        """The learning rate when the share `done` of training is over: a short climb, then half a cosine."""
        return self.learning_rate * min(1, 0.05 + done / 0.05) * (1 + math.cos(math.pi * done)) / 2


def default_recipe(net: nn.Module, data: Data) -> Recipe:
    epochs = EPOCHS.get(data.name, Recipe.epochs)
    batch_size = 128 if len(data.train) > 10_000 else 64
    if feedback.rule_of(net) == "fa":  # W has to align with B before it can learn, and large steps undo that
        return Recipe(3 * epochs, batch_size, learning_rate=5e-4, weight_decay=0.1)
    return Recipe(epochs, batch_size, weight_decay=0.1 if isinstance(net, ResNet18) else 0.01)
