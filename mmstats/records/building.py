"""The record of each kind of fit.

The records of curves, bins and factors with many levels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.design.design import Design
from mmstats.engine.basis import Basis
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.moments import tally
from mmstats.engine.problem import Problem
from mmstats.inference.estimate import Estimate, covariances, triangular
from mmstats.inference.groupwise import PRIOR_DF, GroupScatter
from mmstats.inference.unpruned import UnprunedFit
from mmstats.models.mixture.fit import MixtureFit
from mmstats.models.multilevel.fit import MultilevelFit
from mmstats.models.multilevel.merged import spreads
from mmstats.models.multilevel.questions import GroupTests
from mmstats.models.single import ModelFit
from mmstats.options import Options
from mmstats.records.record import ShapeRecord, SingleRecord
from mmstats.records.several import MixtureRecord, MultilevelRecord, OwnFit
from mmstats.records.translation import Translation
from mmstats.scoring.model import ScoringModel
from mmstats.selection.random_intercepts import RandomInterceptFit


class Weighed(NamedTuple):
    """The fit that chose the curves: by working term of ``basis``, its prior variances, edf and log Bayes
    factors; and its information, over the dispersion."""

    basis: Basis
    variances: Floats
    edf: Floats
    log_bayes_factors: Floats
    information: Floats | None

    @classmethod
    def of(cls, fit: RandomInterceptFit) -> "Weighed":
        point, evidence = fit.ard.posterior, fit.ard.evidence
        return cls(
            *(fit.problem.basis, point.variances.shared * point.dispersion),
            *(evidence.degrees_of_freedom(point), evidence.log_bayes_factors(point)),
            evidence.sums.information[0] / point.dispersion,
        )


def shape_records(
    design: Design,
    problem: Problem,
    levels: RandomInterceptFit | None = None,
    weighed: Weighed | None = None,
    shared: bool = False,
) -> tuple[ShapeRecord, ...]:
    """The coded factors' come first. Where groups have ``shared`` the shapes, their relevance is
    ``weighed``'s."""
    found = _tallied(design, problem)
    for place, factor in enumerate(design.coded.values()):
        assert levels is not None
        found[factor.expression.name] = _with_levels(found[factor.expression.name], levels, place)
    information = weighed.information if weighed and problem.has_curves else None
    cov = None if information is None else inverse_root(information).pseudo_inverse
    for t, (factor, _) in design.layout.main_effects().items():
        if not factor.is_shaped:
            continue
        term = design.spans[t]
        shape = found.get(term.name, ShapeRecord(term.name))
        if weighed and cov is not None and factor.curve:
            shape = replace(shape, prior=_raised_prior(weighed, cov, t, slice(term.start, term.stop)))
        if weighed and shared and (parts := weighed.basis.terms_of(t)):
            shape = replace(
                shape,
                edf=float(weighed.edf[parts].sum()),
                log_bayes_factor=float(weighed.log_bayes_factors[parts].sum()),
            )
        found[term.name] = shape
    return tuple(found.values())


def frozen_shapes(
    record: SingleRecord, problem: Problem, fit: ModelFit, shaped: Sequence[int]
) -> tuple[ShapeRecord, ...]:
    """One model's shapes, for a fit that takes its terms ``shaped`` as they are."""
    found, relevance = {shape.name: shape for shape in record.shapes}, record.relevance
    if not shaped or fit.information is None:
        return record.shapes
    whole = problem.basis.to_user @ inverse_root(fit.information).inverse
    for t in shaped:
        term = record.design.spans[t]
        shape, root = found[term.name], whole[term.start : term.stop]
        if shape.prior is not None:
            gain = shape.prior.T @ inverse_root(shape.prior @ shape.prior.T + root @ root.T).inverse
            values, axes = np.linalg.eigh(np.eye(len(gain)) - gain @ gain.T)
            root = shape.prior @ axes * np.sqrt(np.maximum(values, 0))
        found[term.name] = replace(
            shape,
            edf=float(relevance.edf[t]),
            log_bayes_factor=float(relevance.log_bayes_factor[t]),
            prior=None,
            frozen=triangular(np.pad(root, [(0, 0), (0, len(root))])),
        )
    return tuple(found.values())


def level_effects(levels: RandomInterceptFit | None) -> tuple[Floats, ...]:
    """Those of each coded factor."""
    return tuple(levels.effects[span] for span in levels.factors.spans) if levels else ()


def _tallied(design: Design, problem: Problem) -> dict[str, ShapeRecord]:
    if not (tallied := [factor for factor in design.tallied if factor.levels]):
        return {}
    factors, found = CodedFactors(tuple(factor.n_cells for factor in tallied)), {}
    totals = np.column_stack(
        tally(problem.rows if problem.bare_rows is None else problem.bare_rows, factors.sizes)
    )
    for factor, span in zip(tallied, factors.spans, strict=True):
        members = np.array(factor.binning.members) if factor.binning else np.arange(factor.n_cells)
        cases, response, at_risk, rows = add_by(members, totals[span], members.max() + 1).T
        shape = ShapeRecord(factor.expression.name, rows=rows if problem.is_sampled else cases)
        if factor.has_bins:
            at_risk = (
                at_risk * np.exp(-problem.basis.base) if problem.family.link.is_multiplicative else cases
            )
            shape = replace(shape, cases=cases, response=response, at_risk=at_risk)
        found[shape.name] = shape
    return found


def _with_levels(shape: ShapeRecord, levels: RandomInterceptFit, place: int) -> ShapeRecord:
    dispersion, kept = levels.ard.posterior.dispersion, bool(levels.kept[place])
    return replace(
        shape,
        edf=float(levels.edf[place]),
        log_bayes_factor=levels.log_bayes_factor(place),
        precision=float(1 / (levels.variances[place] * dispersion)) if kept else np.inf,
        errors=np.sqrt(levels.raised_variances(place) * dispersion),
    )


def _raised_prior(weighed: Weighed, cov: Floats, source: int, span: slice) -> Floats | None:
    """Each part's variance is raised by its standard error: an estimate of zero does not prove a curve
    straight."""
    basis, parts, own = weighed.basis, weighed.basis.terms_of(source), weighed.basis.columns_of(source)
    sizes, cov = [basis.terms[t].width for t in parts], cov[own[:, None], own]
    if not (parts and np.isfinite(weighed.variances[parts]).all() and np.isfinite(cov).all()):
        return None
    owner, variances = np.repeat(np.arange(len(parts)), sizes), np.repeat(weighed.variances[parts], sizes)
    projector = inverse_root(cov + np.diag(variances)).pseudo_inverse
    scale = np.abs(projector).max() + 1e-100
    curvature = np.bincount(owner, ((projector / scale) ** 2 * (owner[:, None] == owner)).sum(axis=1)) / 2
    root = basis.to_user[span][:, own] * np.sqrt(variances + 1 / scale / np.sqrt(curvature + 1e-30)[owner])
    return triangular(np.pad(root, [(0, 0), (0, len(root))]))


def single_record(
    design: Design,
    options: Options,
    problem: Problem,
    fit: ModelFit,
    unpruned: UnprunedFit | None,
    levels: RandomInterceptFit | None,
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
    by_term = np.logical_or.reduceat(fit.not_estimable, [term.start for term in design.spans], axis=1)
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
