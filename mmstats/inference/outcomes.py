"""The outcome of a test of equal coefficients."""

from dataclasses import dataclass

import numpy as np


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
