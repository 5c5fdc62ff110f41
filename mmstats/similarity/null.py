"""The s-score as a test of two independent samples: its null distribution, critical values and power, and how
many models it can tell apart.

The score is exp(−Q/2). If the true coefficients are the same, Q is χ²(df) in large samples, and for linear
models that share one estimated variance Q/df is exactly F(df, df_resid). A small score is a large Q, so the
p-value of a score is its `cdf`. When the true coefficients differ by d, and its estimate has covariance Σ, Q
is noncentral χ² (or df times a noncentral F) with noncentrality dᵀΣ⁻¹d.

To count models, take means of norm r in d dimensions, each with covariance σ²I. Two at an angle θ have
ln s = −(r/σ)² sin²(θ/2), so s ≤ C sets a least angle. Let cap(φ) be the share of the sphere within φ of a
point. Caps of θ/2 about the means do not overlap, so at most 1/cap(θ/2) fit. Caps of θ about a set to which
nothing can be added cover the sphere, so at least 1/cap(θ) do.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import integrate, optimize, special, stats

from mmstats.arrays import Floats
from mmstats.errors import LimitError, OptionError, require_positive, require_probability, require_whole
from mmstats.similarity.gaussian import Gaussian, Separation, separation
from mmstats.similarity.score import Frozen
from mmstats.similarity.tails import chi2_logsf, f_logsf

# SciPy's noncentral series fail for a huge noncentrality, long after the power has reached 1.
_LARGEST_NONCENTRALITY = 1e9
_MAX_DIMENSION = 100_000
_EPSILON = sys.float_info.epsilon
# Below this, sin φ = φ to within rounding, even when raised to the largest dimension.
_TINY_ANGLE = 1e-12


def s_score_null(df: float, df_resid: float | None = None) -> Frozen:
    """The null distribution of the s-score, as a frozen SciPy distribution on (0, 1].

    `df` counts the directions compared. For linear models with a pooled variance, `df_resid` is the sum of
    their residual degrees of freedom. A score below 1e-308 is not a float: `compare` gives the logs of such
    p-values.

    >>> s_score_null(2).cdf(0.05).round(6)  # with two degrees of freedom the score is its own p-value
    np.float64(0.05)
    """
    null, dfs = _null_distribution(df, df_resid)
    return null(*dfs)


def critical_s_score(df: float, alpha: float = 0.05, df_resid: float | None = None) -> float:
    """The score at or below which two models differ at level `alpha`.

    >>> round(critical_s_score(1), 4)
    0.1465
    """
    return math.exp(-critical_statistic(df, alpha, df_resid) / 2)


def critical_statistic(df: float, alpha: float = 0.05, df_resid: float | None = None) -> float:
    """The critical value of Q = −2 ln s, which unlike s does not underflow when `df` is in the thousands."""
    require_probability("alpha", alpha)
    null, dfs = _null_distribution(df, df_resid)
    return float(null.statistic_above(alpha, *dfs))


def power(difference: ArrayLike, cov: ArrayLike, alpha: float = 0.05, df_resid: float | None = None) -> float:
    """The chance that two models whose true coefficients differ by `difference` are told apart.

    `cov` is the covariance of the estimated difference: the sum of the two models' covariances.

    >>> round(power(0.28, 0.1**2), 2)
    0.8
    """
    signal = _signal(difference, cov)
    critical = critical_statistic(signal.df, alpha, df_resid)
    if signal.statistic == math.inf:
        return 1.0
    # SciPy's noncentral F is wrong at a noncentrality of 0.
    if signal.statistic < 1e-100:
        return alpha
    noncentrality = min(signal.statistic, _LARGEST_NONCENTRALITY)
    if df_resid is None or df_resid == math.inf:
        return float(stats.ncx2.sf(critical, signal.df, noncentrality))
    return float(stats.ncf.sf(critical / signal.df, signal.df, df_resid, noncentrality))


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
    """The noncentrality dᵀΣ⁺d of a difference, and its degrees of freedom."""
    estimate = Gaussian(difference, cov)
    signal = separation(estimate, Gaussian(np.zeros_like(estimate.mean), 0.0))
    if signal.df == 0:
        raise OptionError(
            "Every variance is 0 or infinite, so there is no test. Give the estimate's covariance."
        )
    return signal


class _Null(stats.rv_continuous):
    """The distribution of exp(−Q/2). A subclass gives the score's moments, and Q's log density, log tail and
    quantiles: Q is above `statistic_above(p)` with chance p, and likewise below `statistic_below(p)`."""

    def _logpdf(self, s: Floats, *dfs: Floats) -> Floats:
        log_s = np.log(np.where(s > 0, s, 0.5))
        return np.where(s > 0, self.statistic_logpdf(-2 * log_s, *dfs) + math.log(2) - log_s, -np.inf)

    def _pdf(self, s: Floats, *dfs: Floats) -> Floats:
        return np.exp(self._logpdf(s, *dfs))

    def _logcdf(self, s: Floats, *dfs: Floats) -> Floats:
        return self.statistic_logsf(-2 * np.log(s), *dfs)

    def _cdf(self, s: Floats, *dfs: Floats) -> Floats:
        return np.exp(self._logcdf(s, *dfs))

    def _sf(self, s: Floats, *dfs: Floats) -> Floats:
        return -np.expm1(self._logcdf(s, *dfs))

    def _ppf(self, p: Floats, *dfs: Floats) -> Floats:
        return np.exp(-self.statistic_above(p, *dfs) / 2)

    def _isf(self, p: Floats, *dfs: Floats) -> Floats:
        return np.exp(-self.statistic_below(p, *dfs) / 2)

    def _rvs(self, *dfs: Floats, size: Any, random_state: Any) -> Floats:
        # A score too small for a float is still not 0.
        scores = self._ppf(random_state.uniform(size=size), *dfs)
        return np.maximum(scores, np.finfo(float).smallest_subnormal)


class _ChiSquaredNull(_Null):
    def statistic_logpdf(self, q: Floats, df: Floats) -> Floats:
        return stats.chi2.logpdf(q, df)

    def statistic_logsf(self, q: Floats, df: Floats) -> Floats:
        return chi2_logsf(q, df)

    def statistic_above(self, p: Floats, df: Floats) -> Floats:
        return 2 * special.gammainccinv(df / 2, p)

    def statistic_below(self, p: Floats, df: Floats) -> Floats:
        return 2 * special.gammaincinv(df / 2, p)

    def _munp(self, n: int, df: Floats) -> Floats:
        return (1.0 + n) ** (-df / 2)


class _FNull(_Null):
    """Q = df_resid · B / (1 − B) for B ~ Beta(df/2, df_resid/2).

    B and 1 − B are inverted separately, because either may be too near 1 to give the other.
    """

    def statistic_logpdf(self, q: Floats, df: Floats, df_resid: Floats) -> Floats:
        return stats.betaprime.logpdf(q, df / 2, df_resid / 2, scale=df_resid)

    def statistic_logsf(self, q: Floats, df: Floats, df_resid: Floats) -> Floats:
        return f_logsf(q / df, df, df_resid)

    def statistic_above(self, p: Floats, df: Floats, df_resid: Floats) -> Floats:
        a, b = df / 2, df_resid / 2
        with np.errstate(divide="ignore", over="ignore"):
            return df_resid * special.betainccinv(a, b, p) / special.betaincinv(b, a, p)

    def statistic_below(self, p: Floats, df: Floats, df_resid: Floats) -> Floats:
        a, b = df / 2, df_resid / 2
        return df_resid * special.betaincinv(a, b, p) / special.betainccinv(b, a, p)

    def _munp(self, n: int, df: Floats, df_resid: Floats) -> Floats:
        # Given the ratio V of estimated to true variance, the moment is that of χ²: (1 + n/V)^(−df/2).
        area = np.vectorize(_variance_integral)
        return area(n, df / 2, df_resid / 2) / area(0, df / 2, df_resid / 2)


def _variance_integral(n: float, a: float, b: float) -> float:
    """∫(1 + n/V)⁻ᵃ Vᵇ exp(b − bV) d ln V, taken about its one peak, which is narrow when b is large."""
    peak = (1 - n + math.sqrt((1 + n) ** 2 + 4 * a * n / b)) / 2
    width = (b * peak + a * n * peak / (peak + n) ** 2) ** -0.5

    def integrand(t: float) -> float:
        log_v = min(max(math.log(peak) + width * t, -600), 600)
        return math.exp(b * (log_v - math.expm1(log_v)) - a * math.log1p(n * math.exp(-log_v)))

    return width * integrate.quad(integrand, -np.inf, np.inf, epsabs=0, epsrel=1e-10)[0]


_CHI_SQUARED = _ChiSquaredNull(a=0.0, b=1.0, name="s_score_null", shapes="df")
_F = _FNull(a=0.0, b=1.0, name="s_score_null", shapes="df, df_resid")


def _null_distribution(df: float, df_resid: float | None) -> tuple[_Null, tuple[float, ...]]:
    require_positive("df", df)
    if df_resid is None or df_resid == math.inf:
        return _CHI_SQUARED, (df,)
    require_positive("df_resid", df_resid)
    return _F, (df, df_resid)


def model_count_bounds(
    dim: int,
    *,
    angle: float | None = None,
    norm: float | None = None,
    variance: float | None = None,
    threshold: float | None = None,
    alpha: float | None = None,
    approximate: bool = False,
) -> tuple[int, int]:
    """Lower and upper bounds on the largest number of pairwise different models with `dim` coefficients.

    Give either the least `angle` between their means, in radians, or the `norm` of the means, the `variance`
    of each coefficient, and one of `threshold` (models differ when s is at most this) and `alpha` (they
    differ at this level). If even opposite means are too close, the answer is (1, 1).

    A count too large for a float to fix its last digit is rounded outwards: in 1,000 dimensions, about ten
    digits are right. `dim` may be at most 100,000.

    `approximate=True` gives the thesis's small-angle forms, which are estimates and no longer bounds:
    1/cap(φ) ≈ 2√π Γ((d + 1)/2) / (Γ(d/2) φᵈ⁻¹), with θ ≈ 2σ√(−ln C) / r if no angle is given. They need
    dθ² to be small.

    >>> model_count_bounds(3, angle=math.pi / 6)
    (14, 58)
    >>> model_count_bounds(3, norm=1.0, variance=1.0, alpha=0.05)
    (1, 1)
    """
    require_whole("dim", dim)
    if dim > _MAX_DIMENSION:
        raise LimitError(f"dim={dim} is past the limit. Give at most {_MAX_DIMENSION:,}.")
    if angle is None:
        half_chord = _half_chord(dim, norm, variance, threshold, alpha)
        if half_chord > 1 + 4 * _EPSILON:
            return 1, 1
        angle = 2 * (half_chord if approximate else math.asin(min(half_chord, 1.0)))
    elif any(value is not None for value in (norm, variance, threshold, alpha)):
        raise OptionError("An angle settles the bounds. Give it alone, or leave it out.")
    require_positive("angle", angle)
    if angle > math.pi:
        raise OptionError(f"angle={angle!r} is more than π. Give it in radians.")
    log_cap = _log_small_cap if approximate else _log_cap
    return _count(-log_cap(dim, angle), dim, outwards=-1), _count(-log_cap(dim, angle / 2), dim, outwards=1)


def _half_chord(
    dim: int, norm: float | None, variance: float | None, threshold: float | None, alpha: float | None
) -> float:
    """sin(θ/2) for the least angle θ between two means. Unlike cos θ, it keeps its digits at small angles."""
    if threshold is not None and alpha is None:
        require_probability("threshold", threshold)
        log_threshold = math.log(threshold)
    elif alpha is not None and threshold is None:
        log_threshold = -critical_statistic(dim, alpha) / 2
    else:
        raise OptionError("Give angle, or else norm, variance and exactly one of threshold and alpha.")
    if norm is None or variance is None:
        raise OptionError("A threshold or alpha sets no angle by itself. Give both norm and variance.")
    if norm != 0:
        require_positive("norm", norm)
    if variance != math.inf:
        require_positive("variance", variance)
    return math.sqrt(variance) * math.sqrt(-log_threshold) / norm if norm else math.inf


def _log_cap(dim: int, angle: float) -> float:
    if dim == 1 or angle < _TINY_ANGLE:
        return _log_small_cap(dim, angle)
    # ½ I_{sin²φ}((d − 1)/2, ½) is half the tail of F(1, d − 1) at (d − 1) cot²φ.
    smaller = f_logsf((dim - 1) / math.tan(angle) ** 2, 1, dim - 1) - math.log(2)
    return smaller if angle <= math.pi / 2 else math.log1p(-math.exp(smaller))


def _log_small_cap(dim: int, angle: float) -> float:
    """ln cap(φ) with sin φ ≈ φ: exact in the plane, and on the line, whose sphere is two points."""
    log_constant = math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2) - math.log(4 * math.pi) / 2
    return min(log_constant + (dim - 1) * math.log(angle), 0.0)


def _count(log_count: float, dim: int, outwards: int) -> int:
    """⌊exp(log_count)⌋, allowing for the rounding of the angle and of the logarithm."""
    error = 16 * _EPSILON * (dim + log_count)
    if log_count < math.log(0.25 / error):
        # The true count is often a whole number, which rounding must not push just below itself.
        return math.floor(math.exp(log_count + error))
    bits = (log_count + outwards * error) / math.log(2)
    shift = max(0, int(bits) - 60)
    return int(2 ** (bits - shift)) << shift
