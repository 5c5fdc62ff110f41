"""How much each group's rows can show of a difference between it and other groups.

How large a difference the tests of a multilevel fit would have seen. It needs no rows.

Suppose that one group alone differs from those that it was not told from. The test's statistic is then close
to a noncentral F, with the degrees of freedom that the test itself would have.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.linalg import add_by, inverse_root, trace
from mmstats.families import Family
from mmstats.inference.groupwise import PRIOR_DF
from mmstats.models.multilevel.questions import GroupTests


@dataclass(frozen=True, eq=False)
class GroupInformation:
    """A row a group, with one column for the intercept and one for a typical standardised slope.

    ``own`` is the information at unit dispersion. ``among_all`` and ``in_model`` are what is left of it for a
    difference, once coefficients common to all groups, or to those that share them with it, are fitted.
    Little is left if its features are unlike theirs. The tests take the variance for ``dispersions`` times
    the family's, on ``df`` degrees of freedom. ``slopes`` counts the slopes that may differ.
    """

    own: Floats
    among_all: Floats
    in_model: Floats
    dispersions: Floats
    df: Floats
    slopes: int


def group_information(tests: GroupTests, assignment: Ints, sets: Ints) -> GroupInformation:
    """``sets`` are those of the groups that share their slopes."""
    information, first, slopes = tests.sums.information, tests.problem.basis.has_constant, tests.slope_columns
    own = np.einsum("gjj->gj", information)

    def left(owner: Ints) -> Floats:
        root = inverse_root(add_by(owner, information, int(owner.max()) + 1)).inverse
        kept = own - ((information @ root[owner]) ** 2).sum(axis=2)
        return np.where(kept > 1e-9 * own, kept, 0)

    def typical(of_intercept: Floats, of_slopes: Floats) -> Floats:
        return np.column_stack(
            [of_intercept[:, 0] * first, of_slopes[:, slopes].sum(axis=1) / max(len(slopes), 1)]
        )

    scatters = tests.intercept_scatter() if first else tests.scatter(), tests.scatter()
    dispersions = []
    for scatter, span in zip(scatters, (slice(1), slice(int(first), None)), strict=True):
        given = trace(scatter.fits.information[:, span, span])
        ratio = trace(scatter.cautious(scatter.fits.information)[:, span, span]) / (given + 1e-300)
        dispersions.append(np.where(given > 0, ratio, scatter.pooled))
    among_all = left(0 * sets)
    return GroupInformation(
        *(typical(own, own), typical(among_all, among_all), typical(left(assignment), left(sets))),
        *(np.column_stack(dispersions), np.column_stack([scatter.df for scatter in scatters]), len(slopes)),
    )


USUAL_POWER = 0.8
_INTERCEPT, _SLOPES = 0, 1
# SciPy's noncentral F loses its digits beyond these, and has all but reached its limit.
_MOST_DF, _MOST_NONCENTRALITY = 1e6, 1e6


class _Test(NamedTuple):
    """The F test of some groups. A group's squared difference over its ``variance`` is the noncentrality."""

    df: float
    df_resid: float
    critical: float
    variance: Floats

    def needed(self, power: float) -> float:
        """The noncentrality that gives this power."""
        if not self.power(np.array(_MOST_NONCENTRALITY)) > power:
            return np.inf
        return (
            optimize.brentq(
                lambda root: self.power(np.array(root**2)) - power, 0, _MOST_NONCENTRALITY**0.5, rtol=1e-6
            )
            ** 2
        )

    def power(self, noncentrality: Floats) -> Floats:
        missed = special.ncfdtr(
            self.df, self.df_resid, np.minimum(noncentrality, _MOST_NONCENTRALITY), self.critical
        )
        # Far out, the chance of a miss underflows.
        return 1 - np.where(noncentrality > self.df * self.critical, np.nan_to_num(missed), missed)


