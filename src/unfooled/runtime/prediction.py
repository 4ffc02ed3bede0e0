"""Running a classifier, and checking that what comes out is class scores."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import require_count
from unfooled.runtime.adapting import Model, with_adapted
from unfooled.runtime.devices import place, precision_of
from unfooled.runtime.failures import ModelError, is_out_of_memory
from unfooled.runtime.inputs import as_rows
from unfooled.runtime.modes import borrowed
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.seeding import derive_seed, seeded


def default_batch_size(images: Tensor) -> int:
    """A batch size from the images' size alone, small enough on a CPU for most networks to stay in its cache."""
    pixels = images.shape[2] * images.shape[3]
    return max(4, 2**17 // pixels) if images.device.type == "cpu" else max(16, 2**20 // pixels)


def live_classes(scores: Tensor) -> Tensor:
    """Which columns hold real scores. A model may switch unused classes off with a score such as -1e9, or -inf."""
    if scores.shape[1] < 3:
        return torch.ones(scores.shape[1], dtype=torch.bool, device=scores.device)
    leading = scores.nan_to_num(0, 0).topk(2, dim=1).values.abs().max()
    return ~(scores < -100 * leading).all(0)


def magnitude(scores: Tensor) -> Tensor:
    """The size of each image's scores, which their rounding errors follow."""
    return (scores.nan_to_num(0, 0, 0).abs() * live_classes(scores)).amax(1)


def class_names_of(model: object) -> tuple[str, ...] | None:
    """The model's `class_names`, or the `id2label` of a Hugging Face model in it; LABEL_0 stands for no names."""
    if isinstance(names := getattr(model, "class_names", None), list | tuple):
        return tuple(map(str, names))
    for module in model.modules() if isinstance(model, nn.Module) else ():
        names = getattr(getattr(module, "config", None), "id2label", None)
        if isinstance(names, dict) and names and "LABEL_0" not in names.values():
            return tuple(str(names[key]) for key in sorted(names, key=int))
    return None


def run(model: Callable[[Tensor], Any], images: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """The model's scores, with a clear error where the images don't fit it. It gets a copy, which it may change."""
    try:
        return scores_of(model(images.to(precision or images.dtype, copy=True)), len(images)).to(images.device)
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, ModelError):
            raise
        raise ModelError(f"The model failed on images of shape {tuple(images.shape)}: {error}") from error


def predict(model: Model, images: Any, *, batch_size: int | None = None, seed: int | None = None) -> Tensor:
    """Classify images in batches, in eval mode. The model is left as it was.

    Args:
        model: A module or a function from images in [0, 1] to class scores, in any form that the audit takes.
        images: A tensor or array, NCHW: floats in [0, 1], or `uint8` in 0..255.
        batch_size: The most images that the model sees at once. By default it follows the images' size.
        seed: Fixes the draws of a random model.

    Returns:
        The scores, with a row for each image, on the model's device.

    Raises:
        InputError: The images can't be used, or the model does not return class scores for them.
    """
    if batch_size is not None:
        require_count("batch_size", batch_size)
    x = as_rows(images)

    def classify(model: nn.Module) -> Tensor:
        with borrowed(model), torch.no_grad(), ExitStack() as stack:
            first = place(x[:1], model)
            if seed is not None:
                stack.enter_context(seeded(derive_seed("model", seed), first.device))
            size = batch_size or default_batch_size(first)
            scores = first.new_empty(0)
            for start in range(0, len(x), size):
                found = run(model, place(x[start : start + size], model), precision_of(model))
                if start == 0:  # small parts that were kept until the end would fragment the heap between the batches
                    scores = found.new_empty(len(x), found.shape[1])
                scores[start : start + size] = found
            return scores

    return with_adapted(model, x, batch_size, classify)
