"""Each group's own estimate of one term, as a meta-analysis shows it."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows, ShiftedRows
from mmstats.inference.unpruned import UnprunedFit, fit_unpruned
from mmstats.multilevel.heterogeneity import working_columns


def fit_term_alone(
    problem: Problem, coefs: Floats, term: int, cov_type: str
) -> tuple[list[UnprunedFit], Floats, Floats]:
    """Each group fits its intercept and one of the user's terms, with the other columns held at its
    ``coefs``. Also the matrix that turns such a fit into the user's coefficients, and what each group's held
    columns add to those."""
    basis = problem.basis
    own = working_columns(basis, {term})
    held = coefs * ~np.isin(np.arange(basis.width), own)
    rows = MappedRows(ShiftedRows(problem.rows, held), partial(Block.select, columns=own))
    narrow = replace(basis, matrix=basis.matrix[:, own], to_user=basis.to_user[:, own])
    # The other terms were estimated from all the groups, so their errors count for little.
    problem = replace(problem, rows=rows, basis=narrow, offset_cov=None, spent=0.0, has_curves=False)
    return fit_unpruned(problem, rows.apart, cov_type=cov_type)[0], narrow.to_user, basis.user_coefs(held)
