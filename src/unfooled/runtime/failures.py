"""Telling a failure of the user's model from a lack of memory, and from a fault of ours."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from unfooled.errors import InputError
from unfooled.runtime.metering import BudgetError

PACKAGE = Path(__file__).parents[1]


class ModelError(InputError, RuntimeError):
    """The model itself raised a RuntimeError, most often because the images are not of the shape that it takes."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class for this on GPUs, but on a CPU it raises a plain RuntimeError."""
    in_words = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return in_words or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def model_may_fail() -> Iterator[list[Exception]]:
    """Try something that a model may not allow. If it fails, the error is put in the list that this yields.

    Running out of memory, or of queries, is raised all the same. So is an error from a line of ours, unless it is
    one of PyTorch's own complaints about the model's tensors, which are RuntimeErrors.
    """
    failures: list[Exception] = []
    try:
        yield failures
    except Exception as error:
        spent = is_out_of_memory(error) or isinstance(error, BudgetError)
        ours = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(PACKAGE)
        if spent or (ours and not isinstance(error, InputError | RuntimeError)):
            raise
        failures.append(error)
