"""What one row adds to the likelihood and its derivatives, written in the linear predictor η.

Working in η keeps the usual links exact where the mean has rounded to 0 or 1.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from mmstats.glm.arrays import Floats
from mmstats.glm.families import ETA_LIMIT, Family


class RowTerms(NamedTuple):
    """Per row and trial, at unit dispersion: the log-likelihood's negative (less a constant), its derivative
    in η, and the expected information. ``loss`` is infinite or NaN where the mean is out of range."""

    loss: Floats
    score: Floats
    weight: Floats


def row_terms(family: Family, eta: Floats, y: Floats) -> RowTerms:
    """The terms of each row."""
    with np.errstate(all="ignore"):
        if family.link == "logit":
            return _logit(eta, y)
        if family.link in ("probit", "cloglog"):
            return _binomial(family.link, eta, y)
        if family.link == "log" and family.name != "binomial":
            return _log_link(family, np.clip(eta, -ETA_LIMIT, ETA_LIMIT), y)
        if (family.name, family.link) == ("gaussian", "identity"):
            residual = y - eta
            return RowTerms(residual**2 / 2, residual, np.ones_like(eta))
        return _any_link(family, eta, y)


def observed_weight(family: Family, eta: Floats, y: Floats) -> Floats:
    """The observed information of each row, by a central difference of the exact score."""
    if is_canonical(family):
        return row_terms(family, eta, y).weight
    # Links such as the inverse put η on the response's scale, so their step must be relative.
    step = 1e-5 * (np.abs(eta) if family.link in ("identity", "sqrt", "inverse", "inverse_squared") else 1)
    return (row_terms(family, eta - step, y).score - row_terms(family, eta + step, y).score) / (2 * step)


def is_canonical(family: Family) -> bool:
    """Whether the observed and the expected information are the same."""
    return (family.name, family.link) in (("binomial", "logit"), ("gaussian", "identity"), ("poisson", "log"))


def _logit(eta: Floats, y: Floats) -> RowTerms:
    size = np.abs(eta)
    odds = np.exp(-size)
    rarer = odds / (1 + odds)
    side = eta > 0
    miss = y - side
    return RowTerms(np.log1p(odds) - miss * eta, miss + np.copysign(rarer, side - 0.5), rarer * (1 - rarer))


def _binomial(link: str, eta: Floats, y: Floats) -> RowTerms:
    if link == "probit":
        log_mean, log_rest = special.log_ndtr(eta), special.log_ndtr(-eta)
        log_slope = -(eta**2 + np.log(2 * np.pi)) / 2
        up, down = np.exp(log_slope - log_mean), np.exp(log_slope - log_rest)
    else:
        down = np.exp(np.clip(eta, -ETA_LIMIT, ETA_LIMIT))
        log_mean, log_rest = np.log(-np.expm1(-down)) + np.minimum(eta + ETA_LIMIT, 0), -down
        up = down / np.expm1(down)
    return RowTerms(-y * log_mean - (1 - y) * log_rest, y * up - (1 - y) * down, up * down)


def _log_link(family: Family, eta: Floats, y: Floats) -> RowTerms:
    mean = np.exp(eta)
    if family.name == "poisson":
        return RowTerms(mean - y * eta, y - mean, mean)
    slope = 1 / (1 + (family.shape or 1.0) * mean) if family.name == "negative_binomial" else None
    if slope is None:
        slope = np.exp((1 - family.power) * eta)
    return RowTerms(_loss(family, mean, eta, y), (y - mean) * slope, mean * slope)


def _any_link(family: Family, eta: Floats, y: Floats) -> RowTerms:
    mean = family.mean(eta)
    if family.name == "binomial" and family.link in ("loglog", "cauchy"):
        mean = np.clip(mean, 1e-15, 1 - 1e-15)
    if family.link == "sqrt":
        mean = np.where(eta < 0, np.nan, mean)
    slope = family.statsmodels_link().inverse_deriv(eta)
    ratio = slope / family.variance(mean)
    return RowTerms(_loss(family, mean, np.log(mean), y), (y - mean) * ratio, slope * ratio)


def _loss(family: Family, mean: Floats, log_mean: Floats, y: Floats) -> Floats:
    if family.name == "gaussian":
        return (y - mean) ** 2 / 2
    if family.name == "binomial":
        return -y * log_mean - (1 - y) * np.log1p(-mean)
    if family.name == "negative_binomial":
        alpha = family.shape or 1.0
        return (y + 1 / alpha) * np.log1p(alpha * mean) - y * log_mean

    def integral(power: float) -> Floats:
        return np.exp(power * log_mean) / power if power else log_mean

    return integral(2 - family.power) - y * integral(1 - family.power)
