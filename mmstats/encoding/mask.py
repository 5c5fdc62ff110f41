"""The one mask that decides which rows a fit uses."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.encoding.expressions import read_vector, undefined, unfilled
from mmstats.encoding.frame_rows import ColumnType, FrameRows, infinite
from mmstats.formula.expression import Expression
from mmstats.formula.tree import columns_in

NUMERIC_ROLES = ("freq_weights", "var_weights", "sampling_weights", "offset", "exposure")
ROLES = (*NUMERIC_ROLES, "clusters")


@dataclass(frozen=True)
class RowCounts:
    """``total`` is ``used`` plus the rows ``dropped``, each of which is counted under one reason."""

    total: int
    used: int
    dropped: Mapping[str, int]


def merge_counts(parts: Sequence[RowCounts]) -> RowCounts:
    """The counts of all partitions."""
    dropped: Counter[str] = Counter()
    for part in parts:
        dropped.update(part.dropped)
    return RowCounts(sum(part.total for part in parts), sum(part.used for part in parts), dict(dropped))


class Mask:
    """The rows that are still in, and why each of the others went."""

    def __init__(self, rows: FrameRows) -> None:
        self.rows = rows
        self.keep = np.ones(len(rows), dtype=bool)
        self.dropped: Counter[str] = Counter()

    def remaining(self) -> FrameRows:
        """The rows that are still in."""
        return self.rows.where(self.keep)

    def drop(self, reason: str, marked: Bools | None) -> None:
        """Drop the marked rows. ``marked`` has a value for every row, in or out."""
        if marked is not None and marked.any() and (count := int(np.count_nonzero(marked & self.keep))):
            self.dropped[reason] += count
            self.keep &= ~marked

    def drop_remaining(self, reason: str, marked: Bools) -> None:
        """Drop the marked rows among those that are still in."""
        if marked.any():
            whole = np.zeros_like(self.keep)
            whole[self.keep] = marked
            self.drop(reason, whole)

    def drop_missing(self, expressions: Sequence[Expression]) -> None:
        """Drop the rows that lack a column. Judging by the result would take NaN > 0 for False."""
        expressions = [item for item in expressions if not item.keeps_gaps]
        for name in dict.fromkeys(name for item in expressions for name in item.required):
            self.drop(f"missing {name}", self.rows.missing(name, self.rows.types[name].numeric))
        for item in expressions:
            for call in item.fillers:
                for name in (name for name in columns_in(call) if name not in item.may_lack):
                    gaps = (rows := self.remaining()).missing(name, rows.types[name].numeric)
                    if gaps is not None and gaps.any():
                        self.drop_remaining(f"missing {name}", gaps & unfilled(item, call, rows))

    def drop_undefined(self, expressions: Sequence[Expression]) -> None:
        """Refuse infinities, then drop the rows where an expression has no value."""
        names = dict.fromkeys(name for item in expressions for name in item.columns)
        self.remaining().refuse_infinities(name for name in names if self.rows.types[name].numeric)
        for item in expressions:
            if item.column is None and not item.keeps_gaps:
                self.drop_remaining(f"undefined {item.name}", undefined(item, self.remaining()))


def defined_rows(expressions: Sequence[Expression], rows: FrameRows, among: Bools | None = None) -> Mask:
    """The rows that have all that the expressions need."""
    mask = Mask(rows)
    mask.drop("", None if among is None else ~among)
    mask.drop_missing(expressions)
    mask.drop_undefined(expressions)
    return mask


def rows_with_value(expression: Expression, rows: FrameRows) -> Mask:
    """The same for an expression that keeps its gaps."""
    return defined_rows([replace(expression, keeps_gaps=False)], rows)


def spread(values: Any, marked: Bools, fill: float) -> Any:
    """The values of the marked rows, with ``fill`` for the others."""
    if marked.all():
        return values
    whole = np.full((len(marked), *values.shape[1:]), fill, dtype=values.dtype, order="F")
    whole[marked] = values
    return whole


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The rows used. ``unexposed`` has those dropped for zero exposure, which must have no events."""

    rows: FrameRows
    counts: RowCounts
    unexposed: FrameRows


@dataclass(frozen=True, eq=False)
class Inputs:
    """Everything that a row needs. ``roles`` has the columns of the weights, offset and the like."""

    types: Mapping[str, ColumnType]
    responses: tuple[Expression, ...]
    expressions: tuple[Expression, ...]
    roles: Mapping[str, str]
    groups: tuple[str, ...]

    def select(self, rows: FrameRows) -> UsedRows:
        """Apply the mask. Rows of zero weight go first, so that nothing else in them can be an error."""
        mask = Mask(rows)
        for role in ("freq_weights", "var_weights"):
            if (weights := read_role(rows, self.roles, role)) is not None:
                mask.drop("zero weight", weights == 0)
        expressions = (*self.responses, *self.expressions)
        mask.drop_missing(expressions)
        for role, name in (*(("groups", name) for name in self.groups), *self.roles.items()):
            title = name if name in rows.frame.columns else role
            mask.drop(f"missing {title}", rows.missing(name, role in NUMERIC_ROLES))
        if len(self.responses) == 2 and not any(part.steps for part in self.responses):
            successes, failures = (read_vector(part, mask.remaining()) for part in self.responses)
            mask.drop_remaining("zero trials", (successes == 0) & (failures == 0))
        unexposed = np.zeros(len(rows), dtype=bool)
        if (exposure := read_role(rows, self.roles, "exposure")) is not None:
            unexposed = mask.keep & (exposure == 0)
            mask.drop("zero exposure", unexposed)
        mask.drop_undefined(expressions)
        used = mask.remaining()
        return UsedRows(used, RowCounts(len(rows), len(used), dict(mask.dropped)), rows.where(unexposed))


def read_role(rows: FrameRows, roles: Mapping[str, str], role: str) -> Floats | None:
    """A new array of the weights, offset or exposure, NaN where missing. None if there is no such role.

    Sampling weights are read as "freq_weights": in every estimate and average, they count in the same way.
    """
    if role == "freq_weights" and "sampling_weights" in roles:
        role = "sampling_weights"
    if role not in roles:
        return None
    name = roles[role]
    values = rows.numbers(name)
    title = f"{role} (column {name!r})" if name in rows.frame.columns else role
    rows.refuse(infinite(values), f"{title} is infinite or huge", "Correct or remove those rows.")
    if role != "offset":
        rows.refuse(values < 0, f"{title} is negative", "It must be zero or more.")
    return values.copy()
