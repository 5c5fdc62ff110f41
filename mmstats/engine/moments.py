"""The first look at the rows: means and covariances of the columns, and totals by group."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.rows import Rows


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


def column_moments(rows: Rows) -> Moments:
    """One pass. Blocks are centred before they are squared, so a large mean costs no accuracy."""
    weights, means, grams, lows, highs = map(
        np.array, zip(*rows.collect(Block.describe, rows.together), strict=True)
    )
    mean = weights @ means / weights.sum()
    spread = means - mean
    cov = (grams.sum(axis=0) + (spread.T * weights) @ spread) / weights.sum()
    low, high = lows.min(axis=0), highs.max(axis=0)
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


def _with_response(mean: Floats, mean_response: float, block: Block) -> Parts:
    pull = block.weight * (block.y - mean_response)
    return block.moment(pull) - np.outer(block.sum(pull), mean), block.sum(pull * (block.y - mean_response))


def _totals(block: Block) -> Parts:
    rows, weight, y = block.rows, block.weight, block.y
    values = (rows, block.count, block.count * y, weight, weight * y, weight * y**2, weight * block.offset)
    size = np.exp(block.offset) if block.offset.any() else 1
    return (
        np.diff(block.edges).astype(float),
        *map(block.sum, values),
        block.sum(weight * size),
        block.sum(block.repeats),
        block.sum(block.count * size),
    )
