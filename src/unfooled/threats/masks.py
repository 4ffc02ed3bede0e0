"""Masks of what an attacker may change: checking them, and fitting them to images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfooled.errors import InputError

SHAPES = "(height, width) or (channels, height, width) for all images, or one such mask for each image"


def as_mask(given: Any) -> Tensor:
    """A copy of a tensor, an array or nested lists, as booleans."""
    try:
        mask = given.detach().cpu().clone() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    except (TypeError, ValueError) as error:
        raise InputError(f"A mask must be a tensor or an array of booleans, not {type(given).__name__}.") from error
    if not 2 <= mask.ndim <= 4:
        raise InputError(f"A mask must have the shape {SHAPES}, not {tuple(mask.shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise InputError("A mask must hold only True and False, or 1 and 0. Compare it first, as in mask > 0.")
    if not mask.any():
        raise InputError("The mask lets nothing change. True marks the pixels that the attacker may change.")
    return mask.bool()


def fitted(mask: Tensor, count: int, like: Tensor) -> Tensor:
    """`mask` with four axes, on the device of `like`, which is some of `count` images."""
    shape, (channels, *sides) = tuple(mask.shape), like.shape[1:]
    if mask.ndim == 3 and len(mask) == count == channels > 1 and not (mask == mask[0]).all():
        raise InputError(
            f"The mask's first axis could be the {count} images or their {channels} channels. Give it four axes: "
            "mask[:, None] for the images, or mask[None] for the channels."
        )
    mask = mask[:, None] if mask.ndim == 3 and len(mask) == count else mask[(None,) * (4 - mask.ndim)]
    if len(mask) not in (1, count) or mask.shape[1] not in (1, channels) or list(mask.shape[2:]) != sides:
        images = f"each of the {count:,} images" if count > 1 else "an image"
        raise InputError(f"The mask has the shape {shape}, and {images} {(channels, *sides)}. It must be {SHAPES}.")
    return mask.to(like.device)


def open_region(mask: Tensor | None) -> tuple[range, range] | None:
    """The smallest spans of rows and of columns that hold all that any image may change."""
    if mask is None or not (pixels := mask.flatten(0, -3).any(0).nonzero()).numel():
        return None
    (top, left), (bottom, right) = torch.stack(pixels.aminmax(dim=0)).tolist()
    return range(top, bottom + 1), range(left, right + 1)
