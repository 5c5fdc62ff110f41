"""How large a difference the tests of a multilevel fit would have seen. It needs no rows.

Suppose that one group alone differs from those that it was not told from. The default test joins a test of
the level with a test of all coefficients, whose statistic is the level's plus an independent one for the
slopes. So its power is one integral over two noncentral χ² laws.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

from mmstats.display.numbers import format_number
from mmstats.errors import OptionError
from mmstats.glm.arrays import Floats
from mmstats.glm.unpruned import Estimate
from mmstats.multimodel.equality import LEVEL_SHARE, Groups
from mmstats.multimodel.multilevel import MultilevelFit
from mmstats.results.context import Context
from mmstats.similarity.checks import require_positive, require_probability

_STEPS = 100
# A difference also swells the residuals from which the robust null takes its variance. In simulated linear
# models, that costs a group about this many rows or clusters, for a difference in level and in a slope,
# at the 5% level. A group that is hardly larger cannot show a difference of any size.
_LOST_ROWS = np.array([[5.0], [9.0]])
_MOST_LOST = 0.7


@dataclass(frozen=True)
class _Test:
    """The joint test of some groups at level ``alpha``, of which ``share`` goes to the level alone."""

    level_df: float
    slope_df: float
    alpha: float
    share: float

    def power(self, level: float, slopes: float = 0.0) -> float:
        """The power at these noncentralities."""
        df = self.level_df + self.slope_df
        whole = special.chdtri(df, self.alpha * (1 - self.share))
        if not self.share:
            return 1 - special.chndtr(whole, df, min(level + slopes, 1e6))
        top = min(special.chdtri(self.level_df, self.alpha * self.share), whole)
        edges = top * np.linspace(0, 1, _STEPS + 1) ** 2
        chances = np.diff(special.chndtr(edges, self.level_df, min(level, 1e6)))
        return 1 - chances @ special.chndtr(whole - (edges[1:] + edges[:-1]) / 2, self.slope_df, slopes)

    def needed(self, power: float, in_level: bool) -> float:
        """The noncentrality, of the level or of the slopes, that gives this power."""
        enough = (np.sqrt(special.chdtri(self.level_df + self.slope_df, self.alpha / 2)) + 10) ** 2
        return optimize.brentq(
            lambda size: self.power(size * in_level, size * (not in_level)) - power, 0, enough, rtol=1e-4
        )


def detectable_table(
    context: Context, fit: MultilevelFit, labels: list[str], power: float, difference: float | None
) -> pd.DataFrame:
    """A row for each group that was not told from some others. See `MultilevelResult.power`."""
    require_probability("power", power)
    alpha, size = context.options.alpha, len(fit.assignment)
    if power <= alpha:
        raise OptionError(f"power={power} is reached with no difference at all. Ask for more than {alpha}.")
    if difference is not None:
        require_positive("difference", difference)
    columns = {name: np.full(size, np.nan) for name in ("level", "slopes", "power", "rows_needed")}
    listed = np.zeros(size, dtype=bool)
    for groups, level in _sets(context, fit):
        members = list(groups)
        listed[members] = True
        test, variances, lost = _noise(context, fit, groups, level)
        level_variance, slope_variance = _in_small_groups(variances, lost)
        needed = test.needed(power, in_level=True)
        columns["level"][members] = np.sqrt(needed * level_variance)
        if test.slope_df:
            columns["slopes"][members] = np.sqrt(test.needed(power, in_level=False) * slope_variance)
        if difference is not None:
            columns["power"][members] = [test.power(difference**2 / v) for v in level_variance]
            growth = np.maximum(needed * variances[0] / difference**2 + lost[0], lost[0] / _MOST_LOST)
            columns["rows_needed"][members] = np.ceil(context.totals.count[members] * growth)
    about = {"model": np.array(labels)[fit.assignment], "rows": context.totals.count}
    table = pd.DataFrame(about | columns, context.design.group_labels)[listed]
    return table.drop(columns=["power", "rows_needed"]) if difference is None else table


def power_line(context: Context, fit: MultilevelFit) -> list[str]:
    """A sentence for a fit that found no evidence of a difference; else nothing."""
    overall, alpha = fit.overall, context.options.alpha
    if overall is None or not overall.log_p > np.log(alpha):
        return []
    test, variances, lost = _noise(context, fit, tuple(range(len(fit.assignment))), alpha)
    variances = _in_small_groups(variances, lost)[0]
    if not (variances > 0).all() or alpha >= 0.8:
        return []
    sizes = np.sqrt(test.needed(0.8, in_level=True) * variances)
    typical, largest = float(np.median(sizes)), float(sizes.max())
    if typical == np.inf:
        return ["The groups are too small for a difference in just one of them to have been seen."]
    link = context.family.link
    unit = {"identity": f"in {context.design.response}", "logit": "in log-odds"}.get(
        link, f"on the {link} scale"
    )
    small = f" ({format_number(largest, 2)} for the least informative group)" * (largest > 1.25 * typical)
    if largest == np.inf:
        small = ", though not in the smallest groups"
    return [
        f"A difference of about {format_number(typical, 2)} {unit} between one group and the rest would have "
        f"been seen with 80% power{small}. See power()."
    ]


def _in_small_groups(variances: Floats, lost: Floats) -> Floats:
    return np.where(lost <= _MOST_LOST, variances / (1 - np.minimum(lost, _MOST_LOST)), np.inf)


def _sets(context: Context, fit: MultilevelFit) -> list[tuple[Groups, float]]:
    """The sets of groups that were not told apart, each with the level of its test."""
    alpha, size = context.options.alpha, len(fit.assignment)
    if fit.overall is None:
        return []
    if not (context.options.merge and fit.overall.rejects(alpha)):
        return [(tuple(range(size)), alpha)]
    tree = fit.partition.tree is not None
    return [
        (part, alpha * len(part) / size if tree else alpha) for part in fit.partition.parts if len(part) > 1
    ]


def _noise(
    context: Context, fit: MultilevelFit, groups: Groups, alpha: float
) -> tuple[_Test, Floats, Floats]:
    """The groups' test; the variances that turn a group's squared difference, of level and of slopes, into a
    noncentrality; and the shares of its rows that it loses for each."""
    basis, members, plain = context.basis, list(groups), context.options.null == "chi2"
    weight = _weights(context)
    dispersion = fit.intervals.dispersions[: len(weight)]
    if plain:
        dispersion = np.full(
            len(weight), fit.intervals.dispersions[-1] if context.family.has_dispersion else 1
        )
    # Each model shows how much a unit of weight tells of the level and of a slope.
    models = np.unique(fit.assignment[members])
    told = np.array(
        [_precisions(context, fit.estimates[m], dispersion, weight, fit.partition.parts[m]) for m in models]
    )
    with np.errstate(divide="ignore"):
        per_weight = np.bincount(fit.assignment, weight)[models].sum() / told.sum(axis=0)
    per_weight = np.where(np.isfinite(per_weight), per_weight, np.nan)

    # With unequal dispersions the statistic is nearly a multiple of a χ² with fewer degrees of freedom.
    share, noise = weight[members] / weight[members].sum(), dispersion[members] + 1e-150
    first = noise @ (1 - share)
    second = noise**2 @ (1 - 2 * share) + (noise @ share) ** 2
    df, slopes = first**2 / second, basis.width - basis.has_constant
    joined = basis.has_constant and slopes and not plain
    test = _Test(df * basis.has_constant, df * slopes, alpha, LEVEL_SHARE * bool(joined))
    variance = second / first / (weight[members] * (1 - share))
    units = context.totals.count[members]
    if context.options.cov_type == "cluster":
        clusters = sum((fit.estimates[m].df_tests or 0) + 1 for m in models)
        units = np.maximum(clusters * units / units.sum(), 1)
    strictness = special.chdtri(1, alpha * LEVEL_SHARE) / special.chdtri(1, 0.05 * LEVEL_SHARE)
    return test, np.outer(per_weight, variance), _LOST_ROWS * strictness / units * (not plain)


def _weights(context: Context) -> Floats:
    """What a group's information is in proportion to, if the groups' features are alike."""
    totals = context.totals
    counted = context.family.link == "log" and context.family.name == "poisson"
    return totals.exposure if counted and np.isfinite(totals.exposure).all() else totals.weight


def _precisions(
    context: Context, estimate: Estimate, dispersion: Floats, weight: Floats, groups: Groups
) -> tuple[float, float]:
    """A model's precision, at unit dispersion, for its level and for a typical standardised slope."""
    if np.isnan(estimate.cov).any() or not estimate.cov.any():
        return 0.0, 0.0
    first, members = int(context.basis.has_constant), list(groups)
    if estimate.cov_type == "nonrobust":
        precisions = np.diag(np.linalg.pinv(estimate.cov, hermitian=True)) * estimate.dispersion
    else:
        variances = np.diag(estimate.cov)
        scale = np.average(dispersion[members], weights=weight[members])
        precisions = scale / np.where(variances > 0, variances, np.inf)
    return float(precisions[0]) * first, float(precisions[first:].sum()) / max(len(precisions) - first, 1)
