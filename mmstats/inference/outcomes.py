"""The outcome of a test of equal coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmstats.arrays import Floats, Ints


@dataclass(frozen=True)
class Outcome:
    """The s-score is exp(−statistic/2). ``log_p`` is NaN when there is too little data to judge.

    Where ``df_resid`` is given, p is the tail of statistic/df under F(df, df_resid).
    """

    statistic: float
    df: float
    log_p: float
    df_resid: float = np.nan

    def rejects(self, level: float) -> bool:
        return bool(self.log_p <= np.log(level))


UNTESTED = Outcome(0.0, 0, np.nan)


@dataclass(frozen=True)
class Adjusted:
    """A test with its p-value adjusted for the others of its family."""

    outcome: Outcome
    log_p_adjusted: float

    def rejects(self, level: float) -> bool:
        return bool(self.log_p_adjusted <= np.log(level))


@dataclass(frozen=True)
class Comparison:
    """The test of two models, by their positions. ``tested`` is "coefficients", "slopes" or "intercepts"."""

    first: int
    second: int
    outcome: Outcome
    log_p_adjusted: float
    tested: str = "coefficients"


@dataclass(frozen=True, eq=False)
class Comparisons:
    """Many of them as arrays. ``table`` has a row for each field of `Outcome`."""

    first: Ints
    second: Ints
    table: Floats
    log_p_adjusted: Floats
    tested: NDArray[np.object_]

    @classmethod
    def of(cls, pairs: Sequence[Comparison]) -> "Comparisons":
        first, second = (
            np.array([getattr(pair, side) for pair in pairs], np.intp) for side in ("first", "second")
        )
        adjusted = np.array([pair.log_p_adjusted for pair in pairs], float)
        return cls(
            first,
            second,
            as_table([pair.outcome for pair in pairs]),
            adjusted,
            np.array([pair.tested for pair in pairs], object),
        )

    def each(self) -> tuple[Comparison, ...]:
        outcomes = map(Outcome, *self.table.tolist())
        return tuple(
            map(
                Comparison,
                self.first.tolist(),
                self.second.tolist(),
                outcomes,
                self.log_p_adjusted.tolist(),
                self.tested,
            )
        )


def as_table(outcomes: Sequence[Outcome]) -> Floats:
    """A row for each field."""
    return (
        np.array([[each.statistic, each.df, each.log_p, each.df_resid] for each in outcomes], float)
        .reshape(-1, 4)
        .T
    )
