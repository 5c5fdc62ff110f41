"""How large a difference the tests of a multilevel fit would have seen. It needs no rows.

Suppose that one group alone differs from those that it was not told from. The default test joins a test of
the intercept with a test of all coefficients, whose statistic is the intercept's plus an independent one for
the slopes. So its power is one integral over two noncentral χ² distributions.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from mmstats.arrays import Bools, Floats, Ints
from mmstats.families import Family
from mmstats.inference.equality import INTERCEPT_SHARE
from mmstats.inference.outcomes import Outcome
from mmstats.multilevel.information import GroupInformation
from mmstats.options import Options

_STEPS = 100
# A difference also swells the residuals from which the robust null takes its variance. In simulated linear
# models, that costs a group about this many rows or clusters, for a difference in intercept and in a slope,
# at the 5% level. A group that is hardly larger cannot show a difference of any size.
_LOST_ROWS = np.array([[5.0], [9.0]])
_MOST_LOST = 0.7
USUAL_POWER = 0.8


@dataclass(frozen=True)
class _JointTest:
    """The test of some groups at level ``alpha``, of which ``share`` goes to the intercept alone."""

    intercept_df: float
    slope_df: float
    alpha: float
    share: float

    def power(self, intercept: float, slopes: float = 0.0) -> float:
        """The power at these noncentralities."""
        df = self.intercept_df + self.slope_df
        whole = special.chdtri(df, self.alpha * (1 - self.share))
        if not self.share:
            return 1 - special.chndtr(whole, df, min(intercept + slopes, 1e6))
        top = min(special.chdtri(self.intercept_df, self.alpha * self.share), whole)
        edges = top * np.linspace(0, 1, _STEPS + 1) ** 2
        chances = np.diff(special.chndtr(edges, self.intercept_df, min(intercept, 1e6)))
        return 1 - chances @ special.chndtr(whole - (edges[1:] + edges[:-1]) / 2, self.slope_df, slopes)

    def needed(self, power: float, in_intercept: bool) -> float:
        """The noncentrality, of the intercept or of the slopes, that gives this power."""
        enough = (np.sqrt(special.chdtri(self.intercept_df + self.slope_df, self.alpha / 2)) + 10) ** 2
        return optimize.brentq(
            lambda size: self.power(size * in_intercept, size * (not in_intercept)) - power,
            0,
            enough,
            rtol=1e-4,
        )


@dataclass(frozen=True, eq=False)
class PowerStudy:
    """``count``, ``weight`` and the response's ``mean`` are by group, and the number of ``clusters`` by
    model."""

    family: Family
    options: Options
    width: int
    has_constant: bool
    information: GroupInformation
    assignment: Ints
    overall: Outcome | None
    count: Floats
    weight: Floats
    mean: Floats
    clusters: Floats

    def detectable(self, power: float, difference: float | None) -> tuple[Bools, Floats]:
        """Which groups were not told from some others; and, for each group, the shifts of intercept and slope
        that have this power, the power at a ``difference`` in intercept, and the rows that this would
        need."""
        table, listed = np.full((len(self.count), 4), np.nan), np.zeros(len(self.count), dtype=bool)
        for members, alpha in self._sets():
            listed[members] = True
            test, variances, lost = self._noise(members, alpha)
            of_intercept, of_slope = np.where(
                lost <= _MOST_LOST, variances / (1 - np.minimum(lost, _MOST_LOST)), np.inf
            )
            needed, rate = test.needed(power, in_intercept=True), self._fading(members)
            with np.errstate(divide="ignore"):
                table[members, 0] = -np.log1p(-np.minimum(np.sqrt(needed * of_intercept) * rate, 1)) / rate
            if test.slope_df:
                table[members, 1] = np.sqrt(test.needed(power, in_intercept=False) * of_slope)
            if difference is not None:
                square = (np.expm1(-rate * difference) / rate) ** 2
                table[members, 2] = list(map(test.power, square / of_intercept))
                growth = np.maximum(needed * variances[0] / square + lost[0], lost[0] / _MOST_LOST)
                table[members, 3] = np.ceil(self.count[members] * growth)
        return listed, table

    def _sets(self) -> list[tuple[Ints, float]]:
        """The sets of groups that were not told apart, each with the level of its test."""
        alpha, size, merge = self.options.alpha, len(self.count), self.options.merge
        if self.overall is None:
            return []
        if not (merge and self.overall.rejects(alpha)):
            return [(np.arange(size), alpha)]
        parts = (
            np.flatnonzero(self.assignment == m) for m in np.flatnonzero(np.bincount(self.assignment) > 1)
        )
        return [(part, alpha * len(part) / size if merge == "tree" else alpha) for part in parts]

    def _noise(self, members: Ints, alpha: float) -> tuple[_JointTest, Floats, Floats]:
        """The groups' test; the variances that turn a group's squared difference, of intercept and of slopes,
        into a noncentrality; and the shares of its rows that it loses for each."""
        information, size, plain = self.information, len(self.count), self.options.null == "chi2"
        own = information.own[members].T
        left = (information.among_all if len(members) == size else information.in_model)[members].T
        dispersion = information.dispersions[:size]
        if plain:
            dispersion = np.full(size, information.dispersions[-1] if self.family.has_dispersion else 1)
        # With unequal dispersions the statistic is nearly a multiple of a χ² with fewer degrees of freedom.
        share, noise = self._shares(members), dispersion[members] + 1e-150
        first = noise @ (1 - share)
        second = noise**2 @ (1 - 2 * share) + (noise @ share) ** 2
        df, slopes = float(first**2 / second), self.width - self.has_constant
        joined = self.has_constant and slopes and not plain
        test = _JointTest(df * self.has_constant, df * slopes, alpha, INTERCEPT_SHARE * bool(joined))
        models = np.unique(self.assignment[members])
        with np.errstate(divide="ignore", invalid="ignore"):
            variances = np.where(
                own > 0, second / first * self._design_effects(models, dispersion)[:, None] / left, np.nan
            )
        if joined and alpha < USUAL_POWER:
            # What unlike features leave of a difference in intercept shows less in the intercept's own test.
            alike = np.minimum(left[0] / (own[0] * (1 - share) + 1e-300), 1)
            variances[0] *= alike + (1 - alike) * test.needed(USUAL_POWER, False) / test.needed(
                USUAL_POWER, True
            )
        units = self.count[members]
        if self.options.cov_type == "cluster":
            units = np.maximum(self.clusters[models].sum() * units / units.sum(), 1)
        strictness = special.chdtri(1, alpha * INTERCEPT_SHARE) / special.chdtri(1, 0.05 * INTERCEPT_SHARE)
        return test, variances, _LOST_ROWS * strictness / units * (not plain)

    def _shares(self, members: Ints) -> Floats:
        """Each group's share of the information of these groups."""
        own = self.information.own[members, 0 if self.has_constant else 1]
        own = np.maximum(own, 1e-9 * own.max() + 1e-300)
        return own / own.sum()

    def _design_effects(self, models: Ints, dispersion: Floats) -> Floats:
        """How many times these models' variances, of the intercept and of a slope, exceed their groups'
        own."""
        expected, shown, precision = np.zeros(2), np.zeros(2), self.information.precision
        for model in models[~np.isnan(precision[models]).any(axis=1)]:
            members = np.flatnonzero(self.assignment == model)
            expected += (own := self.information.own[members].sum(axis=0))
            shown += (
                dispersion[members] @ self._shares(members) * precision[model]
                if self.options.asks_sandwich
                else own
            )
        return np.where(shown > 0, expected / shown, np.nan)

    def _fading(self, members: Ints) -> Floats:
        """The rate k at which each group's shift d in intercept counts for only (1 − exp(−kd))/k.

        A shift towards rarer events leaves less information, so that direction is the harder to see.
        """
        share, weight, mean = self._shares(members), self.weight[members], self.mean[members]
        rest = (weight @ mean - weight * mean) / np.maximum(weight.sum() - weight, 1e-300)
        mean = (1 - share) * mean + share * rest
        with np.errstate(all="ignore"):
            eta = self.family.predictor(mean)
            step = 1e-4 * np.abs(eta) + 1e-9
            above, below = (self.family.row_terms(eta + shift, mean).weight for shift in (step, -step))
            rate = np.nan_to_num(np.abs(np.log(above / below)) / (2 * step), posinf=0)
        # A half is the variance-stabilising scale, on which two equal groups are compared. A lone group is
        # held to the variance that the others imply, which costs it more.
        return rate * (0.5 + 0.25 * np.abs(1 - 2 * share)) + 1e-100
