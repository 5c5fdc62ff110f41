"""What the weights and the response turn out to be, and the rows rescaled to match."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block
from mmstats.engine.rows import Rows
from mmstats.families import Family


class Fractions(NamedTuple):
    """Whether some frequency weight, variance weight or response, or the last two's product, is not whole."""

    rows: bool
    precision: bool
    response: bool
    events: bool


def find_fractions(rows: Rows) -> Fractions:
    """One pass that does not read the columns."""
    return Fractions(*np.any(rows.collect(_fractions, rows.together), axis=0).tolist())


def as_sample(rows: Rows, family: Family, from_precision: bool) -> Rows:
    """Take the frequency weights, and with ``from_precision`` the variance weights too, for sampling weights.

    They are scaled so that the likelihood holds as much information as the sample does. That is Kish's
    effective size, but for events the rows count by their squared residuals: a large weight on the common
    outcome, as in undersampling, costs little.
    """
    once, twice = np.sum(rows.collect(partial(_weighted_powers, from_precision), rows.together), axis=0)
    mean = once[1] / once[0]
    squares = np.array([once, twice]) @ [mean**2, -2 * mean, 1]
    varies = family.counts_events and (squares > 1e-12 * np.array([once[2], twice[2]])).all()
    scale = squares[0] / squares[1] if varies else once[0] / twice[0]
    return rows.transform(partial(_sampled, from_precision, scale))


def without_trials(block: Block) -> Block:
    """The trials as variance weights, so that a dispersion is measured on the lines."""
    return replace(block, count=block.repeats, trials=None)


def _fractions(block: Block) -> list[bool]:
    precision = block.precision
    return [
        bool((np.abs(v - np.rint(v)) > 1e-6 * np.minimum(np.abs(v), 1)).any())
        for v in (block.rows, precision, block.y, precision * block.y)
    ]


def _weighted_powers(from_precision: bool, block: Block) -> Floats:
    size = block.rows * (block.precision if from_precision else 1)
    return np.array([block.weight, block.weight * size]) @ np.vander(block.y, 3, increasing=True)


def _sampled(from_precision: bool, scale: float, block: Block) -> Block:
    weight = block.weight * scale
    return replace(
        block, weight=weight, count=weight if from_precision else block.count * scale, sampled=True
    )
