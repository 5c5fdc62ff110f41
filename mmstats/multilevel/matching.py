"""Merged models whose predictions match those of their groups' partially pooled fits.

`Projection` measures the mismatch by its expansion at each group's fit. That fails for a group whose
predictions are nearly certain: it has no information, so the expansion lets its model predict anything for
it. Newton's method on the deviance from the groups' predictions then takes over.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import expand
from mmstats.families import Family
from mmstats.multilevel.projection import Projection
from mmstats.multilevel.structure import Structure

# An error in the log-likelihood that is too small to matter, and a gain that is too small to go on for.
_SLACK, _TOLERANCE = 5.0, 1e-3
_MOST_PASSES = 100


def matched(problem: Problem, structure: Structure, coefs: Floats, units: Ints) -> Floats:
    """``coefs`` are each group's, from the projection. The groups of one of the ``units`` share an intercept.
    They stand unless the expansion has missed more of their loss than it saw."""
    rows, family, pooling = problem.rows, problem.family, structure.pooling
    sums, point = pooling.evidence.sums, pooling.posterior
    if family.is_linear:
        return coefs
    with np.errstate(all="ignore"):
        loss = expand(rows, family, rows.apart, coefs, sums.information).loss
        missed, gap = (loss - sums.loss - sums.rise(coefs)).sum(), coefs - point.coefs
        if missed <= np.vdot(gap, np.matvec(sums.information, gap)) / 2 + _SLACK * point.dispersion:
            return coefs
        at = partial(expand, MappedRows(rows, partial(_predicted, family, point.coefs)), family, rows.apart)
        project = partial(
            Projection.of, pooling, problem.basis.has_constant, structure.sets, units, structure.apart, False
        )
        # No row is certain where the groups' own coefficients are 0, so all have a say in the start.
        start = np.tile(point.common.mean, (rows.n_groups, 1))
        start[:, pooling.evidence.own[int(family.link.has_units) :]] = 0
        best, step = at(project(at(start)).coefs()[units]), None
        for _ in range(_MOST_PASSES):
            step = project(best).coefs()[units] - best.at if step is None else step
            if not np.vdot(step, best.score) > _TOLERANCE * point.dispersion:
                break
            tried = at(best.at + step)
            best, step = (tried, None) if tried.loss.sum() < best.loss.sum() else (best, step / 2)
        return coefs if not best.loss.sum() < np.nan_to_num(at(coefs).loss.sum(), nan=np.inf) else best.at


def _predicted(family: Family, coefs: Floats, block: Block) -> Block:
    return replace(block, y=family.mean(block.predictor(coefs)))
