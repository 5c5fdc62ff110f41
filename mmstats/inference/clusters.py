"""What the residuals show of the coefficients' variance, on axes where the family's variance is the
identity.

Sums by cell: the rows of one cluster in one unit. A cluster may span blocks and units.

The sandwich of clusters (CR2).

A cluster with the whitened information G has its score multiplied by (I − G)^−½. Among thousands of clusters,
only the heavy ones have G worked out. A light one is treated as a single row with the leverage tr G. For one
in between, (I − G)^−½ is taken to be linear in G, and exact at 0 and at tr G. Neither moves a standard error
by as much as 0.5%.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, sorting, trace
from mmstats.engine.rows import Rows, added
from mmstats.families import Family
from mmstats.families.base import RowTerms
from mmstats.runtime.lazy import cached_property

# From this leverage on, a row or cluster leaves no residual that is more than rounding.
_LONE = 1 - 1e-7


@dataclass(frozen=True, eq=False)
class Frame:
    """For each unit: its coefficients, and a root of its inverse information. The rows of ``contrasts`` are
    the user's coefficients.

    With a ``step``, the residuals are those that the expansion gives that far from ``coefs``. With ``own``,
    the contrasts rest on that many leading axes alone.
    """

    coefs: Floats
    root: Floats
    contrasts: Floats
    step: Floats | None = None
    own: int | None = None

    def scores(self, terms: RowTerms, block: Block) -> Floats:
        """The score of one trial in each line."""
        if self.step is None:
            return terms.score
        return terms.score - terms.weight * block.along(self.step[:, :, None])[0]

    @cached_property
    def inverse(self) -> Floats:
        return self.root @ self.root.mT

    @cached_property
    def axes(self) -> Floats:
        """Each contrast as a whitened unit vector u (units × width × contrasts)."""
        axes = (self.contrasts @ self.root).mT
        axes[:, axes.shape[1] if self.own is None else self.own :] = 0
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        return axes / np.where(lengths > 0, lengths, 1)

    @cached_property
    def reach(self) -> Floats:
        """The same for rows that are not whitened."""
        return self.root @ self.axes


class Meat(NamedTuple):
    """By unit. ``squares`` is the sum of the squared scores, and ``lone`` the information of the rows or
    clusters that have no residual.

    For each contrast, ``unmeasured`` is their share, and ``noise`` is one over the degrees of freedom of the
    rest. ``joint`` is the sum of the variances of the meat's entries.
    """

    squares: Floats
    lone: Floats
    unmeasured: Floats
    noise: Floats
    joint: Floats


def enlargement(leverage: Floats) -> Floats:
    """1/(1 − h), or 0 where no residual is left to enlarge."""
    return (leverage < _LONE) / np.maximum(1 - leverage, 1 - _LONE)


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


# The most leverage of a light cluster, and the least of a heavy one.
_LIGHT, _HEAVY = 0.01, 0.1
_CROSS_CELLS = 2e7
_SERIES_REACH, _SERIES_ERROR = 0.2, 1e-12


class _Roots(NamedTuple):
    """Whitened rows, sorted by cell, whose gram is the cell's G; and as many parts of its whitened score."""

    cell: Ints
    rows: Floats
    scores: Floats


def cluster_scatter(rows: Rows, family: Family, units: Ints, frame: Frame) -> tuple[Meat, Cells]:
    """One pass, and another unless all the cells are light. The cells hold each cluster's whitened score,
    enlarged. Those and their squares cover the frame's own axes alone."""
    size, width = frame.coefs.shape
    cells = by_cell(rows, units, partial(_cell_values, family, frame))
    unit, (scores, shares, leverages) = cells.unit, cells.values
    # The scores on the shared axes are not kept, so a cell must be light on those.
    own, shared = leverages.T
    heavy = (own > _HEAVY) | (shared > _LIGHT) | (len(unit) <= 2000 + 100 * width)
    leverage = own + shared
    between, factor = (leverage > _LIGHT) & ~heavy, enlargement(leverage) * ~heavy
    pulls, roots = rows.jointly(
        partial(_pulls, rows, family, units, frame, cells, between),
        partial(_heavy_roots, rows, family, units, frame, cells, heavy),
    )
    spans = _spans(unit, size)
    noise = np.array([np.einsum("c,cj,cj->j", factor[span], shares[span], shares[span]) for span in spans])
    joint, lone = add_by(unit, 2 * leverage**2 * factor, size), np.zeros((size, width, width))
    stretch = np.sqrt(enlargement(own[between]))
    scores[between] = scores[between] / stretch[:, None] + pulls * (stretch / (1 + stretch))[:, None]
    scores *= np.sqrt(factor)[:, None]
    for u, span in enumerate(_spans(unit[roots.cell], size)):
        if span.stop > span.start:
            lone[u], extra_noise, extra_joint = _adjust(
                _Roots._make(part[span] for part in roots), scores, frame.axes[u]
            )
            noise[u] += extra_noise
            joint[u] += extra_joint
    meat = np.array([scores[span].T @ scores[span] for span in spans])
    unmeasured = (frame.axes * (lone @ frame.axes)).sum(axis=1)
    return Meat(meat, lone, unmeasured, noise, joint), cells._replace(values=[scores])


