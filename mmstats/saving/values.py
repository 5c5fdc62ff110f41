"""Labels and constants as strict JSON, read back in time and memory in proportion to their text."""

import datetime
import math
import uuid
import zoneinfo
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from mmstats.data.labels import plain
from mmstats.errors import MAX_COLUMNS, ModelFileError, expect

# Of a decimal's digits and exponent, and of a date's text. Any float fits, written out as a decimal.
_LONGEST = 2_000
# A range takes no room in the file, but x.isin() lists it.
_LONGEST_RANGE = 10_000_000
# Python's hashes of numbers are predictable, and a set of values with one hash takes quadratic time.
_MOST_WITH_ONE_HASH = 64
# NumPy pads every string of an array to the longest.
_MOST_PADDING = 100
_ARRAY_ITEMS: dict[str, type] = {"f": float, "i": int, "b": bool, "U": str, "O": object}


def check_labels(labels: Iterable[Any]) -> None:
    """Refuse values that cannot be keys, or that would be slow to look up."""
    by_hash: dict[int, set[Any]] = defaultdict(set)
    pending = list(labels)
    while pending:
        label = pending.pop()
        expect(not isinstance(label, range), "a label, not a range")
        (alike := by_hash[hash(label)]).add(label)
        expect(len(alike) <= _MOST_WITH_ONE_HASH, "labels with different hashes")
        pending += label if isinstance(label, tuple) else ()


def _timestamp(value: datetime.datetime) -> list[Any]:
    stamp = pd.Timestamp(value)
    zone = getattr(stamp.tz, "key", None) or getattr(stamp.tz, "zone", None)
    return [stamp.isoformat(), stamp.unit, zone]


def _from_timestamp(text: str, unit: str, zone: str | None) -> pd.Timestamp:
    stamp = pd.Timestamp(datetime.datetime.fromisoformat(text) if unit != "ns" else text).as_unit(unit)
    return stamp if zone is None else stamp.tz_convert(zoneinfo.ZoneInfo(zone).key)


def _from_decimal(text: str) -> Decimal:
    expect(abs((value := Decimal(text)).adjusted()) <= _LONGEST, f"an exponent within {_LONGEST:,}")
    return value


def _from_range(*ends: int) -> range:
    expect(len(range(*ends)) <= _LONGEST_RANGE, f"a range of at most {_LONGEST_RANGE:,} numbers")
    return range(*ends)


def _from_set(*items: Any) -> set[Any]:
    check_labels(items)
    return set(items)


def _from_dict(*pairs: list[Any]) -> dict[Any, Any]:
    check_labels(key for key, _ in pairs)
    return dict(pairs)


def _from_index(*items: Any) -> pd.Index:
    check_labels(items)
    # A MultiIndex would pad every tuple to the longest.
    even = len({len(item) for item in items if isinstance(item, tuple)}) == 1
    return pd.Index(list(items), tupleize_cols=even)


def _from_series(values: list[Any], index: list[Any]) -> pd.Series:
    expect(isinstance(values, list) and isinstance(index, list), "a series' values and index")
    return pd.Series(values, _from_index(*index))


def _array(value: np.ndarray) -> list[Any]:
    """The order in memory is kept, because it decides how products are rounded."""
    order: Any = "C" if value.flags.c_contiguous or value.strides[0] >= value.strides[-1] else "F"
    kind = value.dtype.kind.replace("u", "i")
    return [kind if kind in _ARRAY_ITEMS else "O", list(value.shape), order, list(value.ravel(order))]


def _from_array(kind: str, shape: list[int], order: Any, items: list[Any]) -> np.ndarray:
    item_type = _ARRAY_ITEMS[kind]
    allowed = (int, float) if kind == "f" else item_type
    expect(isinstance(items, list) and all(isinstance(item, allowed) for item in items), "an array's items")
    expect(
        isinstance(shape, list) and all(0 <= size <= len(items) + MAX_COLUMNS for size in shape), "a shape"
    )
    lengths = [len(item) + 1 for item in items] if kind == "U" else []
    if lengths and max(lengths) * len(lengths) > _MOST_PADDING * sum(lengths):
        item_type = object
    flat = np.fromiter(items, object) if item_type is object else np.array(items, item_type)
    return flat.reshape(shape, order=order)


# Each type's name, class, text or list of parts, and its maker from those. A subclass precedes its parent.
_Types = dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]]
_AS_TEXT: _Types = {
    "float": (float, repr, float),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "decimal": (Decimal, str, _from_decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "uuid": (uuid.UUID, str, uuid.UUID),
}
_AS_LIST: _Types = {
    "tuple": (tuple, list, lambda *items: items),
    "dict": (dict, lambda value: [list(item) for item in value.items()], _from_dict),
    "set": (set | frozenset, lambda value: sorted(value, key=repr), _from_set),
    "range": (range, lambda value: [value.start, value.stop, value.step], _from_range),
    "array": (np.ndarray, _array, _from_array),
    "series": (pd.Series, lambda value: [value.tolist(), value.index.tolist()], _from_series),
    "index": (pd.Index, lambda value: value.tolist(), _from_index),
    "timestamp": (datetime.datetime, _timestamp, _from_timestamp),
    "period": (
        pd.Period,
        lambda p: [p.ordinal, p.freqstr],
        lambda at, freq: pd.Period(ordinal=at, freq=freq),
    ),
    "interval": (pd.Interval, lambda value: [value.left, value.right, value.closed], pd.Interval),
}
_TYPES = _AS_LIST | _AS_TEXT


def write_value(value: Any) -> Any:
    """A label or a constant in JSON's terms."""
    if isinstance(value, np.generic):
        value = float(value) if isinstance(value, np.floating) else plain(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [write_value(item) for item in value]
    for name, (kind, parts, _) in _TYPES.items():
        if isinstance(value, kind):
            return {name: write_value(parts(value))}
    raise ModelFileError(
        f"The value {value!r:.60} is a {type(value).__name__}, which cannot be saved. "
        "Use numbers, text or dates."
    )


def read_value(saved: Any) -> Any:
    """The value that `write_value` was given."""
    if isinstance(saved, list):
        return [read_value(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    ((name, parts),) = saved.items()
    expect(isinstance(parts, str if name in _AS_TEXT else list), f"the parts of a {name}")
    parts = [parts] if name in _AS_TEXT else read_value(parts)
    if name in ("timestamp", "period", "duration", "decimal"):
        short = (
            len(part) <= _LONGEST if isinstance(part, str) else isinstance(part, int | None) for part in parts
        )
        expect(all(short), f"a short {name}")
    return _TYPES[name][2](*parts)
