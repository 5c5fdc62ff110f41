"""The only way to the data: passes over blocks of rows that return small sums.

A pass names its *units*: ``units[g]`` is the unit that group ``g`` counts towards, or -1 to leave the group
out. One pass thus serves the whole sample (all zeros), each group (0, 1, 2, ...) or any merged sets of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from mmstats.glm.arrays import Bools, Floats, Ints

T = TypeVar("T")
Parts = tuple[Floats, ...]

_PER_ROW = ("y", "weight", "count", "offset", "position", "trials", "clusters", "gating")
# A block of this many numbers stays in the cache, yet keeps Python's share of the time small.
_BLOCK_CELLS = 2**18
_FEWEST_BLOCKS_FOR_THREADS = 8
# With more units than this in a block, one call for all of them beats a call for each.
_MANY_UNITS = 50


@dataclass(frozen=True)
class Block:
    """Rows sorted by unit: rows ``edges[i]:edges[i + 1]`` belong to ``units[i]``.

    ``count`` is how many rows of one trial each row stands for (frequency weight × trials), and ``weight``
    is that times the variance weight. A binomial ``y`` is a proportion. ``position`` is the row's place among
    the rows used.
    """

    x: Floats
    y: Floats
    weight: Floats
    count: Floats
    offset: Floats
    position: Ints
    units: Ints
    edges: Ints
    trials: Floats | None = None
    clusters: Ints | None = None
    gating: Floats | None = None

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each unit with its rows."""
        edges = self.edges.tolist()
        return zip(self.units.tolist(), map(slice, edges, edges[1:]), strict=False)

    def unit_of_row(self) -> Ints:
        """The unit of each row."""
        return np.repeat(self.units, np.diff(self.edges))

    def predictor(self, coefs: Floats) -> Floats:
        """η of each row, given a row of coefficients for each unit."""
        eta = np.empty(len(self.y))
        for unit, span in self.spans():
            np.matmul(self.x[span], coefs[unit], out=eta[span])
        eta += self.offset
        return eta

    def sum(self, values: Floats) -> Floats:
        """Σ values, by unit."""
        return np.add.reduceat(values, self.edges[:-1])

    def moment(self, values: Floats) -> Floats:
        """Σ values·x, by unit."""
        if len(self.units) > _MANY_UNITS:
            return np.add.reduceat(self.x.T * values, self.edges[:-1], axis=1).T
        return np.array([values[span] @ self.x[span] for _, span in self.spans()])

    def gram(self, weights: Floats) -> Floats:
        """Σ weights·xxᵀ, by unit, for weights that are not negative."""
        # BLAS halves the work when it sees a matrix times its own transpose.
        scaled = self.x * np.sqrt(weights)[:, None]
        grams = np.empty((len(self.units), scaled.shape[1], scaled.shape[1]))
        for gram, (_, span) in zip(grams, self.spans(), strict=True):
            part = scaled[span]
            np.matmul(part.T, part, out=gram)
        return grams

    def quadratic(self, matrices: Floats) -> Floats:
        """xᵀAx of each row, given a matrix A for each unit. A smaller A covers the leading columns."""
        x = self.x[:, : matrices.shape[1]]
        if x.shape[1] == 1:
            return matrices[self.unit_of_row(), 0, 0] * x[:, 0] ** 2
        if not matrices[self.units].any():
            return np.zeros(len(x))
        product = np.empty_like(x, order="F")
        for unit, span in self.spans():
            np.matmul(matrices[unit], x[span].T, out=product[span].T)
        return np.einsum("ij,ij->i", product, x)

    def take(self, rows: slice | Ints, units: Ints, edges: Ints) -> "Block":
        """Some of the rows, under new units."""
        x = self.x[rows] if isinstance(rows, slice) else self.x.T.take(rows, axis=1).T
        # A column that repeats one number, as absent weights do, needs no copying.
        vectors = {
            name: value[: len(x)] if value.strides == (0,) and len(x) <= len(value) else value[rows]
            for name in _PER_ROW
            if (value := getattr(self, name)) is not None
        }
        return Block(x=x, units=units, edges=edges, **vectors)

    def regroup(self, units: Ints) -> "Block | None":
        """The block as a pass with these units sees it, or None if the pass needs none of its rows."""
        mine = units[self.units]
        if len(mine) == 1:
            return replace(self, units=mine) if mine[0] >= 0 else None
        order = np.argsort(mine, kind="stable")[np.count_nonzero(mine < 0) :]
        if not len(order):
            return None
        starts, sizes = self.edges[order], self.edges[order + 1] - self.edges[order]
        ends = np.cumsum(sizes)
        last = np.append(mine[order][1:] != mine[order][:-1], True)
        shifts = starts - (ends - sizes)
        adjacent = (shifts == shifts[0]).all()
        rows = (
            slice(starts[0], starts[0] + ends[-1])
            if adjacent
            else np.repeat(shifts, sizes) + np.arange(ends[-1])
        )
        return self.take(rows, mine[order][last], np.append(0, ends[last]))


class Rows(ABC):
    """A source of blocks. ``n_groups`` is 1 when the data have no groups."""

    n_groups: int
    has_clusters: bool
    on_pass: Callable[[], object] | None = None

    @contextmanager
    def reporting(self, on_pass: Callable[[], object]) -> Iterator[None]:
        """Have this called after each expansion of the likelihood, as a sign of progress."""
        self.on_pass = on_pass
        try:
            yield
        finally:
            self.on_pass = None

    @abstractmethod
    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        """What the function returns for each block. It must pickle, and leave the block as it is."""

    @abstractmethod
    def total(self, function: Callable[[Block], Parts], units: Ints) -> Parts:
        """Sums by unit. The function returns arrays with a row for each of the block's units."""

    @abstractmethod
    def transform(self, function: Callable[[Block], Block]) -> "Rows":
        """Rows made of the function's blocks. It may write over ``x``: these rows are not used again."""

    def fold(self, function: Callable[[Block], T], combine: Callable[[list[T]], T], units: Ints) -> T:
        """``combine`` of what `collect` gives. It may be applied in stages, near the rows."""
        return combine(self.collect(function, units))

    @property
    def together(self) -> Ints:
        """Units for a pass over the whole sample."""
        return np.zeros(self.n_groups, dtype=np.intp)

    @property
    def apart(self) -> Ints:
        """Units for a pass over each group."""
        return np.arange(self.n_groups)


