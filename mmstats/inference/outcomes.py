"""The outcome of a test of equal coefficients."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Outcome:
    """The s-score is exp(−statistic/2). ``log_p`` is NaN when there is too little data to judge."""

    statistic: float
    df: int
    log_p: float

    def rejects(self, level: float) -> bool:
        return bool(self.log_p <= np.log(level))


@dataclass(frozen=True)
class Comparison:
    """The test of two models, by their positions."""

    first: int
    second: int
    outcome: Outcome
    log_p_adjusted: float
