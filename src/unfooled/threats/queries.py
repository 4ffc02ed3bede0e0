"""The random choices of a black-box search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Window = tuple[slice, ...]  # an index of a batch of images


@dataclass(frozen=True)
class Query:
    """The random choices for one query of a black-box search, which all its images share.

    Attributes:
        number: How many queries came before.
        area: The share of the image that a square should cover. It shrinks as the search goes on.
        places: Two pairs (down, across) of numbers in [0, 1), for the places of up to two squares.
        generator: The source of any further randomness.
        region: The rows and the columns that a mask leaves open, which then stand for the image.
    """

    number: int
    area: float
    places: Sequence[float]
    generator: torch.Generator
    region: tuple[range, range] | None = None

    def square(self, like: Tensor, which: int = 0, *, odd: bool = False) -> Window:
        """Place a square.

        Args:
            like: A batch of images.
            which: 0 for the first square, or 1 for the second.
            odd: Give it a middle pixel, and a side of at least 3.

        Returns:
            The slices that cut the square out of each image.
        """
        rows, columns = self.region or map(range, like.shape[2:])
        side = max(round(math.sqrt(self.area * len(rows) * len(columns))), 3 if odd else 1)
        side, (down, across) = min(side | odd, len(rows), len(columns)), self.places[2 * which : 2 * which + 2]
        top, left = rows[int(down * (len(rows) - side + 1))], columns[int(across * (len(columns) - side + 1))]
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)
