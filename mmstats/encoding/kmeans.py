"""Segments found by k-means, for data that have no groups of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

from mmstats.arrays import Bools, Floats, Ints
from mmstats.checks import column_names, is_whole
from mmstats.errors import DataError, LimitError, OptionError
from mmstats.formula.limits import MAX_MAGNITUDE, MAX_SEGMENTS

Weighted = tuple[Floats, Floats]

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

    Distances are measured on the formula's features, or on the columns ``features``. Numbers are
    standardised, and a factor counts as much as one number for each level but one, however it is coded.

    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> mmstats.fit("bad ~ duration_months + age", credit, groups=KMeans(3)).assignment.index.tolist()
    [0, 1, 2]
    """

    k: int
    features: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not is_whole(self.k):
            raise OptionError(f"KMeans needs a whole number of segments, at least 1, not {self.k!r}.")
        if self.k > MAX_SEGMENTS:
            raise LimitError(f"KMeans makes at most {MAX_SEGMENTS:,} segments, not {self.k:,}.")
        if self.features is not None:
            if not (names := column_names(self.features)):
                raise OptionError(
                    "KMeans needs at least one feature. Leave features out to use the formula's."
                )
            object.__setattr__(self, "features", names)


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


@dataclass(frozen=True)
class Pieces:
    """A matrix and its rows' weights in each partition. ``over(fn)`` lists ``fn`` of each such pair.

    A ``single`` piece is kept in this process. Several are made again in each pass, wherever they lie.
    """

    over: Callable[[Callable[[Any], Any]], list[Any]]
    single: bool

    def then(self, make: Callable[[Any], Weighted]) -> "Pieces":
        """The pieces that ``make`` makes of these."""
        if self.single:
            (piece,) = self.over(make)
            return Pieces(lambda fn: [fn(piece)], True)
        return Pieces(lambda fn: self.over(partial(_made, make, fn)), False)


def find_segments(matrices: Pieces, is_level: Bools, k: int, random_state: int) -> Segments:
    """Minimise the weighted sum of squared distances to k centres, from several k-means++ starts.

    ``is_level`` marks the columns that indicate a factor's level.
    """
    columns, mean, spread = _scales(matrices)
    if (levels := is_level[columns]).any():
        # Dividing by the root of its share whitens a factor's indicators, and favours no level.
        spread[levels] = np.sqrt(mean[levels])
        # The levels go in an order that their rows decide, so that the starts ignore their names.
        signature = np.sum(matrices.over(partial(_signature, columns, mean, spread)), axis=0)
        order = np.lexsort(((signature[1:] / signature[0]).round(_DECIMALS - 2) * levels, levels))
        columns, mean, spread = columns[order], mean[order], spread[order]
    points = matrices.then(partial(_points, columns, mean, spread))
    rng = np.random.default_rng(random_state)
    direction = rng.normal(size=len(columns))
    # The different points, known by their keys, in an order that ignores that of the rows.
    keys, mass = _distinct(*_joined(points.over(partial(_keyed, direction))))
    if len(keys) < k:
        raise DataError(f"KMeans cannot make {k} segments from {len(keys)} different rows. Ask for fewer.")
    chosen, share = _thinned(keys, mass / mass.sum(), k)
    found, rows = _joined(points.over(partial(_find, direction, chosen)))
    some = rows[np.unique(found, return_index=True)[1]]
    sample = Pieces(lambda fn: [fn((some, share))], True)
    runs = [_lloyd(sample, _seed(some, share, k, rng), _ITERATIONS) for _ in range(_STARTS)]
    centres = min(runs, key=lambda run: float(f"{run[1]:.9g}"))[0]
    if len(some) < len(keys):
        centres = _lloyd(points, centres, _POLISH)[0]
    return Segments(columns, mean, spread, centres[np.lexsort(centres.round(6).T[::-1])])


def _made(make: Callable[[Any], Weighted], fn: Callable[[Weighted], Any], source: Any) -> Any:
    return fn(make(source))


def _joined(parts: list[tuple[Floats, Floats]]) -> list[Floats]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _scales(matrices: Pieces) -> tuple[Ints, Floats, Floats]:
    """The columns that vary, with their means and standard deviations."""
    weights, lows, highs, means, spreads = map(np.array, zip(*matrices.over(_describe), strict=True))
    columns = np.flatnonzero(highs.max(axis=0) > lows.min(axis=0))
    if not len(columns):
        raise DataError("KMeans needs a feature that varies. Name some, as in KMeans(3, features=['x']).")
    shares = weights / weights.sum()
    mean = shares @ means
    spread = np.hypot.reduce(np.sqrt(shares)[:, None] * np.hypot(spreads, means - mean))
    return columns, mean[columns], spread[columns]


