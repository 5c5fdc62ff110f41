"""Groups share the shape of a curve or of bins, and may only rescale it.

The shape is that of one model in which each group has its own intercept. It becomes one working column. The
term's other columns predict nothing, but stay in the tests, which so allow for the shape's error.

One model's shapes, frozen: each becomes a single column, which groups may rescale.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.basis import along_shapes
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import solve
from mmstats.engine.problem import Problem
from mmstats.engine.rows import ShiftedRows
from mmstats.models.single import ModelFit, within_signs
from mmstats.selection.ard import Prior
from mmstats.selection.random_intercepts import RandomInterceptFit, fit_random_intercepts

# With a lower log Bayes factor a curve may be noise, and the groups rescale its straight line instead.
LEAST_EVIDENCE = 2.0


def share_shapes(
    problem: Problem, prior: Prior, factors: CodedFactors, shaped: Sequence[int], ordered: Sequence[int]
) -> tuple[Problem, Prior, RandomInterceptFit]:
    """The problem and prior for the user's terms ``shaped``, and the fit that the shapes come from. Those
    that are ``ordered`` must keep their order in every group. The old problem's rows must not be used
    again."""
    basis, rows = problem.basis, problem.rows
    found = fit_random_intercepts(problem, factors.with_groups(rows.n_groups), prior)
    shifts = np.zeros((rows.n_groups, basis.width))
    shifts[:, 0] = found.effects[found.factors.spans[-1]] * basis.has_constant
    given = found.offset_problem(found.effects)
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


_FEW_COLUMNS = 2


def freeze(
    problem: Problem,
    prior: Prior,
    model: ModelFit,
    shaped: Sequence[int],
    keep_all: bool,
    least: float = LEAST_EVIDENCE,
) -> tuple[Problem, Prior, Floats]:
    """The problem and the prior in which the user's terms ``shaped`` are those of ``model``, and its
    coefficients there. A curve with at most the ``least`` log Bayes factor is left as its line. Unless
    ``keep_all`` is set, a factor of many levels that ``model`` drops is shared, so that its degrees of
    freedom do not drown the tests."""
    basis, ordered = problem.basis, {chain.term for chain in problem.chains}
    cov = problem.working_cov
    variances = np.repeat(model.variances, [term.width for term in basis.terms])
    shapes, fixed = {}, {}
    for term in (term for term in shaped if basis.terms_of(term)):
        own, parts, shape = basis.columns_of(term), basis.terms_of(term), np.zeros(basis.width)
        is_line = basis.terms[parts[0]].width == 1
        shape[own] = model.coefs[own]
        if shape.any() and not (
            is_line and term not in ordered and model.log_bayes_factors[parts].sum() <= least
        ):
            fixed[term] = shape_precision(shape, variances, cov)
        else:
            shape, fixed[term] = np.eye(basis.width)[own[0]], prior.precision[parts[0]] if is_line else np.inf
        shapes[term] = shape
    new, change = along_shapes(basis, cov, shapes, with_rest=False)
    precision = np.array(
        [fixed.get(own[0], prior.precision[basis.sources.index(own)]) for own in new.sources]
    )
    precision[: basis.has_constant] = prior.precision[: basis.has_constant]
    idle = [
        term.width > _FEW_COLUMNS and not (keep_all or model.variances[basis.terms_of(own[0])].any())
        for term, own in zip(new.terms, new.sources, strict=True)
    ]
    terms = tuple(
        replace(term, shared=bool(shared))
        for term, shared in zip(new.terms, (precision == np.inf) | idle, strict=True)
    )
    rows = problem.rows.transform(partial(Block.combined, matrix=change)) if shapes else problem.rows
    back = np.linalg.pinv(change)
    squares = cov + np.diag(np.arange(basis.width) < basis.has_constant)
    coefs = solve(change.T @ squares @ change, model.coefs @ squares @ change)
    frozen = replace(
        problem,
        rows=rows,
        basis=replace(new, terms=terms),
        has_curves=False,
        has_bins=False,
        offset_cov=None if problem.offset_cov is None else back @ problem.offset_cov @ back.T,
    )
    return frozen, replace(prior, precision=precision), coefs
