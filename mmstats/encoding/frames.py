"""What the caller hands over: a frame, arrays beside it, and the names in scope."""

import sys
from collections import ChainMap
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from mmstats.errors import DataError


def as_frame(data: Any, wanted: Collection[str] | None = None, copy: bool = False) -> pd.DataFrame:
    """A pandas frame with text column names, which cannot change ``data``.

    It shares their memory, unless a ``copy`` is asked for and pandas does not guard against later edits.
    Of a polars frame, only the columns ``wanted`` are converted, and the others are there by name alone.

    >>> as_frame({"x": [1, 2], 7: [3, 4]}).columns.tolist()
    ['x', '7']
    """
    if isinstance(data, pd.DataFrame):
        # Before pandas 3, a shallow copy would follow the caller's later edits.
        frame = data.copy(deep=int(pd.__version__.partition(".")[0]) < 3)
    elif isinstance(data, np.ndarray) and data.dtype.names:
        frame = _from_columns({name: data[name] for name in data.dtype.names}, copy)
    elif isinstance(data, Mapping):
        one_row = data and all(map(pd.api.types.is_scalar, data.values()))
        frame = pd.DataFrame([dict(data)]) if one_row else _from_columns(data, copy)
    elif isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        names = dict.fromkeys(chain.from_iterable(data))
        frame = _from_columns({name: [row.get(name) for row in data] for name in names}, copy=False)
    elif is_polars_frame(data):
        unread = np.broadcast_to(False, len(data))
        frame = _from_columns(
            {name: data[name] if wanted is None or name in wanted else unread for name in data.columns}, copy
        )
    elif is_dask_frame(data):
        raise DataError(
            "Only fit and predict take a Dask frame. Bring the rows here with .compute(), after .sample() if "
            "they are too many."
        )
    else:
        raise DataError(
            "The data must be a pandas or polars DataFrame, a dict of arrays, a list of dicts or a record "
            f"array, not {type(data).__name__}."
        )
    if frame.columns.inferred_type != "string" or frame.columns.hasnans:
        frame.columns = pd.Index([str(name) for name in frame.columns])
    return frame


def is_dask_frame(data: Any) -> bool:
    """Whoever has such a frame has imported Dask, so there is no need to import it here."""
    return isinstance(data, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def is_polars_frame(data: Any) -> bool:
    """As `is_dask_frame`."""
    return isinstance(data, getattr(sys.modules.get("polars"), "DataFrame", ()))


def _column(values: Any) -> Any:
    """The values in a form from which pandas does not make floats of integers that lie beside a null."""
    if type(values) is getattr(sys.modules.get("polars"), "Series", None):
        if any(name in str(values.dtype) for name in ("Int128", "Object")):
            # pandas cannot take these from Arrow.
            return np.fromiter(values.to_list(), object)
        if (values.dtype.is_integer() or values.dtype.is_float()) and not values.has_nulls():
            return values.to_numpy()
        return values.to_pandas(use_pyarrow_extension_array=True).array
    if type(values).__module__ == "pyarrow.lib":
        return pd.arrays.ArrowExtensionArray(values)
    if np.ma.isMaskedArray(values) and values.dtype.kind in "iu" and values.ndim == 1:
        return pd.arrays.IntegerArray(values.data, np.ma.getmaskarray(values))
    if isinstance(values, list | tuple):
        column = pd.Series(values)
        if column.dtype.kind == "f" and column.hasnans:
            exact = pd.Series(values, dtype=object)
            return exact.to_numpy() if pd.api.types.infer_dtype(exact.dropna()) == "integer" else column.array
        return column.array
    return values


def _from_columns(columns: Mapping[Any, Any], copy: bool) -> pd.DataFrame:
    try:
        return pd.DataFrame({name: _column(values) for name, values in columns.items()}, copy=copy)
    except (ValueError, TypeError) as error:
        raise DataError(f"The data must be one-dimensional columns of one length: {error}.") from error


def caller_namespace(depth: int) -> Mapping[str, Any]:
    """The locals and globals ``depth`` frames above the function that calls this; 1 is its caller."""
    frame = sys._getframe(1)
    for _ in range(depth):
        frame = frame.f_back or frame
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def beside(values: Any, frame: pd.DataFrame, argument: str) -> pd.Series:
    """An array argument as one more column of ``frame``: by position, unless it has the frame's labels."""
    try:
        values = _column(values)
        if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            values = values if np.ma.isMaskedArray(values) else np.asarray(values)
            values = values[:, 0] if values.shape[1:] == (1,) else values
        column = pd.Series(values, copy=True)
    except (ValueError, TypeError) as error:
        raise DataError(f"{argument} must be a column name or a one-dimensional array.") from error
    if len(column) != len(frame):
        raise DataError(
            f"{argument} has {len(column):,} values but the data have {len(frame):,} rows. "
            "Give one value a row, or a column name."
        )
    if isinstance(values, pd.Series) and _reordered(values.index, frame.index):
        if not values.index.is_unique:
            raise DataError(
                f"{argument} is a Series with the data's index in another order, and its labels repeat. "
                "Make it a column, or pass series.to_numpy() to match rows by position."
            )
        return column.reindex(frame.index)
    return column


def _reordered(one: pd.Index, other: pd.Index) -> bool:
    if one.nlevels != other.nlevels or one.equals(other):
        return False
    return bool(one.isin(other).all() and other.isin(one).all())
