"""A budget of queries: how many images a model may be shown."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from unfooled.errors import InputError


class BudgetError(InputError):
    """The model was about to be shown more images than its budget allows."""


@dataclass
class Meter:
    """`count` images have been shown, of the `most` that may be."""

    most: int
    count: int = 0


class Metered(nn.Module):
    """`net`, with every image that it is shown counted by `meter`, on whatever path, and by copies of it too."""

    def __init__(self, net: nn.Module, meter: Meter) -> None:
        super().__init__()
        self.net, self.meter, self.training = net, meter, False

    def forward(self, x: Tensor) -> Any:
        if self.meter.count + len(x) > self.meter.most:
            raise BudgetError(
                f"The budget of {self.meter.most:,} queries in all is too small even to test the model and score the "
                "images, which takes up to 2,000. Allow more queries, or audit more images."
            )
        self.meter.count += len(x)
        return self.net(x)
