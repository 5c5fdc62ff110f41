"""What a report is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmstats.display.blocks import Element, Table
from mmstats.display.numbers import format_number
from mmstats.records.record import Record

# Longer tables are cut here, with a note of where the rest is.
MOST_ROWS = 200


@dataclass(frozen=True)
class Picture:
    """``draw(ax=figure)`` makes it. Only HTML has pictures."""

    caption: str
    draw: Callable[..., Any]


@dataclass(frozen=True)
class Equation:
    """``left`` equals the sum of the ``terms``, each of which but the first starts with its sign."""

    left: str
    terms: Sequence[str]

    def __str__(self) -> str:
        return f"{self.left} = {' '.join(self.terms)}"


Part = Element | Picture | Equation


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]


def table_of(
    title: str, columns: Mapping[str, Iterable[str]], align: str, notes: Sequence[str] = ()
) -> Table:
    """As `Table.of_columns`, cut at `MOST_ROWS`."""
    return shortened(Table.of_columns(title, columns, align, notes))


def shortened(table: Table) -> Table:
    if len(table.rows) <= MOST_ROWS:
        return table
    cut = f"These are the first {MOST_ROWS} of {len(table.rows):,} rows."
    return replace(table, rows=table.rows[:MOST_ROWS], notes=[*table.notes, cut])


def span(low: float, high: float, write: Callable[[float], str] = format_number) -> str:
    """An interval in words.

    >>> span(-0.5, 2), span(float("nan"), float("nan"))
    ('-0.5 to 2', 'NA')
    """
    return "NA" if low != low else f"{write(low)} to {write(high)}"


def cov_types(record: Record) -> list[str]:
    """The kinds of covariance that the models have."""
    asked = record.options.cov_type or "nonrobust"
    return sorted({model.estimate.cov_type if model.estimate else asked for model in record.models})
