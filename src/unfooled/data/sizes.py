"""The shape that image files are brought to, for a model that may not say what it takes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from unfooled.data.pictures import Framing, Shape
from unfooled.errors import InputError, require_count, require_size
from unfooled.models.base import LARGEST_SIDE
from unfooled.runtime.adapting import LABEL_COLUMNS
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.prediction import predict

TRAINING_SIDE, LARGEST_KEPT = 64, 128  # a new network gets 64 × 64 images, unless all have one size of at most 128
SIZE_ERRORS = AssertionError, ValueError, IndexError, TypeError  # what a model's own check of the size may raise
Size = int | tuple[int, int] | None


def shape_of(model: object) -> Shape | None:
    shape = getattr(model, "shape", None)
    return (shape[0], shape[1], shape[2]) if isinstance(shape, tuple | list) and len(shape) == 3 else None


def framing_for(model: Any, shape: Shape, white_level: float | None = None) -> Framing:
    """How `model` wants its images cropped and scaled to `shape`.

    That is by its `image_transform`, which a Hugging Face model has, or by timm's transform, if it has a `crop_mode`.
    """
    if white_level is not None:
        require_size("The white level", white_level)
    crop = crop if isinstance(crop := getattr(model, "crop", None), float) else 1.0
    if callable(own := getattr(model, "image_transform", None)) and shape == shape_of(model):
        return Framing(shape, crop, own, white_level)
    if not isinstance(mode := getattr(model, "crop_mode", None), str):
        return Framing(shape, crop, None, white_level)
    from timm.data import create_transform

    (prepared,) = (module for module in model.modules() if "crop_mode" in vars(module))
    mean = prepared.mean * (shape[0] // len(prepared.mean))  # the colour of a border
    settings = {"interpolation": prepared.interpolation, "crop_pct": crop, "crop_mode": mode, "mean": mean}
    return Framing(shape, crop, create_transform(shape, **settings, normalize=False), white_level)


def shape_for(stored: Iterable[Shape], model: nn.Module | None, size: Size) -> Shape:
    """The model's shape, if it has one, or else what `size` and the images' `stored` shapes say."""
    sides = (size, size) if isinstance(size, int) else size
    for side in sides or ():
        require_count("size", side, 4, most=LARGEST_SIDE)
    if (own := shape_of(model)) is not None:
        return own[0], *(sides or own[1:])
    shapes: set[Shape] = set()
    for shape in stored:
        shapes.add(shape)
        if shape[0] == 3 and (sides or len({each[1:] for each in shapes}) > 1):
            break  # the others can't change the outcome
    found = sorted({shape[1:] for shape in shapes})
    if not sides and model is None and (len(found) > 1 or max(found[0]) > LARGEST_KEPT):
        sides = TRAINING_SIDE, TRAINING_SIDE
    if not sides and (len(found) > 1 or max(found[0]) > 1024):
        sizes = " and ".join(f"{width} × {height}" for height, width in found[:2])
        raise InputError(f"The images are {sizes}, and the model does not say what it takes. Give its --size.")
    return max(shape[0] for shape in shapes), *(sides or found[0])


def count_classes(model: nn.Module, shape: Shape, usual: int | None = None) -> int:
    """The model's classes. One that gives labels does not say how many it has, and is taken to have the `usual`."""
    with model_may_fail() as failures:
        scores = predict(model, torch.zeros(2, *shape), seed=0)
        gives_labels = scores.shape[1] == LABEL_COLUMNS and scores.count_nonzero() == 2
        return usual if gives_labels and usual and usual > 1 else scores.shape[1]
    if isinstance(error := failures[0], InputError) or not isinstance(error, SIZE_ERRORS):
        raise error
    raise InputError(f"The model failed on images of shape {shape}: {error}") from error


def probe(model: nn.Module, shape: Shape, usual: int | None = None) -> tuple[Shape, int]:
    """The shape, with the channels that the model takes, and its number of classes."""
    failure = None
    for channels in shape[:1] if shape_of(model) else dict.fromkeys((shape[0], 3, 1)):
        try:
            return (channels, *shape[1:]), count_classes(model, (channels, *shape[1:]), usual)
        except InputError as error:
            failure = failure or error
    raise InputError(f"{failure} If the model takes another size, give it with --size.")
