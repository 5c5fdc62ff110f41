"""Segments found by k-means, for data that have no groups of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

from mmstats.design.limits import MAX_MAGNITUDE, MAX_SEGMENTS
from mmstats.errors import DataError, LimitError, OptionError
from mmstats.glm.arrays import Floats, Ints

_STARTS = 10
_ITERATIONS = 100
# The starts are compared on at most this many points; the best is then polished on all of them.
_SEARCH_POINTS = 10_000
_POLISH = 5
# Rounding the standardised values keeps a change of units from breaking ties another way.
_DECIMALS = 8


@dataclass(frozen=True)
class KMeans:
    """Pass as ``groups=`` to cut the rows into ``k`` segments, labelled 0 to k - 1.

    Distances are measured on the standardised columns of the design, or of the columns ``features``.
    """

    k: int
    features: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, Integral) or self.k < 1:
            raise OptionError(f"KMeans needs a whole number of segments, at least 1, not {self.k!r}.")
        if self.k > MAX_SEGMENTS:
            raise LimitError(f"KMeans makes at most {MAX_SEGMENTS:,} segments, not {self.k:,}.")
        if self.features is not None:
            names = self.features if np.ndim(self.features) else [self.features]
            if not len(names):
                raise OptionError(
                    "KMeans needs at least one feature. Leave features out to use the formula's."
                )
            object.__setattr__(self, "features", tuple(map(str, names)))


@dataclass(frozen=True, eq=False)
class Segments:
    """The centres, in the units of the standardised columns ``columns`` of a matrix."""

    columns: Ints
    mean: Floats
    spread: Floats
    centres: Floats

    def assign(self, matrix: Floats) -> Ints:
        """The nearest centre to each row."""
        return _nearest(_standardised(matrix, self.columns, self.mean, self.spread), self.centres)[0]


def find_segments(matrix: Floats, weights: Floats, k: int, random_state: int) -> Segments:
    """Minimise the weighted sum of squared distances to k centres, from several k-means++ starts."""
    columns = np.flatnonzero(matrix.max(axis=0) > matrix.min(axis=0))
    if not len(columns):
        raise DataError("KMeans needs a feature that varies. Name some, as in KMeans(3, features=['x']).")
    mean = np.array([np.average(matrix[:, at], weights=weights) for at in columns])
    # BLAS's norm scales first, so the squares of tiny values do not vanish.
    roots = np.sqrt(weights / weights.sum())
    spread = np.array([linalg.norm(roots * (matrix[:, at] - mean[i])) for i, at in enumerate(columns)])
    rng = np.random.default_rng(random_state)
    points, mass = _distinct(_standardised(matrix, columns, mean, spread), weights, rng)
    if len(points) < k:
        raise DataError(f"KMeans cannot make {k} segments from {len(points)} different rows. Ask for fewer.")
    some, share = _thinned(points, mass, k)
    runs = [_lloyd(some, share, _seed(some, share, k, rng), _ITERATIONS) for _ in range(_STARTS)]
    centres = min(runs, key=lambda run: float(f"{run[1]:.9g}"))[0]
    if len(some) < len(points):
        centres = _lloyd(points, mass, centres, _POLISH)[0]
    return Segments(columns, mean, spread, centres[np.lexsort(centres.round(6).T[::-1])])


def _standardised(matrix: Floats, columns: Ints, mean: Floats, spread: Floats) -> Floats:
    points = np.ascontiguousarray(matrix[:, columns])
    with np.errstate(all="ignore"):
        points -= mean
        points /= spread
        return points.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=points).round(_DECIMALS, out=points)


def _distinct(points: Floats, weights: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The different points and their shares of the weight, in an order that ignores that of the rows."""
    key = np.einsum("ij,j->i", points, rng.normal(size=points.shape[1]))
    _, first, which = np.unique(key, return_index=True, return_inverse=True)
    return points[first], np.bincount(which, weights) / weights.sum()


def _draw(mass: Floats, shares: Floats | float) -> Ints:
    ends = np.cumsum(mass)
    return np.minimum(np.searchsorted(ends, shares * ends[-1], side="right"), len(mass) - 1)


def _thinned(points: Floats, mass: Floats, k: int) -> tuple[Floats, Floats]:
    if len(points) > _SEARCH_POINTS:
        # An irrational offset keeps the draws off the boundaries between equal weights.
        shares = (np.arange(_SEARCH_POINTS) + np.sqrt(0.2)) / _SEARCH_POINTS
        chosen, times = np.unique(_draw(mass, shares), return_counts=True)
        if len(chosen) >= k:
            return points[chosen], times / _SEARCH_POINTS
    return points, mass


def _seed(points: Floats, mass: Floats, k: int, rng: np.random.Generator) -> Floats:
    chosen = [_draw(mass, rng.random())]
    distance = np.full(len(points), np.inf)
    while len(chosen) < k:
        distance = np.minimum(distance, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
        chosen.append(_draw(mass * distance, rng.random()))
    return points[np.array(chosen)]


def _nearest(points: Floats, centres: Floats) -> tuple[Ints, Floats]:
    """cdist treats each row by itself, so a row's segment never depends on the rows beside it."""
    labels, distance = np.empty(len(points), np.intp), np.empty(len(points))
    for start in range(0, len(points), 4096):
        rows = slice(start, start + 4096)
        table = cdist(points[rows], centres, "sqeuclidean").round(_DECIMALS - 2)
        labels[rows], distance[rows] = table.argmin(axis=1), table.min(axis=1)
    return labels, distance


def _lloyd(points: Floats, mass: Floats, centres: Floats, iterations: int) -> tuple[Floats, float]:
    """Stops when no point moves, or before a step that would leave a segment empty."""
    k = len(centres)
    labels, distance = _nearest(points, centres)
    for _ in range(iterations):
        members = sparse.csr_array((mass, (labels, np.arange(len(points)))), shape=(k, len(points)))
        totals = members.sum(axis=1)[:, None]
        moved = np.divide(members @ points, totals, out=centres.copy(), where=totals > 0)
        new_labels, new_distance = _nearest(points, moved)
        if not np.bincount(new_labels, minlength=k).all():
            break
        settled = np.array_equal(labels, new_labels)
        centres, labels, distance = moved, new_labels, new_distance
        if settled:
            break
    return centres, float(mass @ distance)
