"""Partial pooling: group g has coefficients μ + δ_g, with δ_g ~ N(0, T) and one variance a term in T.

Integrating δ_g out turns the group's sums (H, h) into (RH, Rh), R = (I + HT)⁻¹. Their totals are an ordinary
evidence problem for μ, and δ_g = T(Rh − RHμ). Every step costs O(Kp³), whatever the number of rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.linalg import add_by, with_ridge
from mmstats.engine.problem import Problem
from mmstats.engine.sums import Sums
from mmstats.selection.ard import ArdFit, first_noise, fit_ard
from mmstats.selection.evidence import ColumnSlopes, Evidence, Marginal, Posterior, Variances
from mmstats.selection.variances import Prior

# Pooling solves with the variances over the dispersion, so a perfect fit must leave it more digits.
_LEAST_SHARE = 1e-10


@dataclass(frozen=True)
class PooledPosterior(Posterior):
    """For each group: ``spread`` is T's diagonal, ``damping`` R, ``damped`` RH and ``residual`` Rh − RHμ."""

    spread: Floats
    damping: Floats
    damped: Floats
    residual: Floats

    @property
    def outlying(self) -> Bools:
        """The groups whose prior was widened."""
        return (self.spread > self.spread.min(axis=0)).any(axis=1)


@dataclass(frozen=True, eq=False)
class PooledEvidence(Evidence[PooledPosterior]):
    """The evidence in the variances of μ (shared) and of δ (between). ``extra`` (groups × columns) widens
    T."""

    extra: Floats

    def generous_variances(self, dispersion: float) -> Variances:
        return replace(
            super().generous_variances(dispersion), between=self.term_means(self._sampling_variance)
        )

    def at(self, variances: Variances) -> PooledPosterior:
        shared = np.repeat(variances.shared, self.sizes)
        information, spread = self.sums.information, np.repeat(variances.between, self.sizes) + self.extra
        damping, log_det = _damping(information, spread)
        damped, target = damping @ information, np.matvec(damping, self.target)
        common = Marginal.solve(damped.sum(axis=0), target.sum(axis=0), shared)
        residual = target - damped @ common.mean
        coefs = common.mean + spread * residual
        penalty, log_det = common.penalty + (residual**2 * spread).sum(), log_det + common.log_det
        value, dispersion = self._value(coefs, common, penalty, log_det)
        return PooledPosterior(
            variances, value, coefs, common, dispersion, penalty, log_det, spread, damping, damped, residual
        )

    def degrees_of_freedom(self, point: PooledPosterior) -> Floats:
        explained = np.vecdot(point.damped @ point.common.full_cov(), point.damped)
        own = (point.spread * (np.einsum("gjj->gj", point.damped) - explained)).sum(axis=0)
        return super().degrees_of_freedom(point) + self.by_term(own)

    def unit_covs(self, point: PooledPosterior) -> Floats:
        return (
            point.spread[:, :, None] * point.damping
            + point.damping.mT @ point.common.full_cov() @ point.damping
        )

    def _column_slopes(self, point: PooledPosterior) -> ColumnSlopes:
        """Between groups g and k, P is [g = k]·D_g − D_g Σ D_k, with D = RH. For μ, sum over both."""
        common, damped, residual = point.common, point.damped, point.residual
        shared = super()._column_slopes(point)
        half = damped[:, :, common.active] @ common.root
        own = half @ half.mT
        cross = damped - half.sum(axis=0) @ half.mT
        pulls = np.einsum("gj,gjk->jk", residual, half)
        products = (damped * (damped - 2 * own)).sum(axis=0) + _cross_products(half)
        weighted = np.einsum("gj,gjk,gk->jk", residual, damped, residual) - pulls @ pulls.T
        mixed = (cross**2).sum(axis=0)
        mixed_weighted = common.residual()[:, None] * np.einsum("gjk,gk->jk", cross, residual)
        return ColumnSlopes(
            np.append(shared.squares, (residual**2).sum(axis=0)),
            np.append(shared.traces, np.einsum("gjj->j", damped - own)),
            _quarters(shared.products, mixed, products),
            _quarters(shared.weighted, mixed_weighted, weighted),
        )


Pooling = ArdFit[PooledPosterior]


def pool(problem: Problem, sums: Sums, prior: Prior, extra: Floats | None = None) -> Pooling:
    """Pool the groups, starting from their sums."""
    groups = problem.rows.apart
    noise = first_noise(problem, groups, sums, prior, _LEAST_SHARE)
    extra = np.zeros_like(sums.at) if extra is None else extra
    return fit_ard(problem, groups, PooledEvidence(sums, problem.basis.terms, noise, extra), prior)


def project(pooling: Pooling, assignment: Ints) -> tuple[Floats, Floats]:
    """Each merged model's coefficients, and their derivative in its true coefficients (the hat matrix).

    Shared terms keep their value. The others minimise Σ (w − w_g)ᵀH_g(w − w_g) over the model's groups:
    refitting on the merged rows would learn the very noise that chose the partition.
    """
    point, size = pooling.posterior, int(assignment.max()) + 1
    varies = point.spread.any(axis=0)
    information = pooling.evidence.sums.information
    metric = with_ridge(information)[:, varies][:, :, varies]
    shares = np.zeros_like(information)
    shares[np.ix_(np.arange(len(shares)), varies, varies)] = np.linalg.solve(
        add_by(assignment, metric, size)[assignment], metric
    )
    coefs = point.common.mean + add_by(assignment, np.matvec(shares, point.spread * point.residual), size)
    own = add_by(assignment, shares * point.spread[:, None] @ point.damped, size)
    shared = point.common.full_cov() @ add_by(assignment, point.damped, size)
    return coefs, own + shared - own @ shared


def _damping(information: Floats, spread: Floats) -> tuple[Floats, float]:
    """(I + HT)⁻¹ for each group, and the sum of ln|I + HT|. Only the columns that vary need solving."""
    varies = np.flatnonzero(spread.any(axis=0))
    damping = np.tile(np.eye(spread.shape[1]), (len(information), 1, 1))
    if not len(varies):
        return damping, 0.0
    pull = information[:, :, varies] * spread[:, None, varies]
    inner = pull[:, varies] + np.eye(len(varies))
    inverse = np.linalg.inv(inner)
    columns = -pull @ inverse
    columns[:, varies] = inverse
    damping[:, :, varies] = columns
    return damping, float(np.linalg.slogdet(inner)[1].sum())


def _cross_products(half: Floats) -> Floats:
    """Σ over all pairs of groups of (C_g C_kᵀ)², entry by entry, summed in the cheaper order."""
    n_groups, width, depth = half.shape
    if n_groups > depth and width * depth**2 < 2**24:
        columns = half.transpose(1, 0, 2)
        grams = (columns.mT @ columns).reshape(width, -1)
        return grams @ grams.T
    return sum((((one @ half.mT) ** 2).sum(axis=0) for one in half), start=np.zeros((width, width)))


def _quarters(first: Floats, mixed: Floats, second: Floats) -> Floats:
    return np.vstack([np.hstack([first, mixed]), np.hstack([mixed.T, second])])
