"""Using the caller's model, and leaving it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from unfooled.errors import InputError
from unfooled.runtime.reachable import reachable_modules, roots_of

MODAL = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)  # these behave differently in train mode


def require_module(model: object) -> None:
    """Refuse a `model` that is no module."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module from images to scores, not {type(model).__name__}.")


@contextmanager
def overridden(owners: Iterable[object], name: str, value: object) -> Iterator[None]:
    """Give the attribute `name` of each of the `owners` another value for a while."""
    with ExitStack() as undo:
        for owner in owners:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def borrowed(model: nn.Module, *, keep_modes: bool = False) -> Iterator[None]:
    """Put `model` in eval mode, unless `keep_modes`. Its modes, and what they do to buffers, are undone afterwards."""
    require_module(model)
    modes = {module: module.training for module in reachable_modules(model)}
    training = any(modes.values())
    buffers = {b: b.clone() for module in modes if keep_modes and training for b in module.buffers(False)}
    try:
        if training and not keep_modes:
            for root in roots_of(model):
                root.eval()
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:
                module.training = mode
        for buffer, before in buffers.items():
            buffer.data.copy_(before)
