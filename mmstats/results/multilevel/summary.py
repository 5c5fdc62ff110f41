"""The summary of a fit with groups."""

from collections.abc import Sequence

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
from mmstats.families import IDENTITY
from mmstats.families.links import LOGIT
from mmstats.inference.outcomes import Comparison, Outcome
from mmstats.multilevel.comparisons import MOST_PAIRS_FOR_HOLM
from mmstats.multilevel.power import USUAL_POWER
from mmstats.records.record import MultilevelRecord
from mmstats.results import troubles
from mmstats.results.overdispersion import overdispersion_blocks
from mmstats.results.parts import combination_blocks, header, trouble_blocks
from mmstats.results.tables import heterogeneity_table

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


def summarise_multilevel(record: MultilevelRecord, pairs: Sequence[Comparison]) -> Summary:
    labels = record.scoring.labels
    blocks: list[Element] = [header(record), Paragraph(multilevel_verdict(record), strong=True)]
    blocks += [Paragraph(line + " See power()." * ("power" in line)) for line in power_line(record)]
    blocks += [_models(record, labels), _coefficients(record, labels), *combination_blocks(record)]
    if record.overall is not None:
        blocks.append(_tests(record, record.overall, labels, pairs))
    lower, upper = map(format_count, record.bounds())
    items = [
        ("Log-likelihood", format_number(record.llf, 6)),
        ("Log evidence", format_number(record.log_evidence, 6)),
        ("Bounds", f"roughly {lower} to {upper} models of this size and precision could be told apart"),
    ]
    blocks += [Fields(items), *overdispersion_blocks(record, labels)]
    return Summary("Multilevel model", blocks + trouble_blocks(troubles.of_multilevel(record)))


def power_line(record: MultilevelRecord) -> list[str]:
    """A sentence for a fit that found no evidence of a difference; else nothing."""
    overall, alpha = record.overall, record.options.alpha
    if overall is None or not overall.log_p > np.log(alpha) or alpha >= USUAL_POWER:
        return []
    sizes = record.power.detectable(USUAL_POWER, None)[1][:, 0]
    if not (sizes > 0).all():
        return []
    typical, largest, link = float(np.median(sizes)), float(sizes.max()), record.family.link
    if typical == np.inf:
        return [
            "The groups are too small for a difference in just one of them to have been seen, or their "
            "features too unlike."
        ]
    unit = {IDENTITY: f"in {record.design.response}", LOGIT: "in log-odds"}.get(link, f"on the {link} scale")
    small = f" ({format_number(largest, 2)} for the least informative group)" * (largest > 1.25 * typical)
    if largest == np.inf:
        small = ", though not in the least informative groups"
    return [
        f"A difference of about {format_number(typical, 2)} {unit} between one group and the rest would have "
        f"been seen with {USUAL_POWER:.0%} power{small}."
    ]


def multilevel_verdict(record: MultilevelRecord) -> str:
    """The conclusion, in a sentence or two."""
    options, overall, n_models = record.options, record.overall, len(record.models)
    groups = count_of(len(record.assignment), "group")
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


def _models(record: MultilevelRecord, labels: list[str]) -> Table:
    small, n_groups = set(record.too_small.tolist()), len(record.assignment)
    parts, models = record.parts[:_MOST_GROUPS_NAMED], record.models[:_MOST_GROUPS_NAMED]
    most = max(_MOST_GROUPS_NAMED if n_groups <= _MOST_GROUPS_NAMED else 400 // len(parts), 3)
    columns = {
        "Model": labels[: len(parts)],
        "Groups": [format_count(len(part)) for part in parts],
        "Rows": [format_count(model.rows if record.totals.sampled else model.count) for model in models],
    }
    if record.family.counts_events and not record.totals.sampled:
        columns["Events"] = [format_count(model.events) for model in models]
    columns["Mean"] = [format_number(model.mean, 3) for model in models]
    names = [
        [name + " (?)" * (g in small) for g, name in zip(part, record.group_names(part), strict=True)]
        for part in parts
    ]
    listed = [", ".join(own) if len(own) <= most else list_names(own, most) for own in names]
    notes = ["(?) Too little data to judge."] * bool(small)
    if len(parts) < len(labels):
        notes.append(f"These are the largest {len(parts)} models; assignment has all {len(labels):,}.")
    # The groups' title is the user's, and may be that of another column.
    titles, rows = (
        [*columns, record.design.group_name or ""],
        list(zip(*columns.values(), listed, strict=True)),
    )
    return Table("Models", titles, rows, "l" + "r" * (len(titles) - 2) + "l", notes, name="models")


def _coefficients(record: MultilevelRecord, labels: list[str]) -> Table:
    params = pd.DataFrame(record.scoring.coefs.T, record.design.columns, labels)
    shown = params.iloc[:, :_MOST_MODELS_SHOWN]
    status = record.per_column(heterogeneity_table(record)["status"])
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
        "Coefficients",
        ["", "Term is", *shown.columns],
        rows,
        "ll" + "r" * shown.shape[1],
        notes,
        2,
        "coefficients",
    )


def _tests(
    record: MultilevelRecord, overall: Outcome, labels: list[str], pairs: Sequence[Comparison]
) -> Table:
    options = record.options
    rows = [_test_row("All groups", overall, overall.log_p)]
    rows += [_test_row(f"{labels[p.first]} - {labels[p.second]}", p.outcome, p.log_p_adjusted) for p in pairs]
    clustered = ", and for clusters" * ("clusters" in record.design.roles)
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
        rule = "Holm" if total <= MOST_PAIRS_FOR_HOLM else "Bonferroni"
        notes.append(f"Adjusted p-values allow for the number of pairs, by {rule}'s rule.")
    if not record.exact:
        notes.append(
            "The search for the largest clique was cut short, and took the largest that it had found."
        )
    titles = ["", "s-score", "Statistic", "df", "p-value", "Adjusted", ""]
    return Table("Tests of equal coefficients", titles, rows, "lrrrrrl", notes, name="tests")


def _test_row(name: str, outcome: Outcome, log_p_adjusted: float) -> list[str]:
    numbers = [
        format_probability(-outcome.statistic / 2),
        format_number(outcome.statistic),
        format_count(outcome.df),
    ]
    mark = "too little data" if np.isnan(outcome.log_p) else stars(log_p_adjusted)
    return [name, *numbers, format_probability(outcome.log_p), format_probability(log_p_adjusted), mark]
