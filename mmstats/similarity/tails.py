"""Tail probabilities and their adjustment, as natural logarithms that never underflow.

SciPy's tails are used while they hold. Beyond that, the continued fractions of the incomplete gamma and beta
functions are summed, and their leading factors are kept as logarithms.
"""

import math
from collections.abc import Callable
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from mmstats.arrays import Floats
from mmstats.errors import OptionError

_NUMBER = (float, int, np.integer)
# Below this probability, a continued fraction takes over from SciPy.
_FAR_TAIL = 1e-200
# A far tail starts some 30 standard deviations out, where each term of a fraction gains two digits or more.
_TERMS = 12
# Stands in for infinity, which SciPy's F does not take.
_ENDLESS_DF = 1e30
# Up to this many residual df, every supported SciPy gives the F tail to about ten digits.
_MODERATE_DF = 1e6


@overload
def chi2_logsf(x: float, df: float) -> float: ...
@overload
def chi2_logsf(x: NDArray[Any], df: ArrayLike) -> Floats: ...
@overload
def chi2_logsf(x: ArrayLike, df: ArrayLike) -> float | Floats: ...
def chi2_logsf(x: ArrayLike, df: ArrayLike) -> float | Floats:
    """ln P(χ²(df) ≥ x). It is NaN where df is 0, since nothing was tested, unless x is infinite.

    >>> chi2_logsf(1e9, 2)
    -500000000.0
    """
    return _log_tail(special.chdtrc, special.chdtr, _far_chi2, x, df)


@overload
def f_logsf(x: float, df: float, df_resid: float) -> float: ...
@overload
def f_logsf(x: NDArray[Any], df: ArrayLike, df_resid: ArrayLike) -> Floats: ...
@overload
def f_logsf(x: ArrayLike, df: ArrayLike, df_resid: ArrayLike) -> float | Floats: ...
def f_logsf(x: ArrayLike, df: ArrayLike, df_resid: ArrayLike) -> float | Floats:
    """ln P(F(df, df_resid) ≥ x), so x is Q/df. `df_resid` may be infinite. A df of 0 gives NaN at a finite x.

    >>> round(math.exp(f_logsf(3.0, 2, 2)), 6)
    0.25
    """
    if isinstance(df_resid, _NUMBER):
        capped: ArrayLike = min(df_resid, _ENDLESS_DF)
    else:
        capped = np.minimum(df_resid, _ENDLESS_DF)
    return _log_tail(_f_sf, _f_cdf, _far_f, x, df, capped)


def _f_sf(df: Floats, df_resid: Floats, x: Floats) -> Floats:
    """F's upper tail. SciPy 1.15's `fdtrc` loses its digits as df_resid grows, and ends up at 1 for any x.

    The beta function is slower but keeps them, if it is given whichever of its two arguments is not near 1.
    """
    if np.all(df_resid <= _MODERATE_DF):
        return special.fdtrc(df, df_resid, x)
    a, b = df / 2, df_resid / 2
    with np.errstate(all="ignore"):
        q = np.multiply(a, x)
        return np.where(q < b, special.betaincc(a, b, q / (q + b)), special.betainc(b, a, b / (q + b)))


def _f_cdf(df: Floats, df_resid: Floats, x: Floats) -> Floats:
    """F's lower tail, for x below the median. SciPy 1.15's `fdtr` fails for a large df_resid."""
    return special.betainc(df / 2, df_resid / 2, df * x / (df * x + df_resid))


def _log_tail(
    sf: Callable[..., Any], cdf: Callable[..., Any], far: Callable[..., Any], x: ArrayLike, *dfs: Any
) -> float | Floats:
    """The logarithm of `sf(*dfs, x)`, from whichever of the three functions is accurate at x."""
    if isinstance(x, _NUMBER) and 0 <= x < math.inf and all(map(_is_positive_number, dfs)):
        p = sf(*dfs, x)
        if p < _FAR_TAIL:
            return float(far(*dfs, x))
        return math.log(p) if p < 0.5 else math.log1p(-cdf(*dfs, x))

    arguments = np.array(np.broadcast_arrays(*dfs, np.maximum(x, 0.0)), dtype=float)
    shape = arguments.shape[1:]
    arguments = arguments.reshape(len(arguments), -1)
    p = np.where(np.all(arguments[:-1] > 0, axis=0), sf(*arguments), np.nan)
    infinite = arguments[-1] == np.inf
    log_p = np.log(np.maximum(p, _FAR_TAIL))
    near_one, beyond = p >= 0.5, (p < _FAR_TAIL) & ~infinite
    log_p[near_one] = np.log1p(-cdf(*arguments[:, near_one]))
    if beyond.any():
        log_p[beyond] = far(*arguments[:, beyond])
    log_p[infinite] = -np.inf
    return log_p.reshape(shape) if shape else float(log_p[0])


def _is_positive_number(value: object) -> bool:
    return isinstance(value, _NUMBER) and bool(value > 0)


def _far_chi2(df: Floats, x: Floats) -> Floats:
    """Γ(a, z) = zᵃe⁻ᶻ / (z + 1 − a − 1(1 − a) / (z + 3 − a − 2(2 − a) / …)), with a = df/2 and z = x/2."""
    a, z = df / 2, x / 2
    fraction = z + 2 * _TERMS + 1 - a
    for k in range(_TERMS, 0, -1):
        fraction = z + 2 * k - 1 - a - k * (k - a) / fraction
    return a * np.log(z) - np.log(fraction) - special.gammaln(a) - z


def _far_f(df: Floats, df_resid: Floats, x: Floats) -> Floats:
    """The tail is I_z(a, b), with a = df_resid/2, b = df/2 and z = a / (a + bx).

    The usual fraction in z cancels when a is large. This one, from Pfaff's transformation, is in the odds
    z / (1 − z): I_z(a, b) = zᵃ(1 − z)ᵇ⁻¹ ₂F₁(1 − b, 1; a + 1; −odds) / (a B(a, b)).
    """
    a, b = df_resid / 2, df / 2
    odds = a / b / x
    fraction = 1 + 0 * odds
    for k in range(_TERMS, 0, -1):
        fraction = 1 + odds * k * (a + b + k - 1) / ((a + 2 * k - 1) * (a + 2 * k)) / fraction
        fraction = 1 + odds * (k - b) * (a + k - 1) / ((a + 2 * k - 2) * (a + 2 * k - 1)) / fraction
    log_z = -np.logaddexp(0, np.log(b / a) + np.log(x))
    return a * log_z - (b - 1) * np.log1p(odds) - np.log(a * fraction) - special.betaln(a, b)


def holm(log_p: ArrayLike, total: int | None = None) -> Floats:
    """Holm's adjustment, which bounds the chance of any false rejection under any dependence.

    A NaN is no test: it stays NaN and is not counted. If `log_p` holds only some of a family of `total`
    tests, the others are taken to have p = 1, which can only raise the adjusted values.

    >>> np.exp(holm(np.log([0.01, np.nan, 0.04])))
    array([0.02,  nan, 0.04])
    """
    values = np.asarray(log_p, dtype=float)
    adjusted = values.flatten()
    n_tests = int(np.count_nonzero(~np.isnan(adjusted)))
    if total is None:
        total = n_tests
    elif total < n_tests:
        raise OptionError(f"total={total} is fewer than the {n_tests} tests given. Count the whole family.")
    order = np.argsort(adjusted)[:n_tests]
    stepped = adjusted[order] + np.log(total - np.arange(n_tests))
    adjusted[order] = np.minimum(np.maximum.accumulate(stepped), 0.0)
    return adjusted.reshape(values.shape)
