"""The merged models' coefficients, with their estimates and how well they fit.

Merged models whose predictions match those of their groups' partially pooled fits.

`Projection` measures the mismatch by its expansion at each group's fit. That fails for a group whose
predictions are nearly certain: it has no information, so the expansion lets its model predict anything for
it. Newton's method on the deviance from the groups' predictions then takes over.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.diagnostics import Diagnostics, reported_statistics
from mmstats.engine.linalg import add_by, inverse_root, solve
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import Sums, expand
from mmstats.families import Family
from mmstats.inference.unpruned import UnprunedFit, fit_unpruned
from mmstats.models.multilevel.pooling import Pooling, Projection
from mmstats.models.multilevel.posteriors import Posteriors
from mmstats.models.multilevel.structure import MultilevelPlan, Structure
from mmstats.models.single import ModelFit, fit_selected, fit_single
from mmstats.selection.ard import Prior, whole_log_bayes_factors
from mmstats.selection.signs import constrain

# An error in the log-likelihood that is too small to matter, and a gain that is too small to go on for.
_SLACK, _TOLERANCE = 5.0, 1e-3
_MOST_PASSES = 100


def matched(problem: Problem, structure: Structure, coefs: Floats, units: Ints) -> Floats:
    """``coefs`` are each group's, from the projection. The groups of one of the ``units`` share an intercept.
    They stand unless the expansion has missed more of their loss than it saw."""
    rows, family, pooling = problem.rows, problem.family, structure.pooling
    sums, point = pooling.evidence.sums, pooling.posterior
    if family.is_linear:
        return coefs
    with np.errstate(all="ignore"):
        loss = expand(rows, family, rows.apart, coefs, sums.information).loss
        missed, gap = (loss - sums.loss - sums.rise(coefs)).sum(), coefs - point.coefs
        if missed <= np.vdot(gap, np.matvec(sums.information, gap)) / 2 + _SLACK * point.dispersion:
            return coefs
        at = partial(expand, MappedRows(rows, partial(_predicted, family, point.coefs)), family, rows.apart)
        project = partial(
            Projection.of, pooling, problem.basis.has_constant, structure.sets, units, structure.apart, False
        )
        # No row is certain where the groups' own coefficients are 0, so all have a say in the start.
        start = np.tile(point.common.mean, (rows.n_groups, 1))
        start[:, pooling.evidence.own[int(family.link.has_units) :]] = 0
        best, step = at(project(at(start)).coefs()[units]), None
        for _ in range(_MOST_PASSES):
            step = project(best).coefs()[units] - best.at if step is None else step
            if not np.vdot(step, best.score) > _TOLERANCE * point.dispersion:
                break
            tried = at(best.at + step)
            best, step = (tried, None) if tried.loss.sum() < best.loss.sum() else (best, step / 2)
        return coefs if not best.loss.sum() < np.nan_to_num(at(coefs).loss.sum(), nan=np.inf) else best.at


def _predicted(family: Family, coefs: Floats, block: Block) -> Block:
    return replace(block, y=family.mean(block.predictor(coefs)))


@dataclass(frozen=True, eq=False)
class Models:
    """The merged models. ``estimates`` are what their tests and intervals come from, and ``unseen`` serves a
    new group. ``diagnostics`` and ``edf`` are those of all the rows.

    If each group keeps its own intercept, ``shifts`` say how far that lies from its model's. If not,
    ``merging_cost`` is the share of the deviance that own intercepts can be expected to save on new rows.
    """

    fits: list[ModelFit]
    estimates: list[UnprunedFit]
    unseen: Floats
    diagnostics: Diagnostics
    edf: float
    shifts: Floats | None = None
    merging_cost: float = 0.0

    @classmethod
    def of(
        cls, fits: list[ModelFit], estimates: list[UnprunedFit], unseen: Floats, log_evidence: float
    ) -> "Models":
        diagnostics = Diagnostics(
            llf=sum(fit.diagnostics.llf for fit in fits),
            deviance=sum(fit.diagnostics.deviance for fit in fits),
            log_evidence=log_evidence,
            converged=all(fit.diagnostics.converged for fit in fits),
        )
        return cls(fits, estimates, unseen, diagnostics, float(np.sum([fit.edf.sum() for fit in fits])))


def fit_models(
    problem: Problem,
    prior: Prior,
    plan: MultilevelPlan,
    structure: Structure,
    posteriors: Callable[[], Posteriors],
    alone: tuple[list[UnprunedFit], Sums] | None,
) -> Models:
    """``alone`` is `fit_each` of the models, if they are not to be shrunken."""
    pooling, assignment, basis = structure.pooling, structure.assignment, problem.basis
    if alone:
        return _each_alone(problem, prior, assignment, *alone)
    projection = Projection.of(
        pooling, basis.has_constant, structure.sets, assignment, structure.apart, by_group=plan.slopes_first
    )
    shifts, keeps_own = projection.own_intercepts(), plan.own_intercepts and plan.slopes_first
    if assignment.any() or keeps_own:
        statistics, (coefs, shifts, unseen) = problem.rows.jointly(
            partial(reported_statistics, problem, problem.rows.apart, pooling.posterior.coefs, shared=True),
            partial(_predicting, problem, structure, projection, keeps_own),
        )
        fits = _projected(problem, projection, coefs)
        estimates = posteriors().of_models(projection, basis.to_user, keeps_own)
        log_evidence = pooling.log_evidence(problem, problem.rows.apart, statistics)
        models = Models.of(fits, estimates, unseen, log_evidence)
    else:
        # One model learns no noise from a partition, so it is the plain fit that there would be without
        # groups.
        models = _each_alone(
            problem, prior, assignment, *fit_each(problem, pooling.evidence.sums, assignment, "nonrobust")
        )
        estimate = posteriors().common.estimate
        if pooling.posterior.spread.any():
            estimate = posteriors().of_plain_model(models.estimates[0], basis.to_user)
        models = replace(models, estimates=[estimate])
    if keeps_own:
        return _with_shifts(problem, projection, models, shifts)
    cost = float(pooling.evidence.sums.information[:, 0, 0] @ shifts**2)
    deviance = models.diagnostics.deviance
    if problem.family.has_trials:
        # That of single trials, so that it does not matter how they were totalled into lines.
        deviance = 2 * float(pooling.evidence.sums.loss.sum())
    return replace(models, merging_cost=cost / max(deviance, cost, 1e-300) if plan.slopes_first else 0.0)


def spreads(pooling: Pooling) -> Floats:
    """Each working term's variance between groups, outliers included."""
    point = pooling.posterior
    return point.spread.mean(axis=0)[[term.start for term in pooling.evidence.terms]] * point.dispersion


