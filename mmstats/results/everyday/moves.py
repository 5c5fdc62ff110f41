"""Between which two values a variable is moved in each row, to measure its marginal effect."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.encoding.encoded import encode_matrix
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.labels import in_order
from mmstats.encoding.layout import Layout
from mmstats.errors import LimitError

# The step of a derivative in standard deviations; and one that is wide enough to cross the jumps of a step
# function.
_STEP, _WIDE_STEP = 1e-5, 0.1
MAX_LEVELS_COMPARED = 200


class Move(NamedTuple):
    """A row whose ``distance`` is NaN is left out."""

    label: str
    low: pd.Series
    high: pd.Series
    distance: Floats | float = 1.0


def moves(name: str, layout: Layout, rows: FrameRows, seen: FrameRows) -> Iterator[Move]:
    """A slope, or each level against the reference: ``low`` is the same in all. The variable's range and
    levels are those of the rows ``seen``."""
    factors = [factor for factor in layout.factors.values() if name in factor.expression.columns]
    stepped = [factor for factor in factors if factor.levels is not None]
    if rows.types[name].numeric and len(stepped) < len(factors):
        values = seen.numbers(name)
        if ((values > np.nanmin(values)) & (values < np.nanmax(values))).any():
            yield _slope(name, layout, factors, rows, values[~np.isnan(values)])
            return
    if len(factors) == 1 == len(stepped) == len(stepped[0].expression.columns):
        names, codes = stepped[0].points, stepped[0].codes(seen, "nan")
    else:
        labels = seen.labels(name)
        codes = labels.positions(names := in_order(labels.seen()))
    # One row of each level lends its value to all the others.
    present, examples = np.unique(codes, return_index=True)
    levels = [(names[code], at) for code, at in zip(present, examples, strict=True) if 0 <= code < len(names)]
    if len(levels) > MAX_LEVELS_COMPARED:
        raise LimitError(
            f"{name} has {len(levels):,} levels, and margins() compares at most {MAX_LEVELS_COMPARED}. "
            "Name the other variables, and see effects() for this one."
        )
    if levels:
        base, first = levels.pop(_reference(layout, stepped, [label for label, _ in levels]))
        column = seen.column(name)
        low = column.iloc[np.full(len(rows), first)]
        for label, at in levels:
            yield Move(f"{label} - {base}", low, column.iloc[np.full(len(rows), at)])


def _slope(name: str, layout: Layout, factors: Sequence[Factor], rows: FrameRows, seen: Floats) -> Move:
    """A derivative where the columns have one. Else a difference that reaches the neighbouring values."""
    x, index, sd = rows.numbers(name), rows.column(name).index, np.std(seen)
    kept = ~np.any([each.is_off_curve(rows) for each in factors], axis=0)
    # At the ends of the range a curve goes flat, and a root has no value beyond.
    least, most = np.minimum(seen.min(), x), np.maximum(seen.max(), x)

    def between(low: Floats, high: Floats) -> Move:
        low, high = np.maximum(low, least), np.minimum(high, most)
        return Move(
            "slope", pd.Series(low, index), pd.Series(high, index), np.where(kept, high - low, np.nan)
        )

    def variation(move: Move) -> Floats:
        """How far each column moves for a unit of the variable, over all the rows."""
        (low, below, _), (high, above, _) = (
            encode_matrix(layout, FrameRows(rows.frame, rows.types, {name: each}), kept, "nan")
            for each in (move.low, move.high)
        )
        used = below & above & (move.distance > 0)
        return np.divide(1, move.distance, out=np.zeros(len(x)), where=used) @ np.abs(high - low)

    step = _STEP * np.where(x == 0, sd, np.minimum(np.abs(x), sd))
    narrow = between(x - step, x + step)
    if all(each.expression.column == name and each.levels is None for each in factors):
        return narrow
    values = np.unique(seen)
    below = values.take(np.searchsorted(values, x) - 1, mode="clip")
    above = values.take(np.searchsorted(values, x, "right"), mode="clip")
    wide = between(np.minimum(x - _WIDE_STEP * sd, below), np.maximum(x + _WIDE_STEP * sd, above))
    if any(each.levels is not None for each in factors):
        return wide
    # A jump that some rows sit on looks steeper as the step shrinks, and one that none do is not seen.
    fine, coarse = variation(narrow), variation(between(x - 10 * step, x + 10 * step))
    return wide if ((fine > 2 * coarse) | ((fine == 0) & (variation(wide) > 0))).any() else narrow


def _reference(layout: Layout, factors: Sequence[Factor], labels: list[Any]) -> int:
    """The position among the labels of the formula's reference level, or 0."""
    for product in layout.products:
        for code, contrast in product.items():
            factor = layout.factors[code]
            if (
                contrast
                and contrast.reference is not None
                and factor in factors
                and factor.points[contrast.reference] in labels
            ):
                return labels.index(factor.points[contrast.reference])
    return 0
