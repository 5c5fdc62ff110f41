"""The one serialiser: any record as strict JSON values, and back, by the names of its fields.

A dataclass becomes an object with a key for each field. The key is the field's name, unless `KEYS` gives
another, and is left out where the value is the field's default. A `Lazy` is written as its value. Reading
follows the type annotations, and refuses an unknown key and a value of the wrong type.

>>> from mmstats.inference.outcomes import HypothesisTest
>>> saved = write_record(HypothesisTest(statistic=4.0, df=1, log_p=-np.inf))
>>> saved
{'statistic': 4.0, 'df': 1.0, 'log_p': '-inf'}
>>> read_record(saved, HypothesisTest).log_p
-inf

Labels and constants may have any type, so `write_value` tags those that JSON lacks, as in
``{"date": "2024-05-01"}``. Reading one takes time and memory in proportion to its text.
"""

import datetime
import math
import operator
import uuid
import zoneinfo
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import chain, pairwise
from numbers import Real
from typing import Any, TypeVar, get_args, get_origin

import cattrs
import numpy as np
import pandas as pd
from cattrs import gen

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.labels import plain
from mmstats.errors import MAX_COLUMNS, ModelFileError, expect
from mmstats.formula.expression import Expression
from mmstats.inference.estimate import Directions, Estimate
from mmstats.models.multilevel.candidates import Candidate
from mmstats.options import Options
from mmstats.records.record import ColumnRecord, SeveralRecord
from mmstats.records.several import MultilevelRecord
from mmstats.runtime.lazy import Lazy
from mmstats.scoring.model import ScoringModel
from mmstats.terms.bins import Binning
from mmstats.terms.curve import Curve

# The limit on a decimal's digits and exponent, and on a date's text. Any float fits, as a decimal.
_LONGEST = 2_000
# A range takes no room in the file, but x.isin() lists it.
_LONGEST_RANGE = 10_000_000
# Python's hashes of numbers are predictable, and a set of values with one hash takes quadratic time.
_MOST_WITH_ONE_HASH = 64
# NumPy pads every string of an array to the longest.
_MOST_PADDING = 100
_ARRAY_ITEMS: dict[str, type] = {"f": float, "i": int, "b": bool, "U": str, "O": object}

T = TypeVar("T")
# Levels, or the labels of groups: values of any type, which `write_value` writes.
LabelTuple = tuple[Any, ...]

_NOT_FINITE = ("nan", "inf", "-inf")
# The keys that differ from their fields' names. To rename a field without changing the format, add it here.
KEYS: dict[type, dict[str, str]] = {
    Binning: {"members": "bins"},
    Curve: {"basis": "curve"},
    Candidate: {"n_groups": "groups"},
    ColumnRecord: {"is_indicator": "indicator"},
    Estimate: {"null": "not_estimable", "is_firth": "firth", "is_pooled": "pooled"},
    MultilevelRecord: {"sets": "slope_sets", "intercept_and_slope_tests": "roots"},
    SeveralRecord: {"joint_relevance": "relevance", "joint_diagnostics": "diagnostics"},
}


def write_record(record: Any, kind: Any = None) -> Any:
    """``kind`` is the annotation to follow, if it is not the record's class."""
    return _converter().unstructure(record, kind)


def read_record(saved: Any, kind: type[T]) -> T:
    return _converter().structure(saved, kind)


