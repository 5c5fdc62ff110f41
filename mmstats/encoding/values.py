"""Labels, constants and learned states as strict JSON.

JSON's own values and lists stand for themselves. Anything else is an object with one key, its type:
``{"tuple": [1, {"date": "2024-02-29"}]}``.
"""

import base64
import datetime
import math
import uuid
import zlib
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from mmstats.encoding.labels import plain
from mmstats.errors import ModelFileError

_ARRAY_TYPES = {"f": "<f8", "i": "<i8", "b": "?", "U": "U", "O": "O"}
# A longer array is compressed, which makes nothing of the zeros in a large matrix.
_MOST_ITEMS_LISTED = 100


def _timestamp(value: datetime.datetime) -> list[Any]:
    stamp = pd.Timestamp(value)
    zone = getattr(stamp.tz, "key", None) or getattr(stamp.tz, "zone", None)
    return [stamp.isoformat(), stamp.unit, zone]


def _from_timestamp(text: str, unit: str, zone: str | None) -> pd.Timestamp:
    stamp = pd.Timestamp(datetime.datetime.fromisoformat(text) if unit != "ns" else text).as_unit(unit)
    return stamp if zone is None else stamp.tz_convert(zoneinfo.ZoneInfo(zone))


def _array(value: np.ndarray) -> list[Any]:
    """The order in memory is kept, because it decides how products are rounded."""
    order: Any = "C" if value.flags.c_contiguous or value.strides[0] >= value.strides[-1] else "F"
    kind, flat = value.dtype.kind.replace("u", "i"), value.ravel(order)
    if kind not in _ARRAY_TYPES:
        return ["O", list(value.shape), order, [plain(item) for item in flat]]
    flat = flat.astype(_ARRAY_TYPES[kind], copy=False)
    if kind in "fib" and value.size > _MOST_ITEMS_LISTED:
        return [kind, list(value.shape), order, base64.b64encode(zlib.compress(flat.tobytes(), 1)).decode()]
    return [kind, list(value.shape), order, flat.tolist()]


def _from_array(kind: str, shape: list[int], order: Any, items: list[Any] | str) -> np.ndarray:
    dtype = np.dtype(_ARRAY_TYPES[kind])
    if isinstance(items, str):
        packed, size = base64.b64decode(items, validate=True), math.prod(shape) * dtype.itemsize
        flat = np.frombuffer(zlib.decompressobj().decompress(packed, max(size, 1)), dtype).copy()
    else:
        flat = np.array(items, dtype)
    return flat.reshape(shape, order=order)


# Each type's name, class, its parts, and its maker from those parts. A subclass comes before its parent.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "tuple": (tuple, list, tuple),
    "dict": (dict, lambda value: [list(item) for item in value.items()], dict),
    "set": (set | frozenset, lambda value: sorted(value, key=repr), set),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    "array": (np.ndarray, _array, lambda parts: _from_array(*parts)),
    "series": (
        pd.Series,
        lambda value: [value.tolist(), value.index.tolist()],
        lambda parts: pd.Series(*parts),
    ),
    "index": (pd.Index, lambda value: value.tolist(), pd.Index),
    "timestamp": (datetime.datetime, _timestamp, lambda parts: _from_timestamp(*parts)),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "period": (
        pd.Period,
        lambda value: [value.ordinal, value.freqstr],
        lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    ),
    "interval": (
        pd.Interval,
        lambda value: [value.left, value.right, value.closed],
        lambda parts: pd.Interval(*parts),
    ),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "uuid": (uuid.UUID, str, uuid.UUID),
}


def to_json(value: Any) -> Any:
    """A value in JSON's terms."""
    if isinstance(value, np.generic):
        value = float(value) if isinstance(value, np.floating) else plain(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    for name, (kind, parts, _) in _TYPES.items():
        if isinstance(value, kind):
            return {name: to_json(parts(value))}
    raise ModelFileError(
        f"The value {value!r:.60} is a {type(value).__name__}, which cannot be saved. "
        "Use numbers, text or dates."
    )


def from_json(saved: Any) -> Any:
    """The value that ``to_json`` was given."""
    if isinstance(saved, list):
        return [from_json(item) for item in saved]
    if isinstance(saved, dict):
        ((name, parts),) = saved.items()
        return _TYPES[name][2](from_json(parts))
    return saved
