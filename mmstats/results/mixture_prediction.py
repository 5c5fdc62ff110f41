"""Membership and predictions of encoded rows under a mixture. Arrays are components × rows."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from mmstats.arrays import Floats, Ints
from mmstats.encoding import Encoded
from mmstats.engine.blocks import make_blocks
from mmstats.engine.linalg import add_by
from mmstats.families import Family
from mmstats.families.links import ETA_LIMIT
from mmstats.mixture.densities import densities
from mmstats.mixture.expectation import log_chances
from mmstats.mixture.fit import MixtureFit
from mmstats.mixture.parameters import Mixture, normalise
from mmstats.results.context import Context
from mmstats.results.prediction import Band, Prediction, quantile


@dataclass(frozen=True, repr=False)
class MixturePrediction(Prediction):
    """A new value's interval comes from the quantiles of the mixture, whose components have these ``shares``,
    ``means`` and standard deviations ``spreads``."""

    shares: Floats
    means: Floats
    spreads: Floats

    def conf_int(self, alpha: float = 0.05, obs: bool = False, method: str = "endpoint") -> Floats:
        """Lower and upper limits for the mean, or with ``obs=True`` for a new value of a linear mixture."""
        if not (obs and self.weights is not None):
            return super().conf_int(alpha, obs, method)
        reach, limits = quantile(alpha, np.inf) * self.spreads, []
        for level, ends in ((alpha / 2, self.means - reach), (1 - alpha / 2, self.means + reach)):
            # The mixture's quantile lies between its components', and all rows are bisected at once.
            low, high = ends.min(axis=0), ends.max(axis=0)
            for _ in range(40):
                middle = (low + high) / 2
                below = (self.shares * special.ndtr((middle - self.means) / self.spreads)).sum(axis=0) < level
                low, high = np.where(below, middle, low), np.where(below, high, middle)
            limits.append(np.where(np.isnan(self.eta), np.nan, low))
        return np.column_stack(limits)


def chances(fit: MixtureFit, mixture: Mixture, encoded: Encoded) -> Floats:
    """Membership before the response is seen: by the gate or, for a group that the fit saw, by its rows."""
    z = fit.gating.columns(encoded.gating, len(encoded.x))
    shares = np.broadcast_to(np.exp(log_chances(mixture, z)), (mixture.size, len(encoded.x)))
    if fit.of_groups is None or encoded.groups is None:
        return shares
    return np.where(encoded.groups >= 0, fit.of_groups[:, encoded.groups], shares)


def membership(context: Context, fit: MixtureFit, encoded: Encoded, members: Ints | None = None) -> Floats:
    """Membership given whatever responses the rows have. Rows with one code in ``members`` share theirs."""
    shares, mixture = chances(fit, fit.mixture, encoded), fit.mixture
    if encoded.y is not None and len(encoded.y):
        blocks = make_blocks(
            context.basis.columns(encoded.x),
            encoded.y,
            var_weights=encoded.var_weights,
            trials=encoded.trials,
            offset=encoded.offset + context.basis.base,
        )
        with np.errstate(all="ignore"):
            log = np.hstack([densities(context.family, mixture, block).log for block in blocks])
            informative = encoded.complete & np.isfinite(log.max(axis=0))
            if encoded.groups is not None:
                # The fit has already read a known group's responses.
                informative &= encoded.groups < 0
            log = np.where(informative, log, 0)
            if members is not None:
                times = 1 if encoded.freq_weights is None else np.nan_to_num(encoded.freq_weights)
                log = add_by(members, (log * times).T, members.max() + 1)[members].T
            shares = normalise(log + np.log(shares))[0]
    return np.where(encoded.complete, shares, np.nan)


def mean_predictor(context: Context, fit: MixtureFit, encoded: Encoded) -> Floats:
    """The link of the mixture's mean, less the offset."""
    means = context.family.mean(_predictors(context, fit.mixture, encoded))
    return _link(context.family, (chances(fit, fit.mixture, encoded) * means).sum(axis=0)) - _offset(encoded)


def mean_band(context: Context, fit: MixtureFit, encoded: Encoded) -> Band:
    """The unpruned mixture's mean on the scale of the link, with its standard error by the delta method."""
    mixture, family, n = fit.unpruned, context.family, len(encoded.x)
    link, z = family.link, context.basis.columns(encoded.x)
    eta, shares = _predictors(context, mixture, encoded), chances(fit, mixture, encoded)
    means = family.mean(eta)
    mean = (shares * means).sum(axis=0)
    known = np.zeros(n, dtype=bool) if encoded.groups is None else encoded.groups >= 0
    gradient = np.zeros((*mixture.table.shape, n))
    with np.errstate(all="ignore"):
        slopes = shares * link.slope(np.clip(eta, -ETA_LIMIT, ETA_LIMIT))
        gradient[:, : z.shape[1]] = slopes[:, None] * z.T
        pull = shares * (means - mean) * ~known
        gradient[:, mixture.first_gate :] = pull[:, None] * fit.gating.columns(encoded.gating, n)
        flat = gradient.reshape(len(fit.cov), n)
        # A known group's mean is that of one component, and which one is itself uncertain.
        variance = (flat * (fit.cov @ flat)).sum(axis=0) + known * (shares * (means - mean) ** 2).sum(axis=0)
        se = np.sqrt(np.maximum(variance, 0)) / np.abs(link.slope(link.predictor(mean)))
    centre = _link(family, mean) - _offset(encoded) - context.basis.base
    return Band(centre, np.where(np.isnan(se), np.inf, se), np.full(n, np.inf), mixture.dispersion @ shares)


def with_components(plain: Prediction, context: Context, fit: MixtureFit, encoded: Encoded) -> Prediction:
    """The prediction, with what it takes to give intervals for new values."""
    z, estimates = context.basis.columns(encoded.x), [component.estimate for component in fit.components]
    relative = 1 if plain.weights is None else plain.relative_variance()
    spreads = np.sqrt(
        [np.vecdot(z @ estimate.cov, z) + estimate.dispersion * relative for estimate in estimates]
    )
    means = _predictors(context, fit.unpruned, encoded)
    return MixturePrediction(
        plain.family,
        plain.index,
        plain.eta,
        plain.band,
        plain.weights,
        chances(fit, fit.unpruned, encoded),
        means,
        spreads,
    )


def _offset(encoded: Encoded) -> Floats:
    """A row without exposure has an offset of −∞, which must not be subtracted from itself."""
    return np.where(np.isfinite(encoded.offset), encoded.offset, 0)


def _predictors(context: Context, mixture: Mixture, encoded: Encoded) -> Floats:
    return context.basis.user_coefs(mixture.coefs) @ encoded.x.T + _offset(encoded)


def _link(family: Family, mean: Floats) -> Floats:
    # statsmodels' log link clips small means, which may only be in small units.
    with np.errstate(divide="ignore"):
        return family.link.predictor(mean)
