"""What `mmstats predict` writes."""

import csv
import shutil
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from mmstats.cli.datafiles.delimited import BATCH_SIZE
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


def write_tables(tables: Iterable[DataFile], path: str | None) -> None:
    """Write their cells one after another, or nothing if one fails. A ``path`` of None is standard output."""
    if path is None:
        with SpooledTemporaryFile(BATCH_SIZE) as held:
            _write_csv(tables, held, None)
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout.buffer)
        return
    with replacing(path, "output file") as file:
        if format_of(path) == "CSV":
            _write_csv(tables, file, "gzip" if path.lower().endswith(".gz") else None)
        else:
            _write_parquet(tables, file)


def _write_parquet(tables: Iterable[DataFile], file: BinaryIO) -> None:
    from pyarrow import parquet  # noqa: PLC0415 (only Parquet should pay for its memory)

    with ExitStack() as stack:
        writer = None
        for table in tables:
            try:
                rows = pa.Table.from_pandas(table.cells, preserve_index=False)
            except ValueError as error:
                raise DataError(f"These rows cannot be written as Parquet: {error}") from error
            if writer is None:
                # The first rows may not show all that a list or a dictionary can hold.
                stated = {field.name: field for field in table.schema or ()}
                schema = pa.schema(
                    [stated.get(field.name, field) for field in rows.schema], rows.schema.metadata
                )
                writer = stack.enter_context(parquet.ParquetWriter(file, schema))
            writer.write_table(rows.cast(writer.schema))


def _write_csv(tables: Iterable[DataFile], file: Any, compression: str | None) -> None:
    for number, table in enumerate(tables):
        columns = [
            column if column.dtype.kind in "iufbmM" else _inert(column) for _, column in table.cells.items()
        ]
        # A carriage return inside a cell is quoted only on request.
        has_returns = any(
            column.str.contains("\r", regex=False).any() for column in columns if column.dtype == TEXT
        )
        pd.concat(columns, axis=1).to_csv(
            file,
            mode="wb",
            sep=table.delimiter,
            decimal=table.decimal,
            header=not number and _inert(table.cells.columns.to_series()).tolist(),
            index=False,
            lineterminator="\n",
            quoting=csv.QUOTE_ALL if has_returns else csv.QUOTE_MINIMAL,
            compression=compression,
        )


def _inert(cells: pd.Series) -> pd.Series:
    """The cells as text, with an apostrophe before any that a spreadsheet would run."""
    text = cells if cells.dtype == TEXT else cells.astype(object).map(str, "ignore").astype(TEXT)
    runs = (text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED)).fillna(False)
    return text.mask(runs, "'" + text) if runs.any() else text
