"""Average marginal effects: how far the mean prediction moves with one variable, through every term that
reads it.

Between which two values a variable is moved in each row, to measure its marginal effect.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.data.labels import in_order
from mmstats.data.rows import FrameRows
from mmstats.design.design import Design
from mmstats.design.layout import Layout
from mmstats.design.sample import Encoded, encode_matrix
from mmstats.display.numbers import list_names
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.inference.wald import quantile
from mmstats.runtime.lazy import cached_property
from mmstats.scoring.model import ScoredRows, ScoringModel, weights_of
from mmstats.similarity import f_logsf
from mmstats.tables.anova import INFERRED, Inferred
from mmstats.terms.base import Term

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
    factors = [factor for factor in layout.terms.values() if name in factor.expression.columns]
    stepped = [factor for factor in factors if factor.levels is not None]
    if rows.types[name].numeric and len(stepped) < len(factors):
        values = seen.numbers(name)
        if ((values > np.nanmin(values)) & (values < np.nanmax(values))).any():
            yield _slope(name, layout, factors, rows, values[~np.isnan(values)])
            return
    if len(factors) == 1 == len(stepped) == len(stepped[0].expression.columns):
        names, codes = stepped[0].points, stepped[0].read(seen, "nan")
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


def _slope(name: str, layout: Layout, factors: Sequence[Term], rows: FrameRows, seen: Floats) -> Move:
    """A derivative where the columns have one. Else a difference that reaches the neighbouring values."""
    x, index, sd = rows.numbers(name), rows.column(name).index, np.std(seen)
    kept = ~np.any([each.jumps_at(rows) for each in factors], axis=0)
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


def _reference(layout: Layout, factors: Sequence[Term], labels: list[Any]) -> int:
    """The position among the labels of the formula's reference level, or 0."""
    for product in layout.products:
        for code, contrast in product.items():
            factor = layout.terms[code]
            if (
                contrast
                and contrast.reference is not None
                and factor in factors
                and factor.points[contrast.reference] in labels
            ):
                return labels.index(factor.points[contrast.reference])
    return 0


_ROUNDING = 1e-8


class Subset(NamedTuple):
    """Some rows, by position, with the estimate that serves them, and the coefficients that stand for it in
    predictions."""

    label: Any
    rows: Ints | slice
    source: Inferred
    coefs: Floats


class _Counterfactual(NamedTuple):
    """The rows at other values of the variable: the change in its columns and in the offset, and the
    predicting η."""

    change: Floats
    shift: Floats
    eta: Floats


