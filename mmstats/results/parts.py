"""The pieces that all summaries share."""

from dataclasses import fields

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.numbers import count_of, format_count, format_number, list_names
from mmstats.encoding.arguments import ARRAY, is_array
from mmstats.encoding.grouping import Grouping
from mmstats.options import Options
from mmstats.records.record import Record
from mmstats.results.tables import combination_table, term_relevance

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
    terms = {name: each.kept for name, each in term_relevance(record).items() if name != "Intercept"}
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
    if grouping.searched:
        return "<searched>"
    if grouping.segments is not None:
        return f"<{len(grouping.values)} k-means segments>"
    columns = [_column(column, "groups") for column in grouping.columns]
    return columns[0] if len(columns) == 1 else f"[{', '.join(columns)}]"


def _column(column: str, argument: str) -> str:
    return ARRAY if is_array(column, argument) else f'"{column}"'


def _family(record: Record) -> str:
    family, design = record.family, record.design
    text = f"{family.title}, {family.link} link"
    if family.shape is not None:
        text += f", {family.shape_name} {format_number(family.shape)}"
        text += " (estimated)" * (design.family.shape is None)
    return text + " (chosen from the response)" * design.family_guessed


def firth_note(record: Record) -> str:
    curved = any(factor.curve for factor in record.design.factors.values())
    why = "The ends of a curve may have few events" if curved else "Events are few for some coefficients"
    return f"{why}, so the unpruned fit is Firth's penalised likelihood."
