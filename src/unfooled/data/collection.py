"""What every reader of a user's data gives: named images with labels, each read only when it is asked for."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from unfooled.data import pictures

Shape = tuple[int, int, int]
SPLITS = {  # our name for each, and the names that people give it
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def plain(name: str) -> str:
    """A name without the differences that people don't mean: letter case, spacing, and how an accent is encoded."""
    name = re.sub(r"[\s_]+|(?<=\w)-", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return str(int(number[1])) if (number := re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", name)) else name


def split_named(name: str) -> str | None:
    return next((split for split, names in SPLITS.items() if plain(name) in names), None)


def printable(name: object) -> str:
    """A file's name as text, even if it is not valid in the system's encoding."""
    return str(name).encode(errors="replace").decode()


class Images(ABC):
    @abstractmethod
    def read(self, index: int, shape: Shape, crop: float) -> Tensor:
        """One image, in `shape`."""

    @abstractmethod
    def shapes(self) -> Iterable[Shape]:
        """The shapes that the images have as they are stored."""


class Encoded(Images, ABC):
    """Images in a format such as JPEG."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @abstractmethod
    def source(self, index: int) -> pictures.Source: ...

    def read(self, index: int, shape: Shape, crop: float) -> Tensor:
        return pictures.read_image(self.source(index), self.names[index], shape, crop)

    def shapes(self) -> Iterable[Shape]:
        return (pictures.shape_of(self.source(index), name) for index, name in enumerate(self.names))


@dataclass(frozen=True)
class Collection:
    """`labels` are as the data spells them. `classes` is their order, where the data states one."""

    images: Images
    labels: Sequence[str]
    names: Sequence[str]
    classes: Sequence[str] = ()
