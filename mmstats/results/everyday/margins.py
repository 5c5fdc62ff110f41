"""Average marginal effects: how far the mean prediction moves with one variable, through every term that
reads it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.encoding import Encoded
from mmstats.encoding.encoded import encode_matrix
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.labels import in_order
from mmstats.encoding.layout import Layout
from mmstats.errors import LimitError
from mmstats.inference.wald import quantile
from mmstats.results.everyday.source import INFERRED, Inferred
from mmstats.scoring.model import ScoringModel
from mmstats.similarity import f_logsf

# The step of a derivative in standard deviations; and one that is wide enough to cross the jumps of a step
# function.
_STEP, _WIDE_STEP = 1e-5, 0.1
_ROUNDING = 1e-8
MAX_LEVELS_COMPARED = 200


class Subset(NamedTuple):
    """Some rows, by position, with the estimate that serves them, and the coefficients that stand for it in
    predictions."""

    label: Any
    rows: Ints | slice
    source: Inferred
    coefs: Floats


class _Counterfactual(NamedTuple):
    """The rows at other values of the variable: the change in its columns, and the predicting η."""

    change: Floats
    eta: Floats


@dataclass(frozen=True, eq=False)
class Margins:
    """``frame`` has the data of the ``encoded`` rows, which are all complete."""

    scoring: ScoringModel
    frame: pd.DataFrame
    encoded: Encoded
    subsets: Sequence[Subset]
    alpha: float

    def table(self, variables: Sequence[str]) -> pd.DataFrame:
        """A row for each subset and each slope or contrast."""
        found = [row for name in variables for row in self._of_variable(name)]
        table = pd.DataFrame(found, columns=["by", "term", "contrast", "estimate", *INFERRED])
        table.insert(6, "statistic", table["unpruned"] / table["std_error"].where(table["pvalue"].notna()))
        return table

    @cached_property
    def _eta(self) -> Floats:
        return self.scoring.eta(self.encoded)

    @cached_property
    def _unpruned(self) -> list[Floats]:
        """Each subset's η. What its estimate does not cover, as a group's own intercept, is held as it
        predicts."""
        x = self.encoded.x
        return [
            self._eta[each.rows] + x[each.rows] @ (each.source.wald.estimate.coefs - each.coefs)
            for each in self.subsets
        ]

    @cached_property
    def _weight(self) -> Floats:
        given = (self.encoded.trials, self.encoded.freq_weights, np.ones(len(self._eta)))
        return np.nan_to_num(np.prod([each for each in given if each is not None], axis=0))

    def _of_variable(self, name: str) -> Iterator[tuple[Any, ...]]:
        design = self.scoring.design
        terms = [t for t, term in enumerate(design.terms) if name in term.variables]
        columns = np.flatnonzero(
            np.repeat(np.isin(np.arange(len(design.terms)), terms), [term.width for term in design.terms])
        )
        layout = design.layout.subset(terms)
        coefs = self.scoring.row_coefs(self.encoded, columns)
        frame = self.frame[
            list(dict.fromkeys(column for each in layout.expressions for column in each.columns))
        ]

        def side(values: Any) -> _Counterfactual:
            rows = FrameRows(frame, design.types, {name: values})
            x, complete, _ = encode_matrix(layout, rows, np.ones(len(frame), dtype=bool), "nan")
            change = np.where(complete[:, None], x - self.encoded.x[:, columns], np.nan)
            return _Counterfactual(change, self._eta + np.vecdot(change, coefs))

        base = None
        for contrast, low, high, step in _comparisons(name, layout, FrameRows(frame, design.types)):
            base, other = base or side(low), side(high)
            for subset, eta in zip(self.subsets, self._unpruned, strict=True):
                yield subset.label, name, contrast, *self._average(subset, eta, columns, base, other, step)

    def _average(
        self,
        subset: Subset,
        eta: Floats,
        columns: Ints,
        low: _Counterfactual,
        high: _Counterfactual,
        step: Floats | float,
    ) -> list[float]:
        """The estimate that predicts, and the delta method's numbers."""
        family, rows, coefs = self.scoring.family, subset.rows, subset.source.wald.estimate.coefs
        per_step = np.where(np.isnan(high.eta - low.eta + step), 0, self._weight)[rows]
        with np.errstate(all="ignore"):
            per_step = np.nan_to_num(
                per_step / per_step.sum() / np.broadcast_to(step, len(self._eta))[rows], posinf=0
            )
        found, gradient = np.zeros(2), np.zeros(len(coefs))
        for sign, each in ((1, high), (-1, low)):
            change = np.nan_to_num(each.change[rows])
            moved = eta + change @ coefs[columns]
            found += sign * np.nan_to_num(family.mean(np.array([each.eta[rows], moved]))) @ per_step
            slope = sign * per_step * family.link.slope(moved)
            gradient += slope @ self.encoded.x[rows]
            gradient[columns] += slope @ change
        return [found[0], *_delta_method(subset.source, found[1], gradient, columns, self.alpha)]


