"""The s-score: s(g₁, g₂) = ∫g₁g₂ / max_b ∫g₁(w − b)g₂(w)dw.

It asks how much two distributions overlap, as a share of the most that they could if one were moved. A
distribution that says nothing overlaps as well where it is as anywhere else, so it is similar to every other.
"""

import math
from typing import Any

from scipy import stats

from mmstats.errors import OptionError
from mmstats.similarity.gaussian import Gaussian, separation
from mmstats.similarity.overlap import Frozen, log_density_share, log_overlap_share


def s_score(a: Gaussian | Frozen, b: Gaussian | Frozen) -> float:
    """The similarity, from 0 to 1, of two `Gaussian`s or frozen one-dimensional SciPy distributions.

    For Gaussians it is exp(−Q/2), with Q from `separation`. Otherwise it is found by quadrature.

    >>> round(s_score(Gaussian(0, 1), Gaussian(5, 20**2)), 3)
    0.969
    >>> s_score(Gaussian(0, 0.1**2), stats.uniform(-3, 0.3)) < 1e-100
    True
    """
    return math.exp(log_s_score(a, b))


def log_s_score(a: Gaussian | Frozen, b: Gaussian | Frozen) -> float:
    """The natural logarithm of `s_score`, which stays accurate where the score underflows.

    For a SciPy distribution, that holds as far out as its own `logpdf` does.
    """
    a, b = _recognise(a), _recognise(b)
    if isinstance(a, Gaussian):
        return 0.0 - separation(a, b).statistic / 2 if isinstance(b, Gaussian) else _mixed(a, b)
    return _mixed(b, a) if isinstance(b, Gaussian) else log_overlap_share(a, b)


def _recognise(given: Any) -> Gaussian | Frozen:
    """Check an argument, and turn SciPy's normal into a `Gaussian`, which has a closed form."""
    if isinstance(given, Gaussian):
        return given
    family = getattr(given, "dist", None)
    if not isinstance(family, stats.rv_continuous):
        raise OptionError(
            f"Cannot score a {type(given).__name__}. Give a Gaussian, or a frozen continuous SciPy "
            "distribution such as scipy.stats.uniform(0, 1)."
        )
    median = given.median()
    if median.ndim or not math.isfinite(median):
        raise OptionError(
            f"The {family.name} distribution has invalid or array parameters. Give one valid number for each."
        )
    return Gaussian(given.mean(), given.var()) if isinstance(family, type(stats.norm)) else given


def _mixed(gaussian: Gaussian, other: Frozen) -> float:
    if len(gaussian.mean) != 1:
        raise OptionError(
            f"A Gaussian of {len(gaussian.mean)} coefficients cannot be compared with a one-dimensional "
            "distribution. Choose one with .marginal([name])."
        )
    mean, sd = gaussian.mean[0], math.sqrt(gaussian.cov[0, 0])
    if sd == math.inf:
        return 0.0
    return log_overlap_share(stats.norm(mean, sd), other) if sd else log_density_share(other, mean)
