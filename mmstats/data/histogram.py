"""The distinct values of a feature with their weights, and the knots and cut points that they suggest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints

_FEW_CUTS = 40


@dataclass(frozen=True, eq=False)
class Histogram:
    """``values`` are sorted, and ``missing`` is the weight of the rows that have none. ``response`` (sums ×
    values) is what the search for spikes reads."""

    values: Floats
    weights: Floats
    missing: float
    response: Floats | None = None

    @classmethod
    def of(
        cls, values: Floats, weights: Floats, missing: float = 0.0, response: Floats | None = None
    ) -> Self:
        known = ~np.isnan(values)
        # Hashing is several times as fast as the indirect sort that would give each row's place.
        places, distinct = pd.factorize(values + 0.0)
        order = np.argsort(distinct)
        totals, *sums = (
            np.bincount(places + 1, each, len(order) + 1)[1:][order].astype(float)
            for each in (weights, *(() if response is None else response))
        )
        return cls(
            distinct[order], totals, missing + float(weights[~known].sum()), np.array(sums) if sums else None
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        values, weights = np.hstack([[part.values, part.weights] for part in parts])
        sums = [part.response for part in parts if part.response is not None]
        return cls.of(values, weights, sum(part.missing for part in parts), np.hstack(sums) if sums else None)

    def where(self, kept: Bools) -> "Histogram":
        return Histogram(self.values[kept], self.weights[kept], self.missing)

    def knots(self, count: int) -> Floats:
        """About so many of the values, from the least to the greatest, at quantiles that are closer in the
        tails, where even steps of the rows would leave a long way between two knots."""
        if len(self.values) <= count:
            return self.values
        shares = np.sin(np.pi / 2 * np.arange(1, count - 1) / (count - 1)) ** 2
        places = np.searchsorted(self._running_shares(count), shares - 1e-9)
        return self.values[np.unique([0, *places, len(self.values) - 1])]

    def cuts(self, count: int) -> list[float]:
        """Round numbers that part the rows into about so many even bins. A heavy value is a bin by itself."""
        values = self.values
        if len(values) <= count:
            return [_roundest(low, high, high) for low, high in pairwise(values.tolist())]
        shares, targets = self._running_shares(count)[:-1], np.arange(1, count) / count
        heavy = np.flatnonzero(self.weights >= self.weights.sum() / count)
        # A gap is known by the value below it. A cut may move by half a bin to become rounder.
        fixed = np.unique(np.clip([heavy - 1, heavy], 0, len(shares) - 1))
        first, nearest, last = np.searchsorted(
            shares, targets + np.array([[-0.5], [0], [0.5]]) / count - 1e-9
        )
        free = (first < last) & (np.searchsorted(fixed, first) == np.searchsorted(fixed, last))
        aims = np.minimum(nearest + 1, last)
        cuts = [_roundest(*values[[gap, gap + 1, gap + 1]]) for gap in fixed]
        cuts += [_roundest(*values[places]) for places in np.column_stack([first, last, aims])[free]]
        return self.parting(sorted(cuts))

    def parting(self, cuts: Sequence[float]) -> list[float]:
        """Those of the sorted cuts that leave no bin empty. Such a bin joins the one below, or else above."""
        last = dict(zip(np.searchsorted(self.values, cuts).tolist(), cuts, strict=True))
        return [cut for place, cut in last.items() if 0 < place < len(self.values)]

    def _running_shares(self, count: int) -> Floats:
        """A heavy value counts as one step only, which leaves the others for the rest of the rows."""
        weights = self.weights
        for _ in range(4):
            weights = np.minimum(weights, weights.sum() / count)
        return np.cumsum(weights) / weights.sum()


def between(knots: Floats, x: Floats) -> tuple[Ints, Floats]:
    """The knot below each value, and its share of the way to the next."""
    place = np.interp(x, knots, np.arange(len(knots), dtype=float))
    below = place.astype(np.intp)
    return below, place - below


def _roundest(low: float, high: float, aim: float) -> float:
    """The roundest number above ``low`` and up to ``high``; of several, the nearest to ``aim``.

    >>> _roundest(1840, 2210, 1900), _roundest(0.231, 0.238, 0.232), _roundest(-3, 8, 6)
    (2000.0, 0.235, 0.0)
    """
    top = math.ceil(math.log10(max(abs(low), abs(high), 1e-290)))
    for power in range(top + 1, top - 15, -1):
        for factor in (10, 5):
            step = factor * 10.0 ** (power - 1)
            near = round(aim / step)
            for multiple in sorted((near - 1, near, near + 1), key=lambda each: abs(each * step - aim)):
                if low < (value := float(f"{multiple * factor}e{power - 1}")) <= high:
                    return value
    return float(high)


def cuts_reached(cuts: Sequence[float] | Floats, x: Floats) -> Ints:
    """How many of the sorted cuts are at or below each number. Counting a few is several times as fast as a
    binary search."""
    if len(cuts) > _FEW_CUTS:
        return np.searchsorted(cuts, x, side="right")
    return sum((x >= cut for cut in cuts), np.zeros(len(x), np.uint8)).astype(np.intp)
