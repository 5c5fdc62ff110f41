"""Sums by cell: the rows of one cluster in one unit. A cluster may span blocks and units."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import sorting
from mmstats.engine.rows import Rows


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


def by_cell(rows: Rows, units: Ints, values: Callable[[Block], Floats]) -> Cells:
    """One pass that adds up ``values`` (lines × any number)."""
    return rows.fold(partial(_block_cells, values), _join_cells, units)


def _block_cells(values: Callable[[Block], Floats], block: Block) -> Cells:
    assert block.clusters is not None
    return _add_cells(block.unit_of_row(), block.clusters, values(block))


def _join_cells(parts: list[Cells]) -> Cells:
    return _add_cells(*map(np.concatenate, zip(*parts, strict=True)))


def _add_cells(unit: Ints, cluster: Ints, values: Floats) -> Cells:
    """``values`` is quickest in Fortran order, as the sums come."""
    order: slice | Ints = slice(None)
    if not ((unit[1:] > unit[:-1]) | ((unit[1:] == unit[:-1]) & (cluster[1:] >= cluster[:-1]))).all():
        order = sorting(unit, cluster)
        unit, cluster = unit[order], cluster[order]
    if (first := np.append(True, (unit[1:] != unit[:-1]) | (cluster[1:] != cluster[:-1]))).all():
        return Cells(unit, cluster, values[order])
    cell = np.empty(len(unit), dtype=np.intp)
    cell[order] = np.cumsum(first) - 1
    sums = np.array([np.bincount(cell, column) for column in values.T], dtype=float)
    return Cells(unit[first], cluster[first], sums.T)


def _find(names: Ints, keys: Ints, block: Block) -> Ints:
    assert block.clusters is not None
    code = np.searchsorted(names, block.clusters) % len(names)
    key = block.unit_of_row() * len(names) + code
    place = np.searchsorted(keys, key) % len(keys)
    return np.where((keys[place] == key) & (names[code] == block.clusters), place, -1)
