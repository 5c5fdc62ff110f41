"""What went wrong in a fit, in sentences with names. `fit` warns of these once, and summaries repeat them."""

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.display.numbers import count_of, list_names
from mmstats.inference.unpruned import UnprunedFit
from mmstats.mixture.fit import MixtureFit
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results.context import Context
from mmstats.results.model_record import ModelRecord
from mmstats.results.terms import kept_terms, membership, per_column, term_index

_PERFECT = "The fit is perfect: the residuals are only rounding, so the tests mean nothing."
_WEAK_PRIOR = (
    "so maximum likelihood has no finite answer. The unpruned fit has a weak prior, and its tests are rough."
)


def of_model(record: ModelRecord) -> list[str]:
    """The trouble of one model."""
    context, estimate = record.context, record.estimate
    found = _of_design(context) + _of_selection(context, record.fit.variances)
    found += _of_response(context, *map(record.total, _events(context)))
    if estimate is None:
        found.append(
            "There are more columns than rows. Terms were added one at a time, each against odds that "
            "allow for their number, and there are no standard errors or p-values."
        )
    elif estimate.separated:
        found.append(f"The response is separated{_separators(context, estimate)}, {_WEAK_PRIOR}")
    elif np.isnan(estimate.cov).any():
        found.append(
            "There are too few rows or clusters for so many columns, so there are no standard errors."
        )
    elif _is_perfect(context, record.fit.deviance, record.total(context.totals.weighted_square)):
        found.append(_PERFECT)
    if estimate is not None and (not_estimable := ~estimate.is_estimable(context.basis.to_user)).any():
        found.append(
            f"Not estimable from these rows: {list_names(np.array(context.design.columns)[not_estimable])}."
        )
    return found + _of_search(context, record.fit.converged, estimate is not None and estimate.separated)


def of_multilevel(context: Context, fit: MultilevelFit, labels: list[str]) -> list[str]:
    """The trouble of a fit with groups."""
    found, totals = _of_several(context, [model.variances for model in fit.models]), context.totals
    found += _not_estimable_terms(context, fit)
    names = [
        f"{labels[m]} ({list_names(context.group_names(fit.partition.parts[m]), 3)})"
        + _separators(context, estimate)
        for m, estimate in enumerate(fit.estimates)
        if estimate.separated
    ]
    if names:
        found.append(f"The response is separated in {list_names(names, 5)}, {_WEAK_PRIOR}")
    sizes = np.bincount(fit.assignment)[fit.assignment]
    if len(hidden := np.flatnonzero(fit.separated & (sizes > 1))):
        found.append(
            f"The response is separated within {_groups(context, hidden)}. "
            "Sharing a model keeps the fit finite."
        )
    if unsure := [labels[m] for m, estimate in enumerate(fit.estimates) if np.isnan(estimate.cov).any()]:
        found.append(f"There are too few rows or clusters for standard errors in {list_names(unsure)}.")
    df_resid = np.bincount(fit.assignment, totals.count) - [estimate.rank for estimate in fit.estimates]
    # Shrinking leaves a trace of residual, so it is the unpruned fits that show perfection.
    squares = np.nansum(df_resid * [estimate.dispersion for estimate in fit.estimates])
    if _is_perfect(context, squares, totals.weighted_square.sum()):
        found.append(_PERFECT)
    converged = all(part.converged for parts in (fit.models, fit.estimates) for part in parts)
    return found + _of_search(context, converged, bool(names))


def of_mixture(context: Context, fit: MixtureFit) -> list[str]:
    """The trouble of a mixture."""
    found = _of_several(context, [component.model.variances for component in fit.components])
    known = fit.identification
    if known.held:
        found.append(
            "Maximum likelihood has no single finite answer, as when a component has no events, or it or the "
            "gate separates the rows. The unpruned fit has a weak prior, and its standard errors are rough."
        )
    if known.weak:
        found.append(
            f"The mixture is weakly identified: in its worst direction the data hold {known.retained:.1%} of "
            "the information that known labels would give. Quite different components may fit nearly as well."
        )
    if known.perfect:
        found.append(_PERFECT)
    if fit.met_collapse:
        found.append(
            "A component shrank onto rows that it fits exactly, and was removed. If the response has few "
            "values or many ties, this family does not suit it, and nor do the tests."
        )
    if not fit.converged:
        found.append(
            "The mixture did not converge, so its numbers may be off. Raise Control(max_iterations=...)."
        )
    return found


def _of_several(context: Context, variances: list[Floats]) -> list[str]:
    """The trouble that any fit of several models can have. ``variances`` are those of each model's prior."""
    found = _of_design(context) + _of_selection(context, np.max(variances, axis=0))
    if context.design.grouping is None:
        return found + _of_response(context, *_events(context).sum(axis=1))
    return found + _of_groups(context)


def _of_selection(context: Context, variances: Floats) -> list[str]:
    features = term_index(context) != "Intercept"
    if not membership(context)[features].any() or kept_terms(context, variances)[features].any():
        return []
    return ["Every term was pruned, so the predictions ignore the features."]


