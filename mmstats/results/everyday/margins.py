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
from mmstats.encoding.frame_rows import FrameRows
from mmstats.errors import UnavailableError
from mmstats.inference.wald import quantile
from mmstats.results.everyday.moves import moves
from mmstats.results.everyday.source import INFERRED, Inferred
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.rows import weights_of
from mmstats.similarity import f_logsf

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
        return weights_of(self.encoded).cases

    @cached_property
    def _average_row(self) -> tuple[Floats, float]:
        """The mean of the rows under their information, and that information for each unit of weight."""
        family = self.scoring.family
        information = self._weight * family.row_terms(self._eta, family.mean(self._eta)).weight
        return information @ self.encoded.x / information.sum(), information.sum() / self._weight.sum()

    def _of_variable(self, name: str) -> Iterator[tuple[Any, ...]]:
        design = self.scoring.design
        terms = [t for t, term in enumerate(design.terms) if name in term.variables]
        columns = np.flatnonzero(
            np.repeat(np.isin(np.arange(len(design.terms)), terms), [term.width for term in design.terms])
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
