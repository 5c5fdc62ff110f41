"""The one mask that decides which rows a fit uses."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.encoding.expressions import Expression
from mmstats.encoding.table import ColumnType, FrameRows, infinite

NUMERIC_ROLES = ("freq_weights", "var_weights", "offset", "exposure")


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
    """The rows of a table that are still in, and why each of the others went."""

    def __init__(self, table: FrameRows) -> None:
        self.table = table
        self.keep = np.ones(len(table), dtype=bool)
        self.dropped: Counter[str] = Counter()

    def remaining(self) -> FrameRows:
        """The rows that are still in."""
        return self.table.where(self.keep)

    def drop(self, reason: str, rows: Bools | None) -> None:
        """Drop the marked rows of the whole table."""
        if rows is not None and rows.any() and (count := int(np.count_nonzero(rows & self.keep))):
            self.dropped[reason] += count
            self.keep &= ~rows

    def drop_remaining(self, reason: str, rows: Bools) -> None:
        """Drop the marked rows among those that are still in."""
        if rows.any():
            whole = np.zeros_like(self.keep)
            whole[self.keep] = rows
            self.drop(reason, whole)

    def drop_missing(self, expressions: Iterable[Expression]) -> None:
        """Drop the rows that lack a column. Judging by the result would take NaN > 0 for False."""
        names = (name for item in expressions for name in item.columns if name not in item.may_lack)
        for name in dict.fromkeys(names):
            self.drop(f"missing {name}", self.table.missing(name, self.table.types[name].numeric))

    def drop_undefined(self, expressions: Sequence[Expression]) -> None:
        """Refuse infinities, then drop the rows where an expression has no value."""
        names = dict.fromkeys(name for item in expressions for name in item.columns)
        self.remaining().refuse_infinities(name for name in names if self.table.types[name].numeric)
        for item in expressions:
            if item.column is None:
                self.drop_remaining(f"undefined {item.name}", item.undefined(self.remaining()))


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The rows used. ``unexposed`` has those dropped for zero exposure, which must have no events."""

    table: FrameRows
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

    def select(self, table: FrameRows) -> UsedRows:
        """Apply the mask. Rows of zero weight go first, so that nothing else in them can be an error."""
        mask = Mask(table)
        for role in ("freq_weights", "var_weights"):
            if (weights := read_role(table, self.roles, role)) is not None:
                mask.drop("zero weight", weights == 0)
        expressions = (*self.responses, *self.expressions)
        mask.drop_missing(expressions)
        for role, name in (*(("groups", name) for name in self.groups), *self.roles.items()):
            title = name if name in table.frame.columns else role
            mask.drop(f"missing {title}", table.missing(name, role in NUMERIC_ROLES))
        if len(self.responses) == 2 and not any(part.steps for part in self.responses):
            successes, failures = (part.vector(mask.remaining()) for part in self.responses)
            mask.drop_remaining("zero trials", (successes == 0) & (failures == 0))
        unexposed = np.zeros(len(table), dtype=bool)
        if (exposure := read_role(table, self.roles, "exposure")) is not None:
            unexposed = mask.keep & (exposure == 0)
            mask.drop("zero exposure", unexposed)
        mask.drop_undefined(expressions)
        used = mask.remaining()
        return UsedRows(used, RowCounts(len(table), len(used), dict(mask.dropped)), table.where(unexposed))


def read_role(table: FrameRows, roles: Mapping[str, str], role: str) -> Floats | None:
    """A new array of the weights, offset or exposure, NaN where missing. None if there is no such role."""
    if role not in roles:
        return None
    name = roles[role]
    values = table.numbers(name)
    title = f"{role} (column {name!r})" if name in table.frame.columns else role
    table.refuse(infinite(values), f"{title} is infinite or huge", "Correct or remove those rows.")
    if role != "offset":
        table.refuse(values < 0, f"{title} is negative", "It must be zero or more.")
    return values.copy()
