"""Finding the class scores in whatever a model returns."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfooled.errors import InputError

SCORE_KEYS = "logits", "scores", "probabilities", "probs"  # of a dict with several tensors that could be scores


class OutputError(InputError):
    """What a model returned can't be read as class scores."""


def _as_tensor(output: Any) -> Any:
    """An array, or a list of numbers or of rows of numbers, as a tensor. Anything else stays as it is."""
    if hasattr(output, "__array__") or (isinstance(output, list) and all(map(_is_row, output))):
        with suppress(ValueError, TypeError):  # rows of different lengths, or not numbers
            return torch.from_numpy(np.array(output))
    return output


def _is_row(value: Any) -> bool:
    return isinstance(value, list | Real | np.generic) or (isinstance(value, np.ndarray) and value.ndim < 2)


def _readings(output: Any, count: int) -> list[Tensor]:
    """The tensors in `output` that have one row, or one value, for each of `count` images."""
    output = output if isinstance(output, Tensor) else _as_tensor(output)
    if isinstance(output, Tensor):
        if count == 1 and output.ndim < 2:  # a final squeeze() has taken the batch's axis too
            return [output.reshape(1, -1)]
        fits = output.ndim and len(output) == count and sum(side > 1 for side in output.shape[1:]) <= 1
        return [output if output.ndim == 2 else output.reshape(count, -1)] if fits else []
    for key in SCORE_KEYS:
        if (named := output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)) is not None:
            return _readings(named, count)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [found for part in parts if getattr(part, "ndim", 1) for found in _readings(part, count)]


def _describe(output: Any) -> str:
    if hasattr(output, "shape"):
        return f"{'a tensor' if isinstance(output, Tensor) else 'an array'} of shape {tuple(output.shape)}"
    parts = list(output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ())
    return f"a {type(output).__name__}" + (f" of {', '.join(map(_describe, parts[:4]))}" if parts else "")


def rows_of(output: Any, count: int) -> Tensor:
    """A model's output for `count` images, with one row for each: class scores, or a single value.

    A tuple or a dict must allow only one reading. Scores may stand beside labels, and beside their own softmax.
    """
    found = _readings(output, count)
    if len(found) > 1:
        found = [each for each in found if each.is_floating_point()] or found
    if len(found) == 2 and found[0].shape == found[1].shape and found[0].shape[1] > 1:
        found = next(([a] for a, b in (found, found[::-1]) if (a.softmax(1) - b).abs().max() < 1e-2), found)
    if len(found) != 1:
        problem = "several parts could be those" if found else "that has none"
        raise OutputError(
            f"The model must return scores of shape (images, classes), or one number for each image. For {count} "
            f"images it returned {_describe(output)}, and {problem}. Wrap it in a function that picks out the scores."
        )
    return found[0]


def scores_of(output: Any, count: int) -> Tensor:
    """A model's output for `count` images, as a float tensor of scores for two or more classes."""
    plain = type(output) is Tensor and output.ndim == 2 and len(output) == count
    scores = output if plain else rows_of(output, count)
    if scores.shape[1] < 2:
        raise OutputError(
            f"Scores for at least 2 classes are needed here, but the model returned {_describe(output)}. "
            "A single logit z becomes torch.cat([-z, z], 1), and a single probability p torch.cat([1 - p, p], 1)."
        )
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()
