"""How uncertain the groups' and the merged models' coefficients are under partial pooling, with no term
pruned.

The common estimate is μ, the average effect of each column over the groups. It is the fit of one model whose
offsets hold the groups' deviations, so it has that fit's sandwich and, with few events, Firth's penalty. The
variation between the groups adds to its variance.

Given μ, a group's δ is G(h − Hμ) with G = (H + T⁻¹)⁻¹. Its error has the variance GMG + (I − GH)T(I − GH)ᵀ,
where M is that of the group's score, as in the tests. For that variance each spread is raised by its standard
error, because an estimate of zero does not prove a term shared. The move in δ that this would cause counts
too (Kass and Steffey): it is alike in all groups, so it does not average out in a model.
"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.linalg import inverse_root, trace
from mmstats.engine.problem import Problem
from mmstats.engine.rows import ShiftedRows
from mmstats.inference.groupwise import PRIOR_DF, GroupScatter
from mmstats.inference.unpruned import WEAK_PRECISION, UnprunedFit, fit_unpruned, refine_start
from mmstats.models.multilevel.pooling import PooledPosterior, Pooling, Projection
from mmstats.runtime.lazy import cached_property
from mmstats.selection.evidence import Variances

# Further from the common estimate, in standard errors, a coefficient would lie outside its own 95% interval.
_MOST_ERRORS = 1.96


@dataclass(frozen=True, eq=False)
class Common:
    """The common ``estimate``, and the ``problem`` with the groups' deviations in its offset that it is a fit
    of. ``spread_errors`` are the standard errors of the working terms' variances between groups, divided by
    φ."""

    estimate: UnprunedFit
    problem: Problem
    spread_errors: Floats


def fit_common(problem: Problem, pooling: Pooling, separated: bool, cov_type: str) -> Common:
    """Estimate μ under a flat prior, or the weak one if the rows are ``separated``."""
    evidence, point = pooling.evidence, pooling.posterior
    flat = np.full(len(evidence.terms), 1 / WEAK_PRECISION if separated else np.inf)
    point = replace(evidence.at(Variances(flat, point.variances.between)), dispersion=point.dispersion)
    curvature = Variances.from_vector(np.diag(evidence.slopes(point).expected), len(flat)).between
    # A term that only one group can estimate has no curvature: the data say nothing about its spread.
    typical = np.einsum("gjj->", evidence.sums.information) / evidence.sums.score.size
    spread_errors = evidence.may_vary / np.sqrt(np.maximum(curvature, 1e-8 * typical**2 + 1e-100))

    edf = np.vdot(point.spread[:, evidence.own], np.einsum("gjj->gj", evidence.projectors(point)))
    if point.spread.any():
        problem = replace(
            problem, rows=ShiftedRows(problem.rows, point.deviations), offset_edf=problem.offset_edf + edf
        )
    together, information = problem.rows.together, evidence.sums.information.sum(axis=0)
    start = refine_start(
        problem, together, point.common.mean[None], information[None], problem.control.tolerance
    )
    conditional = fit_unpruned(problem, together, start, cov_type)[0][0]
    within = information + np.diag(np.repeat(1 / flat, evidence.sizes))
    lost = (evidence.sums.information * point.spread[:, None, :] @ point.damped).sum(axis=0)
    cov = conditional.cov + point.dispersion * _added_variance(within, lost)

    to_user = problem.basis.to_user
    variance = np.maximum(np.vecdot(to_user @ cov, to_user), 1e-200)
    conditional_df = (
        np.full(len(to_user), conditional.df) if conditional.column_df is None else conditional.column_df
    )
    noise = (np.vecdot(to_user @ conditional.cov, to_user) / variance) ** 2 / np.maximum(conditional_df, 1)
    noise += _spread_noise(problem, pooling, point, spread_errors, variance)
    df = min(conditional.df, max(problem.totals.count.sum() - conditional.rank, 1))
    column_df = np.where(conditional_df > 0, np.clip(1 / (np.nan_to_num(noise) + 1e-100), min(df, 1), df), 0)
    return Common(
        replace(conditional, cov=cov, df=df, column_df=column_df, is_pooled=True), problem, spread_errors
    )


def _added_variance(information: Floats, lost: Floats) -> Floats:
    """(information − lost)⁻¹ − information⁻¹. Subtracting ill-conditioned inverses can leave a negative
    variance."""
    root = inverse_root(information).inverse
    shares, axes = np.linalg.eigh(root.T @ lost @ root)
    shares = np.clip(shares, 0, 1 - 1e-14)
    half = root @ axes * np.sqrt(shares / (1 - shares))
    return half @ half.T


def _spread_noise(
    problem: Problem, pooling: Pooling, point: PooledPosterior, spread_errors: Floats, variance: Floats
) -> Floats:
    """What the errors of the estimated spreads add to 1/df of each of the user's coefficients, whose
    variances are ``variance`` (Satterthwaite).

    The spreads count by their share of the variance, so the degrees of freedom fall towards K − 1 as the term
    varies. The intercepts' spread counts in full for a slope, even if it was put at 0, since a feature of the
    groups has only K values to go by.
    """
    basis, own = problem.basis, pooling.evidence.own
    by_column = np.zeros(basis.to_user.shape)
    by_column[:, own] = ((basis.to_user @ point.common.full_cov() @ point.damped[:, :, own]) ** 2).sum(axis=0)
    slopes = pooling.evidence.by_term(by_column.T).T * point.dispersion / variance[:, None]
    shares = np.minimum(slopes @ point.variances.between, 1)[:, None] * (point.variances.between > 0)
    if basis.has_constant:
        shares[basis.to_user[:, 0] == 0, 0] = 1
    return (np.minimum(slopes * spread_errors * shares, 2) ** 2).sum(axis=1) / 2


@dataclass(frozen=True, eq=False)
class Posteriors:
    """The groups' deviations from the common estimate. Each array has a row a group, and covers the own
    columns.

    ``spread`` is T's diagonal, raised by its standard error. ``deviations`` are the δ, and ``covs`` their
    variances given μ, on ``df`` degrees of freedom. δ falls by ``pull`` times a rise in μ, and would move by
    ``drift`` under the raised spreads.
    """

    common: Common
    pooling: Pooling
    spread: Floats
    deviations: Floats
    drift: Floats
    covs: Floats
    pull: Floats
    df: Floats

    @classmethod
    def of(cls, common: Common, pooling: Pooling, scatter: GroupScatter) -> "Posteriors":
        evidence, point, own = pooling.evidence, pooling.posterior, pooling.evidence.own
        spread = (point.spread + np.repeat(common.spread_errors, evidence.sizes))[:, own]
        rows = evidence.sums.information[:, own]
        left = np.linalg.inv(np.eye(len(own)) + spread[:, :, None] * rows[:, :, own])
        gain = left * spread[:, None, :]
        score = evidence.sums.score[:, own] + np.matvec(rows, evidence.sums.at - common.estimate.coefs)
        sampling = gain @ scatter.cautious(rows[:, :, own]) @ gain.mT
        covs = sampling + point.dispersion * gain @ left.mT
        share = np.nan_to_num(trace(sampling) / (trace(covs) + 1e-300), nan=1)
        df = np.minimum((scatter.df + PRIOR_DF) / (share**2 + 1e-100), max(scatter.df.sum(), 1))
        unraised = point.spread[:, own]
        system = np.eye(len(own)) + unraised[:, :, None] * rows[:, :, own]
        deviations = np.linalg.solve(system, (unraised * score)[:, :, None])[:, :, 0]
        drift = np.matvec(gain, score) - deviations
        return cls(common, pooling, point.dispersion * spread, deviations, drift, covs, gain @ rows, df)

    def of_groups(self) -> tuple[Floats, Floats]:
        """Each group's mean and covariance."""
        return self._plus_common(self.deviations, self.drift, self.covs, self.pull, self._added_to_common)

    def of_new_group(self) -> tuple[Floats, Floats]:
        """The mean and covariance of a group that the fit never saw."""
        cov, own = self.common.estimate.cov + np.diag(self._added_to_common), self.pooling.evidence.own
        cov[own, own] += self.spread.mean(axis=0)
        return self.common.estimate.coefs, cov

    def of_models(self, projection: Projection, to_user: Floats, own_intercepts: bool) -> list[UnprunedFit]:
        """Each merged model's estimate: the common one where the models agree, and elsewhere the average over
        its groups. A refit would be biased, since the groups were chosen by their noise."""
        common, differing = self.common.estimate, projection.differing
        if own_intercepts and projection.weights.any():
            differing = np.union1d([0], differing)
        if not len(differing):
            return [common] * (int(projection.assignment.max()) + 1)
        if not projection.sets.any():
            projection = replace(projection, slopes=0 * projection.slopes)
        means, covs = self._plus_common(
            projection.apply(self.deviations[:, :, None])[:, :, 0],
            projection.apply(self.drift[:, :, None])[:, :, 0],
            projection.variance(self.covs),
            projection.apply(self.pull),
            self._added_to_common * np.isin(np.arange(len(common.coefs)), differing),
        )
        assert common.column_df is not None
        differs = to_user[:, differing].any(axis=1) & (common.column_df > 0)
        # An intercept rests on its model's groups, and a slope on those of its whole set.
        dfs = np.zeros((len(means), len(to_user)))
        dfs[projection.assignment] = np.bincount(projection.sets, self.df)[projection.sets, None]
        if differing[0] == 0:
            dfs[:, to_user[:, 0] != 0] = np.bincount(projection.assignment, self.df)[:, None]
        dfs = np.where(differs, np.minimum(dfs, common.df), common.column_df)
        return [
            replace(common, coefs=mean, cov=cov, column_df=df)
            for mean, cov, df in zip(means, covs, dfs, strict=True)
        ]

    def of_plain_model(self, plain: UnprunedFit, to_user: Floats) -> UnprunedFit:
        """The estimate to report for one model that ignores the groups, whose own unpruned fit is ``plain``.

        It is the common estimate, unless a feature's effect between the groups is not that within them. Then
        the coefficients are the plain ones, and their gap from the common ones is added to their error.
        """
        common = self.common.estimate
        gap = plain.coefs - common.coefs
        variance = np.vecdot(to_user @ common.cov, to_user)
        if not ((to_user @ gap) ** 2 > _MOST_ERRORS**2 * variance + 1e-20).any():
            return common
        return replace(common, coefs=plain.coefs, cov=common.cov + np.outer(gap, gap))

    @cached_property
    def _added_to_common(self) -> Floats:
        """What the raised spreads add to the variance of each of μ's columns."""
        doubt = np.repeat(self.common.spread_errors, self.pooling.evidence.sizes)
        return doubt * self.pooling.posterior.dispersion / len(self.df)

    def _plus_common(
        self, deviations: Floats, drift: Floats, covs: Floats, pull: Floats, added: Floats
    ) -> tuple[Floats, Floats]:
        """The means and covariances of μ plus these deviations, in all the columns. ``added`` is added to the
        variance of each of μ's columns."""
        common, own = self.common.estimate, self.pooling.evidence.own
        means, slope = np.tile(common.coefs, (len(covs), 1)), np.tile(np.eye(len(added)), (len(covs), 1, 1))
        means[:, own] += deviations
        slope[:, own] -= pull
        whole = slope @ (common.cov + np.diag(added)) @ slope.mT
        whole[:, own[:, None], own] += covs + drift[:, :, None] * drift[:, None, :]
        return means, whole
