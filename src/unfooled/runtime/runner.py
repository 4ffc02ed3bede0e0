"""Cutting work into batches that fit the device, and counting the passes through the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from unfooled.runtime.failures import is_out_of_memory


@dataclass(frozen=True)
class Passes:
    """Passes through a model. One image that goes through it once, in either direction, is one pass.

    Attributes:
        forward: The number of forward passes.
        backward: The number of backward passes.
    """

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        """Forward and backward passes together."""
        return self.forward + self.backward

    def __add__(self, other: Passes) -> Passes:
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __sub__(self, other: Passes) -> Passes:
        return Passes(self.forward - other.forward, self.backward - other.backward)


@dataclass
class Runner:
    """One serves all the views of an attack or an audit, which so share the device's memory and one count of passes.

    Attributes:
        batch_size: The most images that the model sees at once.
        pads: Batches may be filled up to a few sizes, since cuDNN plans anew for each size that it meets.
        memory_limit: The most images that the device's memory has been found to hold at once.
        check_classes: Is told the number of classes, after the first pass.
        passes: The passes so far.
        calls: The batches that the model has run so far.
    """

    batch_size: int
    pads: bool = False
    memory_limit: float = math.inf
    check_classes: Callable[[int], None] | None = None
    passes: Passes = Passes()
    calls: int = 0
    _largest: int = 0

    def fitting_size(self, copies: int = 1) -> int:
        """The largest batch, for a model that runs on so many `copies` of each image."""
        return int(min(max(1, self.batch_size // copies), self.memory_limit))

    def padded_size(self, count: int, copies: int) -> int:
        """The largest batch so far, halved up to five times while `count` images still fit."""
        self._largest = size = min(max(self._largest, count), self.fitting_size(copies))
        while size >= 2 * count and 16 * size >= self._largest and size > 1:
            size //= 2
        return size

    def count_forward(self, scores: Tensor) -> None:
        self.passes, self.calls = self.passes + Passes(forward=len(scores)), self.calls + 1
        if self.check_classes:
            self.check_classes(scores.shape[1])
            self.check_classes = None

    def in_batches[T](self, work: Callable[..., T], columns: Sequence[Tensor], copies: int) -> list[T]:
        """Run `work` on equal parts of the `columns`. The parts are halved until they fit in memory."""
        count = columns[0].shape[0]
        while True:
            parts = -(-count // self.fitting_size(copies))
            try:
                if parts <= 1:
                    return [work(*columns)]
                batches = (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))
                return [work(*(column[batch] for column in columns)) for batch in batches]
            except (RuntimeError, MemoryError) as error:
                if count <= parts or not is_out_of_memory(error):
                    raise
                self.memory_limit = 2 ** ((-(-count // parts)).bit_length() - 2)  # a power of 2, at most half as many
