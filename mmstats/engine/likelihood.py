"""The full likelihood and deviance of a finished fit, and the negative binomial's shape."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import MappedRows
from mmstats.families import Family

_ALPHA_RANGE = (1e-6, 1e4)


@dataclass(frozen=True)
class FitStatistics:
    """By unit: the log-likelihood at the given dispersion, the deviance, and Pearson's χ²."""

    llf: Floats
    deviance: Floats
    pearson: Floats

    def take(self, units: slice) -> "FitStatistics":
        """The measures of some units."""
        return FitStatistics(self.llf[units], self.deviance[units], self.pearson[units])


def fit_statistics(problem: Problem, units: Ints, coefs: Floats, dispersion: Floats) -> FitStatistics:
    """One pass, with statsmodels' conventions for weights."""
    return FitStatistics(
        *problem.rows.total(partial(_unit_statistics, problem.family, coefs, dispersion), units)
    )


def best_shape(problem: Problem, units: Ints, coefs: Floats) -> float:
    """The negative binomial alpha with the highest likelihood at these coefficients: Newton's method from the
    family's own, within a bracket."""
    alpha, low, high = problem.family.shape or 1.0, 0.0, np.inf
    for _ in range(60):
        sums = problem.rows.total(partial(_shape_slopes, replace(problem.family, shape=alpha), coefs), units)
        slope, bend = (float(each.sum()) for each in sums)
        low, high = (alpha, high) if slope > 0 else (low, alpha)
        aim = alpha - slope / bend if bend < 0 else np.nan
        is_newton = low <= aim <= high
        if not is_newton:
            aim = alpha * 10 if high == np.inf else alpha / 10 if not low else np.sqrt(low * high)
        alpha, last = float(np.clip(aim, *_ALPHA_RANGE)), alpha
        # What a step of Newton's leaves is about its square.
        if abs(alpha / last - 1) < (1e-4 if is_newton else 1e-7):
            break
    return alpha


def _shape_slopes(family: Family, coefs: Floats, block: Block) -> Parts:
    slopes = family.shape_slopes(family.within_range(block.predictor(coefs)), block.y)
    return tuple(block.sum(block.weight * each) for each in slopes)


def line_statistics(family: Family, block: Block, eta: Floats, dispersion: Floats | float) -> Parts:
    """The log-likelihood, deviance and Pearson's χ² of each line, with all its weights."""
    if block.is_unweighted:
        # One precision for all the lines spares its special functions.
        return family.measures(family.within_range(eta), block.y, np.ones(1) / dispersion, block.trials)
    llf, deviance, pearson = family.measures(
        family.within_range(eta), block.y, block.precision / dispersion, block.trials
    )
    return block.count * llf, block.weight * deviance, block.weight * pearson


def _unit_statistics(family: Family, coefs: Floats, dispersion: Floats, block: Block) -> Parts:
    own = dispersion[block.unit_of_row()] if np.ptp(dispersion[block.units]) else dispersion[block.units[0]]
    return tuple(map(block.sum, line_statistics(family, block, _predictor(block, coefs), own)))


def reported_statistics(problem: Problem, units: Ints, coefs: Floats, shared: bool = False) -> FitStatistics:
    """With the log-likelihood at about its best dispersion, so that a larger model is never less likely.

    As in R, that is the mean deviance, but a Tweedie zero, whose chance has no constant, does not count as a
    row. With ``shared``, the units have one dispersion.
    """
    dispersion = np.ones(len(coefs))
    if problem.family.has_dispersion:
        deviance, count = problem.rows.total(partial(_deviance, problem.family, coefs), units)
        deviance = np.maximum(deviance, 1e-4 * problem.least_pearson(units, 0))
        if shared:
            deviance, count = deviance.sum(), count.sum()
        dispersion *= np.where(count > 0, deviance / np.maximum(count, 1e-300), 1)
    return fit_statistics(problem, units, coefs, dispersion)


def null_statistics(problem: Problem, units: Ints) -> list[tuple[float, float, float]]:
    """The intercept, log-likelihood and deviance of each unit's model without features. As in R, a formula
    without an intercept has none here either."""
    rows = MappedRows(problem.bare_rows or problem.rows, Block.featureless)
    coefs = np.full((int(units.max()) + 1, 1), -problem.basis.base)
    if problem.has_intercept:
        coefs = _null_intercepts(replace(problem, rows=rows), units)
    statistics = reported_statistics(replace(problem, rows=rows), units, coefs)
    intercepts = coefs[:, 0] + problem.basis.base
    return list(zip(intercepts.tolist(), statistics.llf.tolist(), statistics.deviance.tolist(), strict=True))


def _null_intercepts(problem: Problem, units: Ints) -> Floats:
    """Without an offset, they are the link of the mean response."""
    family, totals = problem.family, problem.totals
    weight, response = (by_unit(each, units) for each in (totals.weight, totals.weighted_response))
    with np.errstate(all="ignore"):
        coefs = family.link.predictor(response / weight)[:, None] - problem.basis.base
    is_inside = np.isfinite(coefs).all() and family.is_inside(response / weight).all()
    if is_inside and not totals.has_offsets:
        return coefs
    return newton(problem.rows, family, units, np.zeros_like(coefs), problem.count(units)).coefs


def _deviance(family: Family, coefs: Floats, block: Block) -> Parts:
    deviance = family.deviance(family.within_range(_predictor(block, coefs)), block.y)
    return block.sum(block.weighted(deviance)), block.sum(block.count * family.is_inside(block.y))


def _predictor(block: Block, coefs: Floats) -> Floats:
    """One value serves all the lines of a null model without an offset, which spares its special
    functions."""
    eta = block.predictor(coefs)
    return eta[:1] if eta[0] == eta[-1] and (eta == eta[0]).all() else eta
