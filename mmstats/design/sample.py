"""The rows that a fit uses.

New rows as arrays: one row out for each row in.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.expressions import defined_rows, spread
from mmstats.data.frames import as_frame
from mmstats.data.rows import ColumnType, FrameRows, all_finite
from mmstats.design.layout import Layout
from mmstats.errors import DataError, FormulaError
from mmstats.terms.base import Term
from mmstats.terms.factor import Factor


@dataclass(frozen=True, eq=False)
class Recipe:
    """What it takes to build a matrix of the rows used, again and again, without keeping one.

    ``ready`` has the factors' codes, and whatever the caller's own functions gave: they may not pickle, and
    may give something else later. All other numbers are read from the frame each time.
    """

    layout: Layout
    types: Mapping[str, ColumnType]
    ready: Mapping[str, Any]

    @classmethod
    def prepare(cls, layout: Layout, rows: FrameRows) -> "Recipe":
        """Read what is worth keeping from the rows used."""
        ready: dict[str, Any] = {}
        factors = dict(layout.terms)
        for code, factor in layout.terms.items():
            if factor.levels is not None:
                ready[code] = factor.read(rows).astype(np.int16)
            elif factor.expression.functions:
                ready[code] = factor.read(rows)
            if factor.expression.functions:
                factors[code] = replace(factor, expression=replace(factor.expression, functions={}))
        return cls(replace(layout, terms=factors), rows.types, ready)

    def build(self, frame: pd.DataFrame, kept: Ints, order: Ints | None, threads: int = 1) -> Floats:
        """The matrix of the rows ``kept``, or of those at the positions ``order`` among them."""
        rows = FrameRows(frame, self.types, chosen=None if len(kept) == len(frame) else kept)
        if order is not None:
            order = np.asarray(order, dtype=np.intp)
            rows = rows.reordered(order)

        def fetch(code: str) -> Any:
            if code not in self.ready:
                return self.layout.terms[code].read(rows)
            values = self.ready[code] if order is None else self.ready[code][order]
            return values.astype(np.intp) if values.ndim == 1 else values

        return self.layout.assemble(len(rows), fetch, threads)


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """The rows at the positions ``kept`` of ``frame``, which is the caller's whole data.

    Every array has a value for each row used. A binomial ``y`` is a proportion, of ``trials`` if that is
    given. ``offset`` does not include the exposure. ``arrays`` are the arguments that were not
    columns. ``unread`` has the columns of a
    polars frame that the fit did not convert, which ``frame`` has by name alone. ``cells`` (rows × factors)
    is for the design's `tallied` factors, of which the first ``n_coded`` have no columns.
    """

    frame: pd.DataFrame
    kept: Ints
    y: Floats
    trials: Floats | None
    freq_weights: Floats | None
    var_weights: Floats | None
    offset: Floats | None
    exposure: Floats | None
    groups: Ints | None
    clusters: Ints | None
    features: Recipe
    gating: Recipe | None
    arrays: Mapping[str, pd.Series] = field(default_factory=dict)
    unread: Any = None
    exposure_power: float = 0.0
    cells: Ints | None = None
    n_coded: int = 0

    @property
    def precision(self) -> Floats | None:
        """The variance weights, times the power of the exposure that the family asks for."""
        if self.exposure is None or not self.exposure_power:
            return self.var_weights
        return self.exposure**self.exposure_power * (1 if self.var_weights is None else self.var_weights)

    def data(self, wanted: Collection[str] | None = None) -> pd.DataFrame:
        """``frame``, with the values of all its columns, or at least of those ``wanted``."""
        if self.unread is None:
            return self.frame
        rest = as_frame(self.unread, wanted)
        return pd.concat([self.frame.drop(columns=rest.columns), rest], axis=1)[self.frame.columns]

    @property
    def index(self) -> pd.Index:
        """The labels of the rows used."""
        return self.frame.index if len(self.kept) == len(self.frame) else self.frame.index[self.kept]

    def matrix(self, order: Ints | None = None, threads: int = 1) -> Floats:
        """A new design matrix in Fortran order. ``order`` picks positions among the rows used."""
        return self.features.build(self.frame, self.kept, order, threads)

    def gating_matrix(self, order: Ints | None = None) -> Floats | None:
        """The same for the gating formula, or None if there is none."""
        return None if self.gating is None else self.gating.build(self.frame, self.kept, order)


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
    optional = set() if needed is None else layout.terms.keys() - layout.terms_of(needed)
    expressions = [factor.expression for code, factor in layout.terms.items() if code not in optional]
    mask = defined_rows(expressions, rows, among)
    defined = mask.remaining()
    good, whole = np.ones((2, len(defined)), dtype=bool)

    def fetch(code: str) -> Any:
        factor = layout.terms[code]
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
        codes[:, place] = spread(factors[place].read(mask.remaining(), unseen), mask.keep, -1)
    return codes, among & (codes >= 0).all(axis=1)


def _read(factor: Term, rows: FrameRows, unseen: str) -> tuple[Any, Any]:
    """A factor's codes or numbers, and which rows have them. None means all."""
    if factor.levels is not None:
        codes = factor.read(rows, unseen)
        return np.maximum(codes, 0), codes >= 0
    values = factor.read(rows)
    if factor.expression.column is None and not all_finite(values):
        return np.nan_to_num(values), ~np.isnan(values).any(axis=1)
    return values, None


def _absent(factor: Term, rows: FrameRows) -> tuple[Any, Bools]:
    """Stand-ins for a factor that no row has."""
    shape = (len(rows), factor.width) if factor.levels is None else len(rows)
    return np.broadcast_to(0.0 if factor.levels is None else 0, shape), np.zeros(len(rows), dtype=bool)


def _attempt(factor: Term, rows: FrameRows, unseen: str) -> tuple[Any, Bools | None]:
    """As `_read`, for a factor whose columns may be absent or hold anything."""
    try:
        mask = defined_rows([factor.expression], rows)
        values, known = _read(factor, mask.remaining(), "pooled" if unseen == "pooled" else "nan")
    except (DataError, FormulaError):
        return _absent(factor, rows)
    return spread(values, mask.keep, 0), mask.keep if known is None else spread(known, mask.keep, False)


def total_offset(sample: Sample) -> Floats | None:
    """The offset plus the log of the exposure."""
    if sample.exposure is None:
        return sample.offset
    return np.log(sample.exposure) + (0 if sample.offset is None else sample.offset)


def encode_sample(sample: Sample, rows: Ints | None = None) -> Encoded:
    """The rows used, or those at some positions among them, in the form that new rows take."""
    chosen = slice(None) if rows is None else rows
    x, offset = sample.matrix(rows), total_offset(sample)
    given = {name: getattr(sample, name) for name in ("groups", "y", "trials", "freq_weights")}
    vectors: dict[str, Any] = {
        name: value[chosen]
        for name, value in (given | {"var_weights": sample.precision}).items()
        if value is not None
    }
    return Encoded(
        index=sample.index[chosen],
        x=x,
        complete=np.ones(len(x), dtype=bool),
        offset=np.zeros(len(x)) if offset is None else offset[chosen],
        gating=sample.gating_matrix(rows),
        codes=sample.cells[chosen, : sample.n_coded] if sample.cells is not None and sample.n_coded else None,
        **vectors,
    )
