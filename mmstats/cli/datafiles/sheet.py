"""A table of cells as they were typed: where its header is, and which of its rows are data."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mmstats.arrays import Bools
from mmstats.display.numbers import count_of
from mmstats.errors import DataError

TEXT = pd.ArrowDtype(pa.string())
MOST_ROWS_ABOVE_HEADER = 50
_TOTAL = r"(?i:\s*(?:totals?|grand total|sum):*\s*$)"


@dataclass(frozen=True)
class Format:
    """What the user said of the file. What is None must be plain from the file itself."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    dates: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Sheet:
    """``cells`` has the header's cells as columns, and each row's line in the file as its index.

    ``typed`` has the columns as a model takes them, if the file states their types. Parquet has a ``schema``.
    """

    cells: pd.DataFrame
    notes: Sequence[str] = ()
    delimiter: str = ","
    typed: pd.DataFrame | None = None
    schema: pa.Schema | None = None

    @property
    def names(self) -> list[str]:
        """The names of the columns that a model could take."""
        return [str(name).strip() for name in (self.cells if self.typed is None else self.typed)]


def folded(name: str) -> str:
    """What is left of a name when its case and Unicode form do not matter."""
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[int, bool, int]:
    """How many wanted columns the likeliest header has, whether it spans the table, and its line.

    If no row has a wanted column, the first that spans the table will let the fit say which is missing.
    """
    filled = [[folded(cell) for cell in row if cell.strip()] for row in rows]
    names, half = set(map(folded, wanted)), max([2, *map(len, filled)]) / 2
    ranks = [(len(names.intersection(row)), len(row) > half, at) for at, row in enumerate(filled, 1) if row]
    return max(ranks, key=lambda rank: rank[:2], default=(-1, False, 0))


def without_empty_rows(cells: pd.DataFrame) -> pd.DataFrame:
    # With one column, an empty cell that is there at all is a missing value.
    empty = np.arange(len(cells))[
        cells.iloc[:, 0].isna() if cells.shape[1] == 1 else _is_blank(cells.iloc[:, 0])
    ]
    for at in range(1, cells.shape[1]):
        empty = empty[_is_blank(cells.iloc[empty, at])] if len(empty) else empty
    return cells.drop(cells.index[empty]) if len(empty) else cells


def telling_rows(cells: pd.DataFrame) -> list[pd.Index]:
    """The few rows from which `tidy` judges as it would from them all."""
    nameless = (column for name, column in cells.items() if not str(name).strip())
    totals = (column[column.str.match(_TOTAL, na=False)] for _, column in cells.items())
    return [
        cells.index[-1:],
        _repeated_headers(cells)[:1],
        *(column.index[~_is_blank(column)][:1] for column in nameless),
        *(column.drop_duplicates().index for column in totals),
    ]


def tidy(cells: pd.DataFrame, header_line: int, delimiter: str = ",", blank_lines: int = 0) -> Sheet:
    """The sheet without empty last columns. So many empty rows have been left out already."""
    if not len(cells):
        raise DataError(f"There are no rows under the header on line {header_line}. Check the file.")
    while not cells.columns[-1].strip() and _is_blank(cells.iloc[:, -1]).all():
        cells = cells.iloc[:, :-1]
    _refuse_extra_rows(cells)
    skipped = [f"{count_of(header_line - 1, 'line')} above the header"] * (header_line > 1)
    skipped += [count_of(blank_lines, "empty row")] * (blank_lines > 0)
    notes = [f"Skipped {' and '.join(skipped)}."] if skipped else []
    notes += [
        f"Column {at + 1} holds data but has no name, so it was not used."
        for at, name in enumerate(cells.columns)
        if not name.strip() and not _is_blank(cells.iloc[:, at]).all()
    ]
    return Sheet(cells.rename_axis("line"), notes, delimiter)


def _is_blank(cells: pd.Series) -> Bools:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(pa.array(cells)), "").fill_null(True))


def _repeated_headers(cells: pd.DataFrame) -> pd.Index:
    alike = np.asarray(pc.equal(pa.array(cells.iloc[:, 0]), cells.columns[0]).fill_null(False))
    again = cells[alike] if alike.any() else cells.iloc[:0]
    return again.index[(again.to_numpy() == cells.columns.to_numpy()).all(axis=1) & (cells.shape[1] > 1)]


def _refuse_extra_rows(cells: pd.DataFrame) -> None:
    """A repeated header or a row of totals would pass for data."""
    if len(repeated := _repeated_headers(cells)):
        raise DataError(f"Line {repeated[0]:,} repeats the header. Delete it.")
    last = cells.iloc[-1].str.strip()
    at = int((last != "").to_numpy().argmax())
    if re.match(_TOTAL, last.iloc[at]) and (cells.iloc[:, at] == cells.iloc[-1, at]).sum() == 1:
        raise DataError(
            f"Line {cells.index[-1]:,} starts with {last.iloc[at]!r}, and looks like a row of totals. "
            "Delete it; if it is data, move it up."
        )
