"""Using the caller's model, and leaving it as it was."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from unfooled.errors import InputError
from unfooled.runtime.reachable import reachable_modules, roots_of

MODAL = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)  # these behave differently in train mode
RECORDED = (torch.jit.ScriptModule, torch.fx.GraphModule)  # their operations are fixed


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


def is_training(module: nn.Module) -> bool:
    """Whether `module` is in train mode. A frozen one has no mode."""
    return getattr(module, "training", False)


def to_eval[M: nn.Module](model: M) -> M:
    """`model.eval()`, which an exported module would refuse, since its graph has one mode for good."""
    with overridden((each for each in model.modules() if "train" in vars(each)), "train", lambda mode=True: None):
        nn.Module.train(model, False) if "train" in vars(model) else model.eval()
    return model


@contextmanager
def _eagerly() -> Iterator[None]:
    """Run compiled code as it was written, and reentrant checkpoints as plain calls. Both leave the answers alone.

    Compiled code would be compiled again for each batch size, and such a checkpoint can't give the image's gradient
    without adding to those of the weights.
    """
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or nothing has been compiled, and importing it takes a second
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        reentrant: Any = getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", None)
        if reentrant and "apply" not in vars(reentrant):
            reentrant.apply = staticmethod(lambda function, _preserve_rng_state, *arguments: function(*arguments))
            stack.callback(delattr, reentrant, "apply")
        yield


@contextmanager
def borrowed(model: nn.Module, *, keep_modes: bool = False) -> Iterator[None]:
    """Put `model` in eval mode, unless `keep_modes`. Its modes, and what they do to buffers, are undone afterwards."""
    require_module(model)
    modes = {module: is_training(module) for module in reachable_modules(model)}
    training = any(modes.values())
    recorded = any(isinstance(module, RECORDED) for module in modes)  # perhaps in train mode
    buffers = {b: b.clone() for module in modes if recorded or (keep_modes and training) for b in module.buffers(False)}
    try:
        if training and not keep_modes:
            for root in roots_of(model):
                to_eval(root)
        with _eagerly():
            yield
    finally:
        for module, mode in modes.items():
            if is_training(module) != mode:
                module.training = mode
        for buffer, before in buffers.items():
            if not (recorded and torch.equal(buffer, before)):
                buffer.data.copy_(before)
