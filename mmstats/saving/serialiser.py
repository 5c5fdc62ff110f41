"""The one serialiser: any record as strict JSON values, and back, by the names of its fields.

A dataclass becomes an object with a key for each field. The key is the field's name, unless `KEYS` gives
another, and is left out where the value is the field's default. A `Lazy` is written as its value. Reading
follows the type annotations, and refuses an unknown key and a value of the wrong type.

>>> saved = write_record(HypothesisTest(statistic=4.0, df=1, log_p=-np.inf))
>>> saved
{'statistic': 4.0, 'df': 1.0, 'log_p': '-inf'}
>>> read_record(saved, HypothesisTest).log_p
-inf
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from itertools import chain, pairwise
from numbers import Real
from typing import Any, TypeVar, get_args, get_origin

import cattrs
import numpy as np
from cattrs import gen

from mmstats.arrays import Bools, Floats, Ints
from mmstats.errors import expect
from mmstats.formula.expression import Expression
from mmstats.inference.estimate import Directions, Estimate
from mmstats.models.multilevel.search import Candidate
from mmstats.options import Options
from mmstats.records.record import ColumnRecord, SeveralRecord
from mmstats.records.several import MultilevelRecord
from mmstats.runtime.lazy import Lazy
from mmstats.saving.values import check_labels, read_value, write_value
from mmstats.scoring.model import ScoringModel
from mmstats.terms.bins import Binning
from mmstats.terms.curve import Curve

T = TypeVar("T")
# Levels, or the labels of groups: values of any type, which `saving.values` writes.
LabelTuple = tuple[Any, ...]

_NOT_FINITE = ("nan", "inf", "-inf")
# The keys that differ from their fields' names. To rename a field without changing the format, add it here.
KEYS: dict[type, dict[str, str]] = {
    Binning: {"members": "bins"},
    Curve: {"basis": "curve"},
    Candidate: {"n_groups": "groups"},
    ColumnRecord: {"is_indicator": "indicator"},
    Estimate: {"null": "not_estimable", "is_firth": "firth", "is_pooled": "pooled"},
    MultilevelRecord: {"sets": "slope_sets"},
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
    return {each.name: renamed.get(each.name, each.name) for each in fields(kind)}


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
    values: list[tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = [
        (float, write_number, read_number),
        *((kind, kind, partial(_exactly, kind)) for kind in (int, bool, str)),
        (Floats, write_array, read_array),
        (Ints, write_array, partial(read_array, dtype=np.intp)),
        (Bools, write_array, partial(read_array, dtype=bool)),
        (Directions, _write_directions, _read_directions),
        (LabelTuple, _write_labels, _read_labels),
        (Options, Options.changed, Options.restored),
        # These have sections of their own, and are handed in whole by whoever has read those.
        *((kind, repr, partial(_exactly, kind)) for kind in (ScoringModel, Expression)),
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
        keys[each.name]: converter.unstructure(each.default, each.type)
        for each in fields(kind)
        if each.default is not MISSING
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
        expect(isinstance(saved, list | tuple | np.ndarray), f"a list, not {saved!r:.40}")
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
    expect(type(saved) is kind, f"{kind.__name__}, not {saved!r:.40}")
    return saved


def write_number(value: float) -> float | str:
    return float(value) if math.isfinite(value) else str(float(value))


def read_number(saved: Any) -> float:
    expect(isinstance(saved, Real) or saved in _NOT_FINITE, f"a number, not {saved!r:.40}")
    return float(saved)


def write_array(values: np.ndarray) -> list[Any]:
    """Nested lists, with text for the numbers that JSON lacks."""
    cells = values.astype(object)
    odd = ~np.isfinite(values)
    cells[odd] = [write_number(value) for value in values[odd]]
    return cells.tolist()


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
