"""New rows as arrays: one row out for each row in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.encoding.frame_rows import FrameRows, all_finite
from mmstats.encoding.layout import Layout
from mmstats.encoding.mask import Mask
from mmstats.formula.expression import Expression


@dataclass(frozen=True, eq=False)
class Encoded:
    """Rows that are not ``complete`` cannot be predicted, and hold zeros in ``x``, ``offset`` and ``gating``.

    ``offset`` includes the log of the exposure. A code of -1 in ``groups`` is an unseen or a missing group.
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


def defined_rows(expressions: Sequence[Expression], rows: FrameRows, among: Bools | None = None) -> Mask:
    """The rows that have all that the expressions need."""
    mask = Mask(rows)
    mask.drop("", None if among is None else ~among)
    mask.drop_missing(expressions)
    mask.drop_undefined(expressions)
    return mask


def spread(values: Any, marked: Bools, fill: float) -> Any:
    """The values of the marked rows, with ``fill`` for the others."""
    if marked.all():
        return values
    whole = np.full((len(marked), *values.shape[1:]), fill, dtype=values.dtype, order="F")
    whole[marked] = values
    return whole


def encode_matrix(
    layout: Layout, rows: FrameRows, among: Bools, unseen_allowed: bool
) -> tuple[Floats, Bools]:
    """The matrix of all rows, and which of the rows ``among`` it could be computed for."""
    mask = defined_rows(layout.expressions, rows, among)
    defined = mask.remaining()
    good = np.ones(len(defined), dtype=bool)

    def fetch(code: str) -> Any:
        factor = layout.factors[code]
        if factor.levels is not None:
            codes = factor.codes(defined, unseen_allowed)
            good[codes < 0] = False
            return np.maximum(codes, 0)
        values = factor.numbers(defined)
        if factor.expression.column is None and not all_finite(values):
            good[np.isnan(values).any(axis=1)] = False
            return np.nan_to_num(values)
        return values

    return spread(layout.assemble(len(defined), fetch), mask.keep, 0.0), spread(good, mask.keep, False)
