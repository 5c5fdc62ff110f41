"""Quasi-likelihoods: the Poisson and binomial variances times a free dispersion, for amounts and shares."""

from typing import ClassVar

import numpy as np

from mmstats.arrays import Floats
from mmstats.families.base import Family
from mmstats.families.binomial import Binomial
from mmstats.families.links import LOG
from mmstats.families.power import Poisson


class QuasiPoisson(Poisson):
    name = "quasipoisson"
    ratio_names: ClassVar = {LOG: "Mean ratio"}
    has_dispersion = True
    counts_events = is_mixable = False

    def log_density(self, eta: Floats, y: Floats, precision: Floats, trials: Floats | None = None) -> Floats:
        return _saddlepoint(self, eta, y, precision)


class QuasiBinomial(Binomial):
    name = "quasibinomial"
    has_dispersion = True
    counts_events = is_mixable = False

    def log_density(self, eta: Floats, y: Floats, precision: Floats, trials: Floats | None = None) -> Floats:
        size = 1.0 if trials is None else trials
        return _saddlepoint(self, eta, y, precision * size) / size


def _saddlepoint(family: Family, eta: Floats, y: Floats, precision: Floats) -> Floats:
    """The extended quasi-likelihood. At an end of the range it is a chance, and has no constant."""
    variance = 2 * np.pi * family.variance(y) / precision
    return -(precision * family.deviance(eta, y) + np.log(np.where(variance > 0, variance, 1))) / 2
