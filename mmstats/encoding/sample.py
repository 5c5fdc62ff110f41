"""The rows that a fit uses."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.encoding.frame_rows import ColumnType, FrameRows
from mmstats.encoding.frames import as_frame
from mmstats.encoding.layout import Layout
from mmstats.encoding.planning import Plan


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
        factors = dict(layout.factors)
        for code, factor in layout.factors.items():
            if factor.levels is not None:
                ready[code] = factor.codes(rows).astype(np.int16)
            elif factor.expression.functions:
                ready[code] = factor.numbers(rows)
            if factor.expression.functions:
                factors[code] = replace(factor, expression=replace(factor.expression, functions={}))
        return cls(replace(layout, factors=factors), rows.types, ready)

    def build(self, frame: pd.DataFrame, kept: Ints, order: Ints | None, threads: int = 1) -> Floats:
        """The matrix of the rows ``kept``, or of those at the positions ``order`` among them."""
        rows = FrameRows(frame, self.types, chosen=None if len(kept) == len(frame) else kept)
        if order is not None:
            order = np.asarray(order, dtype=np.intp)
            rows = rows.reordered(order)

        def fetch(code: str) -> Any:
            if code not in self.ready:
                return self.layout.factors[code].numbers(rows)
            values = self.ready[code] if order is None else self.ready[code][order]
            return values.astype(np.intp) if values.ndim == 1 else values

        return self.layout.assemble(len(rows), fetch, threads)


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """The rows at the positions ``kept`` of ``frame``, which is the caller's whole data.

    Every array has a value for each row used. A binomial ``y`` is a proportion, of ``trials`` if that is
    given. ``offset`` does not include the exposure. ``plan`` and ``arrays``, the arguments that were not
    columns, are what it takes to learn the design again from other rows. ``unread`` has the columns of a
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
    plan: Plan | None = None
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
