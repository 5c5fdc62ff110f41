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


def reported_llf(family: Family, statistics: FitStatistics, count: Floats, dispersion: float) -> Floats:
    """The log-likelihoods as R and statsmodels report them: for a linear model, at the variance RSS/n.
    The units share that variance."""
    if not family.is_linear:
        return statistics.llf
    variance = max(statistics.pearson.sum() / count.sum(), 1e-30 * dispersion)
    return (
        statistics.llf
        + (statistics.pearson * (1 / dispersion - 1 / variance) - count * np.log(variance / dispersion)) / 2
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


def null_statistics(problem: Problem, units: Ints, dispersion: Floats) -> list[tuple[float, float, float]]:
    """The intercept, log-likelihood and deviance of each unit's model without features."""
    rows = MappedRows(problem.rows, Block.featureless)
    fit = newton(rows, problem.family, units, np.zeros((len(dispersion), 1)), problem.count(units))
    statistics = fit_statistics(replace(problem, rows=rows), units, fit.coefs, dispersion)
    intercepts = fit.coefs[:, 0] + problem.basis.base
    return list(zip(intercepts.tolist(), statistics.llf.tolist(), statistics.deviance.tolist(), strict=True))
