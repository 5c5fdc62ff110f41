"""Passes over the blocks of a Dask frame."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeVar

import pandas as pd

from mmstats.arrays import Ints
from mmstats.engine.blocks import Block, packed
from mmstats.engine.partitioned.store import PartitionFrame, Stage, Store
from mmstats.engine.rows import MemoryRows, Rows, combined, joined, visit

T = TypeVar("T")


@dataclass(frozen=True)
class PartitionBlocks:
    """The blocks of one partition, and their size in bytes."""

    blocks: list[Block]
    size: int

    def __sizeof__(self) -> int:
        return self.size


class DaskRows(Rows):
    """Blocks that ``steps`` make of the store's partitions. ``position`` also counts the rows left out.
    ``sample`` gives some of the rows, as a frame."""

    def __init__(
        self,
        store: Store,
        steps: tuple[Stage, ...],
        row_bytes: int,
        n_groups: int,
        has_clusters: bool,
        sample: Callable[[], pd.DataFrame] | None = None,
    ) -> None:
        self.store, self._steps, self._row_bytes = store, steps, row_bytes
        self.n_groups, self.has_clusters, self.sample = n_groups, has_clusters, sample

    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        return self.store.fold((*self._steps, partial(_collect, function, units)), joined)

    def fold(self, function: Callable[[Block], T], combine: Callable[[list[T]], T], units: Ints) -> T:
        join = partial(combined, combine)
        return self.store.fold((*self._steps, partial(_fold, function, join, units)), join)[0]

    def transform(self, function: Callable[[Block], Block]) -> "DaskRows":
        steps: tuple[Stage, ...] = (*self._steps, partial(_changed, function))
        self.store.keep(steps, self.store.lengths * float(self._row_bytes))
        return DaskRows(self.store, steps, self._row_bytes, self.n_groups, self.has_clusters, self.sample)

    def later(self, call: Callable[[], T]) -> Callable[[], T]:
        return self.store.later(call)

    def thinned(self) -> MemoryRows | None:
        if self.sample is None:
            return None
        part: Any = reduce(lambda value, step: step(value), self._steps, PartitionFrame(self.sample(), 0))
        return MemoryRows(part.blocks, self.n_groups) if part.blocks else None


def _changed(function: Callable[[Block], Block], part: PartitionBlocks) -> PartitionBlocks:
    return replace(part, blocks=packed(map(function, part.blocks)))


def _collect(function: Callable[[Block], T], units: Ints, part: PartitionBlocks) -> list[T]:
    return [seen[1] for block in part.blocks if (seen := visit(function, units, block)) is not None]


def _fold(
    function: Callable[[Block], T],
    join: Callable[[list[list[T]]], list[T]],
    units: Ints,
    part: PartitionBlocks,
) -> list[T]:
    return join([_collect(function, units, part)])
