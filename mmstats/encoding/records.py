"""Trees of frozen records as strict JSON values, and back.

A record is an object of its fields. One that occurs again is written ``{"=": n}``, for the n-th record of its
type to be completed. Reading follows the fields' annotations, so a file never chooses a class.
"""

import dataclasses
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from mmstats.encoding.values import from_json, to_json
from mmstats.errors import ModelFileError

_AGAIN = "="


@cache
def field_types(record: Any) -> dict[str, Any]:
    """The annotation of each field of a dataclass."""
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


def expect(holds: object, what: str) -> None:
    """Inside `reading`, refuse the file unless this holds."""
    if not holds:
        raise ValueError(f"expected {what}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Whatever goes wrong with parts that do not fit together, the cause is the file."""
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:
        raise ModelFileError(
            f"{what} is damaged or incomplete ({type(error).__name__}: {error!s:.200}). Save the model again."
        ) from error


class Writer:
    """``prepare`` gets each record, and returns what to write for it: a record, or a dict of JSON values."""

    def __init__(self, prepare: Callable[[Any], Any]) -> None:
        self._prepare = prepare
        # Holding each record keeps its id from being used again.
        self._written: dict[type, dict[int, tuple[int, Any]]] = defaultdict(dict)

    def write(self, value: Any, hint: Any) -> Any:
        """The value in JSON's terms."""
        if value is None:
            return None
        hint = _required(hint)
        origin = get_origin(hint)
        if dataclasses.is_dataclass(hint):
            return self._record(value, hint)
        if origin in (tuple, list):
            return [self.write(*pair) for pair in zip(value, _item_types(hint, value), strict=True)]
        if origin in (Mapping, dict):
            # Pairs, because the order matters and a JSON writer may sort keys.
            return [[key, self.write(item, get_args(hint)[1])] for key, item in value.items()]
        return to_json(hint(value) if hint in (int, bool) else value)

    def _record(self, record: Any, hint: Any) -> Any:
        written = self._written[hint]
        if id(record) in written:
            return {_AGAIN: written[id(record)][0]}
        ready = self._prepare(record)
        if not isinstance(ready, dict):
            ready = {name: self.write(getattr(ready, name), part) for name, part in field_types(hint).items()}
        written[id(record)] = len(written), record
        return ready


class Reader:
    """``finish`` checks each record as it is completed. ``own`` maps some types to their own readers."""

    def __init__(self, finish: Callable[[Any], Any], own: Mapping[Any, Callable[[Any], Any]]) -> None:
        self._finish, self._own = finish, own
        self._read: dict[type, list[Any]] = defaultdict(list)

    def read(self, saved: Any, hint: Any) -> Any:
        """The value that `Writer.write` was given."""
        if saved is None and _required(hint) is not hint:
            return None
        hint = _required(hint)
        origin = get_origin(hint)
        if dataclasses.is_dataclass(hint):
            return self._record(saved, hint)
        if origin not in (tuple, list, Mapping, dict):
            return _checked(from_json(saved), hint)
        expect(isinstance(saved, list), "a list")
        if origin in (tuple, list):
            return origin(self.read(*pair) for pair in zip(saved, _item_types(hint, saved), strict=True))
        return {self.read(key, str): self.read(item, get_args(hint)[1]) for key, item in saved}

    def _record(self, saved: Any, hint: Any) -> Any:
        expect(isinstance(saved, dict), f"the fields of a {hint.__name__}")
        if _AGAIN in saved:
            return self._read[hint][saved[_AGAIN]]
        if hint in self._own:
            record = self._own[hint](saved)
        else:
            fields = field_types(hint)
            expect(saved.keys() == fields.keys(), f"a {hint.__name__} to have {', '.join(fields)}")
            record = self._finish(hint(**{name: self.read(saved[name], fields[name]) for name in fields}))
        self._read[hint].append(record)
        return record


@cache
def _required(hint: Any) -> Any:
    """X, from X | None."""
    options = get_args(hint)
    return options[0] if len(options) == 2 and options[1] is types.NoneType else hint


def _item_types(hint: Any, items: Sequence[Any]) -> Sequence[Any]:
    parts = get_args(hint)
    return parts[:1] * len(items) if get_origin(hint) is list or parts[-1] is Ellipsis else parts


def _checked(value: Any, hint: Any) -> Any:
    if get_origin(hint) is np.ndarray:
        kind = np.dtype(get_args(get_args(hint)[1])[0]).kind
        expect(isinstance(value, np.ndarray) and value.dtype.kind == kind, f"an array of the kind {kind!r}")
    elif hint is not Any:
        allowed = tuple(get_origin(option) or option for option in get_args(hint) or (hint,))
        expect(isinstance(value, allowed + (int,) * (float in allowed)), f"{hint}, not {type(value)}")
    return value
