"""The section with the points or the rating table."""

from contextlib import suppress
from functools import partial

from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import format_amount, format_number
from mmstats.errors import LimitError, UnavailableError
from mmstats.reporting.parts import Section, shortened, span, table_of
from mmstats.results.loading import AnyResult

_MOST_MODELS = 12


def deployment_sections(result: AnyResult) -> list[Section]:
    """One, or none if the model has no such table."""
    if (
        not result.design.factor_levels
        or result.record.scoring.gate is not None
        or len(result.record.models) > _MOST_MODELS
    ):
        return []
    with suppress(UnavailableError, LimitError):
        blocks = result.scorecard().summary().blocks
        return [Section("Points", [shortened(each) if isinstance(each, Table) else each for each in blocks])]
    if result.record.family.link.is_multiplicative:
        with suppress(UnavailableError, LimitError):
            return [_rating(result)]
    return []


def _rating(result: AnyResult) -> Section:
    whole, write = result.relativities(alpha=result.options.alpha), partial(format_number, digits=4)
    text = "A prediction is the base rate, times the relativity of each level, times any exposure. "
    text += "The intervals are those of the unpruned fit."
    tables = []
    for label, table in whole.groupby("model", sort=False) if "model" in whole else [("", whole)]:
        columns = {
            "Term": table["term"],
            "Level": [write(each) if isinstance(each, float) else str(each) for each in table["level"]],
        }
        columns |= {
            name.capitalize(): table[name].map(format_amount).replace("NA", "")
            for name in ("rows", "exposure", "events")
            if name in table
        }
        columns["Relativity"] = table["estimate"].map(write)
        ends = zip(table["is_base"], table["conf_low"], table["conf_high"], strict=True)
        columns[f"{100 - 100 * result.options.alpha:g}% interval"] = [
            "base" if is_base else span(low, high, write) for is_base, low, high in ends
        ]
        tables.append(table_of(label, columns, "llr"))
    return Section(
        "Rating table", [Paragraph(text + " The totals are of all the groups." * ("model" in whole)), *tables]
    )
