"""Read partitions under column types that hold in all of them, without a pass to find those first."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from mmstats.encoding.frame_rows import ColumnType, FrameRows, merge_types
from mmstats.encoding.frames import as_frame
from mmstats.encoding.mask import Inputs, UsedRows

T = TypeVar("T")


class TypedPartitions:
    """In the first pass each partition goes by its own types. Only if those differ is that pass made again.

    ``each`` runs a function on every frame. ``columns`` is as for `with_own_types`.
    """

    def __init__(
        self,
        each: Callable[[Callable[[pd.DataFrame], Any]], list[Any]],
        inputs: Inputs,
        columns: Mapping[str, bool],
    ) -> None:
        self._each, self._inputs, self._columns = each, inputs, columns
        self.types: Mapping[str, ColumnType] = {}

    def map(self, fn: Callable[[UsedRows], T]) -> list[T]:
        """What the function gives for the rows used of each partition."""
        if not self.types:
            tried = self._each(partial(_attempt, self._inputs, self._columns, fn))
            self.types = {name: merge_types([own[name] for own, _ in tried]) for name in self._columns}
            if all(values and own == self.types for own, values in tried):
                return [values[0] for _, values in tried]
        return self._each(partial(_apply, replace(self._inputs, types=self.types), fn))


def with_own_types(rows: FrameRows, columns: Mapping[str, bool]) -> FrameRows:
    """The rows with the types that they suggest. ``columns`` says of each whether its categories matter."""
    return replace(rows, types={name: rows.column_type(name, computed) for name, computed in columns.items()})


def _attempt(
    inputs: Inputs, columns: Mapping[str, bool], fn: Callable[[UsedRows], T], frame: pd.DataFrame
) -> tuple[Mapping[str, ColumnType], list[T]]:
    rows = with_own_types(FrameRows(as_frame(frame)), columns)
    # The error may be due to these types. If it is not, it comes again under the right ones.
    with suppress(Exception):
        return rows.types, [fn(replace(inputs, types=rows.types).select(rows))]
    return rows.types, []


def _apply(inputs: Inputs, fn: Callable[[UsedRows], T], frame: pd.DataFrame) -> T:
    return fn(inputs.select(FrameRows(as_frame(frame), inputs.types)))
