"""The s-score of any two densities on the line, by quadrature of logarithms.

The line is cut at quantiles of both, so that neither a narrow density beside a wide one nor the edge of a
support is stepped over. The best shift is sought on a grid that matches quantiles, and is then refined.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import integrate, optimize, special

from mmstats.errors import UnavailableError
from mmstats.glm.arrays import Floats

# SciPy does not export the class of its frozen continuous distributions.
Frozen: TypeAlias = Any

_LEVELS = np.array([0, 1e-9, 1e-4, 0.01, *np.linspace(0.1, 0.9, 9), 0.99, 1 - 1e-4, 1 - 1e-9, 1])
_GRID = 41
# Stands in for ln 0: the quadrature takes an infinite value for a singularity, and patches it.
_LOG_ZERO = -1e300


def log_overlap_share(a: Frozen, b: Frozen) -> float:
    """ln of ∫ab over the most that any shift of `a` could make it."""
    with np.errstate(all="ignore"):
        if _sharpest_pole(a) + _sharpest_pole(b) > 1 - 1e-3:
            raise _unbounded()
        first, second = a.ppf(_LEVELS), b.ppf(_LEVELS)

        def overlap(shifts: Floats) -> Floats:
            cuts = np.hstack(np.broadcast_arrays(first + shifts[:, None], second))
            return _log_overlap(a, b, shifts, cuts)

        inner = np.subtract.outer(second[3:-3], first[3:-3])
        ends = np.subtract.outer(second[[0, -1]], first[[0, -1]])
        _, most = _peak(overlap, np.append(np.quantile(inner, np.linspace(0, 1, _GRID)), ends))
        # Densities that lie far apart overlap mostly between them, where neither has a quantile.
        cuts = np.append(first, second)
        meeting, _ = _peak(lambda w: a.logpdf(w) + b.logpdf(w), cuts)
        unshifted = _log_overlap(a, b, np.zeros(1), np.append(cuts, meeting)[None])[0]
    return min(float(unshifted - most), 0.0)


def log_density_share(distribution: Frozen, point: float) -> float:
    """The same for a point mass: the density at `point` over the highest density."""
    with np.errstate(all="ignore"):
        if _sharpest_pole(distribution) > 1e-3:
            raise _unbounded()
        _, most = _peak(distribution.logpdf, distribution.ppf(np.append(_LEVELS, np.linspace(0, 1, 500))))
        return min(float(distribution.logpdf(point) - most), 0.0)


def _log_overlap(a: Frozen, b: Frozen, shifts: Floats, cuts: Floats) -> Floats:
    """ln ∫a(w − shift)b(w)dw for each shift, in pieces between that shift's row of `cuts`."""
    shifts = shifts[:, None]
    (a_low, a_high), (b_low, b_high) = a.support(), b.support()
    cuts = np.clip(np.sort(cuts), np.maximum(a_low + shifts, b_low), np.minimum(a_high + shifts, b_high))
    low, high = cuts[:, :-1], cuts[:, 1:]
    # Nothing can be sampled between ends that differ only by rounding.
    high = np.where(np.isclose(low, high, rtol=1e-14, atol=0), low, high)

    def integrand(w: Floats, shift: Floats) -> Floats:
        return np.maximum(a.logpdf(w - shift) + b.logpdf(w), _LOG_ZERO)

    pieces = integrate.tanhsinh(integrand, low, high, args=(shifts,), log=True, minlevel=4, maxlevel=7)
    total = special.logsumexp(pieces.integral.real, axis=1)
    if np.isnan(total).any():
        raise UnavailableError(
            "The overlap of the two distributions could not be integrated. Check their pdf."
        )
    return np.where(total > _LOG_ZERO / 2, total, -np.inf)


def _peak(function: Callable[[Floats], Floats], candidates: Floats) -> tuple[float, float]:
    """Where `function` is highest and its value: the best candidate, refined between its neighbours."""
    grid = np.unique(candidates[np.isfinite(candidates)])
    values = np.nan_to_num(function(grid), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
    best = int(np.argmax(values))
    low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    # The search is over a share of the bracket, so that its tolerance does not depend on the location.
    found = optimize.minimize_scalar(
        lambda share: -max(function(np.array([low + share * (high - low)]))[0], _LOG_ZERO),
        bounds=(0, 1),
        method="bounded",
        options={"xatol": 1e-7},
    )
    if -found.fun > values[best]:
        return low + found.x * (high - low), -found.fun
    return grid[best], values[best]


def _sharpest_pole(distribution: Frozen) -> float:
    """The largest k for which the density grows as t⁻ᵏ at a distance t from an end of its support."""
    low, high = distribution.support()
    spread = np.ptp(distribution.ppf([0.25, 0.75]))
    sharpest = 0.0
    for end, inwards in ((low, 1), (high, -1)):
        if np.isfinite(end):
            near = max(1e-12 * spread, 1e4 * np.spacing(abs(end)))
            closer, further = distribution.logpdf(end + inwards * near * np.array([1, np.e]))
            sharpest = np.fmax(sharpest, closer - further)
    return float(sharpest)


def _unbounded() -> UnavailableError:
    return UnavailableError(
        "The s-score is undefined here: both distributions pile up so sharply that some shift makes their "
        "overlap infinite. Compare them on a scale where one density is bounded, such as the logarithm."
    )
