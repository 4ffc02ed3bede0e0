"""What every reader of a user's data gives: named images with labels, each read only when it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from unfooled.data import pictures
from unfooled.data.pictures import Framing, Shape
from unfooled.errors import InputError

MOST_IMAGES = 5_000_000  # limits the count that a file's header may claim


class UnlabelledError(InputError):
    """None of a split's images has a label, as is common for a test split."""


class Images(ABC):
    @abstractmethod
    def read(self, index: int, framing: Framing) -> Tensor:
        """One image, as `framing` asks."""

    @abstractmethod
    def shape(self, index: int) -> Shape:
        """The shape that one image has as it is stored."""


class Encoded(Images):
    """Images in a format such as JPEG. `source` gives the file of each, and `names` are for messages."""

    def __init__(self, names: Sequence[str], source: Callable[[int], pictures.Source]) -> None:
        self.names, self.source = names, source

    @cached_property
    def _use_sixteen_bits(self) -> bool:
        return any(pictures.uses_sixteen_bits(self.source(index), name) for index, name in enumerate(self.names))

    def read(self, index: int, framing: Framing) -> Tensor:
        """A 16-bit image with small values counts as dark if another of these images uses the whole 16-bit range."""
        try:
            return pictures.read_image(self.source(index), self.names[index], framing)
        except pictures.UnknownWhiteError:
            if not self._use_sixteen_bits:
                raise
        return pictures.read_image(self.source(index), self.names[index], replace(framing, white_level=65535))

    def read_all(self, framing: Framing) -> Tensor:
        return torch.stack([self.read(index, framing) for index in range(len(self.names))])

    def shape(self, index: int) -> Shape:
        return pictures.shape_of(self.source(index), self.names[index])


@dataclass(frozen=True)
class Collection:
    """The `rows` of `images`. `labels` are as the data spells them, and `classes` is their order, if it states one."""

    images: Images
    rows: Sequence[int]
    labels: Sequence[str]
    names: Sequence[str]
    classes: Sequence[str] = ()
