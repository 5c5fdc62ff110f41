"""The s-score: s(g₁, g₂) = ∫g₁g₂ / max_b ∫g₁(w − b)g₂(w)dw.

It asks how much two distributions overlap, as a share of the most that they could if one were moved. A
distribution that says nothing overlaps as well where it is as anywhere else, so it is similar to every other.

Two Gaussians have a closed form. Other densities on the line are integrated as logarithms, with the line cut
at quantiles of both, so that neither a narrow density beside a wide one nor the edge of a support is stepped
over. The best shift is sought on a grid that matches quantiles, and is then refined. For a density with many
narrow peaks, that search may settle on a shift that is not the best.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import integrate, optimize, special, stats

from mmstats.arrays import Floats
from mmstats.errors import OptionError, UnavailableError
from mmstats.similarity.gaussian import Gaussian, separation

# SciPy does not export the class of its frozen continuous distributions.
Frozen: TypeAlias = Any

# The probabilities at whose quantiles the line is cut, and those that make the grid of shifts.
_QUANTILES = np.array([0, 1e-9, 1e-4, 0.01, *np.linspace(0.1, 0.9, 9), 0.99, 1 - 1e-4, 1 - 1e-9, 1])
_GRID = np.linspace(0, 1, 41)
# Stands in for ln 0: the quadrature takes an infinite value for a singularity, and patches it.
_LOG_ZERO = -1e300
# The error allowed in a density's total mass, and in the order of a pole.
_TOLERANCE = 1e-3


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
    if isinstance(a, Gaussian) and isinstance(b, Gaussian):
        return 0.0 - separation(a, b).statistic / 2
    if isinstance(a, Gaussian):
        return _log_score_with_gaussian(a, b)
    return _log_score_with_gaussian(b, a) if isinstance(b, Gaussian) else _log_overlap_share(a, b)


def _recognise(distribution: Any) -> Gaussian | Frozen:
    """Check an argument, and turn SciPy's normal into a `Gaussian`, which has a closed form."""
    if isinstance(distribution, Gaussian):
        return distribution
    family = getattr(distribution, "dist", None)
    if not isinstance(family, stats.rv_continuous):
        raise OptionError(
            f"Cannot score a {type(distribution).__name__}. Give a Gaussian, or a frozen continuous SciPy "
            "distribution such as scipy.stats.uniform(0, 1)."
        )
    median = distribution.median()
    if median.ndim or not math.isfinite(median):
        raise OptionError(
            f"The {family.name} distribution has invalid or array parameters. Give one valid number for each."
        )
    if isinstance(family, type(stats.norm)):
        return Gaussian(distribution.mean(), distribution.var())
    return distribution


def _log_score_with_gaussian(gaussian: Gaussian, other: Frozen) -> float:
    if len(gaussian.mean) != 1:
        raise OptionError(
            f"A Gaussian of {len(gaussian.mean)} coefficients cannot be compared with a one-dimensional "
            "distribution. Choose one with .marginal([name])."
        )
    mean, sd = gaussian.mean[0], math.sqrt(gaussian.cov[0, 0])
    if sd == math.inf:
        return 0.0
    return _log_overlap_share(stats.norm(mean, sd), other) if sd else _log_density_share(other, mean)


def _log_overlap_share(a: Frozen, b: Frozen) -> float:
    """ln of ∫ab over the most that any shift could make it."""
    (a, a_location), (b, b_location) = _unshifted(a), _unshifted(b)
    offset = a_location - b_location
    with np.errstate(all="ignore"):
        if _sharpest_pole(a) + _sharpest_pole(b) > 1 - _TOLERANCE:
            raise _unbounded()
        # Floats are densest near 0, so the density with the finer detail stays there and the other moves.
        if _finest_detail(b) < _finest_detail(a):
            a, b, offset = b, a, -offset
        first, second = a.ppf(_QUANTILES), b.ppf(_QUANTILES)
        _check_mass(a, first)

        def overlap(shifts: Floats, *more_cuts: float) -> Floats:
            fixed = np.tile(np.append(first, more_cuts), (len(shifts), 1))
            return _log_overlap(a, b, shifts[:, None], np.hstack([fixed, second - shifts[:, None]]))

        inner = np.subtract.outer(second[3:-3], first[3:-3])
        # A density that is highest at an end overlaps best with the other just inside that end.
        ends = np.subtract.outer(second[[0, 2, -3, -1]], first[[0, 1, -2, -1]])
        _, most = _peak(overlap, np.append(np.quantile(inner, _GRID), ends))
        # Densities that lie far apart overlap mostly between them, where neither has a quantile.
        meeting, _ = _peak(lambda w: a.logpdf(w) + b.logpdf(w + offset), np.append(first, second - offset))
        return min(float(overlap(np.array([offset]), meeting)[0] - most), 0.0)