class MemoryRows(Rows):
    """Blocks held in this process."""

    def __init__(self, blocks: list[Block], n_groups: int, threads: int = 1) -> None:
        self.blocks = blocks
        self.n_groups = n_groups
        self.has_clusters = any(block.clusters is not None for block in blocks)
        # With many units to a block the time goes on Python's own loops, which threads cannot share.
        few_units = sum(len(block.units) for block in blocks) <= _MANY_UNITS * len(blocks)
        self.threads = threads if len(blocks) >= _FEWEST_BLOCKS_FOR_THREADS and few_units else 1

    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        return [value for _, value in self._visit(function, units)]

    def total(self, function: Callable[[Block], Parts], units: Ints) -> Parts:
        return add_parts(self._visit(function, units), int(units.max()) + 1)

    def transform(self, function: Callable[[Block], Block]) -> "MemoryRows":
        return MemoryRows(list(self._map(function)), self.n_groups, self.threads)

    def _visit(self, function: Callable[[Block], T], units: Ints) -> Iterator[tuple[Ints, T]]:
        return (part for part in self._map(partial(visit, function, units)) if part is not None)

    def _map(self, function: Callable[[Block], T]) -> Iterator[T]:
        if self.threads == 1:
            yield from map(function, self.blocks)
            return
        # Results come in block order, so the sums do not depend on the number of threads.
        with ThreadPoolExecutor(self.threads) as pool:
            yield from pool.map(function, self.blocks)


class MappedRows(Rows):
    """A view of other rows, which changes each block as a pass reaches it."""

    def __init__(self, rows: Rows, change: Callable[[Block], Block]) -> None:
        self.rows, self.change = rows, change
        self.n_groups, self.has_clusters = rows.n_groups, rows.has_clusters

    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        return self.rows.collect(partial(_after, self.change, function), units)

    def total(self, function: Callable[[Block], Parts], units: Ints) -> Parts:
        return self.rows.total(partial(_after, self.change, function), units)

    def transform(self, function: Callable[[Block], Block]) -> "MappedRows":
        return MappedRows(self, function)


def _after(first: Callable[[Block], Block], second: Callable[[Block], T], block: Block) -> T:
    return second(first(block))


def only(units: Ints, chosen: Bools) -> Ints:
    """Units for a pass over the chosen units alone, renumbered from 0."""
    return np.append(np.where(chosen, np.cumsum(chosen) - 1, -1), -1)[units]


def visit(function: Callable[[Block], T], units: Ints, block: Block) -> tuple[Ints, T] | None:
    """One block's share of a pass: its units, and what the function returns."""
    seen = block.regroup(units)
    if seen is None:
        return None
    # A trial step may overflow. Callers see that in the sums, and step back.
    with np.errstate(all="ignore"):
        return seen.units, function(seen)


def add_parts(parts: Iterable[tuple[Ints, Parts]], size: int) -> Parts:
    """Add up the blocks' sums. Units that no block holds get zeros."""
    totals: Parts = ()
    with np.errstate(all="ignore"):
        for units, arrays in parts:
            totals = totals or tuple(np.zeros((size, *array.shape[1:])) for array in arrays)
            for total, array in zip(totals, arrays, strict=True):
                total[units] += array
    return totals


def make_blocks(
    x: Floats,
    y: Floats,
    *,
    groups: Ints | None = None,
    freq_weights: Floats | None = None,
    var_weights: Floats | None = None,
    trials: Floats | None = None,
    offset: Floats | None = None,
    clusters: Ints | None = None,
    gating: Floats | None = None,
    position: Ints | None = None,
) -> list[Block]:
    """Cut arrays, already sorted by group, into blocks that are views of them."""
    n, width = x.shape
    count = _product(n, freq_weights, trials)
    whole = Block(
        x=x,
        y=y,
        weight=_product(n, count, var_weights),
        count=count,
        offset=np.broadcast_to(0.0, n) if offset is None else offset,
        position=np.arange(n) if position is None else position,
        units=np.zeros(1, dtype=np.intp),
        edges=np.array([0, n]),
        trials=trials,
        clusters=clusters,
        gating=gating,
    )
    starts = np.zeros(1, dtype=np.intp) if groups is None else np.flatnonzero(np.diff(groups, prepend=-1))
    size = max(min(_BLOCK_CELLS // max(width, 1), 2**14), 4 * width)
    blocks, begin = [], 0
    while begin < n:
        end = min(begin + size, n)
        # Ending with a group spares later passes from cutting rows out of the block.
        boundary = starts[np.searchsorted(starts, end, side="right") - 1]
        if end < n and boundary > begin:
            end = int(boundary)
        edges = np.concatenate([[begin], starts[(starts > begin) & (starts < end)], [end]])
        units = whole.units if groups is None else groups[edges[:-1]]
        blocks.append(whole.take(slice(begin, end), units, edges - begin))
        begin = end
    return blocks


def _product(n: int, first: Floats | None, second: Floats | None) -> Floats:
    if first is not None and second is not None:
        return first * second
    return next((factor for factor in (first, second) if factor is not None), np.broadcast_to(1.0, n))
