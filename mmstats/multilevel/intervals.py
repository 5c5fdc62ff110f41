"""How uncertain each group's coefficients are under partial pooling, for prediction intervals."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.problem import Problem
from mmstats.families import Family
from mmstats.inference.robust import unit_dispersions
from mmstats.inference.unpruned import WEAK_PRECISION
from mmstats.multilevel.pooling import Pooling
from mmstats.selection.evidence import Noise, Variances


@dataclass(frozen=True)
class GroupIntervals:
    """A row for each group, then one for a group that the fit never saw."""

    means: Floats
    covs: Floats
    dispersions: Floats


def group_intervals(problem: Problem, pooling: Pooling, separated: bool) -> GroupIntervals:
    """The posterior of each group's coefficients, with no term pruned and each group's own dispersion.

    Each spread is raised by its standard error, because an estimate of zero does not prove a term shared.
    """
    point, evidence = pooling.posterior, pooling.evidence
    n_terms, sums = len(evidence.terms), evidence.sums
    curvature = Variances.from_vector(np.diag(evidence.slopes(point).expected), n_terms).between
    # A term that only one group can estimate has no curvature: the data say nothing about its spread.
    typical = np.einsum("gjj->", sums.information) / sums.score.size
    doubt = 1 / np.sqrt(np.maximum(curvature, 1e-8 * typical**2 + 1e-100))
    dispersions = _group_dispersions(problem, pooling)
    scale = point.dispersion / dispersions
    rescaled = replace(
        sums, score=sums.score * scale[:, None], information=sums.information * scale[:, None, None]
    )
    wider = evidence.refreshed(rescaled, Noise(point.dispersion))
    common = np.full(n_terms, 1 / WEAK_PRECISION if separated else np.inf)
    unpruned = wider.at(Variances(common, point.variances.between + doubt))
    new_group = unpruned.common.full_cov() + np.diag(unpruned.spread.mean(axis=0))
    return GroupIntervals(
        np.vstack([unpruned.coefs, unpruned.common.mean]),
        np.concatenate([wider.unit_covs(unpruned), [new_group]]) * point.dispersion,
        np.append(dispersions, point.dispersion),
    )


def _group_dispersions(problem: Problem, pooling: Pooling) -> Floats:
    point, family, count = pooling.posterior, problem.family, problem.totals.rows
    if family.has_trials and not (family.has_dispersion or problem.may_overdisperse):
        return np.ones(len(count))
    weight, squares, fourths = problem.rows.total(
        partial(_pearson_powers, family, point.coefs), problem.rows.apart
    )
    dispersions = unit_dispersions(
        family, squares / weight * count, fourths / weight * count, count, problem.rows.together
    )
    # The fit has shrunk the residuals, so an estimated dispersion only takes its proportions from them.
    return (
        dispersions * point.dispersion / np.average(dispersions, weights=count)
        if family.has_dispersion
        else dispersions
    )


def _pearson_powers(family: Family, coefs: Floats, block: Block) -> Parts:
    """Rows count by their information: overdispersion grows with the mean, and so does a row's influence."""
    terms = family.row_terms(block.predictor(coefs), block.y)
    square = block.weight / block.repeats * terms.pearson
    weight = block.weight * terms.weight + 1e-300
    return block.sum(weight), block.sum(weight * square), block.sum(weight * square**2)
