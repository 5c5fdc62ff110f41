"""The record of each kind of fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.encoding import Design
from mmstats.engine.problem import Problem
from mmstats.inference.estimate import Estimate, covariances
from mmstats.inference.groupwise import PRIOR_DF, GroupScatter
from mmstats.inference.unpruned import UnprunedFit
from mmstats.mixture.fit import MixtureFit
from mmstats.multilevel.fit import MultilevelFit
from mmstats.multilevel.models import spreads
from mmstats.multilevel.questions import GroupTests
from mmstats.options import Options
from mmstats.records.mixture import MixtureRecord
from mmstats.records.multilevel import MultilevelRecord, OwnFit
from mmstats.records.record import SingleRecord
from mmstats.records.shapes import Weighed, level_effects, shape_records
from mmstats.records.translation import Translation
from mmstats.scoring.model import ScoringModel
from mmstats.selection.credibility import Credibility
from mmstats.single import ModelFit


def single_record(
    design: Design,
    options: Options,
    problem: Problem,
    fit: ModelFit,
    unpruned: UnprunedFit | None,
    levels: Credibility | None,
) -> SingleRecord:
    translation = Translation(design, problem)
    weighed = (
        Weighed(problem.basis, fit.variances, fit.edf, fit.log_bayes_factors, fit.information)
        if unpruned
        else None
    )
    return SingleRecord(
        scoring=ScoringModel(
            design, problem.family, translation.predicting([fit.coefs]), effects=level_effects(levels)
        ),
        shapes=shape_records(design, problem, levels, weighed),
        options=options,
        columns=translation.columns(),
        totals=translation.totals(),
        models=translation.models([fit], [unpruned] if unpruned else [], [None]),
    )


def multilevel_record(
    design: Design, options: Options, fit: MultilevelFit, tests: GroupTests, first: SingleRecord | None = None
) -> MultilevelRecord:
    """Any shapes and levels that were frozen are those of the model ``first``."""
    problem, structure, merged, own = fit.problem, fit.structure, fit.merged, fit.merged.own
    translation, assignment = Translation(design, problem), structure.assignment
    coefs = translation.predicting([*(model.coefs for model in fit.models), merged.unseen])
    by_term = np.logical_or.reduceat(fit.not_estimable, [term.start for term in design.terms], axis=1)
    by_term[problem.totals.count <= len(tests.own)] = False
    # Shrinking leaves a trace of residual, so it is the groups' own fits that show perfection.
    plain = tests.scatter(trusting=True)
    perfect = (
        plain.kind == "equal"
        and plain.df.sum() > 0
        and translation.is_perfect(plain.fits.squares[plain.df > 0].sum())
    )
    *posteriors, unseen = _posteriors(translation, fit, plain, options.shrink)
    several = _of_several(
        translation, options, fit.models, fit.estimates, spreads(structure.pooling), options.shrink
    )
    if options.shrink:
        information = np.einsum("gjj->", tests.sums.information) / len(fit.models) / problem.basis.width
        several["precision"] = float(information / structure.pooling.posterior.dispersion)
    return MultilevelRecord(
        **several,
        scoring=ScoringModel(
            design,
            problem.family,
            coefs[:-1],
            assignment,
            coefs[-1],
            shifts=None if own is None else own.shifts,
            effects=first.scoring.effects if first else level_effects(fit.levels),
        ),
        shapes=()
        if first
        else shape_records(
            design, problem, fit.levels, Weighed.of(fit.shapes) if fit.shapes else None, shared=True
        ),
        models=translation.models(fit.models, fit.estimates, structure.parts),
        llf=own.llf if own else sum(model.llf for model in fit.models),
        log_evidence=merged.log_evidence + (fit.levels.occam if fit.levels else 0),
        converged=all(model.converged for model in fit.models),
        perfect=bool(perfect),
        steps=tuple(fit.steps),
        tree=fit.tree,
        exact=structure.first is None or structure.first.partition.exact,
        overall=fit.overall,
        posteriors=tuple(posteriors),
        unseen=unseen,
        information=fit.information,
        not_estimable=tuple(tuple(np.flatnonzero(groups).tolist()) for groups in by_term.T),
        separated=tuple(np.flatnonzero(fit.separated).tolist()),
        sets=_slope_sets(problem, fit),
        roots=tuple(fit.roots),
        common=translation.estimates([fit.posteriors.common.estimate])[0],
        ordered=design.grouping is not None and design.grouping.ordered and options.merge == "tree",
        merging_cost=merged.merging_cost,
        missed_curves=fit.missed_curves,
        own=OwnFit(own.deviance, own.edf) if own else None,
    )


def mixture_record(design: Design, options: Options, problem: Problem, fit: MixtureFit) -> MixtureRecord:
    translation, basis, parts = Translation(design, problem), problem.basis, fit.components
    fits, unpruned = [part.model for part in parts], [part.estimate for part in parts]
    shares = np.array([part.proportion for part in parts])
    squares = shares @ (fit.mixture.coefs - np.average(fit.mixture.coefs, axis=0, weights=shares)) ** 2
    spread = np.array([squares[term.start : term.stop].mean() for term in basis.terms])
    models = []
    for model, part in zip(translation.models(fits, unpruned, [None] * len(parts)), parts, strict=True):
        share = part.rows / model.rows
        expected = {name: getattr(model, name) * share for name in ("rows", "count", "events")}
        measures = None if model.is_unpruned else translation.measures(part.unpruned, None)
        models.append(
            replace(model, **expected, lines=float(np.round(model.lines * share)), unpruned=measures)
        )
    gate = fit.mixture.gate @ fit.gating.to_user.T
    membership = None if fit.of_groups is None else fit.of_groups.T
    return MixtureRecord(
        **_of_several(translation, options, fits, unpruned, spread, one_prior=False),
        scoring=ScoringModel(
            design, problem.family, translation.coefs(fit.mixture.coefs), gate=gate, membership=membership
        ),
        models=tuple(models),
        shapes=shape_records(design, problem),
        llf=fit.llf,
        log_evidence=fit.log_evidence,
        converged=fit.converged,
        perfect=fit.perfect,
        pairs=tuple(fit.pairs),
        proportions=shares,
        gate_rank=fit.gating.width,
        joint=_joint(translation, fit),
        identification=fit.identification,
        starts=tuple(fit.starts),
        merges=tuple(fit.merges),
        tests=tuple(fit.tests),
        emptied=fit.emptied,
        met_collapse=fit.met_collapse,
        trace=fit.trace,
    )


def _of_several(
    translation: Translation,
    options: Options,
    fits: Sequence[ModelFit],
    unpruned: Sequence[UnprunedFit],
    spread: Floats,
    one_prior: bool,
) -> dict[str, Any]:
    """``spread`` is the variance of one coefficient of each working term. Unless the models have
    ``one_prior``, a term shows its lowest precision, and the evidence that all of them would lose."""
    basis, factors = translation.problem.basis, [fit.log_bayes_factors for fit in fits]
    covs = np.array([fit.cov for fit in unpruned])
    covs = covs[~np.isnan(covs).any(axis=(1, 2))]
    return {
        "options": options,
        "columns": translation.columns(),
        "totals": translation.totals(),
        "joint_relevance": translation.relevance(
            np.max([fit.variances for fit in fits], axis=0),
            np.sum([fit.edf for fit in fits], axis=0),
            factors[0] if one_prior else np.sum(factors, axis=0),
        ),
        "spread": np.sqrt(translation.share_out(spread * [term.width for term in basis.terms])),
        "length": max(float(np.linalg.norm(fit.coefs)) for fit in fits),
        "precision": float(
            np.einsum("gjj->", np.linalg.pinv(covs, hermitian=True)) / max(len(covs), 1) / basis.width
        ),
    }


def _slope_sets(problem: Problem, fit: MultilevelFit) -> Ints:
    """Each model's, the largest first."""
    slopes = np.array([model.coefs[int(problem.basis.has_constant) :] for model in fit.models])
    sets = np.unique(slopes, axis=0, return_inverse=True)[1].ravel()
    sizes = np.bincount(sets[fit.structure.assignment], problem.totals.count)
    return np.argsort(np.lexsort((np.unique(sets, return_index=True)[1], -sizes)))[sets]


