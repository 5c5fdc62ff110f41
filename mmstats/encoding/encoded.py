"""New rows as arrays: one row out for each row in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import FrameRows, all_finite
from mmstats.encoding.layout import Layout
from mmstats.encoding.mask import defined_rows, spread
from mmstats.errors import DataError, FormulaError


@dataclass(frozen=True, eq=False)
class Encoded:
    """Rows that are not ``complete`` cannot be predicted, and hold zeros in ``x``, ``offset`` and ``gating``.

    ``offset`` includes the log of the exposure. A code of -1 in ``groups`` is an unseen or a missing group.
    Rows marked ``partial`` lack only what the caller could do without, and hold stand-ins in those columns.
    ``codes`` (rows × factors) has the levels of the factors that are held as codes.
    """

    index: pd.Index
    x: Floats
    complete: Bools
    offset: Floats
    groups: Ints | None = None
    gating: Floats | None = None
    y: Floats | None = None
    trials: Floats | None = None
    freq_weights: Floats | None = None
    var_weights: Floats | None = None
    partial: Bools | bool = False
    codes: Ints | None = None


def encode_matrix(
    layout: Layout,
    rows: FrameRows,
    among: Bools,
    unseen: str,
    needed: Bools | None = None,
    only: bool = False,
) -> tuple[Floats, Bools, Bools]:
    """The matrix, which of the rows ``among`` have its ``needed`` columns, and which lack any other.

    With ``only``, no other is read.
    """
    optional = set() if needed is None else layout.factors.keys() - layout.factors_of(needed)
    expressions = [factor.expression for code, factor in layout.factors.items() if code not in optional]
    mask = defined_rows(expressions, rows, among)
    defined = mask.remaining()
    good, whole = np.ones((2, len(defined)), dtype=bool)

    def fetch(code: str) -> Any:
        factor = layout.factors[code]
        if code in optional:
            marks = whole
            values, known = _absent(factor, defined) if only else _attempt(factor, defined, unseen)
        else:
            marks, (values, known) = good, _read(factor, defined, unseen)
        if known is not None:
            marks &= known
        return values

    x = layout.assemble(len(defined), fetch)
    return spread(x, mask.keep, 0.0), spread(good, mask.keep, False), spread(~whole, mask.keep, False)


def encode_levels(
    factors: Sequence[Factor], rows: FrameRows, among: Bools, unseen: str, needed: Sequence[bool] | None
) -> tuple[Ints, Bools]:
    """The codes (rows × factors), and which of the rows ``among`` have those that are ``needed``. The others
    are not read, and get the code of a new level."""
    codes = np.tile([len(factor.levels or ()) for factor in factors], (len(rows), 1))
    for place in np.flatnonzero([True] * len(factors) if needed is None else needed).tolist():
        mask = defined_rows([factors[place].expression], rows, among)
        codes[:, place] = spread(factors[place].codes(mask.remaining(), unseen), mask.keep, -1)
    return codes, among & (codes >= 0).all(axis=1)


def _read(factor: Factor, rows: FrameRows, unseen: str) -> tuple[Any, Any]:
    """A factor's codes or numbers, and which rows have them. None means all."""
    if factor.levels is not None:
        codes = factor.codes(rows, unseen)
        return np.maximum(codes, 0), codes >= 0
    values = factor.numbers(rows)
    if factor.expression.column is None and not all_finite(values):
        return np.nan_to_num(values), ~np.isnan(values).any(axis=1)
    return values, None


def _absent(factor: Factor, rows: FrameRows) -> tuple[Any, Bools]:
    """Stand-ins for a factor that no row has."""
    shape = (len(rows), factor.width) if factor.levels is None else len(rows)
    return np.broadcast_to(0.0 if factor.levels is None else 0, shape), np.zeros(len(rows), dtype=bool)


def _attempt(factor: Factor, rows: FrameRows, unseen: str) -> tuple[Any, Bools | None]:
    """As `_read`, for a factor whose columns may be absent or hold anything."""
    try:
        mask = defined_rows([factor.expression], rows)
        values, known = _read(factor, mask.remaining(), "pooled" if unseen == "pooled" else "nan")
    except (DataError, FormulaError):
        return _absent(factor, rows)
    return spread(values, mask.keep, 0), mask.keep if known is None else spread(known, mask.keep, False)