@dataclass(frozen=True, eq=False)
class PowerStudy:
    """Each array has an entry for each group. ``sets`` are the slope sets, and ``mean`` is the response's.
    ``differ`` says that the groups as a whole were shown to."""

    family: Family
    alpha: float
    merge: str | bool
    slopes_first: bool
    has_constant: bool
    information: GroupInformation
    assignment: Ints
    sets: Ints
    differ: bool
    count: Floats
    weight: Floats
    mean: Floats

    def detectable(self, power: float, difference: float | None) -> tuple[Bools, Floats]:
        """Which groups were not told from some others; and, for each group, the shifts of intercept and slope
        that have this power, the power at a ``difference`` in intercept, and the rows that this would
        need."""
        table, listed = np.full((len(self.count), 4), np.nan), np.zeros(len(self.count), dtype=bool)
        for members in self._untold(self.assignment) if self.has_constant else ():
            test, rate = self._test(members, _INTERCEPT), self._fading(members)
            needed, listed[members] = test.needed(power) * test.variance, True
            with np.errstate(divide="ignore", invalid="ignore"):
                table[members, 0] = -np.log1p(-np.minimum(np.sqrt(needed) * rate, 1)) / rate
            table[members[np.isinf(needed)], 0] = np.inf
            if difference is not None:
                square = (np.expm1(-rate * difference) / rate) ** 2
                table[members, 2] = test.power(square / test.variance)
                table[members, 3] = np.ceil(self.count[members] * needed / square)
        sets = self.sets if self.slopes_first else self.assignment
        for members in self._untold(sets) if self.information.slopes else ():
            test = self._test(members, _SLOPES)
            listed[members] |= not self.has_constant
            table[members, 1] = np.sqrt(test.needed(power) * test.variance)
        return listed, table

    def _untold(self, parts: Ints) -> list[Ints]:
        """The sets of groups that were not told apart."""
        parts = parts * bool(self.merge and self.differ)
        return [np.flatnonzero(parts == part) for part in np.flatnonzero(np.bincount(parts) > 1)]

    def _test(self, members: Ints, kind: int) -> _Test:
        information, size = self.information, len(self.count)
        widths = (int(self.has_constant), information.slopes)
        alpha = self.alpha * (len(members) / size if self.merge == "tree" else 1)
        if self.slopes_first and all(widths):
            alpha /= 2
        left = (information.among_all if len(members) == size else information.in_model)[members, kind]
        share, noise = self._shares(members, kind), np.maximum(information.dispersions[members, kind], 1e-150)
        scale = noise.max()
        noise = np.maximum(noise / scale, 1e-6)
        # With unequal dispersions the statistic is nearly a multiple of a χ² with fewer degrees of freedom.
        each = noise * (1 - share)
        first, second = each.sum(), noise**2 @ (1 - 2 * share) + (noise @ share) ** 2
        df = first**2 / second * (widths[kind] if self.slopes_first else sum(widths))
        own = 1 / ((each / first) ** 2 @ (1 / np.maximum(information.df[members, kind], 1)) + 1 / _MOST_DF)
        df_resid = max(min(own + PRIOR_DF, information.df[:, kind].sum()), 1)
        with np.errstate(divide="ignore"):
            variance = np.where(information.own[members, kind] > 0, scale * second / first / left, np.nan)
        return _Test(df, df_resid, special.fdtri(df, df_resid, 1 - alpha), variance)

    def _shares(self, members: Ints, kind: int) -> Floats:
        """Each group's share of the information of these groups."""
        own = self.information.own[members, kind]
        own = np.maximum(own, 1e-6 * own.max() + 1e-300)
        return own / own.sum()

    def _fading(self, members: Ints) -> Floats:
        """The rate k at which each group's shift d in intercept counts for only (1 − exp(−kd))/k.

        A shift towards rarer events leaves less information, so that direction is the harder to see.
        """
        share, weight, mean = self._shares(members, _INTERCEPT), self.weight[members], self.mean[members]
        rest = (weight @ mean - weight * mean) / np.maximum(weight.sum() - weight, 1e-300)
        mean = (1 - share) * mean + share * rest
        with np.errstate(all="ignore"):
            eta = self.family.predictor(mean)
            step = 1e-4 * np.abs(eta) + 1e-9
            above, below = (self.family.row_terms(eta + shift, mean).weight for shift in (step, -step))
            rate = np.nan_to_num(np.abs(np.log(above / below)) / (2 * step), posinf=0)
        # A half is the variance-stabilising scale.
        return rate / 2 + 1e-100
