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
    """A row of ``values`` for each cell, sorted by unit and then by cluster."""

    unit: Ints
    cluster: Ints
    values: Floats

    def take(self, chosen: Bools) -> "Cells":
        return Cells(self.unit[chosen], self.cluster[chosen], self.values[chosen])

    def finder(self) -> Callable[[Block], Ints]:
        """A function that gives the position of each line's cell, or -1 if it is none of these."""
        names, codes = np.unique(self.cluster, return_inverse=True)
        return partial(_find, names, self.unit * len(names) + codes)


def by_cell(rows: Rows, units: Ints, values: Weighted) -> Cells:
    """One pass that adds up the weighted ``values``, and sets their sums side by side."""
    return rows.fold(partial(_block_cells, values), _join_cells, units)


def _block_cells(values: Weighted, block: Block) -> Cells:
    assert block.clusters is not None
    return _add_cells(block.unit_of_row(), block.clusters, values(block))


def _join_cells(parts: list[Cells]) -> Cells:
    unit, cluster, values = map(np.concatenate, zip(*parts, strict=True))
    if ((unit[1:] > unit[:-1]) | ((unit[1:] == unit[:-1]) & (cluster[1:] > cluster[:-1]))).all():
        return Cells(unit, cluster, values)
    return _add_cells(unit, cluster, [(np.ones(len(unit)), values)])


def _add_cells(unit: Ints, cluster: Ints, values: Sequence[tuple[Floats, Floats]]) -> Cells:
    order = sorting(unit, cluster)
    unit, cluster = unit[order], cluster[order]
    starts = np.flatnonzero(np.append(True, (unit[1:] != unit[:-1]) | (cluster[1:] != cluster[:-1])))
    edges = np.append(starts, len(order))
    sums = [
        sparse.csr_array((weights[order], order, edges), (len(starts), len(order))) @ each
        for weights, each in values
    ]
    return Cells(unit[starts], cluster[starts], np.hstack(sums))


def _find(names: Ints, keys: Ints, block: Block) -> Ints:
    assert block.clusters is not None
    code = np.searchsorted(names, block.clusters) % len(names)
    key = block.unit_of_row() * len(names) + code
    place = np.searchsorted(keys, key) % len(keys)
    return np.where((keys[place] == key) & (names[code] == block.clusters), place, -1)
