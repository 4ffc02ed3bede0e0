"""What a model refers to without having registered it: modules in lists and closures, and the code that it calls."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module()))


def _held(value: Any, seen: set[int], depth: int = 0) -> Iterator[nn.Module]:
    """The modules in `value`: a module itself, a container, a function that refers to some, or a plain object."""
    if isinstance(value, Tensor | str | int | float | type | ModuleType | None) or id(value) in seen or depth > 4:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        yield value
        return
    if isinstance(value, FunctionType):
        inner = referred_to(value)
    elif isinstance(value, MethodType):
        inner = [value.__self__, value.__func__]
    elif isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple | set):
        inner = list(islice(value, 1000))
    else:
        inner = list(islice((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values(), 1000))
    for each in inner:
        yield from _held(each, seen, depth + 1)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the lambdas, comprehensions and functions inside it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from code_objects(each)


def referred_to(function: FunctionType) -> list[Any]:
    """The values that `function` names: its globals, their attributes if they are Python modules, and its closure."""
    names = [name for code in code_objects(function.__code__) for name in code.co_names]
    values = [*(function.__globals__.get(name) for name in names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return values + [vars(each).get(name) for each in values if isinstance(each, ModuleType) for name in names]


def roots_of(model: nn.Module) -> list[nn.Module]:
    """`model`, and the modules that it holds without having registered them, such as an ensemble's in a plain list."""
    roots, seen = [model], set(map(id, model.modules()))
    for root in roots:
        for module in root.modules():
            if not type(module).__module__.startswith(("torch.", "unfooled.")) or "function" in vars(module):
                own = (value for name, value in vars(module).items() if name not in _BOOKKEEPING)
                roots += [found for value in (type(module).forward, *own) for found in _held(value, seen)]
    return roots


def reachable_modules(model: nn.Module) -> list[nn.Module]:
    """The modules of `model`, registered or not."""
    return list(dict.fromkeys(module for root in roots_of(model) for module in root.modules()))