def _spans(unit: Ints, size: int) -> list[slice]:
    """Where each unit is, among sorted ones."""
    return list(starmap(slice, pairwise(np.searchsorted(unit, np.arange(size + 1)).tolist())))


def _pulls(rows: Rows, family: Family, units: Ints, frame: Frame, cells: Cells, chosen: Bools) -> Floats:
    """G times the score, for each chosen cell. It takes a pass, but no G."""
    scores, roots = cells.values[0][chosen], frame.root[:, :, : frame.own]
    if not len(scores):
        return scores
    spans = list(zip(_spans(cells.unit[chosen], len(roots)), roots, strict=True))
    directions = np.vstack([scores[span] @ root.T for span, root in spans])
    (moments,) = rows.fold(partial(_pulled, family, frame, cells.finder(chosen), directions), added, units)[1]
    return np.vstack([moments[span] @ root for span, root in spans])


def _heavy_roots(
    rows: Rows, family: Family, units: Ints, frame: Frame, cells: Cells, chosen: Bools
) -> _Roots:
    if not len(places := np.flatnonzero(chosen)):
        return _Roots(places, *np.zeros((2, 0, 0)))
    roots = rows.fold(partial(_heavy_rows, family, frame, cells.finder(chosen)), _joined, units)
    return roots._replace(cell=places[roots.cell])


def _adjust(roots: _Roots, scores: Floats, contrasts: Floats) -> tuple[Floats, Floats, float]:
    """Write the enlarged scores of one unit's heavy cells into ``scores``, and give their part of its
    `Meat`."""
    names, starts, sizes = np.unique(roots.cell, return_index=True, return_counts=True)
    width, k = contrasts.shape
    exact = len(names) * width * k <= _CROSS_CELLS and width**2 * k <= _CROSS_CELLS
    lone = np.zeros((width, width))
    noise = np.zeros(k)
    joint = 0.0
    cross = np.zeros((k * exact, width, width))
    for size in np.unique(sizes):
        places = starts[sizes == size, None] + np.arange(size)
        z, score = roots.rows[places], roots.scores[places].sum(axis=1)
        gain, stretch, kept, unmeasured = _stretches(z)
        score += np.vecmat(np.matvec(gain, np.matvec(z, score)), z)
        scores[names[sizes == size]] = score[:, : scores.shape[1]]
        lone += unmeasured.T @ unmeasured
        enlarged, along = stretch @ z @ z.mT, z @ contrasts
        joint += (trace(enlarged) ** 2).sum() + np.vdot(enlarged, enlarged)
        stretched = stretch @ along
        if exact:
            pulls = np.ascontiguousarray((z.mT @ stretched).T)
            cross += pulls @ pulls.mT
            shown = np.einsum("cij,cij->cj", kept @ along, along)
            noise += (shown**2).sum(axis=0) - (np.einsum("jic,jic->jc", pulls, pulls) ** 2).sum(axis=1)
        else:
            noise += (np.einsum("cij,cij->cj", stretched, along) ** 2).sum(axis=0)
    return lone, noise + (cross**2).sum(axis=(1, 2)) if exact else noise, joint


