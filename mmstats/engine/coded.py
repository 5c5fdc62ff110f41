"""Factors that are held as codes: the likelihood's expansion in their cells' effects and in the columns."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.rows import MappedRows, Rows
from mmstats.engine.sums import Sums, sum_terms
from mmstats.families import Family
from mmstats.runtime.lazy import cached_property

# The mean size of a factor up to which the information of the cells is added up as a dense matrix.
_FEW_CELLS = 48


@dataclass(frozen=True)
class CodedFactors:
    """The leading columns of each block's ``cells``, which have these ``sizes``. If it is ``grouped``, the
    last factor is the groups instead. One vector holds the effects of all their cells."""

    sizes: tuple[int, ...]
    grouped: bool = False

    @cached_property
    def edges(self) -> Ints:
        return np.cumsum([0, *self.sizes])

    @cached_property
    def spans(self) -> list[slice]:
        return list(map(slice, self.edges[:-1], self.edges[1:]))

    def with_groups(self, n_groups: int) -> "CodedFactors":
        return CodedFactors((*self.sizes, n_groups), True)

    def by_factor(self, values: Floats) -> Floats:
        """Add up one number a cell into one a factor."""
        return np.add.reduceat(values, self.edges[:-1])

    def places(self, block: Block) -> Ints:
        """The position in the vector of each line's cells (lines × factors). Its units must be the groups."""
        cells = np.zeros((len(block.y), 0), np.intp) if block.cells is None else block.cells
        cells = cells[:, : len(self.sizes) - self.grouped]
        return (np.column_stack([cells, block.unit_of_row()]) if self.grouped else cells) + self.edges[:-1]

    def in_offset(self, rows: Rows, effects: Floats) -> Rows:
        """A view of the rows with these effects added to the offset. Those of the groups are left out."""
        own = CodedFactors(self.sizes[: len(self.sizes) - self.grouped])
        return MappedRows(rows, partial(_offset_by, own, effects)) if own.sizes else rows


@dataclass(frozen=True, eq=False)
class CodedSums:
    """``dense`` is the expansion in the columns alone. The rest is in the cells' effects, about ``at``: their
    score, their sparse information (cells × cells), and that between them and the columns (``cross``)."""

    dense: Sums
    at: Floats
    score: Floats
    information: Any
    cross: Floats


class _Share(NamedTuple):
    """What some lines add. ``cross`` has the score as its last column, and only the rows of ``cells``."""

    dense: tuple[Floats, ...]
    cells: Ints
    cross: Floats
    information: Any


def expand_coded(
    rows: Rows, family: Family, factors: CodedFactors, coefs: Floats, effects: Floats
) -> CodedSums:
    """One pass, in which all the rows have these coefficients."""
    size = len(effects)
    found = rows.fold(partial(_share, family, factors, coefs, effects), partial(_added, size), rows.apart)
    if rows.on_pass is not None:
        rows.on_pass()
    loss, score, pearson, information = found.dense
    cross = np.zeros((size, len(coefs) + 1))
    cross[found.cells] = found.cross
    dense = Sums(coefs[None], loss, score, information, pearson)
    return CodedSums(dense, effects, cross[:, -1], sparse.csr_array(found.information), cross[:, :-1])


def _offset_by(factors: CodedFactors, effects: Floats, block: Block) -> Block:
    return replace(block, offset=block.offset + effects[factors.places(block)].sum(axis=1))


def _share(family: Family, factors: CodedFactors, coefs: Floats, effects: Floats, block: Block) -> _Share:
    places, block = factors.places(block), block.as_one()
    terms = family.row_terms(block.predictor(coefs[None]) + effects[places].sum(axis=1), block.y)
    present = np.bincount(places.ravel(), minlength=len(effects)) > 0
    cells, (lines, count) = np.flatnonzero(present), places.shape
    pattern = (np.cumsum(present) - 1)[places].ravel(), np.arange(0, places.size + 1, count)
    plain, weighted = (
        sparse.csc_array((values, *pattern), (len(cells), lines))
        for values in (np.ones(places.size), np.repeat(block.weight * terms.weight, count))
    )
    if len(effects) <= _FEW_CELLS * count:
        among: Any = _pair_sums(places, block.weight * terms.weight, factors)
    else:
        own = (weighted @ plain.T).tocoo()
        among = sparse.coo_array((own.data, (cells[own.row], cells[own.col])), (len(effects),) * 2)
    return _Share(
        sum_terms(block, terms, True),
        cells,
        np.column_stack([block.moments_under(weighted), plain @ (block.weight * terms.score)]),
        among,
    )


def _pair_sums(places: Ints, weights: Floats, factors: CodedFactors) -> Floats:
    """The weight in each pair of cells. Where factors are small, most pairs occur, and a dense table is
    quicker."""
    table, codes = np.zeros((factors.edges[-1],) * 2), np.ascontiguousarray((places - factors.edges[:-1]).T)
    for j, k in combinations_with_replacement(range(len(codes)), 2):
        shape = factors.sizes[j], factors.sizes[k]
        sums = np.bincount(codes[j] * shape[1] + codes[k], weights, shape[0] * shape[1]).reshape(shape)
        table[factors.spans[j], factors.spans[k]], table[factors.spans[k], factors.spans[j]] = sums, sums.T
    return table


def _added(size: int, shares: list[_Share]) -> _Share:
    cells = np.flatnonzero(np.bincount(np.concatenate([share.cells for share in shares]), minlength=size))
    cross = np.zeros((len(cells), shares[0].cross.shape[1]))
    with np.errstate(all="ignore"):
        for share in shares:
            cross[np.searchsorted(cells, share.cells)] += share.cross
        dense = tuple(np.sum(parts, axis=0) for parts in zip(*(share.dense for share in shares), strict=True))
        if not sparse.issparse(shares[0].information):
            return _Share(dense, cells, cross, sum(share.information for share in shares))
    parts = [(each.data, each.row, each.col) for each in (share.information for share in shares)]
    values, first, second = map(np.concatenate, zip(*parts, strict=True))
    return _Share(
        dense, cells, cross, sparse.coo_array((values, (first, second)), (size, size)).tocsr().tocoo()
    )
