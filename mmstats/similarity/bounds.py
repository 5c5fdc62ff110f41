"""How many models can all be told apart.

Take means of norm r in d dimensions, each with covariance σ²I. Two at an angle θ have ln s = −(r/σ)²
sin²(θ/2), so s ≤ C sets a least angle. Let cap(φ) be the share of the sphere within φ of a point. Caps of θ/2
about the means do not overlap, so at most 1/cap(θ/2) fit. Caps of θ about a set to which nothing can be added
cover the sphere, so at least 1/cap(θ) do.
"""

import math
import sys

from mmstats.errors import LimitError, OptionError, require_positive, require_probability, require_whole
from mmstats.similarity.null import critical_statistic
from mmstats.similarity.tails import f_logsf

_MAX_DIMENSION = 100_000
_EPSILON = sys.float_info.epsilon
# Below this, sin φ = φ to within rounding, even when raised to the largest dimension.
_TINY_ANGLE = 1e-12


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
