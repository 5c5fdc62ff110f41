"""A numeric expression as it stands: one number, or a basis such as bs(x, df=4)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.data.expressions import read_numbers
from mmstats.data.rows import FrameRows
from mmstats.errors import FormulaError
from mmstats.formula.expression import Expression
from mmstats.terms.base import ColumnMoments, Grid, SqlPiece, SqlValue, Term

# A number is shown at these many standard deviations from its mean.
_STEPS = np.array([-2.0, 0, 2])


@dataclass(frozen=True, eq=False)
class Line(Term):
    """A term whose columns are the expression's values. Its points are 0, and then one unit of each
    column."""

    @classmethod
    def of(cls, expression: Expression, width: int) -> "Line":
        return cls(expression, width, None)

    def read(self, rows: FrameRows, unseen: str = "error") -> Floats:
        values = read_numbers(self.expression, rows)
        if values.size != len(rows) * self.width:
            raise FormulaError(f"{self.name} must give {self.width} columns, as it did at the fit.")
        return values.reshape(len(rows), self.width)

    @property
    def points(self) -> tuple[Any, ...]:
        if self.width == 1:
            return 0, "per unit"
        return 0, *(f"per unit of [{column}]" for column in range(self.width))

    def at_points(self, points: Ints) -> Floats:
        return np.eye(self.width + 1)[points, 1:]

    def grid(
        self, coding: Floats, moments: ColumnMoments, rows: Floats | None, is_refit: bool
    ) -> Grid | None:
        if self.width > 1:
            return None
        mean, sd, is_indicator = moments
        if is_indicator[0]:
            return Grid.centred([0, 1], coding, np.append(1 - mean, mean))
        return Grid((mean + sd * _STEPS).tolist(), np.full(len(_STEPS), np.nan), (sd * _STEPS)[:, None])

    def scorecard_cells(self, is_indicator: bool) -> list[str] | None:
        return ["0", "1"] if is_indicator else None

    def sql_pieces(self, value: SqlValue, coding: Floats | None) -> list[SqlPiece]:
        return value.as_columns(self.width)

    @classmethod
    def is_saved_as(cls, saved: Mapping[str, Any]) -> bool:
        return saved["levels"] is None
