"""The record of a hypothesis test, and of tests between pairs of models."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from mmstats.arrays import Floats, Ints
from mmstats.similarity import holm


@dataclass(frozen=True)
class HypothesisTest:
    """A statistic with its degrees of freedom, and the natural logarithm of its p-value, which cannot
    underflow.

    ``log_p`` is NaN when there is too little data to judge. ``df_resid`` is given if the null distribution is
    an F. ``log_p_adjusted`` allows for the other tests of its family, and is NaN until they are known.
    """

    statistic: float = np.nan
    df: float = np.nan
    log_p: float = np.nan
    df_resid: float = np.nan
    log_p_adjusted: float = np.nan

    def adjusted(self, log_p_adjusted: float) -> "HypothesisTest":
        return replace(self, log_p_adjusted=float(log_p_adjusted))

    def rejects(self, alpha: float) -> bool:
        """Whether the adjusted p-value is at most alpha."""
        return bool(self.log_p_adjusted <= np.log(alpha))

    def rejects_unadjusted(self, alpha: float) -> bool:
        return bool(self.log_p <= np.log(alpha))


UNTESTED = HypothesisTest(0.0, 0)


@dataclass(frozen=True)
class Comparison:
    """The test that two models, given by their positions, agree in the "coefficients", "slopes" or
    "intercepts" that are ``tested``. Their s-score is exp(−statistic/2)."""

    first: int
    second: int
    test: HypothesisTest
    tested: str = "coefficients"


@dataclass(frozen=True, eq=False)
class Comparisons:
    """Many `Comparison` records as arrays, since 2,000 models make two million pairs. ``tests`` has a row for
    each field of `HypothesisTest`, and a column for each pair."""

    first: Ints
    second: Ints
    tests: Floats
    tested: NDArray[np.object_]

    @classmethod
    def of(cls, pairs: Sequence[Comparison]) -> "Comparisons":
        return cls(
            np.array([pair.first for pair in pairs], np.intp),
            np.array([pair.second for pair in pairs], np.intp),
            stack_tests([pair.test for pair in pairs]),
            np.array([pair.tested for pair in pairs], object),
        )

    def records(self) -> tuple[Comparison, ...]:
        """A `Comparison` for each pair."""
        tests = map(HypothesisTest, *self.tests.tolist())
        return tuple(map(Comparison, self.first.tolist(), self.second.tolist(), tests, self.tested))


def stack_tests(tests: Sequence[HypothesisTest]) -> Floats:
    """An array with a row for each field, and a column for each test."""
    names = [field.name for field in fields(HypothesisTest)]
    return np.array([[getattr(test, name) for test in tests] for name in names], float)


def with_holm(tests: Sequence[HypothesisTest]) -> list[HypothesisTest]:
    """The tests, adjusted for their number by Holm's method."""
    return list(map(HypothesisTest.adjusted, tests, holm([test.log_p for test in tests])))
