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
    """Load a named data set, and download its files if they are missing.

    Args:
        name: "mnist", "fashion-mnist", "cifar10", "mnist-5k", "mnist-translated" or "mnist-cluttered".
        data_dir: The folder for the files. By default it is `$UNFOOLED_DATA`, or else the user's cache folder.

    Returns:
        The data set. Its validation split is the end of the official training set.

    Raises:
        InputError: The name is unknown, a download fails, or a file does not match its official checksum.
    """
    import pooch

    entry = choose("data set", name, ENTRIES)
    root = Path(data_dir or os.environ.get("UNFOOLED_DATA") or pooch.os_cache("unfooled"))
    train, test = entry.read(root.expanduser())
    return Data(name, entry.classes, train[: -entry.held_out], train[-entry.held_out :], test, entry.augmentation)
