"""The pieces that all summaries share.

What a summary says of a response that varies more than its family allows.

The summary's rows for terms that are read as a whole: curves, bins, large factors and combinations.
"""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
from scipy import special

from mmstats.arrays import Bools
from mmstats.data.frames import ARRAY, is_array
from mmstats.design.groupings import Grouping, KMeansGroups, SearchedGroups
from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.numbers import (
    count_of,
    format_count,
    format_number,
    format_probability,
    list_names,
    stars,
)
from mmstats.options import Options
from mmstats.records.record import ModelRecord, Record
from mmstats.tables.coefficients import combination_table, relevance_table

COVARIANCES = {
    "nonrobust": "model-based",
    **{name: f"sandwich ({name})" for name in ("HC0", "HC1", "HC2", "HC3")},
    "cluster": "cluster-robust",
}


def header(record: Record, *extra: tuple[str, str]) -> Fields:
    """The call, the family, the event, and the rows used and dropped."""
    design, counts = record.design, record.design.counts
    items = [("Call", _call(record)), ("Family", _family(record))]
    if design.event is not None:
        items.append(("Event", design.event))
    rows = f"{format_count(counts.used)} used"
    total = record.totals.count.sum()
    if record.totals.sampled:
        told = "sampling_weights" in design.roles
        why = (
            "Sampling weights"
            if told
            else "They cannot be numbers of rows, so they are taken for sampling weights"
        )
        extra = (("Weights", f"{why}, worth {format_count(round(total))} rows drawn at random"), *extra)
    elif total != counts.used:
        rows += f", standing for {format_count(total)}"
    reasons = ", ".join(f"{reason}: {format_count(count)}" for reason, count in counts.dropped.items())
    rows += (
        f"; {format_count(counts.total - counts.used)} dropped ({reasons})" if reasons else "; none dropped"
    )
    return Fields([*items, ("Rows", rows), *extra])


def combination_blocks(record: Record) -> list[Element]:
    """The collinear sets, if there are any."""
    if not record.columns.sets:
        return []
    table = combination_table(record)
    rows = [
        [
            " ".join(
                f"{'+' if sign > 0 else '-'} {weight:.2f} {term}"
                for term, weight, sign in members[["term", "weight", "sign"]].to_numpy()
            ).removeprefix("+ "),
            f"{members['correlation'].iloc[0]:.2f}",
            "yes" if members["enough"].iloc[0] else "no",
        ]
        for _, members in table.groupby("set")
    ]
    note = (
        "Weights apply to the standardised features. Where the combination was not enough, their "
        "differences stay."
    )
    return [
        Table(
            "Collinear features",
            ["Combination", "Least |corr|", "Enough alone"],
            rows,
            "lrl",
            [note],
            name="combinations",
        )
    ]


def evidence_verdict(record: Record) -> str:
    """How many terms the evidence keeps, and which it drops."""
    terms = {name: each.kept for name, each in record.term_relevance().items() if name != "Intercept"}
    if not any(terms.values()):
        how = " with the sign asked for" * bool(record.options.signs)
        return f"The evidence keeps no term: no feature helps to predict{how}."
    lost = [name for name, kept in terms.items() if not kept]
    dropped = f", and drops {list_names(lost, 6)}" if lost else ""
    within = "Within the signs asked for, the" if record.options.signs else "The"
    return f"{within} evidence keeps {len(terms) - len(lost):,} of {count_of(len(terms), 'term')}{dropped}."


def trouble_blocks(warnings: list[str]) -> list[Element]:
    return [Paragraph(f"Warning: {text}") for text in warnings]


def _call(record: Record) -> str:
    design, defaults = record.design, Options()
    arguments = [f'"{design.formula}"']
    if design.grouping is not None:
        arguments.append(f"groups={_groups(design.grouping)}")
    arguments += [f"{role}={_column(column, role)}" for role, column in design.role_columns.items()]
    hidden = ("control", "keep", "combine") if design.refitted else ("control",)
    for field in fields(Options):
        value = getattr(record.options, field.name)
        if field.name not in hidden and value != getattr(defaults, field.name) and value != "cluster":
            arguments.append(f"{field.name}={value!r}")
    return f"{'refit' if design.refitted else 'fit'}({', '.join(arguments)})"


def _groups(grouping: Grouping) -> str:
    if isinstance(grouping, SearchedGroups):
        return "<searched>"
    if isinstance(grouping, KMeansGroups):
        return f"<{len(grouping.values)} k-means segments>"
    columns = [_column(column, "groups") for column in grouping.columns]
    return columns[0] if len(columns) == 1 else f"[{', '.join(columns)}]"


def _column(column: str, argument: str) -> str:
    return ARRAY if is_array(column, argument) else f'"{column}"'