def _events(context: Context) -> Floats:
    """By group, the events and the trials without one; infinity where the family has no such thing."""
    totals, family = context.totals, context.family
    endless = np.full(len(totals.count), np.inf)
    misses = totals.count - totals.response if family.has_trials else endless
    return np.array([totals.response if family.has_zeros else endless, misses])


def _of_response(context: Context, events: float, misses: float) -> list[str]:
    if events > 0 and misses > 0:
        return []
    return [f"There are {'only' if events > 0 else 'no'} events: {context.design.response} never varies."]


def _of_groups(context: Context) -> list[str]:
    found = []
    if len(context.totals.count) == 1:
        found.append(
            f"There is a single group, {context.group_names([0])[0]}, so there is nothing to compare."
        )
    elif len(small := too_small(context)):
        found.append(
            f"Too little data to judge {_groups(context, small)}: a group needs more rows than the "
            f"{count_of(context.basis.width, 'coefficient')}. "
            "Sharing a model does not show that it is the same."
        )
    for word, counts in zip(("no", "only"), _events(context), strict=True):
        if (counts <= 0).any():
            found.append(f"There are {word} events in {_groups(context, np.flatnonzero(counts <= 0))}.")
    if repeated := _terms_of_groups(context):
        found.append(
            f"The groups column is also in the formula, in {list_names(repeated)}. Groups that differ only "
            "in that way can share a model. Leave it out of the formula to compare them in full."
        )
    return found


def _terms_of_groups(context: Context) -> list[str]:
    assert context.design.grouping is not None
    columns = set(context.design.grouping.columns)
    return [term.name for term in context.design.terms if columns.intersection(term.variables)]


def _of_design(context: Context) -> list[str]:
    design, found = context.design, []
    for layout in filter(None, (design.layout, design.gating_layout)):
        found += [
            f"{factor.expression.name} is {factor.levels[0]!r} in every row used, "
            "so it has no effect to estimate."
            for factor in layout.factors.values()
            if factor.levels is not None and len(factor.levels) == 1
        ]
    if context.basis.aliased:
        names = list_names(design.columns[column] for column in context.basis.aliased)
        found.append(f"Left out, being constant or an exact combination of earlier columns: {names}.")
    return list(dict.fromkeys(found))


def _not_estimable_terms(context: Context, fit: MultilevelFit) -> list[str]:
    """Notes on the terms that a group of fair size cannot estimate by itself."""
    not_estimable = fit.not_estimable.copy()
    not_estimable[too_small(context)] = False
    term_of = per_column(context, term_index(context))
    by_term = {
        term: not_estimable[:, term_of == term].any(axis=1)
        for term in dict.fromkeys(term_of[not_estimable.any(axis=0)])
    }
    cases = [
        f"{term} in "
        + ("every group" if groups.all() else list_names(context.group_names(np.flatnonzero(groups)), 3))
        for term, groups in by_term.items()
        if term not in ("Intercept", *_terms_of_groups(context))
    ]
    if not cases:
        return []
    listed = "; ".join(cases[:5]) + (f"; and {len(cases) - 5} more" if len(cases) > 5 else "")
    return [
        f"A level is absent, or a feature is constant, so the tests leave out what cannot be seen: {listed}."
    ]


def too_small(context: Context) -> Ints:
    """The groups that have no more rows than coefficients."""
    return np.flatnonzero(context.totals.count <= context.basis.width)


def _of_search(context: Context, converged: bool, separated: bool) -> list[str]:
    found = []
    if not converged:
        found.append(
            "The fit did not converge, so its numbers may be off. Raise Control(max_iterations=...)."
        )
    if context.family.is_restricted and (separated or not converged):
        found.append(
            f"The {context.family.link} link may be pushing means out of range: try the default link."
        )
    return found


def _groups(context: Context, groups: Ints) -> str:
    return f"{'group' if len(groups) == 1 else 'groups'} {list_names(context.group_names(groups))}"


def _is_perfect(context: Context, deviance: float, size: float) -> bool:
    if not context.family.is_unbounded:
        return context.family.has_dispersion and deviance <= 1e-13 * context.totals.weight.sum()
    totals = context.totals
    scatter = totals.weighted_square.sum() - totals.weighted_response.sum() ** 2 / totals.weight.sum()
    return deviance <= 1e-20 * max(scatter, 0) + 1e-28 * size


def _separators(context: Context, estimate: UnprunedFit) -> str:
    """The columns along which the likelihood keeps rising."""
    moved = np.abs(context.basis.to_user @ estimate.separating_direction) * np.sqrt(
        np.diag(context.moments.cov)
    )
    if moved.max() <= 1e-3 * np.abs(estimate.separating_direction).max():
        return ""
    return f" by {list_names(np.array(context.design.columns)[moved > 0.1 * moved.max()], 5)}"
