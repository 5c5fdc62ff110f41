"""The summary of a fit with groups."""

import numpy as np
import pandas as pd

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import (
    STAR_LEGEND,
    count_of,
    format_count,
    format_number,
    format_probability,
    list_names,
    stars,
)
from mmstats.inference.equality import Outcome
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results import terms, troubles
from mmstats.results.comparisons import Comparison
from mmstats.results.context import Context
from mmstats.results.detectable import power_line
from mmstats.results.model_record import model_records
from mmstats.results.overdispersion import overdispersion_blocks
from mmstats.results.summary_parts import combination_blocks, has_events, header, trouble_blocks

_MOST_MODELS_SHOWN = 24
_MOST_GROUPS_NAMED = 200
_NULLS = {
    "robust": "The p-values come from the robust null, which allows for unequal variances and overdispersion",
    "chi2": (
        "The p-values come from the chi-squared null (F, if the dispersion is estimated), which trusts the "
        "family's variance"
    ),
    "permutation": "The p-values come from shuffling rows between the groups",
}


def summarise_multilevel(
    context: Context,
    fit: MultilevelFit,
    params: pd.DataFrame,
    heterogeneity: pd.DataFrame,
    combinations: pd.DataFrame,
    pairs: list[Comparison],
    bounds: tuple[int, int],
) -> Summary:
    labels = list(params.columns)
    blocks: list[Element] = [header(context), Paragraph(verdict(context, fit), strong=True)]
    blocks += map(Paragraph, power_line(context, fit))
    blocks += [_models(context, fit, labels), _coefficients(context, params, heterogeneity)]
    blocks += combination_blocks(combinations)
    if fit.overall is not None:
        blocks.append(_tests(context, fit, fit.overall, labels, pairs))
    lower, upper = map(format_count, bounds)
    items = [
        ("Log-likelihood", format_number(sum(model.llf for model in fit.models), 6)),
        ("Log evidence", format_number(fit.log_evidence, 6)),
        ("Bounds", f"roughly {lower} to {upper} models of this size and precision could be told apart"),
    ]
    records = dict(zip(labels, model_records(context, fit), strict=True))
    blocks += [Fields(items), *overdispersion_blocks(records)]
    return Summary("Multilevel model", blocks + trouble_blocks(troubles.of_multilevel(context, fit, labels)))


def verdict(context: Context, fit: MultilevelFit) -> str:
    """The conclusion, in a sentence or two."""
    options, overall, n_models = context.options, fit.overall, len(fit.models)
    groups = count_of(len(fit.assignment), "group")
    if overall is None:
        return "There is only one group, and so one model."
    if np.isnan(overall.log_p):
        test = f"There is too little data to judge whether the {groups} differ"
    elif overall.rejects(options.alpha):
        test = f"The {groups} differ (p = {format_probability(overall.log_p)})"
    else:
        test = f"There is no evidence that the groups differ (p = {format_probability(overall.log_p)})"
    if not options.merge:
        return f"{test}. Each has its own model, as merge=False asks."
    if n_models == 1 and overall.rejects(options.alpha):
        return (
            f"{test}, but they cannot be parted into models that differ from each other, "
            "so they share 1 model."
        )
    if n_models == 1:
        return f"{test}: {groups} share 1 model."
    if not overall.rejects(options.alpha):
        return f"{test}. merge={options.merge!r} leaves {n_models:,} models, which may well be chance."
    return (
        f"{groups} need {n_models:,} models: one model for all is rejected (p = "
        f"{format_probability(overall.log_p)})."
    )


