"""R's functions, with R's arguments. NumPy's namesakes would write their result into a further argument."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from mmstats.formula.arithmetic import Integers, as_number, as_truth


def _of_one(ufunc: np.ufunc, name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return ufunc(as_number(x))

    function.__qualname__ = name
    return function


def log(x: Any, base: Any = None) -> Any:
    x = as_number(x)
    if base is None:
        return np.log(x)
    # log(1000) / log(10) is just under 3, which floor() would show.
    if isinstance(base, int | float) and base in (2, 10):
        return np.log2(x) if base == 2 else np.log10(x)
    return np.log(x) / np.log(as_number(base))


def round_to(x: Any, digits: int = 0) -> Any:
    """The nearer of the two candidates, or else the even one. np.round makes 0.2 of 0.15, which is less."""
    x = as_number(x)
    if digits <= 0 or np.asarray(x).dtype.kind != "f":
        return np.round(x, digits)
    scaled = np.abs(x) * 10.0**digits
    down, up = np.floor(scaled) / 10.0**digits, np.ceil(scaled) / 10.0**digits
    below, above = np.abs(x) - down, up - np.abs(x)
    return np.sign(x) * np.where((below < above) | ((below == above) & (scaled % 2 < 1)), down, up)


def ifelse(test: Any, yes: Any, no: Any) -> Any:
    test = as_truth(test)
    unknown = np.asarray(pd.isna(test))
    truths = all(isinstance(side, bool) or pd.api.types.is_bool_dtype(side) for side in (yes, no))
    test = test.fillna(False) if unknown.any() else test
    sides = [as_number(yes), as_number(no)]
    for at, side in enumerate(sides):
        # A gap, even in a row that takes the other side, would make floats of all the integers.
        if (
            isinstance(side, pd.Series)
            and (isinstance(side, Integers) or side.dtype.kind in "iu")
            and side.hasnans
        ):
            unknown = unknown | (side.isna().to_numpy() & (np.asarray(test, bool) == (at == 0)))
            sides[at] = side.fillna(0)
    chosen = np.where(test, *sides)
    if chosen.ndim != 1:
        return chosen
    column = pd.Series(chosen).mask(np.broadcast_to(unknown, len(chosen)))
    return column.astype("boolean" if column.hasnans else bool) if truths else column


def as_numeric(x: Any) -> Any:
    dtype = getattr(x, "dtype", np.dtype(float))
    if isinstance(dtype, pd.CategoricalDtype):
        raise TypeError(
            "R would number the levels. Write I(x.cat.codes + 1) for that, or x.astype(float) for values"
        )
    if dtype.kind in "Mm":
        raise TypeError("a time has no one unit. Write x.dt.year for a date, or x.dt.days for a duration")
    return pd.to_numeric(x).astype(float)


_OF_ONE = (
    "log2",
    "log10",
    "log1p",
    "exp",
    "expm1",
    "sqrt",
    "abs",
    "sin",
    "cos",
    "tan",
    "tanh",
    "floor",
    "sign",
)
FUNCTIONS: dict[str, Any] = {
    "I": lambda values: values,
    **{name: _of_one(getattr(np, name), name) for name in _OF_ONE},
    "ceiling": _of_one(np.ceil, "ceiling"),
    "log": log,
    "round": round_to,
    "pmin": lambda *columns: reduce(np.minimum, map(as_number, columns)),
    "pmax": lambda *columns: reduce(np.maximum, map(as_number, columns)),
    "ifelse": ifelse,
    "c": lambda *values: list(values),
    "as_numeric": as_numeric,
}
