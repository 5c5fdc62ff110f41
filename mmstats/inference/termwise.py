"""Tests that two models of one fit share some of their coefficients, while the others are free to differ.

As in the robust null, a variance is measured from the rows' scores, and is never taken for less than the
family gives at the model's own dispersion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.sums import Sums, expand
from mmstats.families import Family
from mmstats.inference.cells import cluster_scores, outcome_scores
from mmstats.inference.contrasts import (
    ComparedEstimate,
    Pair,
    Sandwich,
    cluster_grams,
    unknown_directions,
    worth_listing,
)
from mmstats.inference.equality import Groups
from mmstats.inference.outcomes import Outcome
from mmstats.inference.unpruned import UnprunedFit, weak_precision
from mmstats.similarity import chi2_logsf


@dataclass(frozen=True)
class Measured:
    """One model under the family's variance and under the sandwich, with each cluster's pull on it."""

    plain: ComparedEstimate
    robust: ComparedEstimate
    clusters: Ints | None
    pulls: Floats | None


def _describe_sandwich(problem: Problem, units: Ints, coefs: Floats, clusters: float | None) -> Sandwich:
    """The sandwich of unit 0, over its clusters or else its trials."""
    totals, width, trials = problem.totals, problem.basis.width, not problem.is_sampled
    if not worth_listing(clusters or by_unit(totals.lines, units)[0], width):
        return Sandwich(clusters or by_unit(totals.count if trials else totals.rows, units)[0], width)
    parts = problem.rows.collect(partial(_unit_grams, problem.family, coefs[None], trials), units)
    labels, grams = map(np.concatenate, zip(*parts, strict=True))
    if clusters is None:
        return Sandwich.of(grams, labels, 1.0)
    names, codes = np.unique(labels, return_inverse=True)
    return Sandwich.of(add_by(codes, grams, len(names)), np.ones(len(names)), 1.0)


def measure(problem: Problem, units: Ints, estimate: UnprunedFit) -> Measured:
    """Both covariances of the model of unit 0."""
    family, coefs, width = problem.family, estimate.coefs[None], problem.basis.width
    sums = expand(problem.rows, family, units, coefs)
    information, prior = sums.information[0], estimate.separated and not estimate.is_firth
    bread = inverse_root(information + prior * np.diag(weak_precision(problem))).pseudo_inverse
    meat, squares = (part[0] for part in problem.rows.total(partial(_meat, family, coefs), units))
    clusters = pulls = None
    cov = bread @ meat @ bread
    if problem.rows.has_clusters:
        cells = cluster_scores(problem.rows, family, units, coefs)
        clusters, pulls = cells.cluster, cells.values[:, :width] @ bread
        cov = pulls.T @ pulls
    count = None if clusters is None else len(clusters)
    sandwich = _describe_sandwich(problem, units, estimate.coefs, count)
    df_resid = problem.count(units)[0] - estimate.rank
    dispersion = (squares + problem.least_pearson(units)[0]) / max(df_resid, 1e-9)
    null = unknown_directions(estimate.null, sandwich) if df_resid > 1e-9 else np.eye(width)
    plain = ComparedEstimate(estimate.coefs, bread * dispersion, null, np.ones(width), df_resid)
    if not family.has_dispersion:
        plain = replace(plain, cov=bread * (1 if family.has_trials else max(dispersion, 1)), df=np.inf)
    if family.has_trials and problem.may_overdisperse and estimate.cov_type == "HC2":
        # Whole lines of trials may vary more than their trials do.
        plain = replace(plain, cov=bread * max(sums.pearson[0] / estimate.df, 1), df=estimate.df)
    # Separated rows have no residuals, so a sandwich would call their coefficients certain.
    robust = replace(plain, cov=cov + estimate.separated * bread, df=np.inf, sandwich=sandwich)
    return Measured(plain, robust, clusters, pulls)


def compare_terms(first: Measured, second: Measured, contrasts: Floats, intercept: bool) -> Outcome:
    """Test the contrasts, and with ``intercept`` also the linear predictor of the average row."""
    same = np.eye(len(first.plain.coefs))
    pair = Pair(first.plain, second.plain, same, same)
    if intercept:
        contrasts = linalg.orth(np.vstack([contrasts, pair.intercept(same[0])]).T).T
    plain = pair.test(contrasts)
    robust = Pair(first.robust, second.robust, same, same, _cross(first, second)).test(contrasts)
    if np.isnan(robust.log_p):
        return replace(plain, log_p=np.nan)
    return plain if plain.log_p > robust.log_p else robust


def group_evidence(sums: Sums, contrasts: Floats, inflation: Floats) -> tuple[Floats, Floats]:
    """Each group's information and target for orthonormal contrasts, with its other coefficients free."""
    others = linalg.null_space(contrasts)
    information, target = sums.information, sums.target
    free = np.zeros_like(information)
    if others.size:
        free = others @ inverse_root(others.T @ information @ others, 1e-10).pseudo_inverse @ others.T
    left = contrasts - contrasts @ information @ free
    own = left @ information @ contrasts.T
    values, axes = np.linalg.eigh((own + own.mT) / 2)
    # What rounding leaves of a direction that the group cannot estimate is no information.
    seen = values > 1e-8 * np.einsum("gjj->g", information)[:, None]
    axes = axes * seen[:, None, :]
    own = axes * values[:, None, :] @ axes.mT
    return own / inflation[:, None, None], np.matvec(axes @ axes.mT @ left, target) / inflation[:, None]


