"""Fitting a high-dimensional model: `sparse` proposes sets of terms from the sums, and the rows judge
them."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.likelihood import reported_statistics
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import expand
from mmstats.selection.ard import ArdFit, iterate
from mmstats.selection.evidence import Evidence, Posterior, SingleEvidence, Variances
from mmstats.selection.sparse import (
    overshoot,
    restrict_terms,
    select_forward,
    select_shared,
    size_cost,
)
from mmstats.selection.variances import Prior, select

_MOST_PROPOSALS = 10


def fit_high_dimensional(
    problem: Problem, units: Ints, evidence: Evidence[Posterior], prior: Prior
) -> ArdFit[Posterior]:
    """In place of `fit_ard`: the best sparse model, or the ridge regression if that has more evidence."""
    count = float(problem.count(units).sum())
    generous = evidence.generous_variances(evidence.noise.dispersion)
    # The variational bound takes many passes to tighten, so Laplace's approximation does the exploring.
    explore = replace(prior, method="laplace") if prior.method == "variational" else prior
    fit, merit = _best_sparse(problem, units, evidence, explore, generous.shared)
    if problem.basis.width <= count and not prior.min_log_bayes_factor:
        dense = iterate(problem, units, evidence, explore, generous, select_shared)
        if _merit(problem, units, dense) - np.log(len(evidence.terms)) > merit:
            return iterate(problem, units, dense.evidence, prior, generous, select_shared)
    return (
        fit
        if explore is prior
        else _refine(problem, units, fit.evidence, prior, fit.posterior.variances.shared)
    )


def _best_sparse(
    problem: Problem, units: Ints, full: Evidence[Posterior], prior: Prior, generous: Floats
) -> tuple[ArdFit[Posterior], float]:
    """The best set of terms found, and its merit less what it paid for them.

    Among many terms the evidence has many peaks, so this climbs from the empty model and from large ones. The
    sums only propose a set. It is judged once fitted, as an expansion can be far out about a strong term.
    """
    count, empty = float(problem.count(units).sum()), full
    if full.sums.at.any():
        sums = expand(problem.rows, problem.family, units, np.zeros_like(full.sums.at))
        empty = SingleEvidence(sums, full.terms, full.noise)
    starts = [(empty, np.zeros_like(generous)), (empty, overshoot(empty, prior, count))]
    seen, best = set(), None
    for evidence, variances in starts + [(full, generous)] * (problem.basis.width <= count):
        for _ in range(_MOST_PROPOSALS):
            variances = select_forward(evidence, prior, variances, count)
            if (support := (variances > 0).tobytes()) in seen:
                break
            seen.add(support)
            fit = _refine(problem, units, evidence, prior, variances)
            evidence, variances = fit.evidence, fit.posterior.variances.shared
            merit = _merit(problem, units, fit) - size_cost(prior, variances, count)
            # Each precision was fitted to these rows, which flatters the larger of two sparse models.
            score = merit - np.count_nonzero(variances)
            if best is None or score > best[0]:
                best = score, fit, merit
    assert best is not None
    return best[1:]


def _refine(
    problem: Problem, units: Ints, evidence: Evidence[Posterior], prior: Prior, variances: Floats
) -> ArdFit[Posterior]:
    """Fit the terms in play on their own columns, then take the sums of all the columns there."""
    chosen, noise = variances > 0, evidence.noise
    columns, variances = np.repeat(chosen, evidence.sizes), variances.copy()
    coefs, converged, passes = np.zeros_like(evidence.sums.at), True, 0
    if chosen.any():
        narrow = replace(
            problem,
            rows=MappedRows(problem.rows, partial(Block.select, columns=columns)),
            basis=replace(problem.basis, matrix=problem.basis.matrix[:, columns]),
        )
        sums = expand(narrow.rows, problem.family, units, coefs[:, columns])
        part = SingleEvidence(sums, restrict_terms(evidence.terms, chosen), noise)
        fit = iterate(
            narrow,
            units,
            part,
            Prior(prior.precision[chosen], prior.method),
            Variances(variances[chosen]),
            select,
        )
        variances[chosen], coefs[:, columns] = fit.posterior.variances.shared, fit.posterior.coefs
        noise, converged, passes = fit.evidence.noise, fit.converged, fit.passes
    whole = SingleEvidence(expand(problem.rows, problem.family, units, coefs), evidence.terms, noise)
    fit = iterate(
        problem, units, whole, prior, Variances(variances), lambda evidence, _, held: evidence.at(held)
    )
    return replace(fit, converged=converged and fit.converged, passes=passes + fit.passes)


def _merit(problem: Problem, units: Ints, fit: ArdFit[Posterior]) -> float:
    """The log evidence, less a constant that does not depend on where the likelihood was expanded."""
    point, sums = fit.posterior, fit.evidence.sums
    if problem.may_overdisperse:
        deviance = reported_statistics(problem, units, point.coefs).deviance.sum()
        rows = by_unit(problem.totals.rows, units).sum()
        return fit.occam - (deviance / point.dispersion + rows * np.log(point.dispersion)) / 2
    if not problem.family.has_dispersion:
        return fit.occam - fit.loss
    misfit = float((sums.pearson + 2 * sums.rise(point.coefs)).sum())
    return fit.occam - (misfit / point.dispersion + problem.count(units).sum() * np.log(point.dispersion)) / 2
