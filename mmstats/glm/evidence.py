"""The evidence of one model, as a function of its prior variances, on the sums alone.

With information H, target h and prior precisions A, the posterior is N(m, φΣ), Σ = (H + A)⁻¹, m = Σh. Prior
variances are kept relative to the dispersion φ, so that φ can be maximised out. Up to a constant,

    ln evidence = −Q/(2φ) − ½ ln|I + HA⁻¹|     or, with φ maximised out,     −(n/2) ln Q − ½ ln|I + HA⁻¹|,

where Q is the penalised sum of squares at m, and n is the rows less the unpenalised columns. With
P = H − HΣH and r = h − Hm, the derivative in a column's variance is (r²/φ − P)/2, also at a variance of zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mmstats.glm.arrays import Floats
from mmstats.glm.ascent import Slopes
from mmstats.glm.linalg import inverse_root
from mmstats.glm.sums import Sums
from mmstats.glm.terms import Term


@dataclass(frozen=True)
class Noise:
    """The dispersion. With ``count`` rows it is estimated; with none it is held at ``dispersion``.
    ``least`` is added to the sum of squares, to keep a perfect fit finite."""

    dispersion: float = 1.0
    count: float | None = None
    least: float = 0.0


class Marginal(NamedTuple):
    """A Gaussian likelihood (H, h) under independent priors. ``cov`` = root·rootᵀ is for ``active``."""

    information: Floats
    target: Floats
    active: np.ndarray
    precision: Floats
    mean: Floats
    root: Floats
    cov: Floats
    log_det: float

    @classmethod
    def solve(cls, information: Floats, target: Floats, variances: Floats) -> "Marginal":
        """``variances`` has one entry a column: 0 prunes it, and infinity leaves it unpenalised."""
        active = np.flatnonzero(variances)
        precision = 1 / variances[active]
        matrix = information[active][:, active]
        matrix.flat[:: len(active) + 1] += precision
        root, log_det = _inverse_factor(matrix)
        cov = root @ root.T
        mean = np.zeros(len(target))
        mean[active] = cov @ target[active]
        log_det -= np.log(precision[precision > 0]).sum()
        return cls(information, target, active, precision, mean, root, cov, log_det)

    @property
    def penalty(self) -> float:
        return self.mean[self.active] ** 2 @ self.precision

    def full_cov(self) -> Floats:
        """Σ, with zeros for pruned columns."""
        cov = np.zeros_like(self.information)
        cov[np.ix_(self.active, self.active)] = self.cov
        return cov

    def residual(self) -> Floats:
        """r. For an active column it equals Am, which loses no digits when the data outweigh the prior."""
        residual = self.target - self.information @ self.mean
        residual[self.active] = self.precision * self.mean[self.active]
        return residual

    def projector(self) -> Floats:
        """P, with the same care: its active columns are HΣA."""
        gain = self.information[:, self.active] @ self.cov
        projector = self.information - gain @ self.information[self.active]
        projector[:, self.active] = gain * self.precision
        projector[self.active] = projector[:, self.active].T
        return projector


@dataclass(frozen=True)
class Posterior:
    """``variances`` has one entry a term (and, under pooling, one more a term for its spread over groups).
    ``coefs`` has a row a unit. ``common`` is the posterior of the coefficients that all units share."""

    variances: Floats
    value: float
    coefs: Floats
    common: Marginal
    dispersion: float
    penalty: float
    log_det: float


class ColumnSlopes(NamedTuple):
    """For each column that has a variance: Σr² and ΣP over the units; for each pair: ΣP² and ΣrPr."""

    squares: Floats
    traces: Floats
    products: Floats
    weighted: Floats


class Evidence:
    """The objective for `ascend`, for sums with one unit."""

    def __init__(self, sums: Sums, terms: tuple[Term, ...], noise: Noise) -> None:
        self.sums, self.terms, self.noise = sums, terms, noise
        self.target = sums.target
        self.sizes = np.array([term.width for term in terms])

    def refreshed(self, sums: Sums, noise: Noise) -> "Evidence":
        """The same model, on newer sums."""
        return Evidence(sums, self.terms, noise)

    def at(self, variances: Floats) -> Posterior:
        """The posterior, and the evidence, under these variances."""
        common = Marginal.solve(self.sums.information[0], self.target[0], np.repeat(variances, self.sizes))
        coefs = common.mean[None]
        value, dispersion = self._value(coefs, common, common.penalty, common.log_det)
        return Posterior(variances, value, coefs, common, dispersion, common.penalty, common.log_det)

    def slopes(self, point: Posterior) -> Slopes:
        """Derivatives in the terms' variances."""
        columns = self._column_slopes(point)
        starts = np.cumsum(self.sizes) - self.sizes

        def by_variance(values: Floats) -> Floats:
            for axis in range(values.ndim if len(starts) < len(values) else 0):
                values = np.add.reduceat(values, starts, axis=axis)
            return values

        squares, traces = by_variance(columns.squares) / point.dispersion, by_variance(columns.traces)
        expected = by_variance(columns.products) / 2
        observed = by_variance(columns.weighted) / point.dispersion - expected
        if self.noise.count is not None:
            observed -= np.outer(squares, squares) / (2 * self._spare_rows(point.common))
        return Slopes((squares - traces) / 2, expected, observed)

    def log_bayes_factors(self, point: Posterior) -> Floats:
        """The log evidence lost by dropping each term, the others' variances held; NaN if it has no prior."""
        common = point.common
        cov, lost = common.full_cov(), np.zeros(len(self.terms))
        for t in np.flatnonzero(point.variances[: len(self.terms)]):
            span = slice(self.terms[t].start, self.terms[t].stop)
            root, log_det = _inverse_factor(cov[span, span])
            signal = ((common.mean[span] @ root) ** 2).sum() / point.dispersion
            if self.noise.count is not None:
                spare = self._spare_rows(common)
                signal = spare * np.log1p(signal / spare)
            occam = log_det - self.sizes[t] * np.log(point.variances[t])
            lost[t] = (signal + occam) / 2 if np.isfinite(occam) else np.nan
        return lost

    def degrees_of_freedom(self, point: Posterior) -> Floats:
        """The effective number of coefficients that each variance lets the data determine."""
        return self.by_term(np.vecdot(point.common.full_cov(), point.common.information))

    def by_term(self, values: Floats) -> Floats:
        """Add up one number a column into one a term."""
        return np.add.reduceat(values, [term.start for term in self.terms])

    def unit_covs(self, point: Posterior) -> Floats:
        """The posterior covariance of each unit's coefficients, at unit dispersion."""
        return point.common.full_cov()[None]

    def _column_slopes(self, point: Posterior) -> ColumnSlopes:
        residual, projector = point.common.residual(), point.common.projector()
        return ColumnSlopes(
            residual**2, np.diag(projector), projector**2, projector * np.outer(residual, residual)
        )

    def _value(self, coefs: Floats, common: Marginal, penalty: float, log_det: float) -> tuple[float, float]:
        """The log evidence, less a constant, and the dispersion."""
        rise = 2 * self.sums.rise(coefs).sum()
        if self.noise.count is None:
            return -((rise + penalty) / self.noise.dispersion + log_det) / 2, self.noise.dispersion
        # Away from Gaussian data, χ² is only roughly quadratic, and its expansion may fall below zero.
        squares = max(self.sums.pearson.sum() + rise, 0) + penalty + self.noise.least
        spare = self._spare_rows(common)
        return -(spare * np.log(squares) + log_det) / 2, squares / spare

    def _spare_rows(self, common: Marginal) -> float:
        return max((self.noise.count or 0) - int(np.count_nonzero(common.precision == 0)), 1)


def _inverse_factor(matrix: Floats) -> tuple[Floats, float]:
    """A root of the inverse, and the log determinant; over the range alone, where the matrix is singular."""
    if not len(matrix):
        return matrix, 0.0
    lower, failed = lapack.dpotrf(matrix, lower=True)
    pivots = np.diag(lower) ** 2
    if failed or (pivots < 1e-14 * np.diag(matrix)).any():
        root = inverse_root(matrix)
        lengths = (root.inverse**2).sum(axis=0)
        return root.inverse, -np.log(lengths[lengths > 0]).sum()
    return lapack.dtrtri(lower, lower=True)[0].T, np.log(pivots).sum()