@dataclass(frozen=True, eq=False)
class Margins:
    """``frame`` has the data of the ``encoded`` rows, which are all complete. ``own`` has the fit's own rows,
    if they are at hand."""

    scoring: ScoringModel
    frame: pd.DataFrame
    own: pd.DataFrame | None
    encoded: Encoded
    subsets: Sequence[Subset]
    alpha: float

    def table(self, variables: Sequence[str], by: str | None) -> pd.DataFrame:
        """A row for each subset and each slope or contrast. ``by`` is the column that makes the subsets."""
        found = [row for name in variables for row in self._of_variable(name)]
        table = pd.DataFrame(found, columns=["by", "term", "contrast", "estimate", *INFERRED])
        table.insert(6, "statistic", table["unpruned"] / table["std_error"].where(table["pvalue"].notna()))
        if by is None:
            return table.drop(columns="by")
        return table.rename(columns={"by": f"by_{by}" if by in table else by})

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
        return weights_of(self.encoded).cases

    @cached_property
    def _average_row(self) -> tuple[Floats, float]:
        """The mean of the rows under their information, and that information for each unit of weight."""
        family = self.scoring.family
        information = self._weight * family.row_terms(self._eta, family.mean(self._eta)).weight
        return information @ self.encoded.x / information.sum(), information.sum() / self._weight.sum()

    def _of_variable(self, name: str) -> Iterator[tuple[Any, ...]]:
        design = self.scoring.design
        terms = [t for t, term in enumerate(design.spans) if name in term.variables]
        columns = np.flatnonzero(
            np.repeat(np.isin(np.arange(len(design.spans)), terms), [term.width for term in design.spans])
        )
        layout = design.layout.subset(terms)

        def side(values: Any) -> _Counterfactual:
            rows = FrameRows(self.frame, design.types, {name: values})
            x, complete, _ = encode_matrix(layout, rows, np.ones(len(rows), dtype=bool), "nan")
            change = np.where(complete[:, None], x - self.encoded.x[:, columns], np.nan)
            shift = np.zeros(len(rows))
            if name in in_offset:
                moved = self.frame.assign(**{name: values.array})
                shift = design.encode(moved, unseen="nan", with_groups=False).offset - self.encoded.offset
            eta = self._eta + self.scoring.weighted_sum(self.encoded, change.T, columns) + shift
            return _Counterfactual(change, shift, eta)

        in_offset = {column for each in design.offsets for column in each.columns}
        in_offset.update(design.role_columns.get(role, "") for role in ("offset", "exposure"))
        base, given = None, FrameRows(self.frame, design.types)
        seen = given if self.own is None or self.own is self.frame else FrameRows(self.own, design.types)
        for contrast, low, high, step in moves(name, layout, given, seen):
            base, other = base or side(low), side(high)
            for subset, eta in zip(self.subsets, self._unpruned, strict=True):
                yield subset.label, name, contrast, *self._average(subset, eta, columns, base, other, step)
        if base is None and self.own is None:
            raise UnavailableError(
                f"{name} has one value in these rows, and the result lacks the fit's own to take another "
                f"from. Pass more rows with by={name!r}, or name the other variables."
            )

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
        found, gradient, slopes = np.zeros(2), np.zeros(len(coefs)), np.zeros(len(eta))
        for sign, each in ((1, high), (-1, low)):
            change = np.nan_to_num(each.change[rows])
            moved = eta + change @ coefs[columns] + each.shift[rows]
            found += sign * np.nan_to_num(family.mean(np.array([each.eta[rows], moved]))) @ per_step
            slope = sign * per_step * family.link.slope(moved)
            slopes += slope
            gradient[columns] += slope @ change
        gradient, extra = self._at_own_levels(subset.source, gradient + slopes @ self.encoded.x[rows])
        return [found[0], *_delta_method(subset.source, found[1], gradient, extra, columns, self.alpha)]

    def _at_own_levels(self, source: Inferred, gradient: Floats) -> tuple[Floats, float]:
        """The common intercept is as uncertain as the groups are unlike, but the rows keep their own. So the
        gradient at a fixed average η, and the variance that this average adds, as all the rows measure it."""
        names = self.scoring.design.columns
        if source.record.scoring.is_single or "Intercept" not in names:
            return gradient, 0.0
        pull, (centre, information) = gradient[names.index("Intercept")], self._average_row
        variance = np.nan_to_num(source.wald.estimate.dispersion) / information
        return gradient - pull * centre, float(pull**2 * variance / source.record.totals.weight.sum())


def _delta_method(
    source: Inferred, value: float, gradient: Floats, extra: float, columns: Ints, alpha: float
) -> list[float]:
    """The numbers `INFERRED` of an effect that moves these ``columns``, with some ``extra`` variance."""
    wald, sizes = source.wald, source.record.columns.sizes
    # What differences leave of a zero must not make the effect rest on a coefficient that is not known.
    gradient = gradient * (np.abs(gradient / sizes) > _ROUNDING * np.abs(gradient / sizes).max())
    known = source.is_estimable(gradient[None], 1e3 * _ROUNDING)[0]
    rows = (gradient * (wald.known | wald.estimate.unmeasured))[None]
    error = float(np.sqrt(wald.estimate.cov.variances(rows)[0] + extra)) if wald.estimate.cov else np.nan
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


MAX_SUBSETS = 1000


def margin_subsets(
    rows: ScoredRows, by: str | None, whole: Inferred, models: Mapping[str, Inferred]
) -> list[Subset]:
    """Rows that all belong to one model take its estimate, and any others the common one."""
    scoring = whole.record.scoring
    common = scoring.coefs[0] if scoring.pooled is None else scoring.pooled
    if by is None:
        return [Subset(None, slice(None), whole, common)]
    values, found = rows.column(by, "by"), []
    if (count := values.nunique()) > MAX_SUBSETS:
        raise LimitError(
            f"{by} has {count:,} values, and by= takes at most {MAX_SUBSETS:,}. Cut it into bands, as "
            "with pd.qcut."
        )
    model_of = np.zeros(len(values), np.intp) if scoring.pooled is None else scoring.model_of(rows.encoded)
    for label, own in values.groupby(values, observed=True).indices.items():
        model = np.unique(model_of[own])
        if len(model) == 1 and model[0] < len(scoring.coefs):
            found.append(Subset(label, own, models[scoring.labels[model[0]]], scoring.coefs[model[0]]))
        else:
            found.append(Subset(label, own, whole, common))
    return found


def margin_variables(design: Design, variables: str | Sequence[str] | None) -> list[str]:
    """The data columns that were asked for, or all that the terms read."""
    known = list(dict.fromkeys(name for span in design.spans for name in span.variables))
    if variables is None:
        return known
    wanted = [variables] if isinstance(variables, str) else list(variables)
    if unknown := [name for name in wanted if name not in known]:
        raise OptionError(f"margins() takes some of {list_names(known)}, not {unknown[0]!r}.")
    return wanted
