"""Learn what each expression is: so many numeric columns, or a factor with such levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.expressions import (
    NOT_FINITE,
    read_labels,
    read_numbers,
    read_values,
    read_vector,
    rows_with_value,
    spread,
    undefined,
)
from mmstats.data.labels import (
    Labels,
    Seen,
    in_order,
    merge_seen,
    plain,
    recoded,
    refuse_rounded,
    refuse_spoilt_numbers,
)
from mmstats.data.rows import TIME_TYPES, FrameRows, all_finite, infinite
from mmstats.errors import MAX_LEVELS, DataError, FormulaError, LimitError, MMStatsError, check_columns
from mmstats.formula.expression import Expression
from mmstats.formula.lexer import spelt
from mmstats.formula.names import Feature
from mmstats.terms.bins import Binning
from mmstats.terms.curve import Curve

# With more levels than this, nearly one a row, a factor is taken for an identifier.
_ID_LEVELS = 100


@dataclass(frozen=True, eq=False)
class Factor:
    """A learned expression: ``width`` numeric columns, or one of ``levels`` in each row. Those of s() and
    bins() come from its ``curve`` or its ``binning``."""

    expression: Expression
    width: int = 1
    levels: tuple[Any, ...] | None = None
    curve: Curve | None = None
    binning: Binning | None = None

    def binned(self, binning: Binning) -> "Factor":
        return replace(self, levels=binning.labels, binning=binning)

    @property
    def has_bins(self) -> bool:
        """Whether it comes from bins()."""
        return self.binning is not None and (self.binning.chosen or self.binning.cuts is not None)

    @property
    def is_shaped(self) -> bool:
        """Whether it is a curve or has bins."""
        return self.curve is not None or self.has_bins

    @property
    def n_cells(self) -> int:
        if self.curve:
            return len(self.curve.knots) + self.curve.has_missing
        return len(self.binning.members if self.binning else self.levels or ())

    @property
    def points(self) -> tuple[Any, ...]:
        """Its levels; a curve's knots and further points; or 0 and then one unit of each numeric column."""
        if self.curve:
            return (*self.curve.knots, *self.curve.off_curve)
        units = (
            ["per unit"] if self.width == 1 else [f"per unit of [{column}]" for column in range(self.width)]
        )
        return self.levels or (0, *units)

    @property
    def labels(self) -> tuple[Any, ...] | None:
        """The values that it knows, if it reads labels. Unlike its levels, they are not merged."""
        if self.binning is None:
            return self.levels
        return self.binning.values if self.binning.cuts is None else None

    def codes(self, rows: FrameRows, unseen: str = "error") -> Ints:
        """Each row's position among the levels. A new level has -1 or, if ``unseen`` is "pooled", the
        position after the last, which stands for their average. So has a missing value that is new to a
        binning."""
        cells = self.cells(rows, unseen)
        return cells if self.binning is None else self.binning.bins_of(cells)

    def cells(self, rows: FrameRows, unseen: str = "error") -> Ints:
        """The same before any are merged; or a curve's nearest knots."""
        if self.curve:
            return self.curve.cells_of(self._with_gaps(rows))
        if (binning := self.binning) is None:
            return self._positions(self.levels or (), rows, unseen, len(self.levels or ()))
        if binning.cuts is not None:
            return binning.cells_of(self._with_gaps(rows))
        mask = rows_with_value(self.expression, rows)
        known = self._positions(binning.values, mask.remaining(), unseen, len(binning.members))
        return spread(known, mask.keep, binning.missing_cell)

    def numbers(self, rows: FrameRows) -> Floats:
        """The numeric columns, as a matrix."""
        if self.curve is not None:
            return self.curve.columns(self._with_gaps(rows))
        values = read_numbers(self.expression, rows)
        if values.size != len(rows) * self.width:
            raise FormulaError(
                f"{self.expression.name} must give {self.width} columns, as it did at the fit."
            )
        return values.reshape(len(rows), self.width)

    def is_off_curve(self, rows: FrameRows) -> Bools:
        """The rows at which it is a curve that jumps."""
        return self.curve.jumps_at(self._with_gaps(rows)) if self.curve else np.zeros(len(rows), dtype=bool)

    def _with_gaps(self, rows: FrameRows) -> Floats:
        mask = rows_with_value(self.expression, rows)
        return spread(read_vector(self.expression, mask.remaining()), mask.keep, np.nan)

    def _positions(self, known: Sequence[Any], rows: FrameRows, unseen: str, pooled: int) -> Ints:
        labels = read_labels(self.expression, rows)
        if self.expression.column is not None:
            labels = recoded(labels, known, subject(self.expression))
        codes = labels.positions(known)
        if unseen != "nan" and (new := (codes < 0) & (labels.codes >= 0)).any():
            if unseen == "error":
                raise DataError(
                    f"{subject(self.expression)} has {labels.describe(new)}, which the fit never saw. "
                    "Correct it, or pass unseen='pooled' or unseen='nan'."
                )
            codes[new] = pooled
        return codes


