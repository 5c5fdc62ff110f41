"""What the rows of each cell add up to."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by
from mmstats.engine.rows import Rows
from mmstats.families.links import ETA_LIMIT


class Tally(NamedTuple):
    """By cell: its count; the response and exp(offset), each summed over that; and its rows."""

    cases: Floats
    response: Floats
    at_risk: Floats
    rows: Floats


def tally(rows: Rows, sizes: Sequence[int]) -> Tally:
    """One pass, for the cells of the leading factors, which have these sizes."""
    cells, sums = rows.fold(partial(_sums, CodedFactors(tuple(sizes))), _total, rows.apart)
    return Tally(*add_by(cells, sums, sum(sizes)).T)


def _sums(factors: CodedFactors, block: Block) -> tuple[Ints, Floats]:
    places, count = factors.places(block), block.count
    values = (count, count * block.y, count * np.exp(np.minimum(block.offset, ETA_LIMIT)), block.rows)
    sums: Floats = np.column_stack(
        [np.bincount(places.ravel(), np.repeat(each, places.shape[1]), factors.edges[-1]) for each in values]
    )
    return (cells := np.flatnonzero(sums[:, 0])), sums[cells]


def _total(parts: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    cells, places = np.unique(np.concatenate([cells for cells, _ in parts]), return_inverse=True)
    return cells, add_by(places, np.vstack([sums for _, sums in parts]), len(cells))
