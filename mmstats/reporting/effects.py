"""The section on the shapes of curves, bins and factors with many levels."""

from functools import partial

import pandas as pd

from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import format_amount, format_number
from mmstats.reporting.parts import Part, Picture, Section, span, table_of
from mmstats.results.loading import AnyResult
from mmstats.results.tables import relevance_table

_MOST_LEVELS = 20
_PANELS = 9
_TITLES = {"woe": "WoE", "iv": "IV"}


def effects_sections(result: AnyResult, whole_terms: list[Table]) -> list[Section]:
    """One section, or none if the formula has no such term. ``whole_terms`` is the summary's table of
    them."""
    relevance, names = relevance_table(result.record), [shape.name for shape in result.record.shapes]
    if not whole_terms or not names:
        return []
    effects, bins = result.effects(), result.bins
    kept = [name for name in names if relevance["kept"][name] and name in set(effects["term"])]
    parts: list[Part] = [
        *whole_terms,
        Paragraph(
            f"Effects are on the {result.record.family.link} scale, from each term's average. A curve is "
            "straight between its knots, and flat beyond them. Intervals take the bins as given."
        ),
    ]
    for start in range(0, len(kept), _PANELS):
        draw = partial(result.plot, "effects", terms=kept[start : start + _PANELS])
        parts.append(Picture("Each effect with its 95% band, over the distribution of the rows.", draw))
    for name in kept:
        own = bins[bins["term"] == name]
        parts.append(
            _bins(name, own)
            if len(own)
            else _points(name, effects[effects["term"] == name], name in result.record.term_names)
        )
    return [Section("Effects", parts)]


def _bins(name: str, table: pd.DataFrame) -> Table:
    columns = {"Bin": table["bin"].astype(str)}
    for title, values in table.drop(columns=["term", "bin"]).dropna(axis=1, how="all").items():
        write = format_amount if title in ("rows", "events", "exposure") else partial(format_number, digits=3)
        columns[_TITLES.get(title, title[0].upper() + title[1:].replace("_", " "))] = values.map(write)
    return table_of(name, columns, "lr")


def _points(name: str, table: pd.DataFrame, in_full: bool) -> Table:
    notes = []
    if not in_full:
        table = table[table["model"] == "M1"].drop(columns="model") if "model" in table else table
        notes.append(f"These are the {_MOST_LEVELS} largest of {len(table):,} levels. effects() has all.")
        table = table.nlargest(_MOST_LEVELS, "rows")
    columns = {"Model": table["model"]} if "model" in table else {}
    columns |= {
        "At": [format_number(value) if isinstance(value, float) else str(value) for value in table["value"]],
        "Rows": table["rows"].round().map(format_amount),
        "Effect": table["effect"].map(format_number),
        "95% band": list(map(span, table["conf_low"], table["conf_high"])),
    }
    return table_of(name, columns, "l" * (len(columns) - 3) + "r", notes)
