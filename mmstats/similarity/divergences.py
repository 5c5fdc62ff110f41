"""The usual measures of how two Gaussians differ, in nats, on the coefficients that they share.

They compare distributions, not models: each grows as one Gaussian becomes vague, though a vague distribution
contradicts nothing. The s-score does not.
"""

import math

import numpy as np
from scipy import integrate, linalg

from mmstats.arrays import Floats
from mmstats.errors import DataError
from mmstats.similarity.gaussian import Gaussian, shared_marginals

# Beyond this, 1 / cosh(πt) is below rounding.
_LAST_FREQUENCY = 12.0


def kl_divergence(a: Gaussian, b: Gaussian) -> float:
    """KL(a ‖ b) = ∫a ln(a/b).

    >>> kl_divergence(Gaussian(0, 1), Gaussian(2, 1))
    2.0
    """
    mean, variance = _standardise(a, b)
    return float(np.sum((1 + mean**2) / variance - 1 + np.log(variance)) / 2)


def bhattacharyya(a: Gaussian, b: Gaussian) -> float:
    """The Bhattacharyya distance, −ln ∫√(ab).

    >>> round(bhattacharyya(Gaussian(0, 1), Gaussian(2, 1)), 3)
    0.5
    """
    return max(0.0, -_log_chernoff(0.5, *_standardise(a, b)).real)


def hellinger(a: Gaussian, b: Gaussian) -> float:
    """The Hellinger distance, √(1 − ∫√(ab)), from 0 to 1.

    >>> round(hellinger(Gaussian(0, 1), Gaussian(2, 1)), 3)
    0.627
    """
    return math.sqrt(-math.expm1(-bhattacharyya(a, b)))


def jensen_shannon(a: Gaussian, b: Gaussian) -> float:
    """The Jensen–Shannon divergence, ½KL(a ‖ m) + ½KL(b ‖ m) for m = (a + b)/2, from 0 to ln 2.

    The Mellin transform of ln(1 + b/a) turns it into one integral, in any dimension:
    ½ ∫₀^∞ (1 − Re C(½ + it)) / ((¼ + t²) cosh πt) dt, where C(u) = ∫a¹⁻ᵘbᵘ has a closed form.

    >>> round(jensen_shannon(Gaussian(0, 1), Gaussian(2, 1)), 3)
    0.337
    """
    mean, variance = _standardise(a, b)

    def integrand(t: float) -> float:
        return -np.expm1(_log_chernoff(0.5 + 1j * t, mean, variance)).real / (
            (0.25 + t**2) * np.cosh(np.pi * t)
        )

    area, _ = integrate.quad(integrand, 0, _LAST_FREQUENCY, epsabs=1e-12, limit=500)
    return min(max(area / 2, 0.0), math.log(2))


def _log_chernoff(u: complex, mean: Floats, variance: Floats) -> complex:
    """ln ∫a¹⁻ᵘbᵘ for a = N(0, I) and b = N(mean, diag(variance))."""
    blend = u + (1 - u) * variance
    return complex(np.sum((1 - u) * np.log(variance) - np.log(blend) - u * (1 - u) * mean**2 / blend) / 2)


def _standardise(a: Gaussian, b: Gaussian) -> tuple[Floats, Floats]:
    """The means and variances of `b` in coordinates where `a` is N(0, I) and `b` is uncorrelated."""
    a, b = shared_marginals(a, b)
    if not len(a.mean):
        raise DataError("The two Gaussians share no coefficient. Check their names.")
    try:
        first, second = linalg.cholesky(a.cov, lower=True), linalg.cholesky(b.cov, lower=True)
    except ValueError as error:
        raise DataError(
            "A divergence needs two densities, but a covariance is singular or infinite. Compare a marginal "
            "that has a density, or use s_score."
        ) from error
    directions, sd, _ = linalg.svd(linalg.solve_triangular(first, second, lower=True))
    return linalg.solve_triangular(first, b.mean - a.mean, lower=True) @ directions, sd**2