def _describe(piece: Weighted) -> tuple[float, Floats, Floats, Floats, Floats]:
    matrix, weights = piece
    mean = np.array([np.average(column, weights=weights) for column in matrix.T])
    # BLAS's norm scales first, so the squares of tiny values do not vanish.
    roots = np.sqrt(weights / weights.sum())
    spread = np.array([linalg.norm(roots * (column - mean[at])) for at, column in enumerate(matrix.T)])
    return weights.sum(), matrix.min(axis=0), matrix.max(axis=0), mean, spread


def _signature(columns: Ints, mean: Floats, spread: Floats, piece: Weighted) -> Floats:
    """The total weight, then each column's weighted sum against a number that ignores the columns' order."""
    points, weights = _points(columns, mean, spread, piece)
    return np.append(weights.sum(), weights * np.log1p(np.vecdot(points, points)) @ points)


def _points(columns: Ints, mean: Floats, spread: Floats, piece: Weighted) -> Weighted:
    return _standardised(piece[0], columns, mean, spread), piece[1]


def _standardised(matrix: Floats, columns: Ints, mean: Floats, spread: Floats) -> Floats:
    points = np.ascontiguousarray(matrix[:, columns])
    with np.errstate(all="ignore"):
        points -= mean
        points /= spread
        return points.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=points).round(_DECIMALS, out=points)


def _keyed(direction: Floats, piece: Weighted) -> tuple[Floats, Floats]:
    # Unlike BLAS, einsum gives equal rows equal keys wherever they stand.
    return np.einsum("ij,j->i", piece[0], direction), piece[1]


def _distinct(keys: Floats, weights: Floats) -> tuple[Floats, Floats]:
    keys, which = np.unique(keys, return_inverse=True)
    return keys, np.asarray(np.bincount(which, weights), float)


def _find(direction: Floats, chosen: Floats, piece: Weighted) -> tuple[Floats, Floats]:
    """The chosen keys that this piece has, and their points."""
    keys = _keyed(direction, piece)[0]
    rows = np.flatnonzero(chosen.take(np.searchsorted(chosen, keys), mode="clip") == keys)
    found, first = np.unique(keys[rows], return_index=True)
    return found, piece[0][rows[first]]


def _draw(mass: Floats, shares: Floats | float) -> Ints:
    ends = np.cumsum(mass)
    return np.minimum(np.searchsorted(ends, shares * ends[-1], side="right"), len(mass) - 1)


def _thinned(keys: Floats, mass: Floats, k: int) -> tuple[Floats, Floats]:
    if len(keys) > _SEARCH_POINTS:
        # An irrational offset keeps the draws off the boundaries between equal weights.
        shares = (np.arange(_SEARCH_POINTS) + np.sqrt(0.2)) / _SEARCH_POINTS
        chosen, times = np.unique(_draw(mass, shares), return_counts=True)
        if len(chosen) >= k:
            return keys[chosen], times / _SEARCH_POINTS
    return keys, mass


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
        squares = cdist(points[rows], centres, "sqeuclidean").round(_DECIMALS - 2)
        labels[rows], distance[rows] = squares.argmin(axis=1), squares.min(axis=1)
    return labels, distance


def _lloyd(points: Pieces, centres: Floats, iterations: int) -> tuple[Floats, float]:
    """Stops when no centre moves, or before a step that would leave a segment empty."""

    def assign(centres: Floats) -> tuple[Floats, ...]:
        return tuple(np.sum(sums, axis=0) for sums in zip(*points.over(partial(_sums, centres)), strict=True))

    mass, moment, cost = assign(centres)
    for _ in range(iterations):
        moved = np.divide(moment, mass[:, None], out=centres.copy(), where=mass[:, None] > 0)
        if np.array_equal(moved, centres):
            break
        mass, moment, new_cost = assign(moved)
        if not mass.all():
            break
        centres, cost = moved, new_cost
    return centres, float(cost)


def _sums(centres: Floats, piece: Weighted) -> tuple[Floats, Floats, float]:
    """The weight and the weighted sum of the points nearest each centre, and the sum to be minimised."""
    points, mass = piece
    labels, distance = _nearest(points, centres)
    members = sparse.csr_array((mass, (labels, np.arange(len(points)))), shape=(len(centres), len(points)))
    return members.sum(axis=1), members @ points, float(mass @ distance)
