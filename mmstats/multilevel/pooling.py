"""Partial pooling: group g has coefficients μ + δ_g, with δ_g ~ N(0, T) and one variance a term in T.

Integrating δ_g out turns the group's sums (H, h) into (RH, Rh), R = (I + HT)⁻¹. Their totals are an ordinary
evidence problem for μ, and δ_g = T(Rh − RHμ). No step's cost depends on the number of rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.basis import Basis
from mmstats.engine.linalg import centring, inverse_root, picked, times
from mmstats.engine.problem import Problem
from mmstats.engine.sums import Sums
from mmstats.selection.ard import ArdFit, first_noise, fit_ard
from mmstats.selection.evidence import ColumnSlopes, Evidence, Marginal, Posterior, Variances
from mmstats.selection.variances import Prior

# Pooling solves with the variances over the dispersion, so a perfect fit must leave it more digits.
_LEAST_SHARE = 1e-10
# With less than this share of its information within the groups, a direction is a feature of the groups.
_LEAST_WITHIN = 1e-9
# The numbers in one product of `_cross_products`.
_RUN_CELLS = 2**19


@dataclass(frozen=True)
class PooledPosterior(Posterior):
    """For each group: ``spread`` is T's diagonal, ``damped`` RH and ``residual`` Rh − RHμ."""

    spread: Floats
    damped: Floats
    residual: Floats

    @property
    def deviations(self) -> Floats:
        """Each group's δ."""
        return self.spread * self.residual


@dataclass(frozen=True, eq=False)
class PooledEvidence(Evidence[PooledPosterior]):
    """The evidence in the variances of μ (shared) and of δ (between). ``extra`` (groups × columns) widens
    T, which is 0 outside the columns ``own``, and for the terms that are ``fixed``."""

    extra: Floats
    own: Ints
    fixed: Bools

    @property
    def may_vary(self) -> Bools:
        return np.isin([term.start for term in self.terms], self.own) & ~self.fixed

    def spreading(self, point: PooledPosterior, columns: Ints) -> PooledPosterior:
        """The posterior in which some of these columns vary. The evidence may see no spread where a test
        does, and then all of them get an equal say."""
        if point.spread[:, columns].any() or not len(columns):
            return point
        chosen = np.isin([term.start for term in self.terms], columns)
        between = point.variances.between + chosen * self.generous_variances(point.dispersion).between
        return self.at(replace(point.variances, between=between))

    def generous_variances(self, dispersion: float) -> Variances:
        return replace(
            super().generous_variances(dispersion),
            between=self.term_means(self._sampling_variance) * self.may_vary,
        )

    def at(self, variances: Variances) -> PooledPosterior:
        shared = np.repeat(variances.shared, self.sizes)
        information, spread = self.sums.information, np.repeat(variances.between, self.sizes) + self.extra
        damped, target, log_det = _damp(information, self.target, spread)
        common = Marginal.solve(damped.sum(axis=0), target.sum(axis=0), shared)
        residual = target - times(damped, common.mean[:, None])[:, :, 0]
        coefs = common.mean + spread * residual
        penalty, log_det = common.penalty + (residual**2 * spread).sum(), log_det + common.log_det
        value, dispersion = self._value(coefs, common, penalty, log_det)
        return PooledPosterior(
            variances, value, coefs, common, dispersion, penalty, log_det, spread, damped, residual
        )

    def degrees_of_freedom(self, point: PooledPosterior) -> Floats:
        own = np.zeros(point.spread.shape[1])
        own[self.own] = (point.spread[:, self.own] * np.einsum("gjj->gj", self.projectors(point))).sum(axis=0)
        return super().degrees_of_freedom(point) + self.by_term(own)

    def projectors(self, point: PooledPosterior) -> Floats:
        """Each group's D − DΣD in the own columns: the precision of its deviation from the others."""
        damped = picked(point.damped, self.own, 1)
        return picked(damped, self.own, 2) - times(damped, point.common.full_cov()) @ damped.mT

    def unit_covs(self, point: PooledPosterior) -> Floats:
        damping = np.eye(point.spread.shape[1]) - point.damped * point.spread[:, None, :]
        return point.spread[:, :, None] * damping + damping.mT @ point.common.full_cov() @ damping

    def _column_slopes(self, point: PooledPosterior) -> ColumnSlopes:
        """Between groups g and k, P is [g = k]·D_g − D_g Σ D_k, with D = RH. For μ, sum over both."""
        common, own, shared = point.common, self.own, super()._column_slopes(point)
        rows, residual = picked(point.damped, own, 1), point.residual[:, own]
        damped, half = picked(rows, own, 2), times(picked(rows, common.active, 2), common.root)
        within = half @ half.mT.copy()
        cross = rows - times(half, common.root.T @ common.information[common.active])
        pulls = np.einsum("gj,gjk->jk", residual, half)
        products = np.einsum("gjk,gjk->jk", damped, damped - 2 * within) + _cross_products(half)
        weighted = np.einsum("gj,gjk,gk->jk", residual, damped, residual) - pulls @ pulls.T
        mixed = np.einsum("gkj,gkj->kj", cross, cross).T
        mixed_weighted = common.residual()[:, None] * np.einsum("gkj,gk->kj", cross, residual).T
        spread = np.eye(len(common.mean))[own]
        return ColumnSlopes(
            np.append(shared.squares, (residual**2).sum(axis=0) @ spread),
            np.append(shared.traces, (np.einsum("gjj->j", damped) - np.einsum("gjj->j", within)) @ spread),
            _quarters(shared.products, mixed @ spread, spread.T @ products @ spread),
            _quarters(shared.weighted, mixed_weighted @ spread, spread.T @ weighted @ spread),
        )


