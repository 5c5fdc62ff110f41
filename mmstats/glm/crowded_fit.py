"""Fitting a crowded model: `crowded` proposes sets of terms from the sums, and the rows judge them."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.glm.ard import ArdFit, first_evidence, iterate
from mmstats.glm.arrays import Bools, Floats, Ints
from mmstats.glm.crowded import (
    overshoot,
    restrict_terms,
    select_forward,
    select_shared,
    size_cost,
)
from mmstats.glm.evidence import Evidence
from mmstats.glm.problem import Problem
from mmstats.glm.rows import Block, MappedRows
from mmstats.glm.selection import Prior, generous_variances, select
from mmstats.glm.sums import Sums, expand

_MOST_PROPOSALS = 10


def fit_crowded(problem: Problem, units: Ints, sums: Sums, prior: Prior) -> ArdFit:
    """In place of `fit_ard`: the best sparse model, or the ridge regression if that has more evidence."""
    count, evidence = float(problem.count(units).sum()), first_evidence(problem, units, sums, prior)
    generous = generous_variances(evidence, evidence.noise.dispersion)
    # The variational bound takes many passes to tighten, so Laplace's approximation does the exploring.
    explore = replace(prior, method="laplace") if prior.method == "variational" else prior
    fit, merit = _best_sparse(problem, units, evidence, explore, generous)
    if problem.basis.width <= count and not prior.min_log_bayes_factor:
        dense = iterate(problem, units, evidence, explore, generous, select_shared)
        if _merit(problem, dense, count) - np.log(len(evidence.terms)) > merit:
            return iterate(problem, units, dense.evidence, prior, generous, select_shared)
    return fit if explore is prior else _refine(problem, units, fit.evidence, prior, fit.posterior.variances)


def _best_sparse(
    problem: Problem, units: Ints, full: Evidence, prior: Prior, generous: Floats
) -> tuple[ArdFit, float]:
    """The best set of terms found, and its merit less what it paid for them.

    Among many terms the evidence has many peaks, so this climbs from the empty model and from large ones. The
    sums only propose a set. It is judged once fitted, as an expansion can be far out about a strong term.
    """
    count, empty = float(problem.count(units).sum()), full
    if full.sums.at.any():
        sums = expand(problem.rows, problem.family, units, np.zeros_like(full.sums.at))
        empty = Evidence(sums, full.terms, full.noise)
    starts = [(empty, np.zeros_like(generous)), (empty, overshoot(empty, prior, count))]
    seen, best = set(), None
    for evidence, variances in starts + [(full, generous)] * (problem.basis.width <= count):
        for _ in range(_MOST_PROPOSALS):
            variances = select_forward(evidence, prior, variances, count).variances
            if (support := (variances > 0).tobytes()) in seen:
                break
            seen.add(support)
            fit = _refine(problem, units, evidence, prior, variances)
            evidence, variances = fit.evidence, fit.posterior.variances
            merit = _merit(problem, fit, count) - size_cost(prior, variances, count)
            # Each precision was fitted to these rows, which flatters the larger of two sparse models.
            score = merit - np.count_nonzero(variances)
            if best is None or score > best[0]:
                best = score, fit, merit
    assert best is not None
    return best[1:]


def _refine(problem: Problem, units: Ints, evidence: Evidence, prior: Prior, variances: Floats) -> ArdFit:
    """Fit the terms in play on their own columns, then take the sums of all the columns there."""
    chosen, noise = variances > 0, evidence.noise
    columns, variances = np.repeat(chosen, evidence.sizes), variances.copy()
    coefs, converged, passes = np.zeros_like(evidence.sums.at), True, 0
    if chosen.any():
        narrow = replace(problem, rows=MappedRows(problem.rows, partial(_take_columns, columns)))
        sums = expand(narrow.rows, problem.family, units, coefs[:, columns])
        part = Evidence(sums, restrict_terms(evidence.terms, chosen), noise)
        fit = iterate(
            narrow, units, part, Prior(prior.precision[chosen], prior.method), variances[chosen], select
        )
        variances[chosen], coefs[:, columns] = fit.posterior.variances, fit.posterior.coefs
        noise, converged, passes = fit.evidence.noise, fit.converged, fit.passes
    whole = Evidence(expand(problem.rows, problem.family, units, coefs), evidence.terms, noise)
    fit = iterate(problem, units, whole, prior, variances, lambda evidence, _, held: evidence.at(held))
    return replace(fit, converged=converged and fit.converged, passes=passes + fit.passes)


def _take_columns(columns: Bools, block: Block) -> Block:
    return replace(block, x=block.x[:, columns])


def _merit(problem: Problem, fit: ArdFit, count: float) -> float:
    """The log evidence, less a constant that does not depend on where the likelihood was expanded."""
    point, sums = fit.posterior, fit.evidence.sums
    if not problem.family.has_dispersion:
        return fit.occam - fit.loss
    misfit = float((sums.pearson + 2 * sums.rise(point.coefs)).sum())
    return fit.occam - (misfit / point.dispersion + count * np.log(point.dispersion)) / 2
