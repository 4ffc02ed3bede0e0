"""What an attack returns."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from unfooled.runtime.display import Displayed, as_list, data_frame
from unfooled.runtime.runner import Passes
from unfooled.runtime.storage import Pixels
from unfooled.threats import Threat


@dataclass(frozen=True, repr=False)
class Result(Displayed):
    """What an attack found, with one entry for each image.

    Attributes:
        example_rows: The examples, of which `example_rows[a:b]` reads a part. Where the attack failed, the example is
            its strongest or last point if the threat has a radius, and the unchanged image if not.
        success: Whether the example fools the real model. An image that was wrong from the start is a success.
        distance: The norm of each example's change. In a union it is given in radii of the nearest threat.
        predictions: The model's answer to each example.
        passes: The `forward` and `backward` passes that the attack spent, and their `total`.
        labels: Each image's label.
        margins: How far each example is from the goal, in the model's scores. It is negative past the goal.
        threat: The threat that the attack was run in.
    """

    example_rows: Pixels
    success: Tensor
    distance: Tensor
    predictions: Tensor
    passes: Passes
    labels: Tensor
    margins: Tensor
    threat: Threat

    def __repr__(self) -> str:
        return f"Result({self.threat}: succeeded on {int(self.success.sum()):,} of {len(self.success):,} images)"

    @cached_property
    def examples(self) -> Tensor:
        """All the examples. Those of a large Dataset stay on disk until this is asked for."""
        return self.example_rows[:]

    @property
    def median_distance(self) -> float:
        """The median distance over all images, with a failure counted as infinitely far."""
        return float(self.distance.masked_fill(~self.success, math.inf).median())

    def per_image(self) -> dict[str, list[Any]]:
        """List what the result knows of each image.

        Returns:
            The columns label, prediction, success, margin and distance.
        """
        columns = {"label": self.labels, "prediction": self.predictions, "success": self.success}
        columns |= {"margin": self.margins, "distance": self.distance}
        return {name: as_list(column, len(column)) for name, column in columns.items()}

    def to_pandas(self) -> Any:
        """Make a table with a row for each image. This needs pandas.

        Returns:
            A `DataFrame` with the columns of `per_image`.
        """
        return data_frame(self.per_image())
