"""What the rows of each cell add up to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by
from mmstats.engine.rows import Rows
from mmstats.families.links import ETA_LIMIT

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