def _models(context: Context, fit: MultilevelFit, labels: list[str]) -> Table:
    totals, small = context.totals, set(troubles.too_small(context).tolist())
    parts = fit.partition.parts[:_MOST_GROUPS_NAMED]
    most = max(_MOST_GROUPS_NAMED if len(fit.assignment) <= _MOST_GROUPS_NAMED else 400 // len(parts), 3)
    rows = []
    for label, part in zip(labels, parts, strict=False):
        members = list(part)
        names = [
            name + " (?)" * (g in small) for g, name in zip(part, context.group_names(part), strict=True)
        ]
        mean = totals.weighted_response[members].sum() / totals.weight[members].sum()
        events = [format_count(totals.response[members].sum())] * has_events(context)
        listed = ", ".join(names) if len(names) <= most else list_names(names, most)
        rows.append(
            [
                label,
                format_count(len(part)),
                format_count(totals.count[members].sum()),
                *events,
                format_number(mean, 3),
                listed,
            ]
        )
    titles = [
        "Model",
        "Groups",
        "Rows",
        *["Events"] * has_events(context),
        "Mean",
        context.design.group_name or "",
    ]
    notes = ["(?) Too little data to judge."] * bool(small)
    if len(parts) < len(labels):
        notes.append(f"These are the largest {len(parts)} models; assignment has all {len(labels):,}.")
    return Table("Models", titles, rows, "l" + "r" * (len(titles) - 2) + "l", notes)


def _coefficients(context: Context, params: pd.DataFrame, heterogeneity: pd.DataFrame) -> Table:
    shown = params.iloc[:, :_MOST_MODELS_SHOWN]
    status = terms.per_column(context, heterogeneity["status"])
    rows = [
        [name, state, *map(format_number, values)]
        for name, state, values in zip(shown.index, status, shown.to_numpy(), strict=True)
    ]
    notes = []
    if shown.shape[1] < params.shape[1]:
        notes.append(f"These are the largest {shown.shape[1]} models; params has all {params.shape[1]:,}.")
    notes.append(
        'These marks come from the evidence, and are not tests: about one term in three "varies" a little by '
        'chance. For standard errors and tests, see tidy() or models["M1"].summary().'
    )
    return Table(
        "Coefficients", ["", "Term is", *shown.columns], rows, "ll" + "r" * shown.shape[1], notes, stub=2
    )


def _tests(
    context: Context, fit: MultilevelFit, overall: Outcome, labels: list[str], pairs: list[Comparison]
) -> Table:
    options = context.options
    rows = [_test_row("All groups", overall, overall.log_p)]
    rows += [_test_row(f"{labels[p.first]} - {labels[p.second]}", p.outcome, p.log_p_adjusted) for p in pairs]
    clustered = ", and for clusters" * ("clusters" in context.design.roles)
    notes = [STAR_LEGEND, f"{_NULLS[options.null]}{clustered}."]
    total = len(labels) * (len(labels) - 1) // 2
    if len(pairs) < total:
        which = f"These are the {len(pairs)} {'closest' if options.merge else 'furthest'} pairs; " * bool(
            pairs
        )
        notes.append(f"{which}comparisons has all {total:,} pairs.")
    if total and options.merge == "tree":
        notes.append(
            "A pair's own p-value is optimistic, because its groups were chosen to differ. Report the "
            "adjusted one: it is no smaller than that of the test which parted them."
        )
    elif total and options.merge:
        notes.append(
            f"merge={options.merge!r} tests sets of groups that were built to look different, so it often "
            "finds models in pure noise, and a pair's own p-value is too small. The adjusted one allows "
            "for the number of pairs, and is no smaller than that of all groups. merge='tree' is safer."
        )
    elif total:
        notes.append("Adjusted p-values allow for the number of pairs.")
    if not fit.partition.exact:
        notes.append(
            "The search for the largest clique was cut short, and took the largest that it had found."
        )
    titles = ["", "s-score", "Statistic", "df", "p-value", "Adjusted", ""]
    return Table("Tests of equal coefficients", titles, rows, "lrrrrrl", notes)


def _test_row(name: str, outcome: Outcome, log_p_adjusted: float) -> list[str]:
    numbers = [
        format_probability(-outcome.statistic / 2),
        format_number(outcome.statistic),
        format_count(outcome.df),
    ]
    mark = "too little data" if np.isnan(outcome.log_p) else stars(log_p_adjusted)
    return [name, *numbers, format_probability(outcome.log_p), format_probability(log_p_adjusted), mark]
