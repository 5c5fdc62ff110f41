"""Links between the mean μ and the linear predictor η."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from mmstats.arrays import Floats

# exp() of this, squared, is still finite.
ETA_LIMIT = 300.0
_Elementwise = Callable[[Any], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Link:
    """``mean`` gives μ from η, ``slope`` gives dμ/dη from η, and ``predictor`` gives η from μ.

    With ``has_units``, η changes with the response's unit. With ``is_positive``, only a positive η has a
    mean. With ``takes_exposure``, η is a log rate or a log hazard, to which a log exposure can be added.
    """

    name: str
    mean: _Elementwise
    slope: _Elementwise
    predictor: _Elementwise
    has_units: bool = False
    is_positive: bool = False
    takes_exposure: bool = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        # There is one object for each link, also in a worker, so links can be compared by identity.
        return self.name.upper()

    @property
    def is_multiplicative(self) -> bool:
        """Whether each term, and the offset, multiplies the mean."""
        return self is LOG


def _exp(eta: Floats) -> Floats:
    return np.exp(np.minimum(eta, ETA_LIMIT))


def _power(name: str, exponent: float) -> Link:
    """The link η = μ ** exponent."""
    quiet = np.errstate(all="ignore")
    return Link(
        name,
        quiet(lambda eta: np.power(eta, 1 / exponent)),
        quiet(lambda eta: np.power(eta, 1 / exponent - 1) / exponent),
        quiet(lambda mean: np.power(mean, exponent)),
        has_units=True,
        is_positive=True,
    )


LOGIT = Link("logit", special.expit, lambda eta: special.expit(eta) * special.expit(-eta), special.logit)
PROBIT = Link("probit", special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), special.ndtri)
CLOGLOG = Link(
    "cloglog",
    lambda eta: -np.expm1(-_exp(eta)),
    lambda eta: _exp(eta) * np.exp(-_exp(eta)),
    lambda mean: np.log(-np.log1p(-mean)),
    takes_exposure=True,
)
LOGLOG = Link(
    "loglog",
    lambda eta: np.exp(-_exp(-eta)),
    lambda eta: CLOGLOG.slope(-eta),
    lambda mean: -np.log(-np.log(mean)),
)
CAUCHY = Link(
    "cauchy",
    lambda eta: np.arctan2(1, -eta) / np.pi,
    lambda eta: 1 / (np.pi * (1 + eta**2)),
    lambda mean: np.tan(np.pi * (mean - 0.5)),
)
LOG = Link("log", _exp, _exp, np.log, takes_exposure=True)
IDENTITY = Link("identity", np.asarray, np.ones_like, np.asarray, has_units=True)
SQRT, INVERSE, INVERSE_SQUARED = _power("sqrt", 0.5), _power("inverse", -1.0), _power("inverse_squared", -2.0)
