"""The sandwich of clusters (CR2).

A cluster with the whitened information G has its score multiplied by (I − G)^−½. Of very many clusters, only
the heavy ones have G worked out. A light one is treated as a single row with the leverage tr G, which moves
no standard error by as much as 0.5%.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import add_by
from mmstats.engine.rows import Rows
from mmstats.families import Family
from mmstats.inference.cells import Cells, by_cell
from mmstats.inference.scatter import Frame, Meat, enlargement

_CROSS_CELLS = 2e7


class _Roots(NamedTuple):
    """Whitened rows, sorted by cell, whose gram is the cell's G."""

    cell: Ints
    rows: Floats


def cluster_scatter(rows: Rows, family: Family, units: Ints, frame: Frame) -> tuple[Meat, Cells]:
    """Two passes. The cells hold each cluster's whitened score, enlarged."""
    size, width = frame.coefs.shape
    cells = by_cell(rows, units, partial(_cell_values, family, frame))
    unit, (scores, shares, leverage) = cells.unit, np.split(cells.values, [width, -1], axis=1)
    most = 2000 + 100 * width
    heavy = (leverage[:, 0] > width / most) | (np.bincount(unit)[unit] <= most)
    factor = enlargement(leverage) * ~heavy[:, None]
    scores = np.where(heavy[:, None], scores, scores * np.sqrt(factor))
    noise, joint = (
        add_by(unit, shares**2 * factor, size),
        add_by(unit, (2 * leverage**2 * factor)[:, 0], size),
    )
    lone = np.zeros((size, width, width))
    if heavy.any():
        places = np.flatnonzero(heavy)
        roots = rows.fold(partial(_heavy_rows, family, frame, cells.take(heavy)), _shortened, units)
        owners = unit[places[roots.cell]]
        for u, start, count in zip(*np.unique(owners, return_index=True, return_counts=True), strict=True):
            own = _Roots(places[roots.cell[start : start + count]], roots.rows[start : start + count])
            lone[u], extra_noise, extra_joint = _adjust(own, scores, frame.axes[u])
            noise[u] += extra_noise
            joint[u] += extra_joint
    meat = np.array([own.T @ own for own in np.split(scores, np.cumsum(np.bincount(unit))[:-1])])
    unmeasured = (frame.axes * (lone @ frame.axes)).sum(axis=1)
    return Meat(meat, lone, unmeasured, noise, joint), cells._replace(values=scores)


def _adjust(roots: _Roots, scores: Floats, contrasts: Floats) -> tuple[Floats, Floats, float]:
    """Enlarge the scores of one unit's heavy cells in place, and give their part of its `Meat`."""
    names, starts, sizes = np.unique(roots.cell, return_index=True, return_counts=True)
    width, k = contrasts.shape
    exact = len(names) * width * k <= _CROSS_CELLS and width**2 * k <= _CROSS_CELLS
    lone, noise, joint, cross = (
        np.zeros((width, width)),
        np.zeros(k),
        0.0,
        np.zeros((k * exact, width, width)),
    )
    for size in np.unique(sizes):
        cells, z = names[sizes == size], roots.rows[starts[sizes == size, None] + np.arange(size)]
        # The rows of ``axes`` are G's eigenvectors, with the eigenvalues for their squared lengths.
        leverage, turns = np.linalg.eigh(z @ z.mT)
        axes, stretch = turns.mT @ z, np.sqrt(enlargement(leverage))
        gain = np.where(stretch > 0, stretch**2 / (1 + stretch), -1)
        scores[cells] += np.vecmat(gain * np.matvec(axes, scores[cells]), axes)
        lone += axes[stretch == 0].T @ axes[stretch == 0]
        enlarged, along = leverage * stretch, axes @ contrasts
        joint += (enlarged.sum(axis=1) ** 2).sum() + (enlarged**2).sum()
        if exact:
            pulls = (axes.mT @ (along * stretch[:, :, None])).T
            cross += pulls @ pulls.mT
            noise += (np.vecmat(stretch > 0, along**2) ** 2 - (pulls**2).sum(axis=1).T ** 2).sum(axis=0)
        else:
            noise += (np.vecmat(stretch, along**2) ** 2).sum(axis=0)
    return lone, noise + (cross**2).sum(axis=(1, 2)) if exact else noise, joint


def _cell_values(family: Family, frame: Frame, block: Block) -> Floats:
    """For each line: its whitened score, its share of each contrast's information, and its leverage."""
    terms = family.row_terms(block.predictor(frame.coefs), block.y)
    information, z = block.weight * terms.weight, block.along(frame.root)
    shares = information * block.along(frame.reach) ** 2
    return np.vstack(
        [z * (block.weight * frame.scores(terms, block)), shares, information * (z**2).sum(axis=0)]
    ).T


def _heavy_rows(family: Family, frame: Frame, heavy: Cells, block: Block) -> _Roots:
    cell = heavy.find(block)
    information = block.weight * family.row_terms(block.predictor(frame.coefs), block.y).weight
    return _Roots(cell[cell >= 0], (block.along(frame.root) * np.sqrt(information)).T[cell >= 0])


def _shortened(parts: list[_Roots]) -> _Roots:
    """Join the parts, leaving no cell more rows than there are columns."""
    cell, rows = map(np.concatenate, zip(*parts, strict=True))
    order, width = np.argsort(cell, kind="stable"), rows.shape[1]
    cell, rows, keep = cell[order], rows[order], np.ones(len(cell), dtype=bool)
    _, starts, sizes = np.unique(cell, return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > width], sizes[sizes > width], strict=True):
        rows[start : start + width] = np.linalg.qr(rows[start : start + size], mode="r")
        keep[start + width : start + size] = False
    return _Roots(cell[keep], rows[keep])
