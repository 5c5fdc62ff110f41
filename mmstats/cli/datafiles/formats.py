"""The formats of a data file. Its suffix picks the reader."""

import gzip
import io
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import PurePath
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mmstats.cli.datafiles.delimited import read_delimited
from mmstats.cli.datafiles.sheet import MOST_ROWS_ABOVE_HEADER, TEXT, Format, Sheet, find_header, tidy
from mmstats.errors import DataError, MMStatsError, OptionError
from mmstats.files import accessing

_FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "a workbook"),
    **dict.fromkeys((".rds", ".rda", ".rdata"), "R data"),
    ".dta": "Stata",
    ".sas7bdat": "SAS",
    ".xpt": "SAS transport",
    ".sav": "SPSS",
    ".zip": "an archive",
}


def format_of(path: str) -> str:
    """The format's name, as a message gives it."""
    return _FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix, "CSV")


def read_sheet(path: str, form: Format, wanted: Collection[str]) -> Sheet:
    """Read a file that should have these columns. "-" is standard input."""
    if (kind := format_of(path)) == "CSV":
        return read_delimited(_read_bytes(path), form, wanted)
    if kind not in _READERS:
        raise OptionError(
            f"{path!r} is {kind}, which mmstats does not read. Save the table as CSV or Parquet."
        )
    content = io.BytesIO(_read_bytes(path))
    try:
        return _READERS[kind](content, form, wanted)
    except (MMStatsError, MemoryError):
        raise
    except Exception as error:
        # On a damaged file, these readers raise errors of every class.
        raise DataError(f"{path!r} cannot be read as {kind} ({error}). Save it again, or as CSV.") from error


def _read_bytes(path: str) -> bytes:
    if path == "-":
        return sys.stdin.buffer.read()
    with accessing(path, "data file", "read"), open(path, "rb") as file:
        content = file.read()
    try:
        return gzip.decompress(content) if path.lower().endswith(".gz") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path!r} is not a whole gzip file ({error}). Compress it again.") from error


def _read_workbook(content: io.BytesIO, form: Format, wanted: Collection[str]) -> Sheet:
    """Cells become text, since a column may mix numbers and dates with the same typed as text."""

    def spelled(cell: Any) -> str:
        text = str(cell)
        if isinstance(cell, float):
            return text.replace(".", form.decimal or ".")
        return text if isinstance(cell, str) else text.removesuffix(" 00:00:00")

    book = pd.read_excel(content, None, header=None, dtype=object, na_filter=False, engine="calamine")
    if form.sheet not in (None, *book):
        raise OptionError(f"--sheet: there is no sheet {form.sheet!r}. Choose among {list(book)}.")
    headers = {
        name: find_header(grid.head(MOST_ROWS_ABOVE_HEADER).map(spelled).to_numpy().tolist(), wanted)
        for name, grid in book.items()
        if form.sheet in (None, name)
    }
    name, *rivals = (name for name, rank in headers.items() if rank[:2] == max(headers.values())[:2])
    count, _, line = headers[name]
    if not line:
        raise DataError(f"There is no header in the first {MOST_ROWS_ABOVE_HEADER} rows. Is the sheet empty?")
    if rivals and count:
        raise DataError(
            f"The sheets {name!r} and {rivals[0]!r} both have the columns. Choose one, as with "
            f"{shlex.quote(f'--sheet={name}')}."
        )
    header, *rows = book[name].iloc[line - 1 :].map(spelled).to_numpy().tolist()
    return tidy(pd.DataFrame(rows, range(line + 1, line + 1 + len(rows)), header, TEXT), line)


def _read_parquet(content: io.BytesIO, form: Format, _: object) -> Sheet:
    # Arrow's own types keep large integers exact beside nulls. A stored index becomes a plain column.
    cells = parquet.read_table(content).to_pandas(types_mapper=_exact_type, ignore_metadata=True)
    cells = cells.drop(columns=[name for name in cells.columns if re.fullmatch(r"__index_level_\d+__", name)])
    data = pd.read_parquet(content)
    data = data.reset_index([name for name in data.index.names if name and name not in data.columns])
    exact = [name for name in data.select_dtypes(float) if name in cells and cells[name].dtype.kind in "iu"]
    return _typed(data.assign(**{name: cells[name].array for name in exact}), cells, form)


def _exact_type(kind: pa.DataType) -> pd.ArrowDtype | None:
    """pandas cannot read back a Parquet file that it wrote from Arrow's dictionaries or lists."""
    return None if pa.types.is_dictionary(kind) or pa.types.is_nested(kind) else pd.ArrowDtype(kind)


def _read_labelled(reader: str, content: io.BytesIO, form: Format, _: object) -> Sheet:
    """Stata, SAS or SPSS. pandas' own reader can lose the last row of a SAS transport file, and its zeros."""
    import pyreadstat  # noqa: PLC0415

    encoding = None if form.encoding == Format.encoding else form.encoding
    data, about = getattr(pyreadstat, reader)(content, dates_as_pandas_datetime=True, encoding=encoding)
    # These formats have no other missing text.
    data = data.mask(data == "").infer_objects()
    cells, data = data, _without_missing(data, form)
    for name, labels in about.variable_value_labels.items():
        # A variable with labels for only some values, such as 99 for "refused", is still a measurement.
        if data[name].dropna().isin(list(labels)).all():
            # The codes give the order, and so the event. Stata's missing values, such as .a, are letters.
            codes = sorted(labels, key=lambda code: (isinstance(code, str), code))
            levels = list(dict.fromkeys(labels[code] for code in codes))
            data[name] = pd.Categorical(data[name].map(labels), levels)
            if cells[name].dropna().isin(codes).all():
                cells[name] = pd.Categorical(cells[name].map(labels), levels)
    return _typed(data, cells, form)


def _without_missing(data: pd.DataFrame, form: Format) -> pd.DataFrame:
    if not form.missing:
        return data.copy(deep=False)
    return data.mask(data.isin([*form.missing, *pd.to_numeric(list(form.missing), errors="coerce")]))


def _typed(data: pd.DataFrame, cells: pd.DataFrame, form: Format) -> Sheet:
    index = pd.RangeIndex(1, len(data) + 1, name="row")
    return Sheet(cells.set_axis(index), typed=_without_missing(data, form).set_axis(index))


_READERS: dict[str, Callable[[io.BytesIO, Format, Collection[str]], Sheet]] = {
    "a workbook": _read_workbook,
    "Parquet": _read_parquet,
    "Stata": partial(_read_labelled, "read_dta"),
    "SAS": partial(_read_labelled, "read_sas7bdat"),
    "SAS transport": partial(_read_labelled, "read_xport"),
    "SPSS": partial(_read_labelled, "read_sav"),
}
