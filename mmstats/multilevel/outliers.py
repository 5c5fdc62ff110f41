"""Groups that lie too far out for a normal prior, which would pull them most of the way back."""

from itertools import compress

import numpy as np
from scipy import special

from mmstats.arrays import Floats
from mmstats.engine.problem import Problem
from mmstats.multilevel.pooling import Pooling

# With less information than about this many events, a count's deviation is far from normal.
_LEAST_INFORMATION = 5
# The chance that any group of a normal population is taken for an outlier.
_LEVEL = 0.05


def outlying_variances(problem: Problem, pooling: Pooling) -> Floats:
    """A further prior variance for each group and column: zero, unless the group is an outlier there.

    This is Grubbs's test. Each group's deviation is measured against the scatter of the others, and an
    outlier gets a variance as large as its squared deviation.
    """
    point, evidence = pooling.posterior, pooling.evidence
    sums, (n_groups, width) = evidence.sums, point.residual.shape
    extra = np.zeros((n_groups, width))
    if n_groups < 4:
        return extra
    projectors = evidence.projectors(point)
    # A noisy group is not an outlying one.
    noise = np.maximum(sums.pearson / problem.totals.count / point.dispersion, 1)
    terms = list(compress(evidence.terms, evidence.may_vary))
    for term in terms:
        span, size = slice(term.start, term.stop), term.width
        own = np.searchsorted(evidence.own, term.start) + np.arange(size)
        projector = projectors[:, own[:, None], own]
        precision = np.einsum("gjj->g", projector) / size
        seen = precision > 1e-9 * precision.max()
        if seen.sum() < 4 or not precision.max() > 0:
            continue
        precision = np.where(seen, precision, np.inf)
        squares = (point.residual[:, span] ** 2).sum(axis=1) / size / precision / point.dispersion
        sampling = np.maximum(1 - point.spread[:, term.start] * np.where(seen, precision, 0), 1e-12)
        others = np.maximum((squares.sum() - squares) / (seen.sum() - 2), sampling)
        # Unequal variances within a term lengthen the tail, so count its columns by their spread.
        shape = size**2 * precision**2 / ((projector**2).sum(axis=(1, 2)) + 1e-300)
        df = np.clip(shape, 1, size)
        tail = special.fdtrc(df, df * (seen.sum() - 2), squares / (others + sampling * (noise - 1)))
        outlying = seen & (tail < _LEVEL / seen.sum() / len(terms))
        if not problem.family.has_dispersion:
            outlying &= np.einsum("gjj->g", sums.information[:, span, span]) >= _LEAST_INFORMATION * size
        extra[outlying, span] = (squares / precision)[outlying, None]
    return extra
