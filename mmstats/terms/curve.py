"""The columns of s(x): straight pieces between knots, flat beyond the ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.histogram import Histogram, between
from mmstats.runtime.lazy import cached_property

# A value that holds this share of the rows has an effect of its own.
_HEAVY = 0.1
_FEWEST_HEAVY = 8
_FEWEST_KNOTS, _MOST_KNOTS, _ROWS_A_KNOT = 3, 16, 10


@dataclass(frozen=True)
class Curve:
    """Its *points* are the ``knots``; then ``spikes``, which are values off the curve; and then, if some rows
    lacked a value, "missing". Each has its ``shares`` of the rows. ``heavy`` has the positions of the knots
    that hold many.

    A column's coefficient is the height at one point, above that at the middle knot.
    """

    knots: tuple[float, ...]
    shares: tuple[float, ...]
    heavy: tuple[int, ...] = ()
    spikes: tuple[float, ...] = ()

    @classmethod
    def of(
        cls,
        found: Histogram,
        rows: int,
        count: int | None,
        find_spikes: Callable[[Floats], Bools] | None = None,
    ) -> Self:
        """For a feature with these values in so many rows. ``count`` is the number of knots asked for. Given
        the knots, ``find_spikes`` marks values."""
        count = count or int(
            np.clip(min(rows / _ROWS_A_KNOT, 6 + rows ** (1 / 3)), _FEWEST_KNOTS, _MOST_KNOTS)
        )
        total = found.weights.sum() + found.missing
        # In a few rows, a tenth may be one of them.
        repeated = (len(found.values) < rows / 2) | (found.weights * rows >= _FEWEST_HEAVY * total)
        is_heavy = (found.weights > _HEAVY * total) & repeated
        knots = _knots(found, count, is_heavy)
        off = find_spikes(knots) & ~is_heavy if find_spikes else is_heavy & False
        on = found.where(~off)
        knots = _knots(on, count, is_heavy[~off]) if off.any() else knots
        (below, part), size = between(knots, on.values), len(knots) + 1
        shares = np.bincount(below, on.weights * (1 - part), size) + np.bincount(
            below + 1, on.weights * part, size
        )
        shares = (
            np.concatenate([shares[:-1], found.weights[off], [found.missing] * bool(found.missing)]) / total
        )
        heavy = np.searchsorted(knots, found.values[is_heavy])
        return cls(*(tuple(each.tolist()) for each in (knots, shares, heavy, found.values[off])))

    @property
    def has_missing(self) -> bool:
        return len(self.shares) > len(self.knots) + len(self.spikes)

    @property
    def off_curve(self) -> list[str]:
        """The labels of the points after the knots."""
        return [*(f"= {value:.15g}" for value in self.spikes), *["missing"] * self.has_missing]

    @property
    def width(self) -> int:
        return len(self._shown)

    @property
    def labels(self) -> list[str]:
        """Of the columns."""
        points = [*_short_numbers(self.knots), *self.off_curve, "none"]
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
        below, part = between(np.array(self.knots), np.where(gaps, self.knots[0], x))
        if self.spikes:
            nearest = np.searchsorted(self.spikes[:-1], x)
            at = np.flatnonzero(np.take(self.spikes, nearest) == x)
            below[at], part[at] = len(self.knots) + nearest[at], 0
        # The reference, and the place after the last point, write to a spare column.
        starts = np.full(len(self.shares) + 1, self.width * size)
        starts[self._shown] = np.arange(self.width) * size
        flat, rows = np.zeros((self.width + 1) * size), np.arange(size)
        flat[starts[below] + rows], flat[starts[below + 1] + rows] = 1 - part, part
        matrix = flat.reshape(self.width + 1, size)[:-1].T
        matrix[gaps] = self.coding[-1] if self.has_missing else self.shares @ self.coding
        return matrix

    def jumps_at(self, x: Floats) -> Bools:
        """Which values are spikes, or at or next to a heavy value that is under a tenth of a standard
        deviation from its neighbour."""
        knots, found = np.array(self.knots), np.isin(x, self.spikes)
        sd = np.sqrt(np.cov(knots, aweights=self.shares[: len(knots)], ddof=0))
        for at in self.heavy:
            around = knots[max(at - 1, 0) : at + 2]
            if (np.diff(around) < 0.1 * sd).any():
                found |= (x >= around[0]) & (x <= around[-1])
        return found

    def cells_of(self, x: Floats) -> Ints:
        """The nearest knot to each value, or the place after the last if it is missing."""
        knots = np.array(self.knots)
        return np.where(
            np.isnan(x),
            len(knots) - 1 + self.has_missing,
            np.searchsorted(knots[:-1] + np.diff(knots) / 2, x),
        )

    def prior_roots(self) -> list[Floats]:
        """The parts that the evidence weighs one by one, each as columns × directions of equal prior
        variance: a line, the missing value, the heavy values, the bends, and the spikes."""
        size, valued, points = len(self.knots), len(self.shares) - self.has_missing, np.eye(len(self.shares))
        if len(points) < 2:
            return []
        knots, shares = np.array(self.knots), np.array(self.shares[:valued])
        onto = np.column_stack([np.interp([*knots, *self.spikes], knots, unit) for unit in np.eye(size)])
        line, bends = (
            points[:, :valued] @ (heights - np.average(heights, axis=0, weights=shares))
            for heights in (onto @ knots[:, None], onto @ _bends(knots))
        )
        parts = [line, points[:, valued:], points[:, list(self.heavy)], bends, points[:, size:valued]]
        return [part[self._shown] - part[self._reference] for part in parts if part.size]


def _knots(found: Histogram, count: int, is_heavy: Bools) -> Floats:
    """Knots on either side keep a heavy value's effect from spreading."""
    heavy = np.flatnonzero(is_heavy)
    return np.union1d(found.knots(count), found.values.take([heavy - 1, heavy, heavy + 1], mode="clip"))


def _bends(knots: Floats) -> Floats:
    """The root of a prior on the curvature. Its scale is half the knots' values and half their ranks, so that
    neither a long tail nor a crowded middle is held too stiff."""
    size = len(knots)
    if size < 3:
        return np.zeros((size, 0))
    steps = np.diff(knots) / np.ptp(knots) + 1 / (size - 1)
    curvature = np.diff(np.diff(np.eye(size), axis=0) / steps[:, None], axis=0)
    return np.asarray(np.linalg.pinv(curvature / np.sqrt(steps[1:] + steps[:-1])[:, None]), dtype=float)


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
