"""How large a difference the tests of a multilevel fit would have seen. It needs no rows.

Suppose that one group alone differs from those that it was not told from. The default test joins a test of
the level with a test of all coefficients, whose statistic is the level's plus an independent one for the
slopes. So its power is one integral over two noncentral χ² distributions.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

from mmstats.arrays import Floats, Ints
from mmstats.checks import require_positive, require_probability
from mmstats.display.numbers import format_number
from mmstats.errors import OptionError
from mmstats.inference.equality import INTERCEPT_SHARE, Groups
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results.context import Context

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
        rate = _fading(context, fit, groups)
        columns["level"][members] = _shift(np.sqrt(needed * level_variance), rate)
        if test.slope_df:
            columns["slopes"][members] = np.sqrt(test.needed(power, in_level=False) * slope_variance)
        if difference is not None:
            square = (np.expm1(-rate * difference) / rate) ** 2
            columns["power"][members] = list(map(test.power, square / level_variance))
            growth = np.maximum(needed * variances[0] / square + lost[0], lost[0] / _MOST_LOST)
            columns["rows_needed"][members] = np.ceil(context.totals.count[members] * growth)
    about = {"model": np.array(labels)[fit.assignment], "rows": context.totals.count}
    table = pd.DataFrame(about | columns, context.design.group_labels)[listed]
    return table.drop(columns=["power", "rows_needed"]) if difference is None else table


def power_line(context: Context, fit: MultilevelFit) -> list[str]:
    """A sentence for a fit that found no evidence of a difference; else nothing."""
    overall, alpha = fit.overall, context.options.alpha
    if overall is None or not overall.log_p > np.log(alpha):
        return []
    groups = tuple(range(len(fit.assignment)))
    test, variances, lost = _noise(context, fit, groups, alpha)
    variances = _in_small_groups(variances, lost)[0]
    if not (variances > 0).all() or alpha >= 0.8:
        return []
    sizes = _shift(np.sqrt(test.needed(0.8, in_level=True) * variances), _fading(context, fit, groups))
    typical, largest = float(np.median(sizes)), float(sizes.max())
    if typical == np.inf:
        return [
            "The groups are too small for a difference in just one of them to have been seen, or their "
            "features too unlike."
        ]
    link = context.family.link.name
    unit = {"identity": f"in {context.design.response}", "logit": "in log-odds"}.get(
        link, f"on the {link} scale"
    )
    small = f" ({format_number(largest, 2)} for the least informative group)" * (largest > 1.25 * typical)
    if largest == np.inf:
        small = ", though not in the least informative groups"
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
    information, size = fit.information, len(fit.assignment)
    own = information.own[members].T
    left = (information.among_all if len(members) == size else information.in_model)[members].T
    dispersion = fit.intervals.dispersions[:size]
    if plain:
        dispersion = np.full(size, fit.intervals.dispersions[-1] if context.family.has_dispersion else 1)

    # With unequal dispersions the statistic is nearly a multiple of a χ² with fewer degrees of freedom.
    share, noise = _shares(context, fit, members), dispersion[members] + 1e-150
    first = noise @ (1 - share)
    second = noise**2 @ (1 - 2 * share) + (noise @ share) ** 2
    df, slopes = float(first**2 / second), basis.width - basis.has_constant
    joined = basis.has_constant and slopes and not plain
    test = _Test(df * basis.has_constant, df * slopes, alpha, INTERCEPT_SHARE * bool(joined))
    models = np.unique(fit.assignment[members])
    with np.errstate(divide="ignore", invalid="ignore"):
        effect = _design_effects(context, fit, models, dispersion)
        variances = np.where(own > 0, second / first * effect[:, None] / left, np.nan)
    if joined and alpha < 0.8:
        # What unlike features leave of a difference in level shows less in the level's own test.
        alike = np.minimum(left[0] / (own[0] * (1 - share) + 1e-300), 1)
        variances[0] *= alike + (1 - alike) * test.needed(0.8, False) / test.needed(0.8, True)
    units = context.totals.count[members]
    if context.options.cov_type == "cluster":
        clusters = sum((fit.estimates[m].df_tests or 0) + 1 for m in models)
        units = np.maximum(clusters * units / units.sum(), 1)
    strictness = special.chdtri(1, alpha * INTERCEPT_SHARE) / special.chdtri(1, 0.05 * INTERCEPT_SHARE)
    return test, variances, _LOST_ROWS * strictness / units * (not plain)


def _shares(context: Context, fit: MultilevelFit, members: list[int]) -> Floats:
    """Each group's share of the information of these groups."""
    own = fit.information.own[members, 0 if context.basis.has_constant else 1]
    own = np.maximum(own, 1e-9 * own.max() + 1e-300)
    return own / own.sum()


def _design_effects(context: Context, fit: MultilevelFit, models: Ints, dispersion: Floats) -> Floats:
    """How many times these models' variances, of the level and of a slope, exceed their groups' own."""
    first, expected, shown = int(context.basis.has_constant), np.zeros(2), np.zeros(2)
    for model in models:
        estimate, members = fit.estimates[model], list(fit.partition.parts[model])
        if np.isnan(estimate.cov).any() or not estimate.cov.any():
            continue
        own = fit.information.own[members].sum(axis=0)
        expected += own
        if context.options.asks_sandwich:
            variances = np.diag(estimate.cov)
            precisions = (
                dispersion[members]
                @ _shares(context, fit, members)
                / np.where(variances > 0, variances, np.inf)
            )
            shown += precisions[:first].sum(), precisions[first:].sum() / max(len(precisions) - first, 1)
        else:
            shown += own
    return np.where(shown > 0, expected / shown, np.nan)


def _fading(context: Context, fit: MultilevelFit, groups: Groups) -> Floats:
    """The rate k at which each group's shift d in level counts for only (1 − exp(−kd))/k.

    A shift towards rarer events leaves less information, so that direction is the harder to see.
    """
    family, totals, members = context.family, context.totals, list(groups)
    share, weight, response = (
        _shares(context, fit, members),
        totals.weight[members],
        totals.weighted_response[members],
    )
    rest = (response.sum() - response) / np.maximum(weight.sum() - weight, 1e-300)
    mean = (1 - share) * response / weight + share * rest
    with np.errstate(all="ignore"):
        eta = family.link.predictor(mean)
        step = 1e-4 * np.abs(eta) + 1e-9
        above, below = (family.row_terms(eta + shift, mean).weight for shift in (step, -step))
        rate = np.nan_to_num(np.abs(np.log(above / below)) / (2 * step), posinf=0)
    # A half is the variance-stabilising scale, on which two equal groups are compared. A lone group is held
    # to the variance that the others imply, which costs it more.
    return rate * (0.5 + 0.25 * np.abs(1 - 2 * share)) + 1e-100


def _shift(effective: Floats, rate: Floats) -> Floats:
    """The shift in level that counts for this much; infinite if none does."""
    with np.errstate(divide="ignore"):
        return -np.log1p(-np.minimum(effective * rate, 1)) / rate
