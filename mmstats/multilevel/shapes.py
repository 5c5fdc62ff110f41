"""Groups share the shape of a curve or of bins, and may only rescale it.

The shape is that of one model in which each group has its own intercept. It becomes one working column. The
term's other columns predict nothing, but stay in the tests, which so allow for the shape's error.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.basis import along_shapes
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors
from mmstats.engine.problem import Problem
from mmstats.engine.rows import ShiftedRows
from mmstats.selection.credibility import Credibility, fit_credibility
from mmstats.selection.variances import Prior
from mmstats.single import within_signs

# With a lower log Bayes factor a curve may be noise, and the groups rescale its straight line instead.
LEAST_EVIDENCE = 2.0


def share_shapes(
    problem: Problem, prior: Prior, factors: CodedFactors, shaped: Sequence[int], ordered: Sequence[int]
) -> tuple[Problem, Prior, Credibility]:
    """The problem and prior for the user's terms ``shaped``, and the fit that the shapes come from. Those
    that are ``ordered`` must keep their order in every group. The old problem's rows must not be used
    again."""
    basis, rows = problem.basis, problem.rows
    found = fit_credibility(problem, factors.with_groups(rows.n_groups), prior)
    shifts = np.zeros((rows.n_groups, basis.width))
    shifts[:, 0] = found.effects[found.factors.spans[-1]] * basis.has_constant
    given = found.given(found.effects)
    point = within_signs(
        replace(given, rows=ShiftedRows(given.rows, shifts)), rows.together, found.ard
    ).posterior
    gains = found.ard.evidence.log_bayes_factors(found.ard.posterior)
    variances, shapes, fixed = np.repeat(point.variances.shared, found.ard.evidence.sizes), {}, {}
    cov = problem.working_cov
    for term in shaped:
        own, shape = basis.columns_of(term), np.zeros(basis.width)
        shape[own] = point.coefs[0, own]
        if shape.any() and (term in ordered or not gains[basis.terms_of(term)].sum() <= LEAST_EVIDENCE):
            shapes[term], fixed[term] = shape, shape_precision(shape, variances * point.dispersion, cov)
    new, change = along_shapes(basis, cov, shapes)
    precision = np.array([prior.precision[basis.sources.index(sources)] for sources in new.sources])
    precision[: basis.has_constant] = prior.precision[: basis.has_constant]
    for term in (term for term in shaped if new.terms_of(term)):
        first, *rest = new.terms_of(term)
        precision[first] = fixed.get(term, precision[first])
        if (term in shapes or term in ordered) and precision[first] != 0:
            precision[rest] = np.inf
    changed = replace(problem, basis=new, rows=rows.transform(partial(_recoded, change)))
    return changed, replace(prior, precision=precision), found


def shape_precision(shape: Floats, variances: Floats, cov: Floats) -> float:
    """The prior precision of a shape as one standardised column, from the ``variances`` of the working
    columns."""
    return np.divide(shape**2, variances, out=0 * shape, where=variances > 0).sum() / (shape @ cov @ shape)


def _recoded(change: Floats, block: Block) -> Block:
    return block.rewritten(lambda x, out: np.copyto(out, x @ change), change.shape[1], 0.0)
