"""Sums by cell: the rows of one cluster in one unit. A cluster may span blocks and units."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import sorting
from mmstats.engine.rows import Rows

# Pairs of a weight for each line, and what it multiplies (lines × any number), which is quickest in C order.
Weighted = Callable[[Block], Sequence[tuple[Floats, Floats]]]


class Cells(NamedTuple):
    """Each of ``values`` has a row for each cell. They are sorted by unit and then by cluster."""

    unit: Ints
    cluster: Ints
    values: Sequence[Floats]

    def finder(self, chosen: Bools) -> Callable[[Block], Ints]:
        """A function that gives the position of each line's cell among those chosen, or -1 if it is none of
        them."""
        names, codes = np.unique(self.cluster[chosen], return_inverse=True)
        return partial(_find, names, self.unit[chosen] * len(names) + codes)


def by_cell(rows: Rows, units: Ints, values: Weighted) -> Cells:
    """One pass that adds up each of the weighted ``values``."""
    return rows.fold(partial(_block_cells, values), _join_cells, units)


def _block_cells(values: Weighted, block: Block) -> Cells:
    assert block.clusters is not None
    return _add_cells(block.unit_of_row(), block.clusters, values(block))


def _join_cells(parts: list[Cells]) -> Cells:
    units, clusters, sums = zip(*parts, strict=True)
    unit, cluster, *values = map(np.concatenate, (units, clusters, *zip(*sums, strict=True)))
    if _ascend(unit, cluster, np.greater):
        return Cells(unit, cluster, values)
    return _add_cells(unit, cluster, [(np.ones(len(unit)), each) for each in values])


def _add_cells(unit: Ints, cluster: Ints, values: Sequence[tuple[Floats, Floats]]) -> Cells:
    order: Ints | slice = slice(None) if _ascend(unit, cluster, np.greater_equal) else sorting(unit, cluster)
    unit, cluster = unit[order], cluster[order]
    starts = np.flatnonzero(np.append(True, (unit[1:] != unit[:-1]) | (cluster[1:] != cluster[:-1])))
    adder = sparse.csr_array(
        (np.empty(len(unit)), np.arange(len(unit))[order], np.append(starts, len(unit))),
        (len(starts), len(unit)),
    )
    sums = []
    for weights, each in values:
        adder.data = np.ascontiguousarray(weights[order])
        sums.append(adder @ each)
    return Cells(unit[starts], cluster[starts], sums)


def _ascend(unit: Ints, cluster: Ints, follows: np.ufunc) -> bool:
    """Whether the units are sorted and, within each, every cluster ``follows`` the last."""
    return bool(
        ((unit[1:] > unit[:-1]) | ((unit[1:] == unit[:-1]) & follows(cluster[1:], cluster[:-1]))).all()
    )


def _find(names: Ints, keys: Ints, block: Block) -> Ints:
    assert block.clusters is not None
    code = np.minimum(np.searchsorted(names, block.clusters), len(names) - 1)
    key = block.unit_of_row() * len(names) + code
    place = np.minimum(np.searchsorted(keys, key), len(keys) - 1)
    return np.where((keys[place] == key) & (names[code] == block.clusters), place, -1)
