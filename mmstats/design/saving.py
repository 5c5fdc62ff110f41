"""A design as JSON values, and back.

Each record is an object of its fields. Loading follows the fields' annotations, so the file never chooses a
class, and it checks every expression against the allow-list without running it.
"""

import dataclasses
import math
import types
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from mmstats.design.expressions import Expression
from mmstats.design.grouping import Grouping
from mmstats.design.layout import Layout
from mmstats.design.transforms import STATISTICS, TRANSFORMS
from mmstats.design.values import from_json, to_json
from mmstats.design.vocabulary import check_allowed
from mmstats.errors import ModelFileError

VERSION = 1
_fields: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _required(hint: Any) -> Any:
    """X, from X | None."""
    return get_args(hint)[0] if types.NoneType in get_args(hint) else hint


def dump(design: Any) -> dict[str, Any]:
    """The fields of a design, with the version of this format."""
    return {"version": VERSION, **_dump(design, type(design))}


def _dump(value: Any, hint: Any) -> Any:
    hint = _required(hint)
    if isinstance(value, Expression):
        # A file that could not be loaded is better refused now.
        check_allowed(value.code, value.name)
        value = dataclasses.replace(value, functions=dict.fromkeys(value.functions))
    if value is None or hint is Any:
        return to_json(value)
    if dataclasses.is_dataclass(hint):
        return {name: _dump(getattr(value, name), part) for name, part in _fields(type(value)).items()}
    if get_origin(hint) is tuple:
        return [_dump(item, get_args(hint)[0]) for item in value]
    if get_origin(hint) in (Mapping, dict):
        # Pairs, because the order matters and a JSON writer may sort keys.
        return [[key, _dump(item, get_args(hint)[1])] for key, item in value.items()]
    return to_json(value)


def load(record: type, saved: Any, functions: Mapping[str, Any]) -> Any:
    """The design that ``dump`` was given."""
    try:
        if saved["version"] != VERSION:
            raise ModelFileError(
                f"The design has format version {saved['version']!r:.20}, and this mmstats reads version "
                f"{VERSION}. Upgrade mmstats."
            )
        design = _load(saved, record, functions)
        _check_design(design)
    except ModelFileError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        SyntaxError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ModelFileError(
            f"The saved design is damaged ({error!r:.200}). Save the model again."
        ) from error
    return design


def _load(saved: Any, hint: Any, functions: Mapping[str, Any]) -> Any:
    if saved is None and _required(hint) is not hint:
        return None
    hint = _required(hint)
    if hint is Any:
        return from_json(saved)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        record = hint(**{name: _load(saved[name], part, functions) for name, part in _fields(hint).items()})
        return _with_functions(record, functions) if isinstance(record, Expression) else record
    if get_origin(hint) in (tuple, Mapping, dict):
        _expect(isinstance(saved, list), "a list")
        if get_origin(hint) is tuple:
            return tuple(_load(item, get_args(hint)[0], functions) for item in saved)
        return {_load(key, str, functions): _load(item, get_args(hint)[1], functions) for key, item in saved}
    value = from_json(saved)
    kind = hint if hint in (str, int, bool) else (int, float) if hint is float else np.ndarray
    _expect(isinstance(value, kind), f"{kind}, not {value!r:.40}")
    return value


def _with_functions(expression: Expression, functions: Mapping[str, Any]) -> Expression:
    check_allowed(expression.code, expression.name)
    for name in expression.functions:
        if name not in functions:
            raise ModelFileError(
                f"The formula uses your own function {name!r}, which is not stored in the file. "
                f"Pass it when loading: functions={{{name!r}: ...}}."
            )
    known = {*TRANSFORMS, *STATISTICS, *expression.functions}
    _expect(
        all(step.kind in known and step.state is not None for step in expression.steps), "learned transforms"
    )
    return dataclasses.replace(expression, functions={name: functions[name] for name in expression.functions})


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


def _check_design(design: Any) -> None:
    """The parts must fit together, or encoding would fail obscurely or leave columns unfilled."""
    grouping: Grouping | None = design.grouping
    layouts = [item for item in (design.layout, design.gating_layout, grouping and grouping.layout) if item]
    for layout in layouts:
        _check_layout(layout)
    features = [factor.expression for layout in layouts for factor in layout.factors.values()]
    for item in (*features, *design.offsets, *design.outcome.parts):
        _expect(all(name in design.types for name in item.columns), f"the types of {item.name}")
        _expect(item.column is None or item.columns == (item.column,), f"the column of {item.name}")
    _expect(len(design.outcome.parts) in (1, 2) and len(design.outcome.levels or (0, 1)) == 2, "a response")
    if grouping is not None:
        _expect(grouping.index.is_unique, "different groups")
        _expect(
            grouping.segments is not None or len(grouping.columns) == len(grouping.names), "group columns"
        )
    if grouping is not None and grouping.segments is not None:
        segments = grouping.segments
        used = np.arange(len((grouping.layout or design.layout).columns))[segments.columns]
        _expect(segments.centres.shape == (len(grouping.values), len(used)), "a centre for each segment")
        _expect(segments.mean.shape == segments.spread.shape == used.shape, "a scale for each column")


def _check_layout(layout: Layout) -> None:
    width = sum(math.prod(layout.widths(block)) for block in layout.blocks)
    edges = [0, *(term.stop for term in layout.terms)]
    _expect(width == len(layout.columns) == edges[-1], "a name and a term for each column")
    _expect([term.start for term in layout.terms] == edges[:-1], "terms in order")
    _expect(all(0 <= at < len(layout.terms) for term in layout.terms for at in term.parents), "known parents")
    for block in layout.blocks:
        for code, contrast in zip(block.factors, block.contrasts, strict=True):
            levels = layout.factors[code].levels
            rows = None if contrast is None else len(contrast)
            _expect(rows == (None if levels is None else len(set(levels))), "a contrast row for each level")
