"""A CSV file as a sheet of cells, each as it was typed."""

import csv
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pandas as pd

from mmstats.display.numbers import count_of
from mmstats.errors import DataError, OptionError
from mmstats.files import accessing

DELIMITERS = (",", ";", "\t", "|")
_MOST_ROWS_ABOVE_HEADER = 50
_TOTALS = {"total", "totals", "grand total", "sum"}


@dataclass(frozen=True)
class Format:
    """What the user said of the file. What is None must be plain from the file itself."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: Sequence[str] = ()
    text: Sequence[str] = ()


@dataclass(frozen=True)
class Sheet:
    """``cells`` has the header's cells as columns, and each row's line in the file as its index."""

    cells: pd.DataFrame
    delimiter: str
    notes: list[str]


def read_bytes(path: str) -> bytes:
    """A file's content, unzipped if its name ends in .gz. "-" is standard input."""
    if path == "-":
        return sys.stdin.buffer.read()
    with accessing(path, "data file", "read"), open(path, "rb") as file:
        content = file.read()
    try:
        return gzip.decompress(content) if path.lower().endswith(".gz") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path!r} is not a whole gzip file ({error}). Compress it again.") from error


def read_sheet(path: str, form: Format, is_wanted: Callable[[str], bool]) -> Sheet:
    """The header is the row, and the delimiter the character, that give the most columns that are wanted."""
    text = _decode(read_bytes(path), form.encoding)
    delimiter, header_line = _find_header(text, [form.delimiter] if form.delimiter else DELIMITERS, is_wanted)
    (_, header), *body = _records(text, delimiter, header_line)
    width = len(header)
    while not header[width - 1].strip() and not any(
        "".join(row[width - 1 : width]).strip() for _, row in body
    ):
        width -= 1
    # With one column, a quoted empty cell is how a missing value is written.
    rows = {line: row for line, row in body if "".join(row).strip() or (width == 1 and row == [""])}
    if not rows:
        raise DataError(f"There are no rows under the header on line {header_line}. Check the file.")
    for line, row in rows.items():
        if len(row) != width:
            rows[line] = _fitted(row, line, width, header_line, delimiter)
    cells = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="line"), header[:width], dtype="str")
    _refuse_extra_rows(cells)
    skipped = [f"{count_of(header_line - 1, 'line')} above the header"] * (header_line > 1)
    skipped += [count_of(len(body) - len(rows), "empty row")] * (len(body) > len(rows))
    return Sheet(cells, delimiter, [f"Skipped {' and '.join(skipped)}."] if skipped else [])


def _decode(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise OptionError(
            f"There is no text encoding {encoding!r}. Give one such as cp1252 or utf-16."
        ) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"Line {line:,} is not {encoding.removesuffix('-sig')} text. Save the file as CSV UTF-8, or "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error


def _records(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row from this line on, with the line on which it starts."""
    lines = islice(io.StringIO(text, newline=""), first_line - 1, None)
    reader, line = csv.reader(lines, delimiter=delimiter, strict=True), first_line
    try:
        for row in reader:
            yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"Line {line:,} cannot be read as CSV ({error}). Close every quotation mark, and double any "
            "that is inside a quoted cell."
        ) from error


def _find_header(text: str, delimiters: Sequence[str], is_wanted: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the header's line.

    If no row has a wanted column, the first that has several cells will let the fit say which is missing.
    """
    top = list(islice(io.StringIO(text, newline=""), _MOST_ROWS_ABOVE_HEADER))
    if "\0" in "".join(top):
        raise DataError(
            "The file is not plain text. Save it as CSV UTF-8, or name its encoding with --encoding."
        )
    found = []
    for delimiter in delimiters:
        for start in range(len(top)):
            try:
                names = {cell.strip() for cell in next(csv.reader(top[start:], delimiter=delimiter))} - {""}
            except csv.Error:
                continue
            if names:
                found.append(((sum(map(is_wanted, names)), len(names) > 1, -start, len(names)), delimiter))
    if not found:
        raise DataError(
            f"There is no header in the first {_MOST_ROWS_ABOVE_HEADER} lines. Is the file empty?"
        )
    score, delimiter = max(found, key=lambda candidate: candidate[0])
    return delimiter, 1 - score[2]


def _fitted(row: list[str], line: int, width: int, header_line: int, delimiter: str) -> list[str]:
    """A row without its surplus empty cells."""
    if len(row) > width and not "".join(row[width:]).strip():
        return row[:width]
    advice = (
        f"Put quotation marks round any value that holds {delimiter!r}, or pass the right --delimiter."
        if len(row) > width
        else "Complete the row, or delete it if it is not data."
    )
    raise DataError(
        f"Line {line:,} has {count_of(len(row), 'cell')}, but the header on line {header_line} has "
        f"{width:,}: {delimiter.join(row)[:80]!r}. {advice}"
    )


def _refuse_extra_rows(cells: pd.DataFrame) -> None:
    """A repeated header or a row of totals would pass for data."""
    again = cells[cells.iloc[:, 0] == cells.columns[0]]
    if cells.shape[1] > 1 and (repeated := (again.to_numpy() == cells.columns.to_numpy()).all(axis=1)).any():
        raise DataError(f"Line {again.index[repeated][0]:,} repeats the header. Delete it.")
    last = cells.iloc[-1].str.strip()
    at = int((last != "").to_numpy().argmax())
    if last.iloc[at].lower().rstrip(":") in _TOTALS and (cells.iloc[:, at] == cells.iloc[-1, at]).sum() == 1:
        raise DataError(
            f"Line {cells.index[-1]:,} starts with {last.iloc[at]!r}, and looks like a row of totals. "
            "Delete it; if it is data, move it up."
        )
