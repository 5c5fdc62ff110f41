"""The average effect of each column over the groups: μ, with no term pruned.

It is the fit of one model whose offsets hold the groups' deviations, so it has that fit's sandwich and, with
few events, Firth's penalty. The variation between the groups adds to its variance.
"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.linalg import inverse_root
from mmstats.engine.problem import Problem
from mmstats.engine.rows import ShiftedRows
from mmstats.engine.starts import refined
from mmstats.inference.unpruned import WEAK_PRECISION, UnprunedFit, fit_unpruned
from mmstats.multilevel.pooling import PooledPosterior, Pooling
from mmstats.selection.evidence import Variances


@dataclass(frozen=True, eq=False)
class Common:
    """``estimate`` is a fit of ``problem``. ``doubt`` is the standard error of each working term's variance
    between groups, over the dispersion."""

    estimate: UnprunedFit
    problem: Problem
    doubt: Floats


def fit_common(problem: Problem, pooling: Pooling, separated: bool, cov_type: str) -> Common:
    evidence, point = pooling.evidence, pooling.posterior
    flat = np.full(len(evidence.terms), 1 / WEAK_PRECISION if separated else np.inf)
    point = replace(evidence.at(Variances(flat, point.variances.between)), dispersion=point.dispersion)
    curvature = Variances.from_vector(np.diag(evidence.slopes(point).expected), len(flat)).between
    # A term that only one group can estimate has no curvature: the data say nothing about its spread.
    typical = np.einsum("gjj->", evidence.sums.information) / evidence.sums.score.size
    doubt = evidence.may_vary / np.sqrt(np.maximum(curvature, 1e-8 * typical**2 + 1e-100))

    spent = np.vdot(point.spread[:, evidence.own], np.einsum("gjj->gj", evidence.projectors(point)))
    if point.spread.any():
        problem = replace(
            problem, rows=ShiftedRows(problem.rows, point.deviations), spent=problem.spent + spent
        )
    together, information = problem.rows.together, evidence.sums.information.sum(axis=0)
    start = refined(problem, together, point.common.mean[None], information[None], problem.control.tolerance)
    given = fit_unpruned(problem, together, start, cov_type)[0][0]
    within = information + np.diag(np.repeat(1 / flat, evidence.sizes))
    lost = (evidence.sums.information * point.spread[:, None, :] @ point.damped).sum(axis=0)
    cov = given.cov + point.dispersion * _added_variance(within, lost)

    to_user = problem.basis.to_user
    variance = np.maximum(np.vecdot(to_user @ cov, to_user), 1e-200)
    own_df = np.full(len(to_user), given.df) if given.column_df is None else given.column_df
    noise = (np.vecdot(to_user @ given.cov, to_user) / variance) ** 2 / np.maximum(own_df, 1)
    noise += _spread_noise(problem, pooling, point, doubt, variance)
    df = min(given.df, max(problem.totals.count.sum() - given.rank, 1))
    column_df = np.where(own_df > 0, np.clip(1 / (np.nan_to_num(noise) + 1e-100), min(df, 1), df), 0)
    return Common(replace(given, cov=cov, df=df, column_df=column_df, is_pooled=True), problem, doubt)


def _added_variance(information: Floats, lost: Floats) -> Floats:
    """(information − lost)⁻¹ − information⁻¹. Subtracting ill-conditioned inverses can leave a negative
    variance."""
    root = inverse_root(information).inverse
    shares, axes = np.linalg.eigh(root.T @ lost @ root)
    shares = np.clip(shares, 0, 1 - 1e-14)
    half = root @ axes * np.sqrt(shares / (1 - shares))
    return half @ half.T


def _spread_noise(
    problem: Problem, pooling: Pooling, point: PooledPosterior, doubt: Floats, variance: Floats
) -> Floats:
    """What the estimated spreads add to one over each user's coefficient's degrees of freedom
    (Satterthwaite).

    The spreads count by their share of the variance, so the degrees of freedom fall towards K − 1 as
    the term varies. The intercepts' spread counts in full for a slope, even if it was put at 0, since a
    feature of the groups has only K values to go by.
    """
    basis, own = problem.basis, pooling.evidence.own
    by_column = np.zeros(basis.to_user.shape)
    by_column[:, own] = ((basis.to_user @ point.common.full_cov() @ point.damped[:, :, own]) ** 2).sum(axis=0)
    slopes = pooling.evidence.by_term(by_column.T).T * point.dispersion / variance[:, None]
    shares = np.minimum(slopes @ point.variances.between, 1)[:, None] * (point.variances.between > 0)
    if basis.has_constant:
        shares[basis.to_user[:, 0] == 0, 0] = 1
    return (np.minimum(slopes * doubt * shares, 2) ** 2).sum(axis=1) / 2
