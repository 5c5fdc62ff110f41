"""One model's shapes, frozen: each becomes a single column, which groups may rescale."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.basis import along_shapes
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import solve
from mmstats.engine.problem import Problem
from mmstats.multilevel.shapes import LEAST_EVIDENCE, shape_precision
from mmstats.selection.variances import Prior
from mmstats.single import ModelFit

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