def _stretches(z: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """For each cell's rows, with K = zzᵀ: the F for which I + zᵀFz enlarges its score; (I − K)^−½; and the
    projection on the directions that have a residual. Last, as rows, the directions that have none."""
    hats, identity = z @ z.mT, np.eye(z.shape[1])
    if (reach := np.sqrt(np.einsum("cij,cij->c", hats, hats).max())) < _SERIES_REACH:
        # The binomial series takes a fraction of the time of the eigenvectors.
        orders = np.arange(1, np.log(_SERIES_ERROR) / np.log(reach + 1e-100) + 1)
        *first, gain = np.cumprod(1 - 0.5 / orders)[:, None, None, None] * identity
        for term in first[::-1]:
            gain = gain @ hats + term
        return gain, identity + gain @ hats, identity, z[0, :0]
    leverage, turns = np.linalg.eigh(hats)
    stretch = np.sqrt(enlargement(leverage))
    gain, whole, kept = (
        turns * each[:, None] @ turns.mT
        for each in (np.where(stretch > 0, stretch**2 / (1 + stretch), -1), stretch, stretch > 0)
    )
    return gain, whole, kept, (turns.mT @ z)[stretch == 0]


def _cell_values(family: Family, frame: Frame, block: Block) -> list[tuple[Floats, Floats]]:
    """For each line: its whitened score, its share of each contrast's information, and its leverage on the
    own and on the shared axes."""
    terms = family.row_terms(block.predictor(frame.coefs), block.y)
    information, z = block.weighted(terms.weight), block.along(frame.root, "F").T
    own, shares = z[:, : frame.own], np.empty((len(z), frame.axes.shape[2]))
    for unit, span in block.spans():
        np.matmul(own[span], frame.axes[unit, : frame.own], out=shares[span])
    return [
        (block.weighted(frame.scores(terms, block)), own),
        (information, np.square(shares, out=shares)),
        (
            information,
            np.column_stack([np.einsum("ij,ij->i", part, part) for part in (own, z[:, own.shape[1] :])]),
        ),
    ]


def _found(find: Callable[[Block], Ints], block: Block) -> tuple[Ints, Block]:
    """The lines that are in the cells sought, and the cell of each."""
    cell = find(block)
    return cell[cell >= 0], block.by_label(np.where(cell < 0, -1, block.unit_of_row()))


def _pulled(
    family: Family, frame: Frame, find: Callable[[Block], Ints], directions: Floats, block: Block
) -> tuple[Ints, Parts]:
    """The cells that the block has lines of, and their information times their ``directions``."""
    cell, block = _found(find, block)
    if not len(cell):
        return cell, (directions[:0],)
    information = block.weighted(family.row_terms(block.predictor(frame.coefs), block.y).weight)
    block = replace(block, weight=information, offset=np.zeros(len(cell))).by_label(cell)
    return block.units, (block.moment(block.weight * block.predictor(directions)),)


def _heavy_rows(family: Family, frame: Frame, find: Callable[[Block], Ints], block: Block) -> _Roots:
    cell, block = _found(find, block)
    if not len(cell):
        return _Roots(cell, *np.zeros((2, 0, block.width)))
    terms, z = family.row_terms(block.predictor(frame.coefs), block.y), block.along(frame.root, "F").T
    information, score = block.weight * terms.weight, block.weight * frame.scores(terms, block)
    return _shortened(cell, z * np.sqrt(information)[:, None], z * score[:, None])


def _joined(parts: list[_Roots]) -> _Roots:
    return _shortened(*map(np.concatenate, zip(*parts, strict=True)))


def _shortened(cell: Ints, rows: Floats, scores: Floats) -> _Roots:
    """Sort the rows, and leave no cell more of them than there are columns. They may be written over."""
    if (cell[1:] < cell[:-1]).any():
        order = sorting(cell)
        cell, rows, scores = cell[order], rows.take(order, 0), scores.take(order, 0)
    starts, width = np.flatnonzero(np.diff(cell, prepend=-1)), rows.shape[1]
    sizes = np.diff(starts, append=len(cell))
    if not (long := sizes > width).any():
        return _Roots(cell, rows, scores)
    spans = list(map(slice, starts[long].tolist(), (starts + sizes)[long].tolist()))
    grams = np.array([np.dot(rows[span].T, rows[span]) for span in spans])
    ridge, places = 1e-14 * trace(grams)[:, None, None] + 1e-280, starts[long, None] + np.arange(width)
    rows[places] = np.linalg.cholesky(grams + ridge * np.eye(width), upper=True)
    rest = np.arange(len(cell)) - np.repeat(starts, sizes) >= width
    scores[starts] += add_by(np.repeat(np.arange(len(starts)), sizes), scores * rest[:, None], len(starts))
    return _Roots(cell[~rest], rows[~rest], scores[~rest])
