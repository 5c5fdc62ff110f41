"""Counts with the variance μ + αμ²."""

from typing import ClassVar

import numpy as np
from scipy import special

from mmstats.arrays import Floats
from mmstats.errors import OptionError
from mmstats.families.base import Family, RowTerms, of_counts
from mmstats.families.links import ETA_LIMIT, IDENTITY, LOG, SQRT


class NegativeBinomial(Family):
    name, shape_name = "negative_binomial", "alpha"
    links = (LOG, IDENTITY, SQRT)
    ratio_names: ClassVar = {LOG: "Rate ratio"}
    has_dispersion = False
    counts_events = has_zeros = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape is not None and not self.shape > 0:
            raise OptionError(f"The negative binomial's alpha must be positive, not {self.shape}.")

    @property
    def alpha(self) -> float:
        """The shape, or the value from which its estimate starts."""
        return self.shape or 1.0

    def variance(self, mean: Floats) -> Floats:
        return mean + self.alpha * mean**2

    def deviance(self, eta: Floats, y: Floats) -> Floats:
        mean, size = self.mean(eta), 1 / self.alpha
        return 2 * (special.xlogy(y, y / mean) - (y + size) * np.log1p((y - mean) / (mean + size)))

    def log_density(self, eta: Floats, y: Floats, precision: Floats, trials: Floats | None = None) -> Floats:
        mean, size = self.mean(eta), 1 / self.alpha
        ways = of_counts(
            lambda count: special.gammaln(count + size) - special.gammaln(count + 1), y
        ) - special.gammaln(size)
        return precision * (ways - self._loss(mean, np.log(self.alpha * mean), y))

    def shape_slopes(self, eta: Floats, y: Floats) -> tuple[Floats, Floats]:
        mean, size = self.mean(eta), 1 / self.alpha
        total = mean + size
        miss = (mean - y) / total
        first = (
            of_counts(lambda count: special.digamma(count + size) - special.digamma(size), y)
            - np.log1p(mean / size)
            + miss
        )
        second = (
            of_counts(lambda count: special.zeta(2, count + size) - special.zeta(2, size), y)
            + (mean / size - miss) / total
        )
        return -(size**2) * first, size**3 * (2 * first + size * second)

    def _loss(self, mean: Floats, log_mean: Floats, y: Floats) -> Floats:
        return (y + 1 / self.alpha) * np.log1p(self.alpha * mean) - y * log_mean

    def _row_terms(self, eta: Floats, y: Floats) -> RowTerms:
        if self.link is not LOG:
            return super()._row_terms(eta, y)
        eta = np.clip(eta, -ETA_LIMIT, ETA_LIMIT)
        mean = np.exp(eta)
        ratio = 1 / (1 + self.alpha * mean)
        return RowTerms(self._loss(mean, eta, y), (y - mean) * ratio, mean * ratio)
