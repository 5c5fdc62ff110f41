"""Match labels that come in another type than at the fit: "7" for 7, a float32, or a date as text."""

import datetime
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from mmstats.encoding.labels import Labels, comparable, plain, refuse_rounded
from mmstats.errors import DataError

_READERS: dict[str, Any] = {
    r"[-+]?\d{1,100}": int,
    r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?": lambda text: _number(Decimal(text)),
    r"true|false": lambda text: text.lower() == "true",
    r"\d{4}-\d\d-\d\d([ T]\d.*)?": pd.Timestamp,
    r"-?\d+ days?\b.*": pd.Timedelta,
}


def recoded(labels: Labels, known: Sequence[Any], subject: str, strict: bool = False) -> Labels:
    """The labels, with each that is another type's spelling of a ``known`` one replaced by that.

    If ``strict``, labels of which none could be any of those known are refused.
    """
    values, exact = labels.values.tolist(), set(map(comparable, known))
    others = [at for at, value in enumerate(values) if comparable(value) not in exact]
    if others or not isinstance(known[0], float):
        refuse_rounded(labels.values, subject, 24 if labels.values.dtype == np.float32 else 53)
    if not others:
        return labels
    by_meaning = defaultdict(list)
    for label in known:
        for meaning in _meanings(label):
            by_meaning[meaning].append(label)
    for at in others:
        value = plain(values[at])
        alike = (label for meaning in _meanings(value) for label in by_meaning.get(meaning, ()))
        found = list(dict.fromkeys(label for label in alike if _may_be_converted(value, label)))
        if found[1:]:
            raise DataError(
                f"{subject} has {value!r}, which could be the fit's {found[0]!r} or {found[1]!r}. "
                "Give it the type that it had at the fit."
            )
        values[at] = found[0] if found else value
    result = Labels(labels.codes, pd.Index(values, dtype=object, tupleize_cols=False), labels.declared)
    if strict and (present := result.seen().values.tolist()):
        kinds = {_kind(meaning) for meaning in by_meaning}
        if not any(_kind(meaning) in kinds for value in present for meaning in _meanings(value)):
            raise DataError(
                f"{subject} has values such as {present[0]!r}, but at the fit it had values such as "
                f"{known[0]!r}, so none can match. Give it the type that it had at the fit."
            )
    return result


def _number(value: Any) -> Any:
    # A float32 is the same label as the float that it was rounded from.
    with np.errstate(over="ignore"):
        return int(value) if np.isfinite(float(value)) and value == int(value) else float(np.float32(value))


def _meanings(label: Any) -> list[Any]:
    """What a label is whatever its type: a value, its text, or both."""
    if isinstance(label, str):
        for pattern, read in _READERS.items():
            if re.fullmatch(pattern, label.strip(), re.IGNORECASE):
                with suppress(ValueError):
                    return [read(label.strip()), label]
        return [label]
    if isinstance(label, Number) and not isinstance(label, complex):
        return [label if isinstance(label, int) else _number(label)]
    if isinstance(label, bytes):
        return [label.decode(errors="replace")]
    as_text = uuid.UUID | pd.Period | pd.Interval | datetime.time | tuple
    return [str(label) if isinstance(label, as_text) else comparable(label)]


def _may_be_converted(one: Any, other: Any) -> bool:
    """Whether two labels with one meaning are one label. Two of one type, such as "07" and "7", are not."""
    if isinstance(_meanings(one)[0], float) and (pair := (float(one), float(other)))[0] != pair[1]:
        return float(np.float32(pair[0])) in pair
    return type(one) is not type(other)


def _kind(meaning: Any) -> Any:
    if isinstance(meaning, datetime.datetime):
        return datetime.datetime, meaning.tzinfo is None
    return next((kind for kind in (Number, datetime.timedelta) if isinstance(meaning, kind)), type(meaning))
