"""Arguments that give a value for each row, as a column name or as an array."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mmstats.encoding.frames import beside
from mmstats.errors import DataError, OptionError
from mmstats.formula.names import no_such_column

ARRAY = "<array>"


def is_array(column: str, argument: str) -> bool:
    """Whether this is the name under which an array was put beside the frame."""
    return column.startswith(f"<{argument}")


@dataclass
class Arguments:
    """Turns each argument into column names, keeping arrays under names such as "<offset>".

    Without a frame, as with partitioned data, only names are accepted.
    """

    columns: Collection[str]
    frame: pd.DataFrame | None
    arrays: dict[str, pd.Series] = field(default_factory=dict)

    def column(self, argument: str, value: Any, key: str | None = None) -> str:
        """The name under which `FrameRows` has this argument."""
        if isinstance(value, list | tuple) and len(value) == 1 and self._names_column(value[0]):
            value = value[0]
        if isinstance(value, str) or self._names_column(value):
            if str(value) not in self.columns:
                raise DataError(f"{argument}: {no_such_column(str(value), self.columns)}")
            return str(value)
        if argument != "groups" and len(names := self._names(value)) > 1:
            advice = "Combine them in one column."
            if argument == "clusters":
                advice = (
                    "Clustering in several ways at once is not supported. If they are nested, name the "
                    f"coarsest. For their combinations, pass clusters=data.groupby({names}).ngroup()."
                )
            raise OptionError(f"{argument} takes one column, but names {len(names)}. {advice}")
        if self.frame is None:
            raise OptionError(f"With partitioned data, {argument} must be the name of a column.")
        if argument in ("offset", "exposure") and isinstance(value, Real):
            value = np.full(len(self.frame), float(value))
        if not hasattr(value, "__len__") or isinstance(value, dict | set):
            raise OptionError(f"{argument} must be a column name or an array, not {type(value).__name__}.")
        key = key or f"<{argument}>"
        self.arrays[key] = beside(
            value.squeeze(axis=1) if isinstance(value, pd.DataFrame) else value, self.frame, argument
        )
        return key

    def groups(self, value: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The columns that make the groups, and their titles."""
        if isinstance(value, pd.DataFrame):
            parts = [column for _, column in value.items()]
        elif isinstance(value, np.ndarray) and value.ndim == 2:
            parts = list(value.T)
        else:
            parts = list(value) if isinstance(value, list | tuple) and self._several(value) else [value]
        if not parts:
            raise OptionError("groups is empty. Name a column, or leave it out.")
        keys = [self.column("groups", part, f"<groups {at}>") for at, part in enumerate(parts)]
        titles = {}
        for at, (key, part) in enumerate(zip(keys, parts, strict=True)):
            unnamed = "group" if len(parts) == 1 else f"group{at + 1}"
            titles[key] = str(getattr(part, "name", None) or unnamed) if key in self.arrays else key
        return tuple(titles), tuple(titles.values())

    def _names_column(self, value: Any) -> bool:
        return isinstance(value, str | int) and str(value) in self.columns

    def _names(self, value: Any) -> list[str]:
        """The columns that a frame or a short list names."""
        if isinstance(value, pd.DataFrame):
            return list(map(str, value.columns))
        if not isinstance(value, list | tuple) or (self.frame is not None and len(value) == len(self.frame)):
            return []
        return list(value) if any(isinstance(name, str) and name in self.columns for name in value) else []

    def _several(self, values: Any) -> bool:
        """Whether a list holds columns, rather than a label for each row."""
        if all(isinstance(value, pd.Series | np.ndarray) for value in values):
            return True
        if self.frame is not None and len(values) == len(self.frame):
            return all(isinstance(value, str) and value in self.columns for value in values)
        few_names = len(values) <= 5 and all(isinstance(value, str) for value in values)
        return few_names or all(map(self._names_column, values))