def _log_density_share(distribution: Frozen, point: float) -> float:
    """ln s against a point mass: the logarithm of the density at `point` over the highest density."""
    with np.errstate(all="ignore"):
        if _sharpest_pole(distribution) > _TOLERANCE:
            raise _unbounded()
        _, most = _peak(distribution.logpdf, distribution.ppf(np.append(_QUANTILES, _GRID)))
        return min(float(distribution.logpdf(point) - most), 0.0)


def _unshifted(distribution: Frozen) -> tuple[Frozen, float]:
    """The distribution with loc=0, and the loc that it had."""
    family = distribution.dist
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    parameters = dict(zip(names, distribution.args, strict=False)) | distribution.kwds
    location = parameters.pop("loc", 0.0)
    return family(**parameters), float(location)


def _finest_detail(distribution: Frozen) -> float:
    """The interquartile range, or far less if the density has a pole."""
    spread = np.ptp(distribution.ppf([0.25, 0.75]))
    return float(spread * 1e-12 ** _sharpest_pole(distribution))


def _check_mass(distribution: Frozen, cuts: Floats) -> None:
    if not abs(_log_integral(distribution.logpdf, cuts)) < _TOLERANCE:
        raise UnavailableError(
            f"The {distribution.dist.name} density is too sharp to integrate accurately. Compare the "
            "distributions on a scale where it is smoother."
        )


def _log_overlap(a: Frozen, b: Frozen, shifts: Floats, cuts: Floats) -> Floats:
    """ln ∫a(w)b(w + shift)dw for a column of shifts, each with its row of `cuts`."""
    (a_low, a_high), (b_low, b_high) = a.support(), b.support()
    cuts = np.clip(np.sort(cuts), np.maximum(a_low, b_low - shifts), np.minimum(a_high, b_high - shifts))
    return _log_integral(lambda w, shift: a.logpdf(w) + b.logpdf(w + shift), cuts, shifts)


def _log_integral(log_integrand: Callable[..., Floats], cuts: Floats, *args: Floats) -> Floats:
    """The logarithm of an integral, summed over the pieces between sorted cuts."""
    low, high = cuts[..., :-1], cuts[..., 1:]
    # Nothing can be sampled between ends that differ only by rounding.
    high = np.where(np.isclose(low, high, rtol=1e-14, atol=0), low, high)

    def finite(*arguments: Floats) -> Floats:
        values = log_integrand(*arguments)
        return np.where(np.isfinite(values), values, _LOG_ZERO)

    pieces = integrate.tanhsinh(finite, low, high, args=args, log=True, minlevel=4, maxlevel=7)
    total = special.logsumexp(pieces.integral.real, axis=-1)
    if np.isnan(total).any():
        raise UnavailableError("The two densities could not be integrated together. Check their parameters.")
    return np.where(total > _LOG_ZERO / 2, total, -np.inf)


def _peak(function: Callable[[Floats], Floats], candidates: Floats) -> tuple[float, float]:
    """Where `function` is highest and its value: the best candidate, refined between its neighbours."""
    grid = np.unique(candidates[np.isfinite(candidates)])
    values = np.fmax(function(grid), _LOG_ZERO)
    best = int(np.argmax(values))
    # The neighbours must be other points, not the best one again with another rounding error.
    apart = 1e-9 * np.ptp(np.quantile(grid, [0.25, 0.75]))
    low = grid[grid < grid[best] - apart].max(initial=grid[0])
    high = grid[grid > grid[best] + apart].min(initial=grid[-1])
    # The search is over a share of the bracket, so that its tolerance does not depend on the location.
    refined = optimize.minimize_scalar(
        lambda share: -np.fmax(function(np.array([low + share * (high - low)]))[0], _LOG_ZERO),
        bounds=(0, 1),
        method="bounded",
        options={"xatol": 1e-7},
    )
    if -refined.fun > values[best]:
        return low + refined.x * (high - low), -refined.fun
    return grid[best], values[best]


def _sharpest_pole(distribution: Frozen) -> float:
    """The largest k for which the density grows as t⁻ᵏ at a distance t from an end of its support."""
    low, high = distribution.support()
    spread = np.ptp(distribution.ppf([0.25, 0.75]))
    sharpest = 0.0
    for end, inwards in ((low, 1), (high, -1)):
        if np.isfinite(end):
            near = max(1e-30 * spread, 1e4 * np.spacing(abs(end)))
            closer, further = distribution.logpdf(end + inwards * near * np.array([1, np.e]))
            sharpest = np.fmax(sharpest, closer - further)
    return float(sharpest)


def _unbounded() -> UnavailableError:
    return UnavailableError(
        "The s-score is undefined here: both distributions pile up so sharply that some shift makes their "
        "overlap infinite. Compare them on a scale where one density is bounded, such as the logarithm."
    )
