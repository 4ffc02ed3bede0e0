"""The error for input that can't be used, and the checks that many entry points share."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Input that can't be used. The message names the cause."""


def choose(what: str, name: str, options: Mapping[str, T]) -> T:
    """Look `name` up, or list what could have been named."""
    if name not in options:
        raise InputError(f"Unknown {what} {name!r}. Choose from: {', '.join(options)}.")
    return options[name]


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_size(name: str, value: object, *, zero: bool = False) -> None:
    """Require a finite number above 0, or from 0 up if `zero`."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (value == 0 and not zero):
        raise InputError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")
