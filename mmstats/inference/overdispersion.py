"""Whether counts vary more than their family allows, and a covariance for those that do."""

from functools import partial

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.problem import Problem
from mmstats.families import Family

# The level of each of the two tests, and the least excess of variance that is worth a change of method.
_LEVEL = 0.005
_LEAST_EXCESS = 0.05


def is_overdispersed(problem: Problem, units: Ints, coefs: Floats, inverse: Floats) -> Bools:
    """For each unit, given its inverse information, whether Pearson's statistic is clearly too large.

    It is tested as it is, and with the rows weighted by their information, which is keener when the excess
    grows with the mean. Small means skew it, so each test takes the χ² with its first three cumulants.
    """
    size, excess, second, third = problem.rows.total(
        partial(_cumulants, problem.family, coefs, inverse), units
    )
    with np.errstate(all="ignore"):
        df = np.fmax(8 * second * (second / third) ** 2, 1)
        clear = df + excess * np.sqrt(2 * df / second) > special.chdtri(df, _LEVEL)
    return (clear & (excess > _LEAST_EXCESS * size)).any(axis=1)


def floored_sandwiches(problem: Problem, units: Ints, coefs: Floats, root: Floats, floor: Floats) -> Floats:
    """Each unit's HC3 sandwich, given a root of its inverse information.

    A sandwich of skewed counts is often far too small, so no direction gets less than ``floor`` times the
    family's variance.
    """
    (meat,) = problem.rows.total(partial(_meat, problem.family, coefs, root @ root.mT), units)
    values, axes = np.linalg.eigh(root.mT @ meat @ root)
    axes = root @ axes
    return axes * np.maximum(values, floor[:, None])[:, None, :] @ axes.mT


def _cumulants(family: Family, coefs: Floats, inverse: Floats, block: Block) -> Parts:
    eta, precision, alpha = block.predictor(coefs), block.precision, family.shape or 0.0
    mean = np.maximum(family.mean(eta), 1e-100)
    variance, residual = family.variance(mean), block.y - mean
    information = precision * family.row_terms(eta, block.y).weight
    # Farrington's correction takes out the part of a squared residual that the residual itself predicts.
    excess = (precision * residual - 1 - 2 * alpha * mean) * residual / variance - 1
    excess += information * block.quadratic(inverse)
    second = 2 + 2 * alpha / precision
    third = second * (4 + 16 * alpha / precision + 2 / (precision * variance))
    return tuple(
        np.column_stack(
            [block.sum(block.count * values), block.sum(block.count * values * information**power)]
        )
        for values, power in ((1, 1), (excess, 1), (second, 2), (third, 3))
    )


def _meat(family: Family, coefs: Floats, inverse: Floats, block: Block) -> Parts:
    terms, precision = family.row_terms(block.predictor(coefs), block.y), block.precision
    left = np.maximum(1 - precision * terms.weight * block.quadratic(inverse), 0.05)
    return (block.gram(block.count * (precision * terms.score / left) ** 2),)


def clear_dispersion(pearson: float, df_resid: float) -> float | None:
    """Pearson's dispersion if it is well above 1, and not by chance."""
    clear = df_resid >= 1 and pearson >= 1.2 * df_resid and special.chdtrc(df_resid, pearson) <= 0.01
    return pearson / df_resid if clear else None
