"""The error for input that can't be used, and the checks that many entry points share."""

import math
from collections.abc import Mapping
from numbers import Integral, Real


class InputError(ValueError):
    """Input that can't be used. The message names the cause."""


def choose[T](what: str, name: str, options: Mapping[str, T]) -> T:
    """Look `name` up, or list what could have been named."""
    if name not in options:
        raise InputError(f"Unknown {what} {name!r}. Choose from: {', '.join(options)}.")
    return options[name]


def _ceiling(most: float) -> str:
    return "" if most == math.inf else f" and at most {most:g}"


def require_count(name: str, value: object, least: int = 1, *, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number of at least {least}{_ceiling(most)}, not {value!r}.")


def require_size(name: str, value: object, *, zero: bool = False, most: float = math.inf) -> None:
    """Require a finite number above 0, or from 0 up if `zero`."""
    if not (isinstance(value, Real) and 0 <= float(value) <= most and math.isfinite(value) and (value or zero)):
        floor = "of at least" if zero else "above"
        raise InputError(f"{name} must be a finite number {floor} 0{_ceiling(most)}, not {value!r}.")
