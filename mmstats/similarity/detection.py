"""What the s-score test can detect.

When the true coefficients differ by d, and its estimate has covariance Σ, Q is noncentral χ² (or df times a
noncentral F) with noncentrality dᵀΣ⁻¹d.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from mmstats.checks import require_positive, require_probability
from mmstats.errors import OptionError
from mmstats.similarity.gaussian import Gaussian, Separation, separation
from mmstats.similarity.null import critical_statistic

# SciPy's noncentral series fail for a huge noncentrality, long after the power has reached 1.
_LARGEST_NONCENTRALITY = 1e9


def power(difference: ArrayLike, cov: ArrayLike, alpha: float = 0.05, df_resid: float | None = None) -> float:
    """The chance that two models whose true coefficients differ by `difference` are told apart.

    `cov` is the covariance of the estimated difference: the sum of the two models' covariances.

    >>> round(power(0.28, 0.1**2), 2)
    0.8
    """
    signal = _signal(difference, cov)
    return _power(signal.statistic, signal.df, alpha, df_resid)


def rows_needed(
    difference: ArrayLike, cov: ArrayLike, rows: float, power: float = 0.8, alpha: float = 0.05
) -> int:
    """The rows at which `difference` would be detected with the given power, in large samples.

    `cov` is the covariance of the estimated difference as measured with `rows` rows. The answer counts rows
    the same way (in all, or for each model), and supposes that both samples grow in proportion.

    >>> rows_needed(0.5, 2.0, rows=1)  # two means half a standard deviation apart: rows for each
    63
    """
    require_positive("rows", rows)
    signal = _signal(difference, cov)
    needed = rows * detectable_noncentrality(signal.df, power, alpha)
    if signal.statistic == 0 or needed / signal.statistic == math.inf:
        raise OptionError(
            "No number of rows detects a difference of 0. Give the least difference that matters."
        )
    return max(1, math.ceil(needed / signal.statistic))


def detectable_noncentrality(df: float, power: float = 0.8, alpha: float = 0.05) -> float:
    """The noncentrality that is detected with the given power. Its root is a distance in standard errors.

    >>> round(math.sqrt(detectable_noncentrality(1)), 2)
    2.8
    """
    require_probability("power", power)
    critical = critical_statistic(df, alpha)
    if power <= alpha:
        raise OptionError(
            f"power={power} is reached with no difference at all. Ask for more than alpha={alpha}."
        )
    # Q is at least (Z + √noncentrality)² for one normal Z, so this much is always enough.
    enough = (math.sqrt(critical) + 10) ** 2
    return float(optimize.brentq(lambda size: stats.ncx2.sf(critical, df, size) - power, 0, enough))


def _signal(difference: ArrayLike, cov: ArrayLike) -> Separation:
    estimate = Gaussian(difference, cov)
    signal = separation(estimate, Gaussian(np.zeros_like(estimate.mean), 0.0))
    if signal.df == 0:
        raise OptionError(
            "Every variance is 0 or infinite, so there is no test. Give the estimate's covariance."
        )
    return signal


def _power(noncentrality: float, df: int, alpha: float, df_resid: float | None) -> float:
    critical = critical_statistic(df, alpha, df_resid)
    if noncentrality == math.inf:
        return 1.0
    # SciPy's noncentral F is wrong at a noncentrality of 0.
    if noncentrality < 1e-100:
        return alpha
    noncentrality = min(noncentrality, _LARGEST_NONCENTRALITY)
    if df_resid is None or df_resid == math.inf:
        return float(stats.ncx2.sf(critical, df, noncentrality))
    return float(stats.ncf.sf(critical / df, df, df_resid, noncentrality))
