"""Private copies of a model, which can be changed without touching the caller's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def shallow_copy(
    module: nn.Module, copies: dict[nn.Module, nn.Module], form: Callable[[nn.Module], nn.Module] = lambda same: same
) -> nn.Module:
    """A copy of the tree of modules that shares their tensors, with no weight asking for a gradient.

    `form` gives the module that is copied in the place of each.
    """
    module = form(module)
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if module not in copies:
        copies[module] = copy = object.__new__(type(module))
        state = {name: value.copy() if isinstance(value, dict) else value for name, value in vars(module).items()}
        state.pop("_compiled_call_impl", None)  # it is bound to the original
        state["_parameters"] = {name: None if p is None else p.detach() for name, p in module._parameters.items()}
        state["_modules"] = {
            name: None if m is None else shallow_copy(m, copies, form) for name, m in module._modules.items()
        }
        vars(copy).update(state)
    return copies[module]


def plain_form(module: Any) -> nn.Module:
    """The ordinary module that a compiled one was made from, or that a module of another runtime has as its `twin`."""
    if "_orig_mod" in module._modules:
        return module._orig_mod
    return module.twin if vars(module).get("twin_is_exact") else module
