"""Fitting a table to a page of fixed width.

Each column has a natural width, at which nothing wraps, and a least width, at which it is still readable.
Columns are dealt into panels at their least widths; each panel then shares out the room that it has left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from mmstats.display.blocks import Table
from mmstats.display.characters import display_width, printable, wrap

GAP = 2
_LEAST_TEXT = 28
_LEAST_HEADING = 14
_LONGEST_WHOLE_WORD = 46
_LEAST_STUB = 6
_STUB_SHARE = 0.65

Line = tuple[str, ...]


@dataclass(frozen=True)
class Panel:
    """Some of a table's columns. A row with a wrapped cell takes several lines."""

    header: list[Line]
    body: list[Line]
    widths: list[int]
    align: str


def cut_into_panels(table: Table, width: int) -> list[Panel]:
    """Lay `table` out as panels of at most `width` columns, with `GAP` between cells. A later panel
    leaves out the rows that are blank in it."""
    cells = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    by_column = list(zip(*cells, strict=True))
    natural = [max(map(display_width, column)) for column in by_column]
    least = list(map(_least_width, by_column, table.align))

    # The stub must leave room for something else: it is narrowed, or failing that less of it is repeated.
    stub, stub_room = table.stub, int(_STUB_SHARE * width)
    narrowest = [min(size, _LEAST_STUB) for size in least]
    while _span(narrowest[:stub]) > stub_room:
        stub -= 1
    least[:stub] = _widen(narrowest[:stub], least[:stub], stub_room)
    room = width - _span(least[:stub]) - GAP
    least[stub:] = [min(size, room) for size in least[stub:]]

    # A row with a blank name continues the one above it, which must then stay.
    is_named = stub > 0 and all(row[0] for row in cells[1:])

    panels: list[Panel] = []
    for dealt in _deal(cells[0], least, stub, room):
        columns = [*range(stub), *dealt]
        widths = _widen([least[j] for j in columns], [natural[j] for j in columns], width)
        shown = [row for row in cells[1:] if not (panels and is_named) or any(row[j] for j in dealt)]
        header, *rows = (_lines([row[j] for j in columns], widths) for row in (cells[0], *shown))
        body = [line for row in rows for line in row]
        panels.append(Panel(header, body, widths, "".join(table.align[j] for j in columns)))
    return panels


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def _least_width(column: Sequence[str], align: str) -> int:
    heading, body = display_width(column[0]), max(map(display_width, column[1:]), default=0)
    word = max(display_width(word) for cell in column for word in cell.split(" "))
    # A number broken across lines would read as two numbers.
    cell = body if align == "r" else min(body, _LEAST_TEXT)
    return max(min(heading, _LEAST_HEADING), cell, min(word, _LONGEST_WHOLE_WORD))


def _deal(header: list[str], least: list[int], stub: int, room: int) -> list[list[int]]:
    """The columns of each panel, stub aside."""

    def fit(columns: list[int]) -> bool:
        return _span([least[j] for j in columns]) <= room

    units: list[list[int]] = []
    for j in range(stub, len(header)):
        if units and not header[j] and fit([*units[-1], j]):
            units[-1].append(j)
        else:
            units.append([j])
    panels: list[list[int]] = [[]]
    for unit in units:
        if fit(panels[-1] + unit):
            panels[-1] += unit
        else:
            panels.append(unit)
    return panels


def _widen(least: list[int], natural: list[int], width: int) -> list[int]:
    """Share out the room that is left evenly; what one column does not need goes to the others."""
    widths = list(least)
    short = sorted(range(len(widths)), key=lambda j: natural[j] - least[j])
    for done, j in enumerate(short):
        share = (width - _span(widths)) // (len(short) - done)
        widths[j] = min(natural[j], widths[j] + share)
    return widths


def _lines(row: list[str], widths: list[int]) -> list[Line]:
    wrapped = (wrap(cell, width) for cell, width in zip(row, widths, strict=True))
    return list(zip_longest(*wrapped, fillvalue=""))
