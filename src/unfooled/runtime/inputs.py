"""Where images and labels enter: every form that is accepted becomes one form, and the rest is refused."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from unfooled.errors import InputError
from unfooled.runtime.storage import IN_MEMORY, DiskTensor, Pixels, as_floats, collected

ROUNDING = 1e-5  # resizing and colour conversion leave pixels this far outside [0, 1]
IMAGE_KEYS, LABEL_KEYS = ("image", "images", "img", "pixel_values", "x"), ("label", "labels", "target", "y")


def _tensor(what: str, values: Any) -> Tensor:
    values = values[:] if isinstance(values, DiskTensor) else values
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"The {what} must be a tensor or an array of numbers, not {type(values).__name__}.") from error


def as_images(images: Any) -> Tensor:
    """Float images in [0, 1], NCHW. `uint8` is read as 0..255. The result may share the caller's memory."""
    return as_floats(as_pixels(images))


def as_pixels(images: Any) -> Tensor:
    """Like `as_images`, but `uint8` stays as it is, in a quarter of the memory."""
    x = _tensor("images", images)
    if x.numel() == 0:
        raise InputError("There are no images.")
    if x.ndim != 4:
        raise InputError(
            f"Images must have the shape (images, channels, height, width), not {tuple(x.shape)}. "
            "Use images[None] for a single image, or images[:, None] for grey ones without a channel axis."
        )
    if x.shape[1] > 4 and x.shape[3] in (1, 3, 4):
        raise InputError(
            f"Images of shape {tuple(x.shape)} look like NHWC, with the channels last. "
            "They must be NCHW: use images.permute(0, 3, 1, 2)."
        )
    if x.dtype == torch.uint8:
        return x.contiguous()
    if not x.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1] or uint8 in 0..255, not {x.dtype}.")
    low, high = torch.stack(torch.aminmax(x)).tolist()
    if not (low >= -ROUNDING and high <= 1 + ROUNDING):
        raise InputError(_range_problem(low, high))
    return (x.clamp(0, 1) if low < 0 or high > 1 else x).contiguous()


def _range_problem(low: float, high: float) -> str:
    if not np.isfinite([low, high]).all():
        return "The images hold NaN or infinite values."
    seen = f"Images must lie in [0, 1], but these range from {low:.4g} to {high:.4g}."
    if low >= 0 and high > 16:
        return (
            f"{seen} Divide them by 255. If the model itself expects 0..255, "
            "wrap it: uf.models.Prepared(model, std=[1 / 255])."
        )
    return (
        f"{seen} If they are normalised, pass the plain images and move the normalisation into the model: "
        "nn.Sequential(uf.models.Normalize(mean, std), model)."
    )


def as_labels(labels: Any, count: int, what: str = "labels") -> Tensor:
    """One class index for each of `count` images. One-hot rows are accepted."""
    if labels is None:
        raise InputError(f"The {what} are missing: give one class index for each image.")
    y = _tensor(what, labels)
    if y.ndim == 2 and y.shape[1] > 1:
        if not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
            raise InputError(f"Two-dimensional {what} must be one-hot: a single 1 in each row, and otherwise 0.")
        y = y.long().argmax(1)
    if y.numel() != count or y.ndim > 2:
        raise InputError(f"There are {count} images but {y.numel()} {what}.")
    if y.is_floating_point() and not (y - y.round() == 0).all():
        raise InputError(f"The {what} must be whole numbers.")
    return y.reshape(count).long()


def require_classes(labels: Tensor, classes: int, what: str = "labels") -> None:
    """Refuse `labels` that a model with so many `classes` does not have."""
    low, high = torch.stack(torch.aminmax(labels)).tolist()
    if low < 0 or high >= classes:
        raise InputError(f"The {what} range from {low} to {high}, but the model's classes are 0 to {classes - 1}.")


def as_labelled(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Images and labels in memory, from tensors, arrays, or a Dataset or DataLoader."""
    pixels, y = gathered(images, labels)
    return as_floats(pixels[:]), y


def as_rows(images: Any) -> Pixels:
    """Checked pixels. Those on disk were checked on their way there."""
    return images if isinstance(images, DiskTensor) and len(images) else as_pixels(images)


def gathered(
    images: Any, labels: Any, folder: Path | None = None, *, in_memory: int = IN_MEMORY
) -> tuple[Pixels, Tensor]:
    """Checked pixels and labels.

    A Dataset or DataLoader is read once. If its pixels take more than `in_memory` bytes, they go to a file in `folder`,
    or in the system's temporary folder.
    """
    if not isinstance(images, Dataset | DataLoader):
        x = as_rows(images)
        return x, as_labels(labels, len(x))
    if labels is not None:
        raise InputError("A Dataset or DataLoader brings its own labels. Pass the threat by name: threat=...")
    classes: list[int] = []

    def pixels() -> Iterator[Tensor]:
        for x, y in _batches(images):
            classes.extend(y.tolist())
            yield x.clone() if x.is_shared() else x  # a worker process's batch would keep its shared memory open
        if not classes:
            raise InputError("There are no images.")

    return collected(pixels(), folder, in_memory=in_memory), torch.tensor(classes)


def _collated(items: list[Any]) -> Any:
    try:
        return default_collate([_pair(item) for item in items])
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The Dataset's images must be tensors or arrays of one size: {error}") from error


def _pair(sample: Any) -> Sequence[Any]:
    """The image and the label of a sample, or of a batch."""
    if isinstance(sample, Mapping):
        found = [[key for key in keys if key in sample] for keys in (IMAGE_KEYS, LABEL_KEYS)]
        if any(len(keys) != 1 for keys in found):
            raise InputError(
                f"A sample that is a dict needs one of the keys {', '.join(IMAGE_KEYS)}, and one of "
                f"{', '.join(LABEL_KEYS)}. It has: {', '.join(map(str, sample))}."
            )
        return [sample[key] for (key,) in found]
    if not isinstance(sample, list | tuple) or len(sample) != 2:
        seen = f"{len(sample)} values" if isinstance(sample, list | tuple) else type(sample).__name__
        raise InputError(
            f"A Dataset or DataLoader must give (image, label) pairs, or dicts with those keys, not {seen}. "
            "Wrap it in one that picks out the image and the label."
        )
    return sample


def _batches(source: Dataset[Any] | DataLoader[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    forms = set()
    for batch in source if isinstance(source, DataLoader) else DataLoader(source, 64, collate_fn=_collated):
        images, labels = _pair(batch)
        x = as_pixels(images)
        forms.add(f"{x.dtype} {tuple(x.shape[1:])}")
        if len(forms) > 1:
            raise InputError(f"The images must have one size and type, not both {' and '.join(sorted(forms))}.")
        yield x, as_labels(labels, len(x))
