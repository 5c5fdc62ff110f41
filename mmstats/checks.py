"""Checks of single arguments. Each names the argument in its error, and returns the value if it is good."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from mmstats.errors import OptionError


def is_between(value: Any, low: float, high: float = math.inf) -> bool:
    """Whether it is a number strictly between the two. NaN never is, nor an integer too large for a float."""
    try:
        return isinstance(value, Real) and low < float(value) < high
    except OverflowError:
        return False


def is_whole(value: Any, least: int = 1) -> bool:
    """Whether it is an integer of at least this size. True and False are not counts."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def require_probability(name: str, value: Any) -> float:
    """A number strictly between 0 and 1."""
    _require(is_between(value, 0, 1), name, "lie between 0 and 1", value)
    return float(value)


def require_positive(name: str, value: Any) -> float:
    """A finite number above 0."""
    _require(is_between(value, 0), name, "be a finite number above 0", value)
    return float(value)


def require_nonnegative(name: str, value: Any) -> float:
    """A finite number, 0 or more."""
    _require(is_between(value, -1) and value >= 0, name, "be a finite number, 0 or more", value)
    return float(value)


def require_whole(name: str, value: Any, least: int = 1) -> int:
    """An integer, ``least`` or more."""
    _require(is_whole(value, least), name, f"be a whole number, {least} or more", value)
    return int(value)


def require_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """One of the choices."""
    # An array would be compared element by element.
    known = not getattr(value, "ndim", 0) and value in tuple(choices)
    _require(known, name, f"be one of {', '.join(map(repr, choices))}", value)
    return value


def column_names(given: Any) -> tuple[str, ...]:
    """One name, or any collection of names, without repeats."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(dict.fromkeys(map(str, given if several else [given])))


def _require(holds: bool, name: str, rule: str, value: Any) -> None:
    if not holds:
        raise OptionError(f"{name} must {rule}, not {value!r}.")
