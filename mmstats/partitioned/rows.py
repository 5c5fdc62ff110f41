"""Passes over the blocks of a Dask frame."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from mmstats.arrays import Ints
from mmstats.encoding import Design, learn_partitions
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.rows import Rows, add_parts, visit
from mmstats.errors import LimitError
from mmstats.inference.shuffles import MAX_PERMUTATION_ROWS
from mmstats.options import Options
from mmstats.partitioned.store import PartitionFrame, Stage, Store
from mmstats.pipeline import sample_blocks

T = TypeVar("T")


@dataclass(frozen=True)
class _Blocks:
    """The blocks of one partition."""

    blocks: list[Block]
    size: int

    def __sizeof__(self) -> int:
        return self.size


class DaskRows(Rows):
    """Blocks that ``steps`` make of the store's partitions. ``position`` also counts the rows left out."""

    def __init__(self, store: Store, design: Design, steps: tuple[Stage, ...]) -> None:
        self._store, self._design, self._steps = store, design, steps
        self.n_groups = 1 if design.group_labels is None else len(design.group_labels)
        self.has_clusters = "clusters" in design.roles

    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        return self._store.fold((*self._steps, partial(_collect, function, units)), _joined)

    def fold(self, function: Callable[[Block], T], combine: Callable[[list[T]], T], units: Ints) -> T:
        join = partial(_combined, combine)
        return self._store.fold((*self._steps, partial(_fold, function, join, units)), join)[0]

    def total(self, function: Callable[[Block], Parts], units: Ints) -> Parts:
        return add_parts([self.fold(partial(_with_units, function), _added, units)], int(units.max()) + 1)

    def transform(self, function: Callable[[Block], Block]) -> "DaskRows":
        steps: tuple[Stage, ...] = (*self._steps, partial(_changed, function))
        self._store.keep(steps, self._store.lengths * float(_row_bytes(self._design)))
        return DaskRows(self._store, self._design, steps)


@contextmanager
def encode_partitions(
    formula: str, frame: Any, options: Options, **given: Any
) -> Iterator[tuple[Design, Rows]]:
    """The design of a Dask frame, and its rows until the context ends. ``given`` is as for `learn`."""
    with closing(Store(frame, options.control.threads)) as store:
        design = learn_partitions(formula, store, **given)
        if options.null == "permutation" and design.grouping and design.counts.used > MAX_PERMUTATION_ROWS:
            raise LimitError(
                f"null='permutation' brings the rows together to shuffle them, and takes at most "
                f"{MAX_PERMUTATION_ROWS:,}, not {design.counts.used:,}. Use null='robust'."
            )
        yield design, DaskRows(store, design, (partial(_encode, design),))


def _row_bytes(design: Design) -> int:
    """The columns, the response, the position, and about one vector for each role."""
    return 8 * (len(design.columns) + len(design.gating_columns or ()) + len(design.roles) + 2)


def _encode(design: Design, partition: PartitionFrame) -> _Blocks:
    sample = design.sample(partition.frame)
    blocks = [
        replace(block, position=sample.kept[block.position] + partition.start)
        for block in sample_blocks(sample)
    ]
    return _Blocks(blocks, len(sample.kept) * _row_bytes(design))


def _changed(function: Callable[[Block], Block], part: _Blocks) -> _Blocks:
    return replace(part, blocks=list(map(function, part.blocks)))


def _collect(function: Callable[[Block], T], units: Ints, part: _Blocks) -> list[T]:
    return [seen[1] for block in part.blocks if (seen := visit(function, units, block)) is not None]


def _joined(parts: list[list[T]]) -> list[T]:
    return list(chain.from_iterable(parts))


def _fold(
    function: Callable[[Block], T], join: Callable[[list[list[T]]], list[T]], units: Ints, part: _Blocks
) -> list[T]:
    return join([_collect(function, units, part)])


def _combined(combine: Callable[[list[T]], T], parts: list[list[T]]) -> list[T]:
    """A list of the one combined value, or an empty one if no partition had rows for this pass."""
    values = _joined(parts)
    return [combine(values)] if len(values) > 1 else values


def _with_units(function: Callable[[Block], Parts], block: Block) -> tuple[Ints, Parts]:
    return block.units, function(block)


def _added(parts: list[tuple[Ints, Parts]]) -> tuple[Ints, Parts]:
    """Sums for the units that occur, so that data sorted by group send little."""
    present = np.unique(np.concatenate([units for units, _ in parts]))
    return present, add_parts(
        ((np.searchsorted(present, units), sums) for units, sums in parts), len(present)
    )
