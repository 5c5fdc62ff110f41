"""How the several models of one result differ, and how many such models could be told apart."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.inference.unpruned import UnprunedFit
from mmstats.results import terms
from mmstats.results.context import Context
from mmstats.similarity import model_count_bounds
from mmstats.single import ModelFit


def heterogeneity_table(context: Context, coefs: Floats, variances: Floats, spread: Floats) -> pd.DataFrame:
    """``coefs`` has a row a model, in the user's units. ``variances`` (of the prior) and ``spread`` (the
    variance of one coefficient between groups or models) have an entry for each working term."""
    starts = [term.start for term in context.design.terms]
    varies = np.logical_or.reduceat((coefs != coefs[0]).any(axis=0), starts)
    status = np.select([varies, terms.kept_terms(context, variances)], ["varies", "shared"], "dropped")
    sizes = np.array([term.stop - term.start for term in context.basis.terms])
    sd = np.sqrt(terms.share_out(context, spread * sizes))
    return pd.DataFrame({"status": status, "sd": sd}, terms.term_index(context))


def count_bounds(
    context: Context, models: Sequence[ModelFit], estimates: Sequence[UnprunedFit], alpha: float | None
) -> tuple[int, int]:
    """The thesis's bounds, at the longest model's standardised coefficients and the average precision."""
    width, norm = context.basis.width, max(float(np.linalg.norm(model.coefs)) for model in models)
    precisions = [
        np.linalg.pinv(estimate.cov, hermitian=True).trace() / width
        for estimate in estimates
        if not np.isnan(estimate.cov).any()
    ]
    if not (norm > 0 and sum(precisions) > 0):
        return 1, 1
    level = context.options.alpha if alpha is None else alpha
    return model_count_bounds(width, norm=norm, variance=1 / float(np.mean(precisions)), alpha=level)