def _delta_method(
    source: Inferred, value: float, gradient: Floats, columns: Ints, alpha: float
) -> list[float]:
    """The numbers `INFERRED` of an effect that moves these ``columns``."""
    wald, sizes, null = source.wald, source.record.columns.sizes, source.null
    # What differences leave of a zero must not make the effect rest on a coefficient that is not known.
    gradient = gradient * (np.abs(gradient / sizes) > _ROUNDING * np.abs(gradient / sizes).max())
    known = (np.abs(gradient @ null) <= 1e3 * _ROUNDING * (np.abs(gradient) @ np.abs(null))).all()
    rows = (gradient * (wald.known | wald.estimate.unmeasured))[None]
    error = float(np.sqrt(wald.estimate.cov.variances(rows)[0])) if wald.estimate.cov else np.nan
    # The other coefficients only set the rows' means, so the effect's own decide its degrees of freedom.
    df = float(wald.estimate.degrees(rows * np.isin(np.arange(len(sizes)), columns))[0])
    if not (known and error > 0 and df):
        return [value, *[np.nan] * 4]
    reach, is_chosen = float(quantile(alpha, df)) * error, np.isin(columns, wald.chosen).any()
    return [
        value,
        error,
        np.nan if is_chosen else float(np.exp(f_logsf((value / error) ** 2, 1, df))),
        value - reach,
        value + reach,
    ]


def _comparisons(
    name: str, layout: Layout, rows: FrameRows
) -> Iterator[tuple[str, pd.Series, pd.Series, Floats | float]]:
    """Each label, with the variable's two values in each row, and their distance. The first values are the
    same in all."""
    factors = [factor for factor in layout.factors.values() if name in factor.expression.columns]
    stepped = [factor for factor in factors if factor.levels is not None]
    column = rows.column(name)
    if rows.types[name].numeric and len(stepped) < len(factors):
        x = rows.numbers(name)
        low, high, sd = np.nanmin(x), np.nanmax(x), np.nanstd(x)
        if ((x > low) & (x < high)).any():
            step = _WIDE_STEP * sd if stepped else _STEP * np.where(x == 0, sd, np.minimum(np.abs(x), sd))
            # At the ends of the range a curve goes flat, and a root has no value beyond.
            below, above = np.maximum(x - step, low), np.minimum(x + step, high)
            yield "slope", pd.Series(below, column.index), pd.Series(above, column.index), above - below
            return
    if len(factors) == 1 == len(stepped) == len(stepped[0].expression.columns):
        names, codes = stepped[0].points, stepped[0].codes(rows, "nan")
    else:
        labels = rows.labels(name)
        codes = labels.positions(names := in_order(labels.seen()))
    # One row of each level lends its value to all the others.
    present, examples = np.unique(codes, return_index=True)
    levels = [
        (names[code], column.iloc[np.full(len(column), at)])
        for code, at in zip(present, examples, strict=True)
        if 0 <= code < len(names)
    ]
    if len(levels) > MAX_LEVELS_COMPARED:
        raise LimitError(
            f"{name} has {len(levels):,} levels, and margins() compares at most {MAX_LEVELS_COMPARED}. "
            "Name the other variables, and see effects() for this one."
        )
    reference = _reference(layout, stepped, [label for label, _ in levels])
    for label, values in levels[:reference] + levels[reference + 1 :]:
        yield f"{label} - {levels[reference][0]}", levels[reference][1], values, 1.0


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
