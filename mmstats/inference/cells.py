"""Sums by cell: the rows of one cluster in one unit. A cluster may span blocks and units."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import add_by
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
    if ((unit[1:] > unit[:-1]) | ((unit[1:] == unit[:-1]) & (cluster[1:] > cluster[:-1]))).all():
        return Cells(unit, cluster, values)
    names, codes = np.unique(cluster, return_inverse=True)
    keys, cell = np.unique(unit * len(names) + codes, return_inverse=True)
    return Cells(keys // len(names), names[keys % len(names)], add_by(cell, values, len(keys)))


def _find(names: Ints, keys: Ints, block: Block) -> Ints:
    assert block.clusters is not None
    code = np.searchsorted(names, block.clusters) % len(names)
    key = block.unit_of_row() * len(names) + code
    place = np.searchsorted(keys, key) % len(keys)
    return np.where((keys[place] == key) & (names[code] == block.clusters), place, -1)
