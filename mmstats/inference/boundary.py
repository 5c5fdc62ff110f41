"""Rows whose mean has reached the end of its range, as a risk of 1 can under the log link.

Such a row has no variance, and its endless information would make the coefficients look certain.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import Sums, expand
from mmstats.families import Family

# A row with less than this share of the typical variance is at the edge.
_EDGE = 1e-4


class Interior(NamedTuple):
    """A problem and its sums without the rows at the edge, and the units that had some."""

    problem: Problem
    sums: Sums
    at_edge: Bools


def interior(problem: Problem, units: Ints, coefs: Floats, sums: Sums) -> Interior:
    """``sums`` are those of all the rows. Only a restricted link needs further passes."""
    family, weight = problem.family, by_unit(problem.totals.weight, units)
    if not (family.is_restricted and family.has_zeros):
        return Interior(problem, sums, np.zeros(len(coefs), dtype=bool))
    typical = family.variance(by_unit(problem.totals.weighted_response, units) / weight)
    rows = MappedRows(
        problem.rows, partial(_without_edge, family, coefs, _EDGE * typical + 1e-10 * family.has_trials)
    )
    at_edge = rows.total(_weight, units)[0] < (1 - 1e-12) * weight
    return Interior(replace(problem, rows=rows), expand(rows, family, units, coefs), at_edge)


def _without_edge(family: Family, coefs: Floats, least: Floats, block: Block) -> Block:
    inside = family.variance(family.mean(block.predictor(coefs))) > least[block.unit_of_row()]
    return replace(block, weight=block.weight * (inside | (family.variance(block.y) > 0)))


def _weight(block: Block) -> Parts:
    return (block.sum(block.weight),)
