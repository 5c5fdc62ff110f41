"""What a mixture says of rows beyond their mean: densities, membership and intervals."""

import numpy as np
from scipy import special

from mmstats.arrays import Floats, Ints
from mmstats.encoding import Encoded
from mmstats.engine.linalg import add_by
from mmstats.inference.estimate import Band, Estimate
from mmstats.mixture.parameters import normalise
from mmstats.scoring.model import ScoringModel, gating_columns

# Each halving of the bracket gives a quantile one more binary digit.
_BISECTIONS = 40


def log_densities(model: ScoringModel, dispersions: Floats, encoded: Encoded) -> Floats:
    """The log density (models × rows) of each row's response under each model."""
    assert encoded.y is not None
    trials, weights = (1.0 if part is None else part for part in (encoded.trials, encoded.var_weights))
    precision = np.broadcast_to(weights / dispersions[:, None], (len(dispersions), len(encoded.y)))
    with np.errstate(all="ignore"):
        eta = model.coefs @ encoded.x.T + encoded.offset
        return trials * model.family.log_density(eta, encoded.y, precision, encoded.trials)


def posterior_membership(
    model: ScoringModel, dispersions: Floats, encoded: Encoded, members: Ints | None = None
) -> Floats:
    """Membership (models × rows), given any responses. Rows with one code in ``members`` share theirs."""
    shares = model.chances(encoded)
    if encoded.y is not None and len(encoded.y):
        log = log_densities(model, dispersions, encoded)
        informative = encoded.complete & np.isfinite(log.max(axis=0))
        if encoded.groups is not None:
            # The fit has already read a known group's responses.
            informative &= encoded.groups < 0
        log = np.where(informative, log, 0)
        if members is not None:
            rows = 1 if encoded.freq_weights is None else np.nan_to_num(encoded.freq_weights)
            log = add_by(members, (log * rows).T, members.max() + 1)[members].T
        with np.errstate(all="ignore"):
            shares = normalise(log + np.log(shares))[0]
    return np.where(encoded.complete, shares, np.nan)


def mean_band(model: ScoringModel, joint: Estimate, encoded: Encoded) -> Band:
    """The mixture's mean on the scale of the link, less the offset, with its error by the delta method.

    ``joint`` is the estimate of the model's coefficients and gate, side by side and then flattened.
    """
    link, n = model.family.link, len(encoded.x)
    eta, shares = model.predictors(encoded), model.chances(encoded)
    means = link.mean(eta)
    mean = (shares * means).sum(axis=0)
    known = np.zeros(n, dtype=bool) if encoded.groups is None else encoded.groups >= 0
    with np.errstate(all="ignore"):
        parts = (
            (shares * link.slope(eta), encoded.x),
            (shares * (means - mean) * ~known, gating_columns(encoded)),
        )
        gradient = np.concatenate(
            [slopes.T[:, :, None] * columns[:, None] for slopes, columns in parts], axis=2
        )
        # A known group's mean is that of one component, and which one is itself uncertain.
        between = known * (shares * (means - mean) ** 2).sum(axis=0)
        se = np.sqrt(joint.errors(gradient.reshape(n, len(joint.coefs))) ** 2 + between)
        se /= np.abs(link.slope(model.family.predictor(mean)))
    return Band(model.predictor(encoded), np.where(np.isnan(se), np.inf, se), np.full(n, np.inf), np.ones(n))


def normal_mixture_quantile(level: float, shares: Floats, means: Floats, spreads: Floats) -> Floats:
    """Each row's quantile, for arrays of models × rows. It lies between those of the models."""
    known = np.isfinite(spreads).all(axis=0)
    spreads = np.where(known, spreads, 1)
    ends = means + special.ndtri(level) * spreads
    low, high = ends.min(axis=0), ends.max(axis=0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        below = (shares * special.ndtr((middle - means) / spreads)).sum(axis=0) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.where(known, low, np.copysign(np.inf, level - 0.5))
