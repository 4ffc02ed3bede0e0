"""Reading a mask of what an attacker may change."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unfooled.data.pictures import Framing, read_image, shape_of
from unfooled.errors import InputError
from unfooled.runtime.files import PathLike

MOST_VALUES = 2**30


def read_mask(path: PathLike) -> Tensor:
    """Read a mask, as a threat takes it.

    Args:
        path: A picture of the size of the model's input, whose lighter part may change; or a `.npy` file of booleans,
            with one mask or one for each image.

    Returns:
        True where an image may change.

    Raises:
        InputError: The file can't be read, is too large, or has no lighter and darker part.
    """
    path = Path(path)
    if path.suffix.lower() == ".npy":
        try:
            values = np.load(path, mmap_mode="r")
            if values.size > MOST_VALUES:
                raise ValueError(f"it has more than {MOST_VALUES:,} values")
            return torch.from_numpy(np.array(values))
        except (ValueError, TypeError, EOFError, AttributeError) as error:
            raise InputError(f"{path} can't be read as an array of booleans: {error}") from error
    framing = Framing((1, *shape_of(path, str(path))[1:]))
    grey = read_image(path, str(path), framing)[0].float()
    if grey.min() == grey.max():
        raise InputError(f"The mask {path} has only one shade. Paint what may change white, and the rest black.")
    return grey > (grey.min() + grey.max()) / 2
