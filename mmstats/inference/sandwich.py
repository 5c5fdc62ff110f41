"""Covariances that do not trust the family's variance, and the scores of clusters."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import Rows
from mmstats.families import Family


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
    curvature = block.weight * family.observed_weight(eta, block.y)
    # Frequency weights repeat a row. Trials do not: a sandwich is asked for when they may be dependent.
    meat = block.gram((block.weight * family.row_terms(eta, block.y).score) ** 2 / block.rows)
    return block.gram(np.maximum(curvature, 0)) - block.gram(np.maximum(-curvature, 0)), meat


def _block_cells(family: Family, coefs: Floats, block: Block) -> Cells:
    assert block.clusters is not None
    terms = family.row_terms(block.predictor(coefs), block.y)
    weight = block.weight * terms.weight
    score, mass = (
        block.line_moments(block.weight * terms.score),
        np.vstack([block.line_moments(weight), weight]),
    )
    return _add_cells(block.unit_of_row(), block.clusters, score.T, mass.T)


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


def outcome_scores(family: Family, eta: Floats) -> list[Floats]:
    """The score of one trial in each line: if it is a success, and if it is a failure."""
    return [family.row_terms(eta, np.full_like(eta, y)).score for y in (1, 0)]
