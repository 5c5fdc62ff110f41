"""A Gaussian distribution of named coefficients, and how far apart two of them lie on those that they share.

`separation` is the statistic behind the s-score. The usual divergences, in nats, compare distributions and
not models: each grows as one Gaussian becomes vague, though a vague distribution contradicts nothing.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import integrate, linalg

from mmstats.arrays import Floats
from mmstats.errors import DataError, OptionError

_EPSILON = np.finfo(float).eps
# How far, on the scale of correlations, a computed covariance may be from symmetric and semi-definite.
_SLACK = 1e-6
# Means that agree to this relative error are the same number, computed twice.
_ROUNDING = 1e-12
# Where the Jensen–Shannon integral is cut off: beyond this, 1 / cosh(πt) is below rounding.
_LAST_FREQUENCY = 12.0

Names = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False, init=False)
class Gaussian:
    """N(mean, cov).

    `cov` is a matrix, a variance for each coefficient, or one variance for all. It may be singular. A
    variance of 0 says that a coefficient is known exactly, and an infinite one that nothing is known of it.
    pandas inputs are matched by label, and their labels are the names unless `names` gives others.

    >>> Gaussian([1.0, 2.0], [0.5, 4.0], names=["age", "income"]).marginal(["income"])
    Gaussian(mean=array([2.]), cov=array([[4.]]), names=('income',))
    """

    mean: Floats
    cov: Floats
    names: Names | None

    def __init__(self, mean: ArrayLike, cov: ArrayLike, names: Iterable[Hashable] | None = None) -> None:
        labels, cov = _match_labels(mean, cov)
        centre = np.atleast_1d(_floats(mean, "mean"))
        if centre.ndim != 1:
            raise DataError(f"The mean has shape {centre.shape}. Give a number or a vector.")
        labels = labels if names is None else _distinct(names)
        if labels is not None and len(labels) != len(centre):
            raise DataError(f"There are {len(labels)} names for {len(centre)} coefficients. Give one each.")
        matrix = _covariance(_floats(cov, "covariance"), len(centre))
        if not np.isfinite(centre[np.isfinite(np.diag(matrix))]).all():
            raise DataError(
                "The mean has a missing or infinite value. Leave that coefficient out, or give it an "
                "infinite variance."
            )
        centre.flags.writeable = matrix.flags.writeable = False
        object.__setattr__(self, "mean", centre)
        object.__setattr__(self, "cov", matrix)
        object.__setattr__(self, "names", labels)

    def marginal(self, names: Iterable[Hashable]) -> "Gaussian":
        """Some of the coefficients, in the order given. Positions serve if there are no names."""
        wanted = _distinct(names)
        positions = {name: j for j, name in enumerate(self.names or range(len(self.mean)))}
        if missing := [name for name in wanted if name not in positions]:
            raise OptionError(f"There is no coefficient {missing[0]!r}. Choose among {list(positions)}.")
        kept = [positions[name] for name in wanted]
        return Gaussian(self.mean[kept], self.cov[np.ix_(kept, kept)], wanted if self.names else None)


@dataclass(frozen=True)
class Separation:
    """Q = dᵀ(Σ₁ + Σ₂)⁺d for the difference d of two means, and the number of directions that it sums over."""

    statistic: float
    df: int


def separation(a: Gaussian, b: Gaussian) -> Separation:
    """Compare two Gaussians on the coefficients that have a finite variance in both.

    A direction with no variance in either adds no degree of freedom. If they disagree on it, Q is infinite.

    >>> separation(Gaussian([0, 7], 0.5, ["x", "y"]), Gaussian([9, 2], 0.5, ["z", "x"]))
    Separation(statistic=4.0, df=1)
    """
    a, b = _shared_marginals(a, b)
    known = np.isfinite(np.diag(a.cov)) & np.isfinite(np.diag(b.cov))
    first, second, cov = a.mean[known], b.mean[known], (a.cov + b.cov)[np.ix_(known, known)]
    difference, rounding = first - second, _ROUNDING * np.maximum(np.abs(first), np.abs(second))

    # Working in standard deviations keeps the rank independent of each coefficient's units.
    sd = np.sqrt(np.diag(cov))
    free = sd > 0
    z = difference[free] / sd[free]
    variances, directions = np.linalg.eigh(cov[np.ix_(free, free)] / sd[free] / sd[free, None])
    floor = 10 * _EPSILON * len(z) * variances.max(initial=0.0)
    # A negative eigenvalue is pure rounding error, and so shows how large the error in the others may be.
    floor = max(floor, -2 * variances.min(initial=0.0))
    varies = variances > floor
    along = z @ directions

    # A variance below the floor may not be quite 0, so allow for a difference that it could explain.
    explained = np.sqrt(floor) * (10 + np.linalg.norm(z)) + np.linalg.norm(rounding[free] / sd[free])
    exact_values_differ = np.any(np.abs(difference) > rounding, where=~free)
    contradict = exact_values_differ or np.any(np.abs(along[~varies]) > explained)
    statistic = np.inf if contradict else np.sum(along[varies] ** 2 / variances[varies])
    return Separation(float(statistic), int(varies.sum()))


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
        log_chernoff = _log_chernoff(0.5 + 1j * t, mean, variance)
        return -np.expm1(log_chernoff).real / ((0.25 + t**2) * np.cosh(np.pi * t))

    area, _ = integrate.quad(integrand, 0, _LAST_FREQUENCY, epsabs=1e-12, limit=500)
    return min(max(area / 2, 0.0), math.log(2))


def _log_chernoff(u: complex, mean: Floats, variance: Floats) -> complex:
    """ln ∫a¹⁻ᵘbᵘ for a = N(0, I) and b = N(mean, diag(variance))."""
    blend = u + (1 - u) * variance
    return complex(np.sum((1 - u) * np.log(variance) - np.log(blend) - u * (1 - u) * mean**2 / blend) / 2)


def _standardise(a: Gaussian, b: Gaussian) -> tuple[Floats, Floats]:
    """The means and variances of `b` in coordinates where `a` is N(0, I) and `b` is uncorrelated."""
    a, b = _shared_marginals(a, b)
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


def _shared_marginals(a: Gaussian, b: Gaussian) -> tuple[Gaussian, Gaussian]:
    """Both on their shared coefficients, in one order: by name if both have names, else by position."""
    for argument in (a, b):
        if not isinstance(argument, Gaussian):
            raise OptionError(f"Expected a Gaussian, not {type(argument).__name__}. Use Gaussian(mean, cov).")
    if a.names is None or b.names is None or a.names == b.names:
        if len(a.mean) != len(b.mean):
            raise DataError(
                f"One Gaussian has {len(a.mean)} coefficients and the other {len(b.mean)}. Give both names, "
                "so that the shared ones can be found."
            )
        return a, b
    others = set(b.names)
    shared = [name for name in a.names if name in others]
    return a.marginal(shared), b.marginal(shared)


def _floats(values: ArrayLike, what: str) -> Floats:
    try:
        return np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"The {what} is not an array of numbers ({error}). Give numbers only.") from error


def _distinct(names: Iterable[Hashable]) -> Names:
    listed = (names,) if isinstance(names, str) else tuple(names)
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise DataError(f"The name {repeated[0]!r} is repeated. Give each coefficient its own.")
    return listed


def _match_labels(mean: Any, cov: Any) -> tuple[Names | None, ArrayLike]:
    """The labels of pandas inputs, if there are any, and the covariance in their order."""
    cov_axes = [_distinct(axis) for axis in getattr(cov, "axes", ())]
    axes = [_distinct(axis) for axis in getattr(mean, "axes", ())[:1]] + cov_axes
    if not axes:
        return None, cov
    labels = axes[0]
    for axis in cov_axes:
        if odd := sorted(map(repr, set(axis) ^ set(labels))):
            raise DataError(f"The mean and covariance disagree on the label {odd[0]}. Label them alike.")
    if all(axis == labels for axis in cov_axes):
        return labels, cov
    orders = [[axis.index(label) for label in labels] for axis in cov_axes]
    return labels, _floats(cov, "covariance")[np.ix_(*orders)]


def _covariance(cov: Floats, size: int) -> Floats:
    """A valid, exactly symmetric matrix, in which an unknown coefficient is correlated with nothing."""
    if cov.shape not in ((), (size,), (size, size)):
        raise DataError(
            f"The covariance has shape {cov.shape}, but the mean has {size} coefficients. Give a square "
            "matrix, a variance for each, or one variance."
        )
    matrix = cov if cov.ndim == 2 else np.diag(np.broadcast_to(cov, size))
    variances = np.diag(matrix)
    if len(bad := np.flatnonzero(~(variances >= 0))):
        raise DataError(
            f"The variance at position {bad[0]} is {variances[bad[0]]}. Give 0 or more, or infinity for a "
            "coefficient that is unknown."
        )
    known = np.isfinite(variances)
    matrix = np.where(np.outer(known, known), matrix, np.diag(variances))
    _check_correlations(matrix[np.ix_(known, known)])
    return matrix / 2 + matrix.T / 2


def _check_correlations(cov: Floats) -> None:
    if not np.isfinite(cov).all():
        raise DataError("The covariance has a missing or infinite value off its diagonal. Give a number.")
    exact = np.diag(cov) == 0
    sd = np.where(exact, 1.0, np.sqrt(np.diag(cov)))
    correlation = cov / sd / sd[:, None]
    if np.any(np.abs(correlation - correlation.T) > _SLACK):
        raise DataError("The covariance is not symmetric. Check the order of its rows and columns.")
    if cov[exact].any() or np.any(np.linalg.eigvalsh(correlation) < -_SLACK * len(cov)):
        raise DataError(
            "The covariance is not positive semi-definite: it gives some combination of the coefficients a "
            "negative variance. Check how it was computed, and do not round it."
        )
