"""The records of curves, bins and factors with many levels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding import Design
from mmstats.engine.basis import Basis
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.problem import Problem
from mmstats.engine.tallies import tally
from mmstats.inference.estimate import triangular
from mmstats.records.record import ShapeRecord, SingleRecord
from mmstats.selection.credibility import Credibility
from mmstats.single import ModelFit


class Weighed(NamedTuple):
    """The fit that chose the curves: by working term of ``basis``, its prior variances, edf and log Bayes
    factors; and its information, over the dispersion."""

    basis: Basis
    variances: Floats
    edf: Floats
    log_bayes_factors: Floats
    information: Floats | None

    @classmethod
    def of(cls, fit: Credibility) -> "Weighed":
        point, evidence = fit.ard.posterior, fit.ard.evidence
        return cls(
            *(fit.problem.basis, point.variances.shared * point.dispersion),
            *(evidence.degrees_of_freedom(point), evidence.log_bayes_factors(point)),
            evidence.sums.information[0] / point.dispersion,
        )


def shape_records(
    design: Design,
    problem: Problem,
    levels: Credibility | None = None,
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
        term = design.terms[t]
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
        term = record.design.terms[t]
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


def level_effects(levels: Credibility | None) -> tuple[Floats, ...]:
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


def _with_levels(shape: ShapeRecord, levels: Credibility, place: int) -> ShapeRecord:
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