def subject(expression: Expression) -> str:
    """How a message refers to an expression."""
    return expression.name if expression.column is None else f"Column {expression.column!r}"


def survey(feature: Feature, rows: FrameRows) -> int | Seen:
    """The width of a numeric feature, or the labels of a factor, in one partition."""
    expression = feature.expression
    if expression.column is not None and rows.types[expression.column].numeric and not feature.categorical:
        return 1
    values = checked_values(expression, rows, feature.categorical or None)
    if not isinstance(values, Labels):
        return values.size // len(rows)
    seen = values.seen()
    if expression.column is not None:
        refuse_rounded(seen.values, subject(expression))
    if feature.levels is not None and (outside := values.positions(feature.levels) < 0).any():
        raise DataError(
            f"{subject(expression)} has {values.describe(outside)}, which its levels= leaves out."
        )
    integers = all(rows.types[name].kind == "integer" for name in expression.columns)
    if integers and seen.values.dtype.kind == "f" and (seen.values % 1 == 0).all():
        return Seen(seen.values.astype(np.int64), None)
    return seen


def checked_values(expression: Expression, rows: FrameRows, as_labels: bool | None = None) -> Floats | Labels:
    """The values of an expression, which is known to be defined in each row and to ignore the others."""
    values = read_values(expression, rows, as_labels)
    if expression.column is None:
        if isinstance(values, Labels) or not all_finite(values):
            bad = values.codes < 0 if isinstance(values, Labels) else np.isnan(values) | infinite(values)
            if bad.any() and not expression.steps and undefined(expression, rows).any():
                # The mask found a value for these rows, so the loss of other rows has changed it.
                raise _dependence(expression)
            rows.refuse(bad, f"{expression.name} is infinite, huge or undefined", NOT_FINITE)
        if not expression.rowwise:
            _refuse_dependence(expression, rows, values)
    return values


def _refuse_dependence(expression: Expression, rows: FrameRows, values: Floats | Labels) -> None:
    """Evaluate some rows again without the rest. The extremes are where ranks, cuts and caps show."""
    as_labels = isinstance(values, Labels)
    keys = values.codes if isinstance(values, Labels) else values.reshape(len(rows), -1)[:, 0]
    alone = {0, len(rows) - 1, int(keys.argmin()), int(keys.argmax())}
    for name in expression.columns:
        if expression.fillers and (gaps := rows.missing(name, rows.types[name].numeric)) is not None:
            alone.add(int(gaps.argmax()))
        if rows.types[name].numeric:
            column = np.nan_to_num(rows.numbers(name))
            alone |= {int(column.argmin()), int(column.argmax())}
    subsets = [np.array([row]) for row in sorted(alone)] + [np.arange(len(rows))[::-2][:200]]
    for subset in subsets:
        try:
            same = _same(values, subset, read_values(expression, rows.take(subset), as_labels))
        except MMStatsError:
            same = False
        if not same:
            raise _dependence(expression)
    if expression.functions and not isinstance(values, Labels):
        _refuse_wrapping(expression, rows.take(extremes := np.array(sorted(alone))), values[extremes])


