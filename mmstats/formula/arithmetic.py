"""Operators on columns, with R's meaning: a truth value counts as 0 or 1 and may be unknown.

Integers stay exact as long as they fit in 64 bits, and become floats where NumPy would wrap round.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats

# Up to here a float holds every integer.
EXACT_FLOATS = 2**53
# Just short of 2⁶³, since the size of a result is judged from rounded floats.
_LARGEST_INTEGER = 9.2e18
_DIVISIONS = (operator.mod, operator.floordiv)
_MAY_WRAP = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.power: operator.pow,
}
_NUMPY = (pd.Series, np.ndarray, np.generic)


def _kind(value: Any) -> str:
    if isinstance(value, _NUMPY):
        return value.dtype.kind
    return "i" if isinstance(value, int) else "f" if isinstance(value, float) else "O"


def _plain(value: Any) -> Any:
    return pd.Series(value, copy=False) if isinstance(value, Integers) else value


def as_number(value: Any) -> Any:
    """Truth values and short integers as 64-bit numbers. NumPy would take their exp() in 16 bits."""
    if not isinstance(value, _NUMPY) or _kind(value) not in "biu" or value.dtype in (np.int64, np.uint64):
        return value
    if isinstance(value, pd.Series) and value.hasnans:
        return value if value.dtype.itemsize == 8 else value.astype(float)
    return value.astype(np.int64)


def _ends(value: Any) -> Floats:
    values = np.asarray(value)
    return np.array([extreme.reduce(values, axis=None) for extreme in (np.fmin, np.fmax)], dtype=float)


def _operands(operation: Callable[..., Any], values: tuple[Any, ...]) -> list[Any]:
    """The values in a type that holds the result of the operation."""
    numbers = [as_number(_plain(value)) for value in values]
    if not any(isinstance(value, _NUMPY) for value in numbers):
        return numbers
    if all(_kind(value) in "iu" for value in numbers):
        if operation in _DIVISIONS:
            fits = bool(np.all(numbers[1] != 0))
        else:
            ends = np.ix_(*map(_ends, numbers))
            fits = not any((np.abs(value) > _LARGEST_INTEGER).any() for value in (*ends, operation(*ends)))
            fits = fits and not (operation is operator.pow and (ends[1] < 0).any())
        if not fits:
            return [value.astype(float) if isinstance(value, _NUMPY) else float(value) for value in numbers]
    elif (
        operation is operator.mod
        and _kind(numbers[0]) in "iuf"
        and max(abs(_ends(numbers[0]))) > EXACT_FLOATS
    ):
        raise ValueError("a float above 2**53 has lost the digits that % needs. Keep both sides integers")
    return numbers


def arithmetic(operation: Callable[..., Any]) -> Callable[..., Any]:
    """One of Python's operators, made to count truth values and never to wrap round."""
    return lambda *values: _series(operation(*_operands(operation, values)))


def _series(value: Any) -> Any:
    return Integers(value, copy=False) if type(value) is pd.Series and value.dtype.kind in "iu" else value


class Integers(pd.Series):
    """A column of integers that cannot wrap round, even inside a function of the caller's.

    Short integers beside a gap are held as floats, since much code fails on pandas' NA.
    """

    @property
    def _constructor(self) -> Callable[..., pd.Series]:
        return lambda *args, **options: _series(pd.Series(*args, **options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        if ufunc in (np.square, np.reciprocal):
            return self ** (2 if ufunc is np.square else -1)
        if ufunc in _MAY_WRAP and method == "__call__" and not options:
            return arithmetic(_MAY_WRAP[ufunc])(*inputs)
        return _series(getattr(ufunc, method)(*map(_plain, inputs), **options))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        as_text = self.dtype.kind == "f" and dtype is not object and pd.api.types.is_string_dtype(dtype)
        if as_text:
            return _plain(self).map("{:.0f}".format, na_action="ignore").astype(dtype)
        return super().astype(dtype, *args, **options)

    def fillna(self, value: Any = None, **options: Any) -> Any:
        if options.get("inplace"):
            return super().fillna(value, **options)
        filled = _plain(self).fillna(value, **options)
        whole = filled.dtype.kind == "f" and ((filled % 1 == 0) & (filled.abs() < EXACT_FLOATS)).all()
        return _series(filled.astype(np.int64) if whole else filled)


def _guard(name: str, operation: Callable[..., Any], reflected: bool) -> None:
    def method(self: Integers, other: Any, *args: Any, **options: Any) -> Any:
        order = slice(None, None, -1 if reflected else 1)
        self, other = _operands(operation, (self, other)[order])[order]
        return _series(getattr(self, name)(other, *args, **options))

    setattr(Integers, name, method)


for _operation in _MAY_WRAP.values():
    for _form in ("{}", "r{}", "__{}__", "__r{}__"):
        _guard(_form.format(_operation.__name__), _operation, reflected="r" in _form)


def _missing(value: Any) -> Any:
    return pd.isna(value.array if isinstance(value, pd.Series) else value)


def _with_unknown(truths: Any, unknown: Any) -> Any:
    if np.ndim(truths) != 1 or not np.any(unknown):
        return truths
    return pd.Series(truths).astype("boolean").mask(np.broadcast_to(unknown, len(truths)))


def comparison(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A comparison that is unknown, and not false, where a side is missing or undefined."""

    def compare(left: Any, right: Any) -> Any:
        truths = operation(_plain(left), _plain(right))
        if not isinstance(truths, _NUMPY):
            return truths
        return _with_unknown(truths, _missing(left) | _missing(right))

    return compare


def as_truth(value: Any) -> Any:
    """A number is true unless it is zero."""
    if isinstance(value, _NUMPY) and _kind(value) == "O" and pd.api.types.infer_dtype(value) == "boolean":
        return pd.Series(value, dtype="boolean")
    if _kind(value) not in "biuf":
        raise TypeError("a condition must be true or false, or a number. Compare labels, as in x == 'yes'")
    return value if isinstance(value, bool) or _kind(value) == "b" else comparison(operator.ne)(value, 0)


def logical(operation: Callable[..., Any], of_others: Callable[..., Any]) -> Callable[..., Any]:
    """And, or, or not. ``of_others`` serves where there is no column, as for the union of two sets."""

    def combine(*values: Any) -> Any:
        if not any(isinstance(value, _NUMPY) for value in values):
            return of_others(*values)
        truths = operation(*map(as_truth, values))
        known = isinstance(truths, pd.Series) and truths.dtype != bool and not truths.hasnans
        return truths.astype(bool) if known else truths

    return combine
