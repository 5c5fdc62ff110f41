"""Covariances that do not trust the family's variance, and the scores of clusters."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.glm.arrays import Floats, Ints
from mmstats.glm.families import Family
from mmstats.glm.kernels import observed_weight, row_terms
from mmstats.glm.linalg import add_by, inverse_root
from mmstats.glm.problem import Problem, by_unit
from mmstats.glm.rows import Block, Parts, Rows
from mmstats.glm.trials import repeats


class Cells(NamedTuple):
    """For each cluster's rows in each unit, sorted by unit: Σ score·x, and Σ information·(x, 1)."""

    unit: Ints
    cluster: Ints
    score: Floats
    mass: Floats


def cluster_scores(rows: Rows, family: Family, units: Ints, coefs: Floats) -> Cells:
    """One pass. A cluster may span blocks and units."""
    return rows.fold(partial(_block_cells, family, coefs), _join_cells, units)


def sandwiches(
    problem: Problem, units: Ints, coefs: Floats, penalty: Floats, rank: Ints, clustered: bool
) -> tuple[Floats, Floats | None]:
    """Each unit's robust covariance, and its number of clusters. NaN where there is too little to measure."""
    observed, meat = problem.rows.total(partial(_bread_and_meat, problem.family, coefs), units)
    rows, clusters = by_unit(problem.totals.rows, units), None
    factor = np.where(rows > rank, 1.0, np.nan)
    if clustered:
        cells = cluster_scores(problem.rows, problem.family, units, coefs)
        sizes = np.bincount(cells.unit)
        meat = np.array([score.T @ score for score in np.split(cells.score, np.cumsum(sizes)[:-1])])
        clusters = sizes.astype(float)
        factor *= np.where(clusters > 1, clusters / np.maximum(clusters - 1, 1), np.nan)
        factor *= (rows - 1) / np.maximum(rows - rank, 1e-9)
    bread = inverse_root(observed + penalty).pseudo_inverse
    return factor[:, None, None] * (bread @ meat @ bread), clusters


def _bread_and_meat(family: Family, coefs: Floats, block: Block) -> Parts:
    eta = block.predictor(coefs)
    curvature = block.weight * observed_weight(family, eta, block.y)
    # Frequency weights repeat a row. Trials do not: a sandwich is asked for when they may be dependent.
    meat = block.gram((block.weight * row_terms(family, eta, block.y).score) ** 2 / repeats(block))
    return block.gram(np.maximum(curvature, 0)) - block.gram(np.maximum(-curvature, 0)), meat


def _block_cells(family: Family, coefs: Floats, block: Block) -> Cells:
    assert block.clusters is not None
    terms = row_terms(family, block.predictor(coefs), block.y)
    score, weight = (block.weight * terms.score)[:, None], (block.weight * terms.weight)[:, None]
    return _add_cells(
        block.unit_of_row(), block.clusters, block.x * score, np.hstack([block.x * weight, weight])
    )


def _join_cells(parts: list[Cells]) -> Cells:
    return _add_cells(*map(np.concatenate, zip(*parts, strict=True)))


def _add_cells(unit: Ints, cluster: Ints, score: Floats, mass: Floats) -> Cells:
    names, codes = np.unique(cluster, return_inverse=True)
    keys, cell = np.unique(unit * len(names) + codes, return_inverse=True)
    return Cells(
        keys // len(names),
        names[keys % len(names)],
        *(add_by(cell, part, len(keys)) for part in (score, mass)),
    )