def fit_each(problem: Problem, sums: Sums, assignment: Ints, cov_type: str) -> tuple[list[UnprunedFit], Sums]:
    """Each model's unpruned fit of its own rows, starting from where its groups' sums put it."""
    size = int(assignment.max()) + 1
    centre = add_by(assignment, sums.at, size) / np.bincount(assignment)[:, None]
    pull = add_by(assignment, sums.score + np.matvec(sums.information, sums.at - centre[assignment]), size)
    return fit_unpruned(
        problem, assignment, centre + solve(add_by(assignment, sums.information, size), pull), cov_type
    )


def _each_alone(
    problem: Problem, prior: Prior, assignment: Ints, estimates: list[UnprunedFit], sums: Sums
) -> Models:
    fits = [
        fit_selected(problem, np.where(assignment == m, 0, -1), prior, sums.take(slice(m, m + 1)), estimate)
        for m, estimate in enumerate(estimates)
    ]
    unseen = fits[0] if len(fits) == 1 else fit_single(problem, prior).model
    return Models.of(fits, estimates, unseen.coefs, sum(fit.diagnostics.log_evidence for fit in fits))


def _predicting(
    problem: Problem, structure: Structure, projection: Projection, keeps_own: bool
) -> tuple[Floats, Floats, Floats]:
    """The models' coefficients, the groups' shifts, and the coefficients of a new group, within any signs."""
    pooling, assignment, rows = projection.pooling, projection.assignment, problem.rows
    coefs, shifts, point = projection.coefs(), projection.own_intercepts(), pooling.posterior
    variances = np.repeat(point.variances.shared, pooling.evidence.sizes) + point.spread.mean(axis=0)
    unseen = constrain(problem, rows.together, point.common.mean[None], variances[None])[0]
    own = coefs[assignment]
    own[:, 0] += shifts * keeps_own
    if structure.sets.max() + 1 < len(own):
        own = matched(problem, structure, own, rows.apart if keeps_own else assignment)
    if not keeps_own:
        coefs[assignment] = own
        return constrain(problem, assignment, coefs, np.tile(variances, (len(coefs), 1))), shifts, unseen
    own = constrain(problem, rows.apart, own, np.tile(variances, (len(own), 1)))
    coefs[assignment], weights = own, pooling.evidence.sums.information[:, 0, 0] + 1e-100
    coefs[:, 0] = np.bincount(assignment, weights * own[:, 0]) / np.bincount(assignment, weights)
    return coefs, own[:, 0] - coefs[assignment, 0], unseen


def _projected(problem: Problem, projection: Projection, coefs: Floats) -> list[ModelFit]:
    pooling, assignment = projection.pooling, projection.assignment
    point, evidence = pooling.posterior, pooling.evidence
    hats = projection.hats()
    leverage = hats @ inverse_root(add_by(assignment, evidence.sums.information, len(coefs))).pseudo_inverse
    statistics = reported_statistics(problem, assignment, coefs, shared=True)
    variances = point.variances.shared * point.dispersion + spreads(pooling)
    factors = whole_log_bayes_factors(evidence, point)
    dispersion = float(point.dispersion) if problem.family.has_dispersion else 1.0
    return [
        ModelFit(
            coefs=coefs[m],
            variances=variances,
            edf=evidence.by_term(np.diag(hats[m])),
            log_bayes_factors=factors,
            leverage=leverage[m],
            diagnostics=statistics.diagnostics(
                m, dispersion=dispersion, converged=pooling.converged, passes=pooling.passes
            ),
        )
        for m in range(len(coefs))
    ]


def _with_shifts(problem: Problem, projection: Projection, models: Models, shifts: Floats) -> Models:
    """The models with each group's own intercept, and the fit of all the rows under those."""
    pooling, fits = projection.pooling, models.fits
    coefs = np.array([fit.coefs for fit in fits])[projection.assignment]
    coefs[:, 0] += shifts
    statistics = reported_statistics(problem, problem.rows.apart, coefs, shared=True)
    edf = pooling.evidence.degrees_of_freedom(pooling.posterior)[0] + sum(fit.edf[1:].sum() for fit in fits)
    diagnostics = replace(
        models.diagnostics, llf=float(statistics.llf.sum()), deviance=float(statistics.deviance.sum())
    )
    return replace(models, diagnostics=diagnostics, edf=float(edf), shifts=shifts)
