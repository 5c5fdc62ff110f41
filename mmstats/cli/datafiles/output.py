"""What `mmstats predict` writes."""

import sys
from typing import BinaryIO

import pandas as pd

from mmstats.cli.datafiles.formats import format_of
from mmstats.cli.datafiles.sheet import TEXT
from mmstats.cli.datafiles.tables import DataFile
from mmstats.errors import DataError, OptionError
from mmstats.files import replacing

# A spreadsheet runs a cell that starts so, unless it is just a signed number or a dash.
_FORMULA = r"\s*[-+=@]"
_SIGNED = r"\s*[-+]+[\s\d.,'’%$€£¥₽₹\x{a0}\x{202f}]*(?:[eE][-+]?\d+)?\s*"


def check_format(path: str) -> None:
    """Refuse a name that promises a format other than those written."""
    if (kind := format_of(path)) != "CSV" and not path.lower().endswith((".parquet", ".pq")):
        raise OptionError(
            f"{path!r} would be {kind}, which mmstats does not write. Use .csv, .csv.gz or .parquet."
        )


def write_table(table: DataFile, added: pd.DataFrame, path: str | None) -> None:
    """Write the file's own cells and the added columns. A ``path`` of None is standard output."""
    frame = pd.concat([table.cells, added], axis=1)
    if path is None:
        _write_csv(frame, table, sys.stdout.buffer, None)
        return
    with replacing(path, "output file") as file:
        if format_of(path) == "CSV":
            _write_csv(frame, table, file, "gzip" if path.lower().endswith(".gz") else None)
            return
        try:
            frame.to_parquet(file, index=False)
        except ValueError as error:
            raise DataError(f"These rows cannot be written as Parquet: {error}") from error


def _write_csv(frame: pd.DataFrame, table: DataFile, file: BinaryIO, compression: str | None) -> None:
    columns = [column if column.dtype.kind in "iufbmM" else _inert(column) for _, column in frame.items()]
    # A carriage return inside a cell is quoted only if the lines end in one.
    has_returns = any(column.str.contains("\r").any() for column in columns if column.dtype == TEXT)
    pd.concat(columns, axis=1).to_csv(
        file,
        sep=table.delimiter,
        decimal=table.decimal,
        header=_inert(frame.columns.to_series()).tolist(),
        index=False,
        lineterminator="\r\n" if has_returns else "\n",
        compression=compression,
    )


def _inert(cells: pd.Series) -> pd.Series:
    """The cells as text, with an apostrophe before any that a spreadsheet would run."""
    text = cells if cells.dtype == TEXT else cells.astype(object).map(str, "ignore").astype(TEXT)
    runs = (text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED)).fillna(False)
    return text.mask(runs, "'" + text)
