"""The full likelihood and deviance of a finished fit, and the negative binomial's shape."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import optimize, special

from mmstats.glm.arrays import Floats, Ints
from mmstats.glm.families import ETA_LIMIT, Family
from mmstats.glm.kernels import row_terms
from mmstats.glm.newton import newton
from mmstats.glm.problem import Problem
from mmstats.glm.rows import Block, MappedRows, Parts

_LOG_ALPHA_RANGE = (np.log(1e-6), np.log(1e4))


@dataclass(frozen=True)
class Goodness:
    """By unit: the log-likelihood at the given dispersion, the deviance, and Pearson's χ²."""

    llf: Floats
    deviance: Floats
    pearson: Floats

    def take(self, units: slice) -> "Goodness":
        """The measures of some units."""
        return Goodness(self.llf[units], self.deviance[units], self.pearson[units])


def goodness(problem: Problem, units: Ints, coefs: Floats, dispersion: Floats) -> Goodness:
    """One pass, with statsmodels' conventions for weights."""
    return Goodness(*problem.rows.total(partial(_goodness, problem.family, coefs, dispersion), units))


def reported_llf(family: Family, good: Goodness, count: Floats, dispersion: float) -> Floats:
    """The log-likelihoods as R and statsmodels report them: for a linear model, at the variance RSS/n.
    The units share that variance."""
    if not family.is_linear:
        return good.llf
    variance = max(good.pearson.sum() / count.sum(), 1e-30 * dispersion)
    return (
        good.llf
        + (good.pearson * (1 / dispersion - 1 / variance) - count * np.log(variance / dispersion)) / 2
    )


def row_log_likelihood(family: Family, block: Block, eta: Floats, dispersion: Floats | float) -> Floats:
    """The log-likelihood of each row of a block, frequency weights included."""
    y, mean = block.y, family.mean(eta)
    if family.name == "binomial":
        value = -block.weight * row_terms(family, eta, y).loss
        if block.trials is None:
            return value
        ways = -special.betaln(block.trials * y + 1, block.trials * (1 - y) + 1) - np.log1p(block.trials)
        return value + block.weight / block.trials * ways
    if family.name == "poisson":
        return block.weight * (special.xlogy(y, mean) - mean - special.gammaln(y + 1))
    scale = np.broadcast_to(dispersion, len(y)) * block.count / block.weight
    if family.name == "gaussian":
        return -block.count * ((y - mean) ** 2 / scale + np.log(2 * np.pi * scale)) / 2
    if family.name == "tweedie" and family.shape in (1, 2):
        family = Family("poisson" if family.shape == 1 else "gamma", "log")
    return block.count * family.to_statsmodels().loglike_obs(y, mean, var_weights=1 / scale, scale=1.0)


def best_shape(problem: Problem, units: Ints, coefs: Floats) -> float:
    """The negative binomial alpha with the highest likelihood at these coefficients."""

    def loss(log_alpha: float) -> float:
        trial = replace(problem, family=replace(problem.family, shape=float(np.exp(log_alpha))))
        return -goodness(trial, units, coefs, np.ones(len(coefs))).llf.sum()

    return float(np.exp(optimize.minimize_scalar(loss, bounds=_LOG_ALPHA_RANGE, options={"xatol": 1e-7}).x))


def _goodness(family: Family, coefs: Floats, dispersion: Floats, block: Block) -> Parts:
    eta, y = _within_range(family, block.predictor(coefs)), block.y
    terms = row_terms(family, eta, y)
    if family.name != "binomial":
        deviance = family.to_statsmodels().resid_dev(y, family.mean(eta)) ** 2
    elif block.trials is None and not ((y > 0) & (y < 1)).any():
        deviance = 2 * terms.loss
    else:
        deviance = 2 * (terms.loss - special.entr(y) - special.entr(1 - y))
    llf = row_log_likelihood(family, block, eta, dispersion[block.unit_of_row()])
    pearson = terms.score**2 / (terms.weight + 1e-300)
    return block.sum(llf), block.sum(block.weight * deviance), block.sum(block.weight * pearson)


def _within_range(family: Family, eta: Floats) -> Floats:
    """Where the maximum lies on the edge of the valid means, shrinking can take a row just past it."""
    if not family.is_restricted:
        # A mean that underflows to zero has no logarithm either.
        return np.maximum(eta, -ETA_LIMIT) if family.link == "log" else eta
    if family.name != "binomial":
        return np.where(eta > 0, eta, 1e-10 * np.abs(eta).max() + 1e-100)
    return np.minimum(eta, -1e-15) if family.link == "log" else np.clip(eta, 1e-15, 1 - 1e-15)


def null_goodness(problem: Problem, units: Ints, dispersion: Floats) -> list[tuple[float, float, float]]:
    """The intercept, log-likelihood and deviance of each unit's model without features."""
    rows = MappedRows(problem.rows, _featureless)
    fit = newton(rows, problem.family, units, np.zeros((len(dispersion), 1)), problem.count(units))
    good = goodness(replace(problem, rows=rows), units, fit.coefs, dispersion)
    intercepts = fit.coefs[:, 0] + problem.basis.base
    return list(zip(intercepts.tolist(), good.llf.tolist(), good.deviance.tolist(), strict=True))


def _featureless(block: Block) -> Block:
    return replace(block, x=np.ones((len(block.y), 1)))
