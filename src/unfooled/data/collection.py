"""What every reader of a user's data gives: named images with labels, each read only when it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from unfooled.data import pictures
from unfooled.data.pictures import Framing, Shape
from unfooled.errors import InputError

MOST_IMAGES = 5_000_000  # in a file that only claims its number


class UnlabelledError(InputError):
    """None of a split's images has a label, as is common for a test split."""


class Images(ABC):
    @abstractmethod
    def read(self, index: int, framing: Framing) -> Tensor:
        """One image, as `framing` asks."""

    @abstractmethod
    def shapes(self) -> Iterable[Shape]:
        """The shapes that the images have as they are stored."""


class Encoded(Images, ABC):
    """Images in a format such as JPEG."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @abstractmethod
    def source(self, index: int) -> pictures.Source: ...

    @cached_property
    def _use_sixteen_bits(self) -> bool:
        return any(pictures.uses_sixteen_bits(self.source(index), name) for index, name in enumerate(self.names))

    def read(self, index: int, framing: Framing) -> Tensor:
        """A dark image with 16 bits is taken to be just that if another of these images uses their whole range."""
        try:
            return pictures.read_image(self.source(index), self.names[index], framing)
        except pictures.UnknownWhiteError:
            if not self._use_sixteen_bits:
                raise
        return pictures.read_image(self.source(index), self.names[index], replace(framing, white_level=65535))

    def shape(self, index: int) -> Shape:
        return pictures.shape_of(self.source(index), self.names[index])

    def shapes(self) -> Iterable[Shape]:
        return map(self.shape, range(len(self.names)))


class Subset(Images):
    """The images `rows` of `whole`."""

    def __init__(self, whole: Encoded, rows: Sequence[int]) -> None:
        self.whole, self.rows = whole, rows

    def read(self, index: int, framing: Framing) -> Tensor:
        return self.whole.read(self.rows[index], framing)

    def shapes(self) -> Iterable[Shape]:
        return map(self.whole.shape, self.rows)


@dataclass(frozen=True)
class Collection:
    """`labels` are as the data spells them. `classes` is their order, where the data states one."""

    images: Images
    labels: Sequence[str]
    names: Sequence[str]
    classes: Sequence[str] = ()
