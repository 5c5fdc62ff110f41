"""The first look at the rows: means and covariances of the columns, and totals by group.

What the rows of each cell add up to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Description, Parts
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by
from mmstats.engine.rows import Rows
from mmstats.families.links import ETA_LIMIT


@dataclass(frozen=True)
class Moments:
    """Weighted moments of the columns, and their ranges. A constant column has a variance of exactly zero."""

    mean: Floats
    cov: Floats
    two_valued: Bools
    low: Floats
    high: Floats


@dataclass(frozen=True)
class Totals:
    """By group: its lines, rows and count, and the response summed over that count; then weighted sums of 1,
    y, y², the offset and exp(offset); the count without its trials; and exp(offset) summed over the count."""

    lines: Floats
    rows: Floats
    count: Floats
    response: Floats
    weight: Floats
    weighted_response: Floats
    weighted_square: Floats
    offset: Floats
    exposure: Floats
    repeats: Floats
    at_risk: Floats

    @property
    def has_offsets(self) -> bool:
        return bool(self.offset.any()) or not np.array_equal(self.exposure, self.weight)


def column_moments(rows: Rows) -> Moments:
    """One pass. Blocks are centred before they are squared, so a large mean costs no accuracy."""
    weight, mean, gram, low, high = rows.fold(Block.describe, _described, rows.together)
    cov = gram / weight
    varies = high - low > 1e-14 * np.maximum(np.abs(low), np.abs(high))
    mean = np.where(varies, mean, high)
    # A variance reaches (high − mean)(mean − low) only when every value is at one of the ends.
    two_valued = np.diag(cov) >= (1 - 1e-9) * (high - mean) * (mean - low)
    return Moments(mean, cov * np.outer(varies, varies), two_valued, low, high)


def group_totals(rows: Rows) -> Totals:
    """One pass that does not read the columns."""
    return Totals(*rows.total(_totals, rows.apart))


def response_correlations(rows: Rows, moments: Moments, totals: Totals) -> Floats:
    """One pass: each column's correlation with the response, or 0 where either is constant."""
    weight = totals.weight.sum()
    mean_response = totals.weighted_response.sum() / weight
    cross, square = rows.total(partial(_with_response, moments.mean, mean_response), rows.together)
    scale = np.sqrt(np.diag(moments.cov) * weight * square[0])
    return cross[0] / np.where(scale > 0, scale, np.inf)


def _described(parts: list[Description]) -> Description:
    """`Block.describe` of several blocks together."""
    weights, means, grams, lows, highs = zip(*parts, strict=True)
    with np.errstate(all="ignore"):
        spread = means - (mean := np.average(means, axis=0, weights=weights))
        return (
            sum(weights),
            mean,
            sum(grams) + (spread.T * weights) @ spread,
            np.min(lows, axis=0),
            np.max(highs, axis=0),
        )


def _with_response(mean: Floats, mean_response: float, block: Block) -> Parts:
    pull = block.weight * (block.y - mean_response)
    return block.moment(pull) - np.outer(block.sum(pull), mean), block.sum(pull * (block.y - mean_response))


def _totals(block: Block) -> Parts:
    lines, y = np.diff(block.edges).astype(float), block.y

    def total(weights: Floats, values: Floats | float = 1.0) -> Floats:
        """Absent weights and offsets repeat one number, which needs no adding up."""
        if weights.strides == (0,):
            return weights[0] * (block.sum(values) if isinstance(values, np.ndarray) else lines * values)
        return block.sum(weights * values)

    weight, count, offset = block.weight, block.count, block.offset
    shift = offset[0] if offset.strides == (0,) else offset
    size = np.exp(shift)
    return (
        *(lines, total(block.rows), total(count), total(count, y)),
        *(total(weight), total(weight, y), total(weight, y**2), total(weight, shift), total(weight, size)),
        *(total(block.repeats), total(count, size)),
    )


Values = Callable[[Block], Sequence[Floats]]


class Tally(NamedTuple):
    """By cell: its count; the response and exp(offset), each summed over that; and its rows."""

    cases: Floats
    response: Floats
    at_risk: Floats
    rows: Floats


def tally(rows: Rows, sizes: Sequence[int]) -> Tally:
    """One pass, for the cells of the leading factors, which have these sizes."""
    return Tally(*by_cells(rows, CodedFactors(tuple(sizes)), _tallied).T)


def by_cells(rows: Rows, factors: CodedFactors, values: Values) -> Floats:
    """One pass that adds up some values of each line (cells × values). The first must be positive."""
    cells, sums = rows.fold(partial(_sums, factors, values), _total, rows.apart)
    return add_by(cells, sums, factors.edges[-1])


def _tallied(block: Block) -> Sequence[Floats]:
    count = block.count
    return count, count * block.y, count * np.exp(np.minimum(block.offset, ETA_LIMIT)), block.rows


def _sums(factors: CodedFactors, values: Values, block: Block) -> tuple[Ints, Floats]:
    places = factors.places(block)
    sums: Floats = np.column_stack(
        [
            np.bincount(places.ravel(), np.repeat(each, places.shape[1]), factors.edges[-1])
            for each in values(block)
        ]
    )
    return (cells := np.flatnonzero(sums[:, 0])), sums[cells]


def _total(parts: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    cells, places = np.unique(np.concatenate([cells for cells, _ in parts]), return_inverse=True)
    return cells, add_by(places, np.vstack([sums for _, sums in parts]), len(cells))
