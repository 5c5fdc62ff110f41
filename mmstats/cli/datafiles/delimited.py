"""A CSV file as a sheet. pyarrow splits it, once the first lines have shown the delimiter and the header."""

import csv
import io
from collections.abc import Collection, Sequence
from itertools import islice

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from mmstats.cli.datafiles.sheet import MOST_ROWS_ABOVE_HEADER, TEXT, Format, Sheet, find_header, tidy
from mmstats.display.numbers import count_of
from mmstats.errors import DataError, OptionError

_DELIMITERS = ",;\t| "
_OTHER_TEXT = (
    "Save the file as CSV UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
)


def read_delimited(content: bytes, form: Format, wanted: Collection[str]) -> Sheet:
    """The header is the row, and the delimiter the character, that give the most columns that are wanted."""
    content = _as_utf8(content, form.encoding)
    top = list(islice(_lines(content), MOST_ROWS_ABOVE_HEADER))
    if "\0" in "".join(top):
        raise DataError(f"The file is not plain text. {_OTHER_TEXT}")
    delimiter, header_line, header = _layout(top, form.delimiter or _DELIMITERS, wanted)
    content = content[len("".join(top[: header_line - 1]).encode()) :]
    records, uneven = _split(content, delimiter, len(header))
    lines = _record_lines(content, delimiter, header_line, len(records) + len(uneven))
    cells = records.set_axis(lines.delete(list(uneven)) if uneven else lines)
    rows = {lines[at]: _first_row([text], delimiter) for at, text in uneven.items()}
    fitted = {
        line: _fitted(row, line, header, header_line, delimiter) if line != header_line else header
        for line, row in rows.items()
        if "".join(row).strip()
    }
    if fitted:
        more = pd.DataFrame(list(fitted.values()), list(fitted), cells.columns, TEXT)
        cells = pd.concat([cells, more]).sort_index()
    return tidy(cells.iloc[1:].set_axis(header, axis=1), header_line, delimiter, len(rows) - len(fitted))


def _as_utf8(content: bytes, encoding: str) -> bytes:
    # Copying a large file that needs no change would take a quarter of the time to read it.
    if encoding == Format.encoding and content.isascii():
        return content
    try:
        return content.decode(encoding).encode()
    except LookupError:
        raise OptionError(
            f"There is no text encoding {encoding!r}. Give one such as cp1252 or utf-16."
        ) from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"Line {line:,} is not {encoding.removesuffix('-sig')} text. {_OTHER_TEXT}"
        ) from error


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _first_row(lines: Sequence[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter), [])
    except csv.Error:
        return []


def _layout(top: list[str], delimiters: str, wanted: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line, and a name for each column."""
    found = []
    for delimiter in delimiters:
        rows = [_first_row(top[start:], delimiter) for start in range(len(top))]
        # Spaces also part the words of a title, or align columns, so they are the last resort.
        usual = delimiter != " "
        count, spans, line = find_header([row * (usual or all(row[1:])) for row in rows], wanted)
        rank = (usual and spans and count > 0, count, spans, usual, -line, line and len(rows[line - 1]))
        found.append((rank, delimiter, line, rows[line - 1 :]))
    _, delimiter, line, rows = max(found, key=lambda candidate: candidate[0])
    if not line:
        raise DataError(f"There is no header in the first {MOST_ROWS_ABOVE_HEADER} lines. Is the file empty?")
    header, body = rows[0], [row for row in rows[1:] if row]
    # R writes no name above its row names. Between commas, a bare 1,2,5 may as well hold a decimal comma.
    longer = [row for row in body if len(row) == len(header) + 1 and row[-1].strip()]
    has_row_names = len(longer) > len(body) / 2 and len({row[0] for row in longer}) == len(longer)
    is_plain = delimiter != "," or any(mark in "".join(top[line:]) for mark in '."')
    return delimiter, line, [""] * (has_row_names and is_plain) + header


def _split(content: bytes, delimiter: str, width: int) -> tuple[pd.DataFrame, dict[int, str]]:
    """The records of this width, and the text of the others by position."""
    uneven, names = {}, list(map(str, range(width)))
    # pyarrow takes only ASCII for a delimiter.
    stand_in = delimiter if delimiter.isascii() else "\x1f"

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text.replace(stand_in, delimiter)
        return "skip"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(
                content.replace(delimiter.encode(), stand_in.encode()) if stand_in != delimiter else content
            ),
            # Only one thread can number the records.
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**21),
            arrow_csv.ParseOptions(
                delimiter=stand_in,
                newlines_in_values=b'"' in content,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=width == 1,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise DataError(f"The file cannot be read as CSV ({error}). Close every quotation mark.") from error
    records = table.to_pandas(types_mapper=pd.ArrowDtype)
    return records.apply(
        lambda cells: cells.str.replace(stand_in, delimiter)
    ) if stand_in != delimiter else records, uneven


def _record_lines(content: bytes, delimiter: str, first: int, count: int) -> pd.Index:
    """The line on which each record starts.

    A record of several lines may come of a stray quotation mark, after which pyarrow would swallow rows.
    """
    if b'"' not in content or (content.count(b'"') % 2 == 0 and count == sum(1 for _ in _lines(content))):
        return pd.RangeIndex(first, first + count)
    reader, starts = csv.reader(_lines(content), delimiter=delimiter, strict=True), [first]
    try:
        starts.extend(first + reader.line_num for _ in reader)
    except csv.Error as error:
        raise DataError(
            f"Line {starts[-1]:,} cannot be read as CSV ({error}). Close every quotation mark, and double "
            "any that is inside a quoted cell."
        ) from error
    return pd.Index(starts[:-1])


def _fitted(row: list[str], line: int, header: list[str], header_line: int, delimiter: str) -> list[str]:
    """A row at the header's width, if they differ only by empty cells at the end."""
    width = len(header)
    if not "".join(row[width:] + header[len(row) :]).strip():
        return (row + header[len(row) :])[:width]
    advice = (
        f"Put quotation marks round any value that holds {delimiter!r}, or pass the right --delimiter."
        if len(row) > width
        else "Complete the row, or delete it if it is not data."
    )
    raise DataError(
        f"Line {line:,} has {count_of(len(row), 'cell')}, but the header on line {header_line} has "
        f"{width:,}: {delimiter.join(row)[:80]!r}. {advice}"
    )