def shared_log_p(information: Floats, target: Floats, groups: Groups) -> float:
    """ln p of Cochran's test that these groups, each by itself, agree on the contrasts."""
    information, target = information[list(groups)], target[list(groups)]
    own, whole = inverse_root(information), inverse_root(information.sum(axis=0))
    score = target - information @ (whole.pseudo_inverse @ target.sum(axis=0))
    return chi2_logsf(float((np.vecmat(score, own.inverse) ** 2).sum()), float(own.rank.sum() - whole.rank))


def design_effects(models: Sequence[Measured], contrasts: Floats) -> Floats:
    """How many times each model's sandwich exceeds the family's variance of the contrasts; at least 1."""
    robust = np.array([np.vdot(contrasts @ model.robust.cov, contrasts) for model in models])
    plain = np.array([np.vdot(contrasts @ model.plain.cov, contrasts) for model in models])
    return np.maximum(robust / (plain + 1e-300), 1)


def _cross(first: Measured, second: Measured) -> Floats | None:
    """The covariance of two estimates through the clusters that they share."""
    if first.clusters is None or second.clusters is None or first.pulls is None or second.pulls is None:
        return None
    shared, mine, theirs = np.intersect1d(first.clusters, second.clusters, return_indices=True)
    return first.pulls[mine].T @ second.pulls[theirs] if len(shared) else None


def _unit_grams(family: Family, coefs: Floats, trials: bool, block: Block) -> tuple[np.ndarray, Floats]:
    """Each cluster with its information, or each row's repeats with the information of one."""
    weight = block.weight * family.row_terms(block.predictor(coefs), block.y).weight
    if block.clusters is not None:
        return cluster_grams(block.line_moments(np.sqrt(weight)).T, block.clusters)
    times = block.count if trials else block.rows
    root = block.line_moments(np.sqrt(weight / times))
    return times, np.einsum("ji,ki->ijk", root, root)


def _meat(family: Family, coefs: Floats, block: Block) -> Parts:
    eta = block.predictor(coefs)
    terms = family.row_terms(eta, block.y)
    square = terms.score**2
    if block.trials is not None:
        up, down = (score**2 for score in outcome_scores(family, eta))
        square = block.y * up + (1 - block.y) * down
    square = block.weight * square
    return block.gram(square * block.precision * block.repeats / block.rows), block.sum(
        square / (terms.weight + 1e-300)
    )
