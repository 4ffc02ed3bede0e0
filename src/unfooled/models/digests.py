"""Digests that tell whether a stored result belongs to a model: of its weights, and of its code and settings."""

import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from unfooled.models.base import Architecture
from unfooled.models.wrappers import Wrapper
from unfooled.runtime.modes import is_training
from unfooled.runtime.reachable import code_objects, reachable_modules, referred_to, roots_of
from unfooled.runtime.records import digest

LIBRARIES = {"torch", "numpy", "scipy", "PIL", "unfooled", *sys.stdlib_module_names}  # their code is not followed


def model_digest(model: nn.Module) -> str:
    """The weights and buffers, each module's mode, and all that `code_digest` covers."""
    modes = [is_training(module) for module in reachable_modules(model)]
    tensors = [each for root in roots_of(model) for each in (*root.state_dict().values(), *root.buffers())]
    return digest((t for t in tensors if isinstance(t, Tensor)), repr(modes) + code_digest(model))


def code_digest(model: nn.Module) -> str:
    """The modules' classes and settings, and the Python code that they own or name. Comments and layout don't count."""
    parts, seen = [], set[int]()
    for name, module in (each for root in roots_of(model) for each in root.named_modules()):
        settings = module.settings if isinstance(module, Wrapper | Architecture) else None
        parts.append(repr((name, type(module).__qualname__, settings)))
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        for value in type(module), *vars(module).values(), *hooks:
            parts += code_in(value, seen)
    return digest([], "\n".join(parts))


def code_in(value: Any, seen: set[int]) -> Iterator[str]:
    """The code of a function or a class, and of those that it refers to."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    while isinstance(value, partial):
        value = value.func
    if not isinstance(value, type | FunctionType):
        if not callable(value):
            return
        value = type(value)
    if id(value) in seen or (value.__module__ or "").partition(".")[0] in LIBRARIES:
        return
    seen.add(id(value))
    if isinstance(value, type):
        referred = [*value.__bases__, *vars(value).values()]
    else:
        for code in code_objects(value.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
            yield repr((code.co_code, code.co_names, constants))
        referred = referred_to(value)
    for each in referred:
        yield from code_in(each, seen)