def _family(record: Record) -> str:
    family, design = record.family, record.design
    text = f"{family.title}, {family.link} link"
    if family.parameter is not None:
        text += f", {family.parameter_name} {format_number(family.parameter)}"
        text += " (estimated)" * (design.family.parameter is None)
    return text + " (chosen from the response)" * design.family_guessed


def firth_note(record: Record) -> str:
    curved = any(factor.is_smooth for factor in record.design.terms.values())
    why = "The ends of a curve may have few events" if curved else "Events are few for some coefficients"
    return f"{why}, so the unpruned fit is Firth's penalised likelihood."


def overdispersion_blocks(record: Record, labels: Sequence[str]) -> list[Element]:
    """A note on the models of one fit whose standard errors ignore overdispersion, or cannot measure it.

    A lone model's label is empty.
    """
    family, models = record.design.family, dict(zip(labels, record.models, strict=True))
    plain = {
        label: model
        for label, model in models.items()
        if (family.is_fixed_count or model.count > model.rows)
        and not record.family.has_dispersion
        and (estimate := model.estimate()) is not None
        and estimate.cov_type == "nonrobust"
    }
    blocks: list[Element] = []
    if not record.options.trusts_variance:
        # A pooled estimate takes the family's variance only where the tests do, and their note says so.
        plain = {
            label: model
            for label, model in plain.items()
            if (estimate := model.estimate()) and not estimate.is_pooled
        }
    if saturated := [label for label, model in plain.items() if model.rows <= record.columns.rank]:
        blocks.append(
            Paragraph(
                f"No residual degrees of freedom are left{_in_models(saturated)}, so the standard errors "
                "can only trust the family's variance."
            )
        )
    if ignored := {label: ratio for label, model in plain.items() if (ratio := _clear_dispersion(model))}:
        text = (
            f"The response{_in_models(list(ignored))} varies {'up to ' * (len(ignored) > 1)}"
            f"{format_number(max(ignored.values()), 3)} times as much as this family allows, so "
            f"{'these' if '' in ignored else 'its'} standard errors are too small. Refit with "
            "cov_type='sandwich'."
        )
        blocks.append(Paragraph(text, strong=True))
    return blocks


def _in_models(labels: list[str]) -> str:
    return f" in {list_names(labels, 6)}" if any(labels) else ""


def _clear_dispersion(model: ModelRecord) -> float | None:
    """Pearson's dispersion if it is well above 1, and not by chance."""
    pearson, df_resid = model.diagnostics.pearson, model.rows - model.edf
    clear = df_resid >= 1 and pearson >= 1.2 * df_resid and special.chdtrc(df_resid, pearson) <= 0.01
    return pearson / df_resid if clear else None


def shaped_columns(record: Record) -> Bools:
    """The columns whose coefficients a summary leaves out."""
    return record.per_column(record.term_names.isin(list(_shapes(record))))


def combined_columns(record: Record) -> Bools:
    """The columns that have no test of their own in a summary, as their set has one."""
    tested = [name for test in record.term_tests() if len(test.terms) > 1 for name in test.terms]
    return record.per_column(record.term_names.isin(tested))


def whole_term_blocks(record: Record) -> list[Table]:
    """Their table, if there are any."""
    forms: dict[tuple[str, ...], str] = {(name,): form for name, form in _shapes(record).items()}
    forms |= {test.terms: "combination" for test in record.term_tests() if len(test.terms) > 1}
    if not forms:
        return []
    relevance = relevance_table(record)
    tests = {each.terms: each.test.log_p for each in record.term_tests()}
    rows = []
    for names, form in sorted(forms.items(), key=lambda item: relevance.index.get_loc(item[0][0])):
        own = relevance.loc[list(names)]
        edf = format_number(round(own["edf"].sum(), 2), 3) if own["kept"].any() else own["status"].iloc[0]
        test = [format_probability(log_p := tests.get(names, np.nan)), stars(log_p)] if tests else []
        rows.append([list_names(names, 4), form, edf, *test])
    note = (
        "Each test is of no effect at all, given the other terms as they are shaped. It holds although "
        "the response chose the shape. " * bool(tests)
    )
    note += "effects() has the shapes." * bool(_shapes(record))
    titles = ["", "Form", "edf", "p-value", ""][: len(rows[0])]
    return [Table("Whole terms", titles, rows, "llrrl"[: len(titles)], [note.strip()], name="terms")]


def _shapes(record: Record) -> dict[str, str]:
    """What each is, by name. Without selection, or in a refit, a factor is listed level by level, as in R."""
    factors = {factor.name: factor for factor in record.design.terms.values()}
    forms: dict[str, str] = {}
    for shape in record.shapes:
        factor = factors[shape.name]
        is_listed = shape.errors is None and (
            record.design.refitted or not (factor.is_shaped or record.options.select)
        )
        if factor.form and not (factor.levels and is_listed):
            forms[shape.name] = factor.form
    return forms