def _posteriors(
    translation: Translation, fit: MultilevelFit, plain: GroupScatter, of_groups: bool
) -> list[Estimate]:
    """Each group's if ``of_groups``, and last that of a group that the fit never saw. ``plain`` has the
    dispersions of new values."""
    basis, posteriors = translation.problem.basis, fit.posteriors
    means, covs = (part[None] for part in posteriors.of_new_group())
    dispersions, dfs = [plain.pooled], [max(len(plain.df) - 1.0, 1.0)]
    if of_groups:
        means, covs = map(np.concatenate, zip(posteriors.of_groups(), (means, covs), strict=True))
        own = plain.pooled + (plain.dispersion - plain.pooled) * (1 - PRIOR_DF / (plain.df + PRIOR_DF))
        dispersions, dfs = [*own.tolist(), *dispersions], [*posteriors.df.tolist(), *dfs]
    known = np.nan_to_num(dispersions, nan=posteriors.pooling.posterior.dispersion).tolist()
    return list(map(Estimate, basis.user_coefs(means), covariances(basis.to_user, covs), known, dfs))


def _joint(translation: Translation, fit: MixtureFit) -> Estimate:
    """The estimate of all that the mixture's mean depends on, which is not the dispersions."""
    mixture, gating = fit.unpruned, fit.gating
    one = linalg.block_diag(
        translation.problem.basis.to_user, np.zeros((0, mixture.log_dispersion.shape[1])), gating.to_user
    )
    (cov,) = covariances(np.kron(np.eye(mixture.size), one), fit.cov[None])
    return Estimate(
        np.hstack([translation.coefs(mixture.coefs), mixture.gate @ gating.to_user.T]).ravel(), cov
    )
