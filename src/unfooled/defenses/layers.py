"""Choosing the layers whose kernel matrices the vote compares."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.copying import shallow_copy
from unfooled.runtime.prediction import predict


def stages(net: nn.Module, images: Any) -> list[str]:
    """List a network's main layers that give feature maps. They are the kernel vote's default `layers`.

    The list starts with the outermost modules that give feature maps. If there are fewer than three, each is replaced
    by such modules inside it, and so on.

    Args:
        net: A convolutional network.
        images: A batch of images that it takes. Only the first is run.

    Returns:
        The layers' names in `net.named_modules()`, in the order in which they run.

    Raises:
        InputError: No layer gives feature maps.
    """
    found: dict[str, nn.Module] = {}

    def note(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1
        if is_map and (found or output.shape[1] != images.shape[1]):  # skip layers that only prepare the image
            found.setdefault(name, module)

    copy = shallow_copy(net, {})
    with ExitStack() as hooks:
        for name, module in list(copy.named_modules())[1:]:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        predict(copy, images[:1], seed=0)
    if not found:
        raise InputError("The vote needs a convolutional network: no layer of this one gives feature maps.")
    for depth in range(1 + max(name.count(".") for name in found)):
        shallow = [name for name in found if name.count(".") <= depth]
        names = [name for name in shallow if not any(other.startswith(f"{name}.") for other in shallow)]
        if len(names) >= 3:
            break
    return names


def layer_names(layers: str | int | Sequence[str | int]) -> tuple[str, ...]:
    """One name or several, each once. The layers of an `nn.Sequential` may go by their numbers."""
    return tuple(dict.fromkeys(map(str, [layers] if isinstance(layers, str | int) else layers)))
