"""What training minimises."""

from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn


class Objective(Protocol):
    """Any function from a network in train mode and a batch to the loss."""

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(net(images), labels, label_smoothing=self.label_smoothing)