def _refuse_wrapping(expression: Expression, rows: FrameRows, values: Floats) -> None:
    """The caller's function may make a NumPy array of integers, which wraps round. Python's own cannot."""
    if not (names := [name for name in expression.columns if rows.types[name].kind == "integer"]):
        return
    try:
        exact = expression.evaluate(
            lambda name: rows.series(name).astype(object) if name in names else rows.series(name)
        )
        wrapped = not np.allclose(np.asarray(exact, dtype=float).reshape(values.shape), values, rtol=1e-6)
    except Exception:
        # Much of NumPy cannot take Python's integers.
        return
    if wrapped:
        raise FormulaError(
            f"{expression.name} overflows its integers. Write {spelt(names[0])}.astype(float) in place of "
            f"{spelt(names[0])}."
        )


def _dependence(expression: Expression) -> FormulaError:
    outside = [name for name, value in expression.constants.items() if np.iterable(value)]
    return FormulaError(
        f"{expression.name} gives a row a value that depends on the other rows, so it could not be "
        "repeated on new data. Use center(x), standardize(x) or bs(x, df=4), write the numbers out, "
        "as in pd.cut(x, [0, 10, 20]), or compute it as a column of the data first."
        + "".join(f" If {name!r} has a value for each row, make it a column." for name in outside[:1])
    )


def _same(whole: Floats | Labels, rows: Ints, part: Floats | Labels) -> bool:
    if isinstance(whole, Labels) and isinstance(part, Labels):
        return bool((part.positions(whole.values.tolist()) == whole.codes[rows]).all())
    assert isinstance(whole, np.ndarray)
    assert isinstance(part, np.ndarray)
    expected = whole[rows]
    rounding = 1e-12 * float(np.abs(whole[:1000]).max())
    return expected.shape == part.shape and np.allclose(expected, part, rtol=1e-7, atol=rounding)


def settle(feature: Feature, parts: Sequence[int | Seen], observations: float) -> Factor:
    """Join the surveys of the partitions that have rows."""
    expression = feature.expression
    labelled = [part for part in parts if isinstance(part, Seen)]
    if len({part if isinstance(part, int) else None for part in parts}) > 1:
        raise DataError(f"{expression.name} has different types in different partitions. Give it one dtype.")
    if isinstance(parts[0], int):
        check_columns(parts[0], expression.name)
        return Factor(expression, parts[0])
    seen = merge_seen(labelled)
    if not feature.categorical and seen.categories is None:
        _refuse_doubtful_labels(feature, seen, observations)
    count = len(seen.values if feature.levels is None else feature.levels)
    if count > MAX_LEVELS or _is_identifier(seen, observations):
        raise LimitError(
            f"{subject(expression)} has {count:,} different values, too many for a factor. "
            f"The limit is {MAX_LEVELS:,} levels, and well under one a row. If it is an identifier, "
            f"leave it out, as in y ~ . - {spelt(expression.columns[0])}, or pass it as groups= or clusters=."
        )
    if feature.levels is not None:
        return Factor(expression, levels=tuple(map(plain, feature.levels)))
    levels = in_order(seen)
    flags = seen.categories is None and all(isinstance(level, bool) for level in levels)
    return Factor(expression, levels=(False, True) if flags else levels)


def _is_identifier(seen: Seen, observations: float) -> bool:
    return len(seen.values) > min(MAX_LEVELS, max(_ID_LEVELS, 0.9 * observations))


def _refuse_doubtful_labels(feature: Feature, seen: Seen, observations: float) -> None:
    expression, typed = feature.expression, feature.typed
    as_levels = f", or write C({typed}) for a level a value" * (not _is_identifier(seen, observations))
    found = pd.api.types.infer_dtype(seen.values)
    if seen.values.dtype.kind in "Mm" or found in TIME_TYPES:
        duration = seen.values.dtype.kind == "m" or found.startswith("timedelta")
        if expression.column is None:
            typed = f"pd.to_datetime({typed})" if found == "date" else f"I({typed})"
        number = f"{typed}.dt.days" if duration else f"{typed}.dt.year or {typed}.dt.month"
        raise DataError(
            f"{subject(expression)} holds dates or durations. Make a number of it, as in {number}{as_levels}."
        )
    if expression.column is not None:
        refuse_spoilt_numbers(seen, expression.column, as_levels)
