"""A data file as the frame that a fit or a prediction needs, and a frame as a file."""

import io
import re
import shlex
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mmstats.cli.datafiles.cells import Column, decimal_mark
from mmstats.cli.datafiles.sheet import Format, Sheet, read_bytes, read_sheet
from mmstats.encoding import Design
from mmstats.errors import DataError, MMStatsError, OptionError, UnavailableError
from mmstats.files import replacing
from mmstats.formula.names import no_such_column
from mmstats.formula.uses import column_uses, possible_columns

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class DataFile:
    """``data`` is for the model. ``cells`` is the whole file, unchanged, with the same index."""

    data: pd.DataFrame
    cells: pd.DataFrame
    notes: list[str]
    delimiter: str = ","
    decimal: str = "."


def is_parquet(path: str) -> bool:
    """The suffix tells the format. Workbooks are refused."""
    if path.lower().endswith(_WORKBOOKS):
        raise OptionError(f"{path!r} names a workbook. Use CSV or Parquet.")
    return path.lower().endswith((".parquet", ".pq"))


def read_for_fit(
    path: str, form: Format, formula: str, codes: Collection[str], numbers: Collection[str]
) -> DataFile:
    """Read the columns that the formula names, and those that flags name as ``codes`` or ``numbers``."""
    if is_parquet(path):
        return _read_parquet(path)
    wanted = {*codes, *numbers, *possible_columns(formula)}
    sheet = read_sheet(path, form, wanted.__contains__)
    columns, notes = _columns(sheet, form), list(sheet.notes)
    if unknown := [name for name in form.text if name not in columns]:
        raise DataError(f"--text: {no_such_column(unknown[0], columns)}")
    try:
        uses = column_uses(formula, columns, [name for name in columns if name not in (*codes, *numbers)])
    except MMStatsError:
        # The fit will say what is wrong, and point into the formula as it was typed.
        uses = {name: {"feature"} for name in wanted}
    if any("dot" in found for found in uses.values()) and not all(map(str.strip, sheet.cells.columns)):
        notes.append("Left out the columns that have no name.")
    kinds = {}
    for name, column in columns.items():
        if name in numbers:
            kinds[name] = "number"
        elif name in codes or name in uses:
            kinds[name] = _kind_for(uses.get(name, set()), column, name in codes)
        if kinds.get(name) in ("label", "code", "outcome"):
            notes += _doubts(column, kinds[name], name in codes)
    return _convert(sheet, form, columns, kinds, {}, notes)


def _kind_for(uses: set[str], column: Column, is_code: bool) -> str:
    """How to read a column, given its uses in the formula."""
    if column.name in column.form.text:
        return "declared"
    kind = column.kind
    if "response" in uses:
        return "outcome" if kind == "label" else kind
    if "feature" in uses:
        return kind
    if is_code:
        return "code"
    if "factor" in uses:
        return "number" if kind == "number" and column.present.str.contains("[.,]").any() else "code"
    # The cells of a column that is only subtracted, as in ``y ~ . - id``, do not matter.
    return kind if "dot" in uses else "unread"


def _doubts(column: Column, kind: str, is_code: bool) -> list[str]:
    """Notes on a column of labels. Group codes stay as typed, but a feature's double spelling is refused."""
    pair = column.lookalikes()
    if is_code:
        return [f"{pair}, which were kept apart."] if pair else []
    if pair:
        raise DataError(
            f"{pair}. Spell them alike, or pass --text {shlex.quote(column.name)} if they do differ."
        )
    return [
        f"{word!r} in column {column.name!r} was read as a label. If it means missing, pass --missing "
        f"{shlex.quote(word)}."
        for word in column.values.drop(column.present.index)
        if kind != "outcome"
    ]


def read_for_model(path: str, form: Format, design: Design) -> DataFile:
    """Read each column that a prediction needs as the type that it had at the fit."""
    if is_parquet(path):
        return _read_parquet(path)
    kinds, known = _needs(design)
    sheet = read_sheet(path, form, kinds.__contains__)
    return _convert(sheet, form, _columns(sheet, form), kinds, known, sheet.notes)


