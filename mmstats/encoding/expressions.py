"""The values of an expression in some rows, as numbers or labels, and what its steps learn from them."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.encoding.frame_rows import FrameRows, all_finite, infinite, kind_of, to_numbers
from mmstats.encoding.labels import Labels, refuse_spoilt_numbers
from mmstats.errors import FormulaError, MMStatsError
from mmstats.formula.expression import Expression, Unlearned
from mmstats.formula.tree import Learned, Syntax

NOT_FINITE = "Correct those rows or change the expression; np.log1p(x), for one, allows zeros."


def read_values(expression: Expression, rows: FrameRows, as_labels: bool | None = None) -> Floats | Labels:
    """Numbers (a vector or a matrix) or labels: whichever is asked for, or else whichever they are."""
    if (column := expression.column) is not None:
        as_labels = not rows.types[column].numeric if as_labels is None else as_labels
        return rows.labels(column) if as_labels else rows.numbers(column)
    with explained(expression, rows):
        result = _by_row(expression.evaluate(rows.series), len(rows))
        if isinstance(result, np.ndarray):
            if as_labels:
                raise ValueError("a factor must be a single column")
            return result
        if as_labels is None:
            as_labels = kind_of(result) not in ("integer", "number")
        return Labels.read(result, expression.name) if as_labels else to_numbers(result, expression.name)


def read_numbers(expression: Expression, rows: FrameRows) -> Floats:
    """The values as numbers, some of which may be NaN."""
    values = read_values(expression, rows, as_labels=False) if len(rows) else np.empty(0)
    assert isinstance(values, np.ndarray)
    if expression.column is None and not all_finite(values):
        rows.refuse(infinite(values), f"{expression.name} is infinite or huge", NOT_FINITE)
    return values


def read_vector(expression: Expression, rows: FrameRows) -> Floats:
    """The values as one number a row."""
    values = read_numbers(expression, rows)
    if values.ndim > 1:
        raise FormulaError(
            f"{expression.name} must be one column. Write two counts as successes + failures ~ x."
        )
    return values


def read_labels(expression: Expression, rows: FrameRows) -> Labels:
    """The values as labels."""
    if not len(rows):
        return Labels(np.empty(0, np.intp), pd.Index([]))
    values = read_values(expression, rows, as_labels=True)
    assert isinstance(values, Labels)
    return values


def undefined(expression: Expression, rows: FrameRows) -> Bools:
    """The rows where it has no value, such as the log of a negative, whatever its steps may learn."""
    if not len(rows) or (expression.may_lack and expression.steps):
        return np.zeros(len(rows), dtype=bool)
    return reduce(operator.or_, (_valueless(expression, part, rows) for part in expression.fixed_parts))


def unfilled(expression: Expression, call: Syntax, rows: FrameRows) -> Bools:
    """The rows to which a part that may fill gaps gives no value: all, if it cannot bear missing ones."""
    try:
        return _valueless(expression, call, rows)
    except FormulaError:
        return np.ones(len(rows), dtype=bool)


def _valueless(expression: Expression, part: Syntax, rows: FrameRows) -> Bools:
    with explained(expression, rows):
        result = _by_row(expression.evaluate(rows.series, part), len(rows))
        return np.asarray(pd.isna(result).any(axis=1) if result.ndim == 2 else pd.isna(result))


def summarise(expression: Expression, rows: FrameRows, weights: Floats) -> tuple[Learned, Any] | None:
    """The next step that has to learn, and its summary of these rows. None if there is none."""
    with explained(expression, rows):
        try:
            expression.evaluate(rows.series)
            return None
        except Unlearned as stop:
            step, args, keywords = stop.args
        values = np.asarray(args[0])
        if values.dtype.kind == "f":
            # In x.fillna(x.median()), the median is that of the values that are there.
            skipped = np.isnan(values) & bool(expression.may_lack and values.ndim == 1)
            problem = f"The input of {step.kind}() in {expression.name} is not finite"
            rows.refuse(~np.isfinite(values) & ~skipped, problem, NOT_FINITE)
            if skipped.all():
                return None
            if skipped.any():
                args, weights = (values[~skipped], *args[1:]), weights[~skipped]
        elif values.dtype.kind not in "iub" and step.kind not in ("min", "max", *expression.functions):
            raise TypeError(f"{step.kind}() takes numbers")
        return step, expression.transform(step).summarise(weights, *args, **keywords)


def _by_row(result: Any, count: int) -> pd.Series | Floats:
    """A result as a Series, or as a matrix of two or more columns."""
    if not isinstance(result, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        result = np.atleast_1d(result)
        result = result[:, 0] if result.shape[1:] == (1,) else result
    if len(result) != count or result.ndim > 2 or not result.size:
        raise ValueError(f"it must give one value for each of the {count:,} rows")
    if result.dtype.kind == "c":
        raise ValueError("it gives complex numbers")
    return np.asarray(result, dtype=float) if result.ndim == 2 else pd.Series(result, copy=False)


@contextmanager
def explained(expression: Expression, rows: FrameRows | None = None) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that names the expression."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MMStatsError:
        raise
    except Exception as error:
        advice = _advice(expression, rows) if rows else ""
        raise FormulaError(
            f"{expression.name} cannot be evaluated: {str(error).rstrip('.')}.{advice}"
        ) from error


def _advice(expression: Expression, rows: FrameRows) -> str:
    text = [name for name in expression.columns if rows.types[name].kind == "label"]
    if text:
        refuse_spoilt_numbers(rows.labels(text[0]).seen(), text[0])
    for name, value in reversed(list(expression.constants.items())):
        if isinstance(value, np.ndarray | pd.Series | list) and len(value) == len(rows.frame):
            return f" If {name!r} has a value for each row, make it a column of the data."
    return f" Note that column {text[0]!r} holds labels, not numbers." if text else ""