@dataclass(frozen=True)
class Pooling(ArdFit[PooledPosterior]):
    evidence: PooledEvidence


def pool(problem: Problem, sums: Sums, prior: Prior, own: Ints, extra: Floats | None = None) -> Pooling:
    """Pool the groups, starting from their sums. They may differ in the columns ``own``."""
    groups = problem.rows.apart
    noise = first_noise(problem, groups, sums, prior, _LEAST_SHARE)
    extra = np.zeros_like(sums.at) if extra is None else extra
    evidence = PooledEvidence(sums, problem.basis.terms, noise, extra, own, _fixed_terms(problem.basis, sums))
    fit = fit_ard(problem, groups, evidence, prior)
    return Pooling(
        fit.posterior, evidence.refreshed(fit.evidence.sums, fit.evidence.noise), fit.converged, fit.passes
    )


def _fixed_terms(basis: Basis, sums: Sums) -> Bools:
    """The terms whose spread could only take over another's: a feature of the groups, whose slope would stand
    in for their intercepts, and the intercept where such features give each group its own already. One group
    has no spread."""
    if len(sums.at) == 1 or not basis.has_constant:
        return np.full(len(basis.terms), len(sums.at) == 1)
    within = (sums.information @ centring(sums.information)).sum(axis=0)
    whole = sums.information.sum(axis=0)
    fixed = (
        np.add.reduceat(np.diag(within) - _LEAST_WITHIN * np.diag(whole), [t.start for t in basis.terms]) <= 0
    )
    root = inverse_root(whole)
    fixed[0] = root.rank - inverse_root(
        root.inverse.T @ within @ root.inverse, least=_LEAST_WITHIN
    ).rank >= len(sums.at)
    return fixed


def _damp(information: Floats, target: Floats, spread: Floats) -> tuple[Floats, Floats, float]:
    """RH and Rh for each group, and the sum of ln|I + HT|. Only the columns that vary need solving."""
    varies = np.flatnonzero(spread.any(axis=0))
    if not len(varies):
        return information, target, 0.0
    own = picked(information, varies, 1)
    pull = own.mT * spread[:, None, varies]
    inner = picked(pull, varies, 1) + np.eye(len(varies))
    inverse = np.linalg.inv(inner)
    rows, aims = inverse @ own, np.matvec(inverse, target[:, varies])
    damped, target = information - pull @ rows, target - np.matvec(pull, aims)
    # In these rows the subtraction would lose the digits of a group that outweighs its prior.
    damped[:, varies], damped[:, :, varies], target[:, varies] = rows, rows.mT, aims
    return damped, target, float(np.linalg.slogdet(inner)[1].sum())


def _cross_products(half: Floats) -> Floats:
    """Σ over all pairs of groups of (C_g C_kᵀ)², entry by entry, summed in the cheaper order."""
    n_groups, width, depth = half.shape
    total = np.zeros((width, width))
    if 4 * n_groups**2 <= depth:
        return sum((((one @ half.mT) ** 2).sum(axis=0) for one in half), start=total)
    columns, step = half.transpose(1, 0, 2), max(_RUN_CELLS // max(width * depth, 1), 1)
    for start in range(0, depth, step):
        # Each column's products are symmetric, so those beyond the run's own square count twice.
        grams = columns[:, :, start : start + step].mT @ columns[:, :, start:]
        grams[:, :, step:] *= np.sqrt(2)
        total += (flat := grams.reshape(width, -1)) @ flat.T
    return total


def _quarters(first: Floats, mixed: Floats, second: Floats) -> Floats:
    return np.vstack([np.hstack([first, mixed]), np.hstack([mixed.T, second])])
