"""Rows in working coordinates, with all that a fit needs to know about them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.control import Control
from mmstats.engine.basis import Basis, CollinearSet, PriorRoots, learn_basis
from mmstats.engine.linalg import add_by
from mmstats.engine.moments import Moments, Totals, column_moments, group_totals
from mmstats.engine.near_aliases import set_apart
from mmstats.engine.newton import rough_tolerance
from mmstats.engine.rows import Rows
from mmstats.engine.terms import Chain, Term
from mmstats.errors import DataError
from mmstats.families import Family

# Residuals that hold less than this share of the response's scatter are lost in the rounding of the sums.
LEAST_SHARE = 1e-14
# A working column's variance may be this many times smaller than its parts', which costs four digits.
_MOST_CANCELLED = 1e4


@dataclass(frozen=True)
class Problem:
    """``rows`` are in the coordinates of ``basis``; ``moments`` describe the user's columns.

    If the rows have sampling weights (``is_sampled``), their count is the effective size. Unless it
    ``trusts_variance``, the evidence allows for counts and trials that vary more than their family says.
    ``spent`` is the degrees of freedom of whatever was fitted into the offsets. If that is the effects of
    coded factors, ``bare_rows`` are without them, and their errors add ``offset_cov`` times the dispersion to
    the covariance of the coefficients. The coefficients that predict obey the ``chains``.
    """

    rows: Rows
    family: Family
    basis: Basis
    totals: Totals
    moments: Moments
    control: Control
    is_sampled: bool = False
    has_intercept: bool = True
    trusts_variance: bool = True
    spent: float = 0.0
    bare_rows: Rows | None = None
    offset_cov: Floats | None = None
    chains: tuple[Chain, ...] = ()
    has_curves: bool = False
    has_bins: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether there are more columns than rows, so that maximum likelihood means nothing."""
        return len(self.basis.centre) > (self.totals.rows if self.is_sampled else self.totals.count).sum()

    @property
    def has_single_trials(self) -> bool:
        """Whether each row is one trial, so that its mean fixes its variance."""
        family, totals = self.family, self.totals
        return (
            family.has_trials and not family.has_dispersion and np.array_equal(totals.repeats, totals.weight)
        )

    @property
    def may_overdisperse(self) -> bool:
        """Whether the evidence is to measure a dispersion that the family fixes at 1."""
        return not (self.trusts_variance or self.family.has_dispersion or self.has_single_trials)

    @property
    def radius(self) -> float:
        """No row is longer than this, in working coordinates."""
        return float(np.hypot(np.linalg.norm(self._ends @ np.abs(self.basis.matrix)), 1))

    @property
    def working_cov(self) -> Floats:
        """The covariance of the working columns."""
        return self.basis.matrix.T @ self.moments.cov @ self.basis.matrix

    def null_information(self) -> Floats | None:
        """The null model's, of all the rows as `prepare` left them, if the moments give it sooner than a
        pass. They cannot if offsets make it differ between rows, or if a working column is a small
        difference of the user's."""
        basis, totals, family = self.basis, self.totals, self.family
        if totals.lines.sum() < 4 * basis.width or (totals.has_offsets and not family.has_fixed_information):
            return None
        mean = (self.moments.mean - basis.centre) @ basis.matrix
        mean[: basis.has_constant] = 1
        squares = self.working_cov + np.outer(mean, mean)
        most = np.sqrt(np.diag(self.moments.cov)) @ np.abs(basis.matrix)
        if (most**2 > _MOST_CANCELLED * np.diag(squares)).any():
            return None
        return (
            totals.weight.sum() * family.row_terms(np.array([basis.base]), np.ones(1)).weight * squares[None]
        )

    def reach(self, steps: Floats) -> float:
        """The most that any one of the user's columns, or the constant, moves a row's η in any of these
        steps."""
        basis = self.basis
        moves = np.abs(steps @ basis.matrix.T) * self._ends
        return float(max(moves.max(), np.abs(steps[:, : basis.has_constant]).max(initial=0)))

    @property
    def _ends(self) -> Floats:
        """How far each of the user's columns goes from its centre."""
        return np.abs([self.moments.low - self.basis.centre, self.moments.high - self.basis.centre]).max(
            axis=0
        )

    def count(self, units: Ints) -> Floats:
        """The rows of each unit, counting frequency weights and trials."""
        return by_unit(self.totals.count, units)

    def settled_change(self, count: float) -> float:
        """The step of the evidence's search, squared and in standard errors, that is negligible in so many
        rows."""
        return float(rough_tolerance(self.control.tolerance, count)) * max(count / 1000, 1)

    def least_pearson(self, units: Ints, share: float = LEAST_SHARE) -> Floats:
        """A χ² that keeps a perfect fit finite: what rounding could produce, plus this share of the whole."""
        weight, total, square = (
            by_unit(values, units)
            for values in (self.totals.weight, self.totals.weighted_response, self.totals.weighted_square)
        )
        scatter = share * np.maximum(square - total**2 / weight, 0) + 1e-26 * square + 1e-100
        return scatter / np.maximum(self.family.variance(np.abs(total / weight)), 1e-100)


def by_unit(values: Floats, units: Ints) -> Floats:
    """Add up one number a group into one a unit."""
    return add_by(units + 1, values, int(units.max()) + 2)[1:]


def prepare(
    rows: Rows,
    family: Family,
    terms: Sequence[Term],
    control: Control,
    find_sets: Callable[[Rows, Moments, Totals, Floats, list[int]], list[CollinearSet]] | None = None,
    apart: Collection[int] = (),
    sampled: bool = False,
    roots: PriorRoots | None = None,
) -> Problem:
    """Learn one basis from all the rows, and move them into it. ``rows`` must not be used afterwards."""
    totals, moments = rows.jointly(partial(group_totals, rows), partial(column_moments, rows))
    if not (np.isfinite(moments.cov).all() and np.isfinite(totals.weighted_square).all()):
        raise DataError("The data hold numbers so large that their squares overflow. Rescale them.")
    finder = find_sets and partial(find_sets, rows, moments, totals)
    count = (totals.rows if sampled else totals.count).sum()
    columns = set_apart(rows, moments, terms, count)
    basis = columns.to_original(
        learn_basis(
            columns.moments,
            columns.terms,
            count,
            _null_predictor(family, totals),
            finder,
            apart,
            roots,
            columns.aliases,
        )
    )
    if not basis.width:
        raise DataError("Every column of the model is zero in these rows, so there is nothing to estimate.")
    has_intercept = any(term.name == "Intercept" for term in terms)
    return Problem(
        rows.transform(basis.rebase), family, basis, totals, moments, control, sampled, has_intercept
    )


def _null_predictor(family: Family, totals: Totals) -> float:
    """Nearly the intercept of the model without features."""
    weight, exposure = totals.weight.sum(), totals.exposure.sum()
    mean = family.starting_mean(totals.weighted_response.sum() / weight, totals.count.sum())
    if family.link.is_multiplicative and 0 < exposure < np.inf:
        return float(np.log(mean * weight / exposure))
    return float(family.link.predictor(mean) - totals.offset.sum() / weight)
