"""The full likelihood and deviance of a finished fit, and the negative binomial's shape."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import optimize

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.families import Family

_LOG_ALPHA_RANGE = (np.log(1e-6), np.log(1e4))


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
    """The negative binomial alpha with the highest likelihood at these coefficients."""

    def loss(log_alpha: float) -> float:
        trial = replace(problem, family=replace(problem.family, shape=float(np.exp(log_alpha))))
        return -fit_statistics(trial, units, coefs, np.ones(len(coefs))).llf.sum()

    return float(np.exp(optimize.minimize_scalar(loss, bounds=_LOG_ALPHA_RANGE, options={"xatol": 1e-7}).x))


def line_statistics(family: Family, block: Block, eta: Floats, dispersion: Floats | float) -> Floats:
    """The log-likelihood, deviance and Pearson's χ² (3 × lines) of each line, with all its weights."""
    eta, y = family.within_range(eta), block.y
    llf = block.count * family.log_density(eta, y, block.precision / dispersion, block.trials)
    return np.array(
        [llf, block.weight * family.deviance(eta, y), block.weight * family.row_terms(eta, y).pearson]
    )


def _unit_statistics(family: Family, coefs: Floats, dispersion: Floats, block: Block) -> Parts:
    return tuple(
        map(
            block.sum, line_statistics(family, block, block.predictor(coefs), dispersion[block.unit_of_row()])
        )
    )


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


def null_statistics(problem: Problem, units: Ints, has_intercept: bool) -> list[tuple[float, float, float]]:
    """The intercept, log-likelihood and deviance of each unit's model without features. As in R, a formula
    without an intercept has none here either."""
    rows, count = MappedRows(problem.bare_rows or problem.rows, Block.featureless), problem.count(units)
    coefs = np.full((len(count), 1), -problem.basis.base)
    if has_intercept:
        coefs = newton(rows, problem.family, units, np.zeros_like(coefs), count).coefs
    statistics = reported_statistics(replace(problem, rows=rows), units, coefs)
    intercepts = coefs[:, 0] + problem.basis.base
    return list(zip(intercepts.tolist(), statistics.llf.tolist(), statistics.deviance.tolist(), strict=True))


def _deviance(family: Family, coefs: Floats, block: Block) -> Parts:
    deviance = family.deviance(family.within_range(block.predictor(coefs)), block.y)
    return block.sum(block.weight * deviance), block.sum(block.count * (family.variance(block.y) > 0))