def saved_keys(kind: type) -> dict[str, str]:
    """The key of each field of a dataclass."""
    renamed = {name: key for base in kind.__mro__ for name, key in KEYS.get(base, {}).items()}
    return {field.name: renamed.get(field.name, field.name) for field in fields(kind)}


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(
        forbid_extra_keys=True, detailed_validation=False, unstruct_collection_overrides={tuple: list}
    )
    converter.register_unstructure_hook_factory(is_dataclass, _record_writer)
    converter.register_structure_hook_factory(is_dataclass, _record_reader)
    converter.register_unstructure_hook_factory(_is_lazy, _lazy_writer)
    converter.register_structure_hook_factory(_is_lazy, _lazy_reader)
    # By default, cattrs takes any text for a list, and 1.5 for an integer.
    converter.register_structure_hook_factory(_is_sequence, _sequence_reader)
    for scalar in (int, bool, str):
        converter.register_unstructure_hook(scalar, scalar)
        converter.register_structure_hook(scalar, partial(_read_with, partial(_exactly, scalar)))
    converter.register_unstructure_hook(float, _write_number)
    converter.register_structure_hook(float, partial(_read_with, read_number))
    values: list[tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = [
        (Floats, _write_array, read_array),
        (Ints, _write_array, partial(read_array, dtype=np.intp)),
        (Bools, _write_array, partial(read_array, dtype=bool)),
        (Directions, _write_directions, _read_directions),
        (LabelTuple, _write_labels, _read_labels),
        (Options, Options.changed, Options.restored),
        # The file spells these out in its own way. Its writer fills them in.
        *((kind, lambda _: None, partial(_exactly, kind)) for kind in (ScoringModel, Expression)),
    ]
    for kind, write, read in values:
        converter.register_unstructure_hook_func(partial(operator.eq, kind), write)
        converter.register_structure_hook_func(partial(operator.eq, kind), partial(_read_with, read))
    return converter


def _overrides(kind: type) -> dict[str, Any]:
    return {name: gen.override(rename=key) for name, key in saved_keys(kind).items()}


def _record_writer(kind: type, converter: cattrs.Converter) -> Callable[[Any], dict[str, Any]]:
    write: Callable[[Any], dict[str, Any]] = gen.make_dict_unstructure_fn(kind, converter, **_overrides(kind))
    keys = saved_keys(kind)
    defaults = {
        keys[field.name]: converter.unstructure(field.default, field.type)
        for field in fields(kind)
        if field.default is not MISSING
    }
    return lambda record: {
        key: value for key, value in write(record).items() if value != defaults.get(key, MISSING)
    }


def _record_reader(kind: type, converter: cattrs.Converter) -> Callable[[Any, Any], Any]:
    return gen.make_dict_structure_fn(kind, converter, **_overrides(kind))


def _is_lazy(kind: Any) -> bool:
    return get_origin(kind) is Lazy


def _lazy_writer(kind: Any, converter: cattrs.Converter) -> Callable[[Lazy[Any]], Any]:
    write = converter.get_unstructure_hook(get_args(kind)[0])
    return lambda lazy: write(lazy())


def _lazy_reader(kind: Any, converter: cattrs.Converter) -> Callable[[Any, Any], Lazy[Any]]:
    (inner,) = get_args(kind)
    read = converter.get_structure_hook(inner)
    return lambda saved, _: Lazy.of(read(saved, inner))


def _is_sequence(kind: Any) -> bool:
    return get_origin(kind) is list or (get_origin(kind) is tuple and get_args(kind)[-1] is Ellipsis)


def _sequence_reader(kind: Any, converter: cattrs.Converter) -> Callable[[Any, Any], Any]:
    sequence, inner = get_origin(kind), get_args(kind)[0]
    read_item = converter.get_structure_hook(inner)

    def read(saved: Any, _: Any) -> Any:
        expect(isinstance(saved, list | tuple | np.ndarray), f"a list, not {type(saved).__name__}")
        return sequence(read_item(item, inner) for item in saved)

    return read


def _write_labels(labels: LabelTuple) -> list[Any]:
    return write_value(list(labels))


def _read_labels(saved: Any) -> LabelTuple:
    check_labels(labels := tuple(read_value(_exactly(list, saved))))
    expect(len(set(labels)) == len(labels), "different labels")
    return labels


def _read_with(read: Callable[[Any], Any], saved: Any, _: type) -> Any:
    return read(saved)


def _exactly(kind: type, saved: Any) -> Any:
    if type(saved) is not kind:
        raise ValueError(f"expected {kind.__name__}, not {saved!r:.40}")
    return saved


def _write_number(value: float) -> float | str:
    return float(value) if math.isfinite(value) else str(float(value))


def read_number(saved: Any) -> float:
    expect(isinstance(saved, Real) or saved in _NOT_FINITE, f"a number, not {saved!r:.40}")
    return float(saved)


def _write_array(values: np.ndarray) -> list[Any]:
    """Nested lists, with text for the numbers that JSON lacks."""
    entries, not_finite = values.astype(object), ~np.isfinite(values)
    entries[not_finite] = [_write_number(value) for value in values[not_finite]]
    return entries.tolist()


def read_array(saved: Any, dtype: type = float) -> np.ndarray:
    expect(isinstance(saved, list | np.ndarray), "an array")
    return np.array(saved, dtype, order="C")


def _write_directions(directions: Directions) -> dict[str, Any]:
    """The number of columns, and each direction as its pairs of a column and a value other than zero."""
    pairs = list(zip(directions.indices.tolist(), directions.data.tolist(), strict=True))
    return {
        "columns": directions.shape[0],
        "directions": [pairs[a:b] for a, b in pairwise(directions.indptr)],
    }


def _read_directions(saved: Mapping[str, Any]) -> Directions:
    listed, width = saved["directions"], saved["columns"]
    columns, values = zip(*chain.from_iterable(listed), strict=True)
    expect(
        len(listed) <= width and all(0 <= column < width for column in columns), "directions of known columns"
    )
    parts = read_array(list(values)), read_array(list(columns), np.intp), np.cumsum([0, *map(len, listed)])
    return Directions(parts, shape=(width, len(listed)))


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


def _timestamp_parts(value: datetime.datetime) -> list[Any]:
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


def _array_parts(value: np.ndarray) -> list[Any]:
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


# By each type's tag: its class, the function that takes a value apart into text or a list, and the one that
# puts it together again. A subclass precedes its parent.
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
    "array": (np.ndarray, _array_parts, _from_array),
    "series": (pd.Series, lambda value: [value.tolist(), value.index.tolist()], _from_series),
    "index": (pd.Index, lambda value: value.tolist(), _from_index),
    "timestamp": (datetime.datetime, _timestamp_parts, _from_timestamp),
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
