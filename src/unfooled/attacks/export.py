"""Saving examples as PNG files. Rounding to 8 bits can undo an example, so each is judged again as it is saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unfooled.attacks.base import NoChange
from unfooled.data.pictures import png, to_bytes
from unfooled.errors import InputError
from unfooled.runtime.adapting import Model
from unfooled.runtime.files import PathLike, write_atomically
from unfooled.runtime.inputs import as_rows, gathered
from unfooled.runtime.storage import as_floats, collected, pieces
from unfooled.threats import L2, require_threat


@dataclass(frozen=True)
class Export:
    """The files that `export_png` wrote, with one entry for each image.

    Attributes:
        paths: The files.
        success: Whether a file's pixels fool the model, and lie within the threat.
        distance: The norm of their change.
    """

    paths: list[Path]
    success: Tensor
    distance: Tensor


def export_png(
    model: Model, images: Any, labels: Any, examples: Any, threat: Any, folder: PathLike, **goal: Any
) -> Export:
    """Write examples as PNG files, and judge what was written.

    Args:
        model: The model that was attacked.
        images: The clean images, grey or RGB.
        labels: Their labels.
        examples: An attack's examples.
        threat: The attack's threat. Rounding stays within it.
        folder: Where to write 00000.png, 00001.png and so on.
        **goal: The attack's `targets`, `top_k` or `abstain`, if it had any.

    Returns:
        The files, and the model's verdict on each.

    Raises:
        InputError: The examples don't match the images, or one of the files exists.
    """
    (clean, labels), examples = gathered(images, labels), as_rows(examples)
    if examples.shape != clean.shape or clean.shape[1] not in (1, 3):
        raise InputError(
            f"PNG export needs grey or RGB examples in the shape of the images, {tuple(clean.shape)}, "
            f"not {tuple(examples.shape)}."
        )
    paths, distances = [Path(folder, f"{number:05}.png") for number in range(len(clean))], list[float]()
    if taken := [path for path in paths if path.exists()]:
        raise InputError(f"{taken[0]} exists. Choose another folder, or remove the earlier files.")

    threat = require_threat(threat).for_images(len(clean), as_floats(clean[:1]))

    def round_all() -> Iterator[Tensor]:
        for origin, example in zip(map(as_floats, pieces(clean)), map(as_floats, pieces(examples)), strict=True):
            part = threat.select(slice(len(distances), len(distances) + len(origin)))
            pixels = to_bytes(part.round(example.to(origin), origin))
            distances.extend(threat.measure(pixels.to(origin) / 255 - origin).tolist())
            yield pixels

    rounded = collected(round_all(), Path(folder))
    fooled = NoChange()(model, rounded, labels, L2(), **goal).success
    for path, image in zip(paths, chain.from_iterable(pieces(rounded)), strict=True):
        write_atomically(path, png(image / 255), durable=False)
    distance = torch.tensor(distances, device=fooled.device)
    return Export(paths, fooled & threat.allows(distance), distance)
