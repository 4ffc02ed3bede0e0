"""Where a model runs, and in which precision."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.modes import overridden
from unfooled.runtime.storage import as_floats


def first_weight(model: nn.Module) -> Tensor | None:
    """A float tensor of the model's, which tells its device and precision."""
    return next((t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or CUDA where there is one. Under `torchrun`, plain "cuda" is this process's own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if name == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(name)!r} can't be used: {str(error).splitlines()[0]}") from error


def place(images: Tensor, model: nn.Module) -> Tensor:
    """`images` on the model's device, in float32, or in float64 for a model that has it. Bytes become floats."""
    weight, images = first_weight(model), as_floats(images)
    like = images if weight is None else weight
    return images.to(like.device, torch.promote_types(like.dtype, torch.float32))


def precision_of(model: nn.Module) -> torch.dtype | None:
    """The type of the model's weights, if it has any."""
    weight = first_weight(model)
    return None if weight is None else weight.dtype


def _set_by_operator() -> bool:
    """Whether the caller has set an `fp32_precision`, after which PyTorch refuses to read its older switches."""
    try:
        torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return True
    return False


def multiplies_in_tf32() -> bool:
    """Whether matrix products on a GPU round their inputs to TF32."""
    if _set_by_operator():
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.get_float32_matmul_precision() != "highest"


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32's rounding would drown small differences, and look like jumps in the scores."""
    with ExitStack() as undo:
        if device.type == "cuda" and _set_by_operator():
            operators = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn  # type: ignore[attr-defined]
            undo.enter_context(overridden(operators, "fp32_precision", "ieee"))
        elif device.type == "cuda":
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.enter_context(overridden([torch.backends.cudnn], "allow_tf32", False))
            torch.set_float32_matmul_precision("highest")
        yield
