"""What the response is, which family it takes, and its values as numbers."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.data.expressions import checked_values, read_labels, read_vector
from mmstats.data.labels import Labels, Seen, in_order, merge_seen, recoded, refuse_spoilt_numbers
from mmstats.data.rows import FrameRows
from mmstats.data.weights import line_weights, read_frequencies, read_role
from mmstats.errors import MAX_RESPONSE_SIZE, DataError, LimitError, OptionError
from mmstats.families import Family, make_family, resolve_family
from mmstats.families.base import ETA_LIMIT
from mmstats.formula.expression import Expression
from mmstats.formula.lexer import spelt

_WITH_TRIALS = "Write successes + failures ~ ..., or model the proportion with the trials as var_weights="


@dataclass(frozen=True, eq=False)
class _ResponseRange:
    """The range of a numeric response, and whether any value lies strictly inside it."""

    low: float
    high: float
    between: bool


@dataclass(frozen=True, eq=False)
class Response:
    """The left of the formula. Its ``parts`` are one expression, or successes and failures.

    The family is ``guessed`` if the caller gave none. ``levels`` are the values of a two-valued response, the
    event last. ``proportion`` means that var_weights holds the trials.
    """

    name: str
    parts: tuple[Expression, ...]
    family: Family
    guessed: bool
    levels: tuple[Any, Any] | None = None
    proportion: bool = False

    @property
    def event(self) -> str | None:
        """What a binomial model gives the probability of."""
        if self.levels is not None:
            return f"{self.name} = {self.levels[1]}"
        return self.parts[0].name if self.family.has_trials else None

    def read(self, rows: FrameRows) -> tuple[Floats, Floats | None]:
        """The response and, if it has two columns, the trials. Both are new arrays."""
        if self.levels is not None:
            return self._events(rows, self.levels), None
        values = [read_vector(part, rows) for part in self.parts]
        if len(values) == 2:
            for part, counts in zip(self.parts, values, strict=True):
                rows.refuse(counts < 0, f"The count {part.name} is negative", "Check successes and failures.")
            trials = values[0] + values[1]
            return np.divide(values[0], trials, out=np.full(len(rows), np.nan), where=trials > 0), trials
        self._check_range(values[0], rows)
        return values[0].copy(), None

    def _events(self, rows: FrameRows, levels: tuple[Any, Any]) -> Floats:
        """1 for the event, 0 for the other level, and NaN where the response is missing."""
        part = self.parts[0]
        if part.column is not None and rows.types[part.column].numeric:
            values = rows.numbers(part.column)
            events = values == levels[1]
            if (events | (values == levels[0])).all():
                return events.astype(float)
        labels = read_labels(part, rows)
        codes = recoded(labels, levels, f"The response {self.name}").positions(levels)
        if (other := (codes < 0) & (labels.codes >= 0)).any():
            raise DataError(
                f"The response {self.name} has {labels.describe(other)}, but its two values are "
                f"{levels[0]!r} and {levels[1]!r}. Correct it."
            )
        return np.where(codes < 0, np.nan, codes)

    def _check_range(self, y: Floats, rows: FrameRows) -> None:
        family = self.family
        bad, what = family.out_of_range(y)
        if family.has_trials:
            rows.refuse(bad, f"The proportion {self.name} is {what}", f"{_WITH_TRIALS}.")
        remedy = f"The {family.name} family does not allow that: correct the data, or choose another family."
        rows.refuse(bad, f"The response {self.name} is {what}", remedy)


def survey_response(parts: Sequence[Expression], rows: FrameRows) -> _ResponseRange | Seen:
    """The range of a numeric response in one partition, or else its labels."""
    values, *_ = [checked_values(part, rows, False if len(parts) == 2 else None) for part in parts]
    if isinstance(values, Labels):
        return values.seen()
    low, high = float(values.min()), float(values.max())
    return _ResponseRange(low, high, bool(((values > low) & (values < high)).any()))


def settle_response(
    name: str,
    parts: tuple[Expression, ...],
    surveys: Sequence[_ResponseRange | Seen],
    family: Family | None,
    weighted: bool,
) -> Response:
    """Choose the family if none was given, and the event. ``weighted`` says that there are var_weights."""
    may_be_binomial = family is None or family.has_trials
    chosen, guessed = family or resolve_family("binomial"), family is None
    if len(parts) == 2:
        if not may_be_binomial:
            raise OptionError(
                f"The response {name} has two columns, which only the binomial family takes. "
                "For their sum, write I(a + b)."
            )
        return Response(name, parts, chosen, guessed)
    ranges = [survey for survey in surveys if isinstance(survey, _ResponseRange)]
    if not ranges:
        seen = merge_seen([survey for survey in surveys if isinstance(survey, Seen)])
        return Response(name, parts, chosen, guessed, _two_labels(name, parts[0].column, seen, chosen))
    ends = sorted({end for extent in ranges for end in (extent.low, extent.high)})
    two_valued = len(ends) <= 2 and not any(extent.between for extent in ranges)
    are_proportions = ends[0] >= 0 and ends[-1] <= 1
    if may_be_binomial and two_valued and set(ends) <= {0, 1}:
        return Response(name, parts, chosen, guessed, (0, 1))
    if may_be_binomial and two_valued and len(ends) == 2 and (guessed or not are_proportions):
        low, high = (int(end) if end.is_integer() else end for end in ends)
        return Response(name, parts, chosen, guessed, (low, high))
    if guessed or not may_be_binomial:
        size = max(-ends[0], ends[-1])
        if size > MAX_RESPONSE_SIZE or 0 < size < 1 / MAX_RESPONSE_SIZE:
            raise LimitError(
                f"The response {name} reaches {size:.3g} in size, and the limits are "
                f"{1 / MAX_RESPONSE_SIZE:g} and {MAX_RESPONSE_SIZE:g}. Change its units."
            )
        return Response(name, parts, family or resolve_family("gaussian"), guessed)
    if not are_proportions:
        raise DataError(
            f"The binomial response {name} holds values from {ends[0]:g} to {ends[-1]:g}, "
            f"but no numbers of trials. {_WITH_TRIALS}."
        )
    if not weighted:
        return Response(name, parts, make_family("quasibinomial", chosen.link.name), guessed)
    return Response(name, parts, chosen, guessed, proportion=True)


def _two_labels(name: str, column: str | None, seen: Seen, family: Family) -> tuple[Any, Any] | None:
    """The two labels of a response, the event last. None for booleans that are to be read as numbers."""
    count = len(seen.values)
    is_boolean = pd.api.types.infer_dtype(seen.values[:3].tolist()) == "boolean"
    if seen.categories is None and is_boolean and count <= 2:
        return (False, True) if family.has_trials else None
    if count > 2 or not family.has_trials:
        refuse_spoilt_numbers(seen, name)
    shown = ", ".join(map(repr, seen.values[:4].tolist())) + (", ..." if count > 4 else "")
    if not family.has_trials:
        raise DataError(
            f"The {family.name} family needs a numeric response, but {name} holds labels: {shown}."
        )
    if count != 2:
        typed = name if column is None else spelt(column)
        advice = ""
        if count > 2:
            advice = f"To model one of them, write I({typed} == {seen.values[:1].tolist()[0]!r})."
        raise DataError(
            f"The response {name} must hold numbers or two different labels, but has {count:,}: {shown}. "
            + advice
        )
    levels = in_order(seen)
    if seen.categories is None and all(isinstance(level, str) for level in levels):
        # Dask makes text of Python's numbers, which must keep their order.
        numerals = pd.notna(pd.to_numeric(levels, errors="coerce")).all()
        levels = tuple(sorted(levels, key=float if numerals else _collated))
    return levels[0], levels[1]


def _collated(text: str) -> tuple[Any, ...]:
    """Order text as R does in most locales: punctuation first, then accents and case only to break ties."""
    letters = [
        char for char in unicodedata.normalize("NFD", text.casefold()) if not unicodedata.combining(char)
    ]
    marks = "_-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
    return [(char.isalnum(), marks.find(char), char) for char in letters], text.casefold(), text.swapcase()


def summed_offset(rows: FrameRows, roles: Mapping[str, str], offsets: Sequence[Expression]) -> Floats | None:
    """The ``offset=`` column plus the formula's offset terms, or None if there is neither."""
    offset = read_role(rows, roles, "offset")
    for expression in offsets:
        offset = read_vector(expression, rows) + (0.0 if offset is None else offset)
    return offset


def response_sums(
    outcome: Response, roles: Mapping[str, str], offsets: Sequence[Expression], rows: FrameRows
) -> Floats:
    """4 × lines: each line's number of rows, then w, w·y and w·y², where y is the response for each unit of
    exposure, and w is the product of the exposure, the weights and the trials."""
    y, trials = outcome.read(rows)
    repeats, precision, exposure = (
        read_role(rows, roles, role) for role in ("freq_weights", "var_weights", "exposure")
    )
    size = np.ones(len(rows)) if exposure is None else exposure
    if outcome.family.link.is_multiplicative and (offset := summed_offset(rows, roles, offsets)) is not None:
        size = size * np.exp(np.clip(offset, -ETA_LIMIT / 4, ETA_LIMIT / 4))
    weight = np.prod([part for part in (size, repeats, precision, trials) if part is not None], axis=0)
    y = y / size
    n_rows = line_weights(len(rows), read_frequencies(rows, roles), None).rows
    return np.array([n_rows, weight, weight * y, weight * y**2])