def _needs(design: Design) -> tuple[dict[str, str], dict[str, Collection[Any]]]:
    """The kind of each column that a prediction reads, and the labels that the fit knew for it."""
    grouping = design.grouping
    types = {name: design.types[name] for item in design.expressions for name in item.columns}
    kinds = {name: "number" if found.numeric else found.kind for name, found in types.items()}
    known: dict[str, Collection[Any]] = {
        name: found.categories for name, found in types.items() if found.categories
    }
    for factor in design.factors.values():
        if factor.levels and (name := factor.expression.column) and kinds[name] == "label":
            known[name] = factor.levels
    if grouping is not None:
        for at, name in enumerate(grouping.columns):
            if kinds.setdefault(name, "label") == "label":
                known[name] = (
                    [value[at] for value in grouping.values] if grouping.columns[1:] else grouping.values
                )
    roles = {name: "number" for role, name in design.roles.items() if role in ("offset", "exposure")}
    return kinds | roles, known


def _columns(sheet: Sheet, form: Format) -> dict[str, Column]:
    return {
        name.strip(): Column(name.strip(), cells, form) for name, cells in sheet.cells.items() if name.strip()
    }


def _convert(
    sheet: Sheet,
    form: Format,
    columns: Mapping[str, Column],
    kinds: Mapping[str, str],
    known: Mapping[str, Collection[Any]],
    notes: list[str],
) -> DataFile:
    header = sheet.cells.columns.str.strip()
    if twice := [name for name in header[header.duplicated()] if name in kinds]:
        raise DataError(f"The header has several columns named {twice[0]!r}. Rename or delete all but one.")
    numeric = [column for name, column in columns.items() if kinds.get(name) == "number"]
    mark = decimal_mark(numeric, sheet.delimiter, form)
    readers: dict[str, Callable[[Column], pd.Series]] = {
        "number": lambda column: column.numbers(mark),
        "label": lambda column: (
            column.matching(known[column.name]) if column.name in known else column.labels()
        ),
        "outcome": lambda column: column.labels(words_are_missing=True),
        # As a categorical, even a column of numerals is taken for labels.
        "declared": lambda column: column.labels().astype("category"),
        "code": Column.codes,
        "bool": Column.truths,
        "time": Column.times,
    }
    # The other columns stay, so that a misspelt name gets a suggestion.
    data = {
        name: readers.get(kinds.get(name, ""), lambda c: c.cells)(column) for name, column in columns.items()
    }
    usual = "," if sheet.delimiter == ";" else "."
    return DataFile(pd.DataFrame(data), sheet.cells, notes, sheet.delimiter, mark or usual)


def _read_parquet(path: str) -> DataFile:
    content = io.BytesIO(read_bytes(path))
    try:
        from pyarrow import parquet  # noqa: PLC0415

        # Arrow's own types keep large integers exact beside nulls. A stored index becomes a plain column.
        cells = parquet.read_table(content).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
        data = pd.read_parquet(content)
    except ImportError as error:
        raise _needs_pyarrow() from error
    except (ValueError, OSError, NotImplementedError) as error:
        raise DataError(f"{path!r} cannot be read as Parquet: {error}") from error
    data = data.reset_index([name for name in data.index.names if name and name not in data.columns])
    index = pd.RangeIndex(1, len(data) + 1, name="row")
    cells = cells.drop(columns=[name for name in cells.columns if re.fullmatch(r"__index_level_\d+__", name)])
    for name in data.select_dtypes(float).columns.intersection(cells.columns):
        if cells[name].dtype.kind in "iu":
            data[name] = cells[name].array
    return DataFile(data.set_axis(index), cells.set_axis(index), [])


def write_table(table: DataFile, added: pd.DataFrame, path: str | None) -> None:
    """Write the file's own cells and the added columns, with its delimiter and decimal mark.

    A ``path`` of None is standard output.
    """
    frame = pd.concat([table.cells, added], axis=1)
    options = {"index": False, "sep": table.delimiter, "decimal": table.decimal, "lineterminator": "\n"}
    if path is None:
        frame.to_csv(sys.stdout.buffer, **options)
        return
    with replacing(path, "output file") as file:
        if not is_parquet(path):
            frame.to_csv(file, compression="gzip" if path.lower().endswith(".gz") else None, **options)
            return
        try:
            frame.to_parquet(file, index=False)
        except ImportError as error:
            raise _needs_pyarrow() from error
        except ValueError as error:
            raise DataError(f"These rows cannot be written as Parquet: {error}") from error


def _needs_pyarrow() -> UnavailableError:
    return UnavailableError("Parquet files need pyarrow. Install it: pip install pyarrow.")
