"""The columns of s(x): straight pieces between knots, flat beyond the ends."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.encoding.histogram import Histogram

# A value that holds this share of the rows has an effect of its own.
_SPIKE = 0.1
_FEWEST_KNOTS, _MOST_KNOTS, _ROWS_A_KNOT = 3, 16, 10


@dataclass(frozen=True)
class Curve:
    """Its *points* are the ``knots`` and then, if some rows lacked a value, "missing". Each has its
    ``shares`` of the rows. ``spikes`` are the positions of the heavy knots.

    A column's coefficient is the height at one point, above that at the middle knot.
    """

    knots: tuple[float, ...]
    shares: tuple[float, ...]
    spikes: tuple[int, ...] = ()

    @classmethod
    def of(cls, found: Histogram, rows: int, count: int | None) -> Self:
        """For a feature with these values in so many rows. ``count`` is the number of knots asked for."""
        values, total = found.values, found.weights.sum() + found.missing
        count = count or int(
            np.clip(min(rows / _ROWS_A_KNOT, 6 + rows ** (1 / 3)), _FEWEST_KNOTS, _MOST_KNOTS)
        )
        heavy = np.flatnonzero((found.weights > _SPIKE * total) & (len(values) < rows / 2))
        # Knots on either side keep a spike's effect from spreading.
        knots = np.union1d(found.knots(count), values.take([heavy - 1, heavy, heavy + 1], mode="clip"))
        below, part = _between(knots, values)
        size, weights = len(knots) + 1, found.weights
        shares = np.bincount(below, weights * (1 - part), size) + np.bincount(below + 1, weights * part, size)
        shares = np.append(shares[:-1], [found.missing] * bool(found.missing)) / total
        return cls(
            tuple(knots.tolist()),
            tuple(shares.tolist()),
            tuple(np.searchsorted(knots, values[heavy]).tolist()),
        )

    @property
    def has_missing(self) -> bool:
        return len(self.shares) > len(self.knots)

    @property
    def width(self) -> int:
        return len(self._shown)

    @property
    def labels(self) -> list[str]:
        """Of the columns."""
        points = [*_short_numbers(self.knots), *["missing"] * self.has_missing, "none"]
        return [points[place] for place in self._shown]

    @property
    def coding(self) -> Floats:
        """The columns' values at each point."""
        return np.eye(len(self.shares), len(self.shares) + 1)[:, self._shown]

    @cached_property
    def _reference(self) -> int:
        running = np.cumsum(self.shares[: len(self.knots)])
        return int(np.argmax(running >= (0.5 - 1e-9) * running[-1]))

    @property
    def _shown(self) -> list[int]:
        """The point of each column. A constant still makes one, of zeros, so that its term is reported."""
        return [place for place in range(max(len(self.shares), 2)) if place != self._reference]

    def columns(self, x: Floats) -> Floats:
        """Rows × width. If no value was missing at the fit, one that is missing now gets the average."""
        gaps, size = np.isnan(x), len(x)
        below, part = _between(np.array(self.knots), np.where(gaps, self.knots[0], x))
        # The reference, and the place after the last point, write to a spare column.
        starts = np.full(len(self.shares) + 1, self.width * size)
        starts[self._shown] = np.arange(self.width) * size
        flat, rows = np.zeros((self.width + 1) * size), np.arange(size)
        flat[starts[below] + rows], flat[starts[below + 1] + rows] = 1 - part, part
        matrix = flat.reshape(self.width + 1, size)[:-1].T
        matrix[gaps] = self.coding[-1] if self.has_missing else self.shares @ self.coding
        return matrix

    def cells_of(self, x: Floats) -> Ints:
        """The nearest point to each value."""
        knots = np.array(self.knots)
        return np.where(
            np.isnan(x), len(self.shares) - 1, np.searchsorted(knots[:-1] + np.diff(knots) / 2, x)
        )

    def prior_roots(self) -> list[Floats]:
        """The parts that the evidence weighs one by one, each as columns × directions of equal prior
        variance: a line, the missing value, the spikes, and the bends."""
        size, points = len(self.knots), np.eye(len(self.shares))
        if len(points) < 2:
            return []
        knots, shares = np.array(self.knots), np.array(self.shares[:size])
        line, bends = (
            points[:, :size] @ (heights - np.average(heights, axis=0, weights=shares))
            for heights in (knots[:, None], _bends(knots))
        )
        parts = [line, points[:, size:], points[:, list(self.spikes)], bends]
        return [part[self._shown] - part[self._reference] for part in parts if part.size]


def _bends(knots: Floats) -> Floats:
    """The root of a prior on the curvature. Its scale is half the knots' values and half their ranks, so that
    neither a long tail nor a crowded middle is held too stiff."""
    size = len(knots)
    if size < 3:
        return np.zeros((size, 0))
    steps = np.diff(knots) / np.ptp(knots) + 1 / (size - 1)
    curvature = np.diff(np.diff(np.eye(size), axis=0) / steps[:, None], axis=0)
    return np.asarray(np.linalg.pinv(curvature / np.sqrt(steps[1:] + steps[:-1])[:, None]), dtype=float)


def _between(knots: Floats, x: Floats) -> tuple[Ints, Floats]:
    """The knot below each value, and its share of the way to the next."""
    place = np.interp(x, knots, np.arange(len(knots), dtype=float))
    below = place.astype(np.intp)
    return below, place - below


def _short_numbers(values: tuple[float, ...]) -> list[str]:
    """With the fewest digits, from six, that tell them apart."""
    for digits in range(6, 18):
        texts = [
            np.format_float_positional(v, digits, fractional=False, trim="-")
            if v == 0 or 1e-6 < abs(v) < 1e15
            else f"{v:.{digits}g}"
            for v in values
        ]
        if len(set(texts)) == len(texts):
            break
    return texts
