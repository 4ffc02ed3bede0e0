"""The data sets that have names."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from unfooled.data import cifar, cluttered_mnist, digits
from unfooled.data.augmentation import Augmentation
from unfooled.data.splits import Data, Split
from unfooled.errors import choose
from unfooled.runtime.files import PathLike

DIGITS = tuple("0123456789")
CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
OBJECTS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class Entry(NamedTuple):
    read: Callable[[Path], tuple[Split, Split]]
    classes: tuple[str, ...]
    held_out: int  # this many images from the end of the training set are the validation split
    augmentation: Augmentation


ENTRIES = {
    "mnist": Entry(digits.MNIST.read, DIGITS, 5000, Augmentation(shift=2)),
    "fashion-mnist": Entry(digits.FASHION_MNIST.read, CLOTHES, 5000, Augmentation(shift=1, flip=True)),
    "cifar10": Entry(cifar.read, OBJECTS, 5000, Augmentation(shift=4, flip=True)),
    "mnist-5k": Entry(digits.read_embedded, DIGITS, 500, Augmentation(shift=2)),
    "mnist-translated": Entry(partial(cluttered_mnist.read, fragments=0), DIGITS, 5000, Augmentation(shift=4)),
    "mnist-cluttered": Entry(partial(cluttered_mnist.read, fragments=4), DIGITS, 5000, Augmentation(shift=4)),
}
NAMES = tuple(ENTRIES)


def load(name: str, data_dir: PathLike | None = None) -> Data:
    """Read a data set from `data_dir`, `$UNFOOLED_DATA` or the user's cache, downloading what is not there."""
    import pooch

    entry = choose("data set", name, ENTRIES)
    train, test = entry.read(
        Path(data_dir or os.environ.get("UNFOOLED_DATA") or pooch.os_cache("unfooled")).expanduser()
    )
    return Data(name, entry.classes, train[: -entry.held_out], train[-entry.held_out :], test, entry.augmentation)
