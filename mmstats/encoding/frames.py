"""What the caller hands over: a frame, arrays beside it, and the names in scope."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mmstats.errors import DataError


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas frame with text column names that shares the memory of ``data`` but cannot change it.

    >>> as_frame({"x": [1, 2], 7: [3, 4]}).columns.tolist()
    ['x', '7']
    """
    if isinstance(data, pd.DataFrame):
        # Before pandas 3, a shallow copy would follow the caller's later edits.
        frame = data.copy(deep=int(pd.__version__.partition(".")[0]) < 3)
    elif isinstance(data, np.ndarray) and data.dtype.names:
        frame = _from_columns({name: data[name] for name in data.dtype.names})
    elif isinstance(data, Mapping):
        one_row = data and all(map(pd.api.types.is_scalar, data.values()))
        frame = pd.DataFrame([dict(data)]) if one_row else _from_columns(data)
    elif isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        frame = pd.DataFrame(data)
    elif (
        type(data).__module__.startswith("polars") and hasattr(data, "to_pandas") and hasattr(data, "columns")
    ):
        frame = data.to_pandas(use_pyarrow_extension_array=True)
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


def _from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(dict(columns), copy=False)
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
        if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray | list | tuple):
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
