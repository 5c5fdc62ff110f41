"""Events among trials. The response is their share."""

from typing import ClassVar

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats
from mmstats.families.base import Family, RowTerms
from mmstats.families.links import CAUCHY, CLOGLOG, ETA_LIMIT, IDENTITY, LOG, LOGIT, LOGLOG, PROBIT

# A probability is kept this far from 0 and 1, where its logarithm would be infinite.
_EDGE = 1e-15


class Binomial(Family):
    name = "binomial"
    links = (LOGIT, PROBIT, CLOGLOG, LOGLOG, CAUCHY, LOG, IDENTITY)
    canonical_link = LOGIT
    ratio_names: ClassVar = {LOGIT: "Odds ratio", CLOGLOG: "Hazard ratio", LOG: "Risk ratio"}
    has_dispersion = False
    has_trials = counts_events = has_zeros = is_mixable = True

    @property
    def is_restricted(self) -> bool:
        return self.link in (LOG, IDENTITY)

    def predictor(self, mean: Floats) -> Floats:
        eps = np.finfo(float).eps
        return super().predictor(mean if self.is_restricted else np.clip(mean, eps, 1 - eps))

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def deviance(self, eta: Floats, y: Floats) -> Floats:
        return _deviance(self.row_terms(eta, y).loss, y)

    def log_density(self, eta: Floats, y: Floats, precision: Floats, trials: Floats | None = None) -> Floats:
        return _log_density(self.row_terms(eta, y).loss, y, precision, trials)

    def measures(
        self, eta: Floats, y: Floats, precision: Floats, trials: Floats | None
    ) -> tuple[Floats, ...]:
        if self.has_dispersion:
            return super().measures(eta, y, precision, trials)
        terms = self.row_terms(eta, y)
        return _log_density(terms.loss, y, precision, trials), _deviance(terms.loss, y), terms.pearson

    def draw(self, mean: Floats, precision: Floats, rng: np.random.Generator) -> Floats:
        return rng.binomial(precision.round().astype(np.intp), np.clip(mean, 0, 1)) / precision

    def out_of_range(self, y: Floats) -> tuple[Bools, str]:
        return (y < 0) | (y > 1), "outside 0 to 1"

    def within_range(self, eta: Floats) -> Floats:
        if not self.is_restricted:
            return eta
        return np.minimum(eta, -_EDGE) if self.link is LOG else np.clip(eta, _EDGE, 1 - _EDGE)

    def starting_mean(self, mean: float, count: float) -> float:
        return float(np.clip(mean, 0.5 / (count + 1), 1 - 0.5 / (count + 1)))

    def _loss(self, mean: Floats, log_mean: Floats, y: Floats) -> Floats:
        return -y * log_mean - (1 - y) * np.log1p(-mean)

    def _row_terms(self, eta: Floats, y: Floats) -> RowTerms:
        if self.link in _EXACT_TERMS:
            return _EXACT_TERMS[self.link](eta, y)
        mean = self.mean(eta)
        return self._terms_at(mean if self.is_restricted else np.clip(mean, _EDGE, 1 - _EDGE), eta, y)


def _deviance(loss: Floats, y: Floats) -> Floats:
    saturated = special.entr(y) + special.entr(1 - y) if ((y > 0) & (y < 1)).any() else 0
    return 2 * (loss - saturated)


def _log_density(loss: Floats, y: Floats, precision: Floats, trials: Floats | None) -> Floats:
    if trials is not None:
        loss = loss + (special.betaln(trials * y + 1, trials * (1 - y) + 1) + np.log1p(trials)) / trials
    return -precision * loss


def logistic_bound(eta: Floats, variance: Floats, y: Floats) -> tuple[RowTerms, Floats]:
    """Jaakkola and Jordan's quadratic bound on the logistic loss, averaged over N(eta, variance).

    It touches the loss at ±ξ, where ξ² = E η². The terms let ξ follow η. The second array is the curvature of
    the quadratic itself, with ξ held.
    """
    xi = np.sqrt(eta**2 + np.maximum(variance, 1e-20))
    slope = np.tanh(xi / 2) / 2
    curvature, along = slope / xi, (eta / xi) ** 2
    loss = np.log1p(np.exp(-xi)) + xi / 2 - (y - 0.5) * eta
    weight = along * (0.25 - slope**2) + (1 - along) * curvature
    return RowTerms(loss, y - 0.5 - curvature * eta, weight), curvature


def _logit(eta: Floats, y: Floats) -> RowTerms:
    odds = np.exp(-np.abs(eta))
    rarer = odds / (1 + odds)
    side = eta > 0
    miss = y - side
    return RowTerms(np.log1p(odds) - miss * eta, miss + np.copysign(rarer, side - 0.5), rarer * (1 - rarer))


def _probit(eta: Floats, y: Floats) -> RowTerms:
    log_mean, log_rest = special.log_ndtr(eta), special.log_ndtr(-eta)
    log_slope = -(eta**2 + np.log(2 * np.pi)) / 2
    return _of_outcomes(y, log_mean, log_rest, np.exp(log_slope - log_mean), np.exp(log_slope - log_rest))


def _cloglog(eta: Floats, y: Floats) -> RowTerms:
    hazard = np.exp(np.clip(eta, -ETA_LIMIT, ETA_LIMIT))
    log_mean = np.log(-np.expm1(-hazard)) + np.minimum(eta + ETA_LIMIT, 0)
    return _of_outcomes(y, log_mean, -hazard, hazard / np.expm1(hazard), hazard)


def _of_outcomes(y: Floats, log_mean: Floats, log_rest: Floats, up: Floats, down: Floats) -> RowTerms:
    """From the log chance of each outcome, and the sizes of their derivatives in η."""
    return RowTerms(-y * log_mean - (1 - y) * log_rest, y * up - (1 - y) * down, up * down)


_EXACT_TERMS = {LOGIT: _logit, PROBIT: _probit, CLOGLOG: _cloglog}
