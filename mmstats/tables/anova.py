"""Tests of whole terms: anova() and drop1() of one fit.

What these tables read of a result.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.errors import UnavailableError
from mmstats.inference.outcomes import HypothesisTest
from mmstats.inference.profiles import Constrained, NestedTest, estimable_part, wald_test
from mmstats.inference.wald import Wald
from mmstats.records.record import Record, SingleRecord
from mmstats.runtime.lazy import cached_property

# As in tidy(), after the estimate that predicts.
INFERRED = ("unpruned", "std_error", "pvalue", "conf_low", "conf_high")


@dataclass(frozen=True, eq=False)
class Inferred:
    """A record with its tests of whole terms, and the estimate that the other tests are about: the unpruned
    one or, with groups, the common one. With the rows at hand, that can be ``refit`` under constraints."""

    record: Record
    wald: Wald
    refit: Constrained | None

    @property
    def is_plain(self) -> bool:
        """Whether it is the fit that R's glm gives, with the family's own variance."""
        record, estimate = self.record, self.wald.estimate
        return (
            isinstance(record, SingleRecord)
            and not (
                record.options.select or estimate.is_pooled or record.design.coded or record.totals.sampled
            )
            and estimate.cov_type == "nonrobust"
        )

    @cached_property
    def null(self) -> Floats:
        """The directions (columns × any number) in which the coefficients are not determined."""
        parts = (self.record.columns.aliases, self.wald.estimate.null)
        return np.hstack(
            [np.zeros((len(self.wald.names), 0)), *(each.toarray() for each in parts if each is not None)]
        )

    def is_estimable(self, rows: Floats, rounding: float = 1e-7) -> Bools:
        """Whether the data determine each of these combinations (rows × columns) of the coefficients."""
        return (np.abs(rows @ self.null) <= rounding * (np.abs(rows) @ np.abs(self.null))).all(axis=1)

    def of_rows(self, rows: Floats, alpha: float) -> dict[str, Floats]:
        """The columns `INFERRED`, of combinations of the coefficients. One that the rows do not determine has
        only its value."""
        table = self.wald.of_rows(rows * ~np.isin(np.arange(rows.shape[1]), self.wald.aliased), alpha)
        table[1:, ~self.is_estimable(rows)] = np.nan
        return dict(zip(INFERRED, table, strict=True))


CHOSEN = "none: the response chose these columns"


def term_tests(source: Inferred, marginal: bool) -> pd.DataFrame:
    """A row a term, tested without the interactions that contain it. Unless ``marginal``, a term that has any
    is left out."""
    layout, found = source.record.design.layout, {}
    codes = [set(layout.codes_of(t)) for t in range(len(layout.spans))]
    for t, term in enumerate(layout.spans):
        above = [other for other, own in enumerate(codes) if codes[t] < own]
        if codes[t] and (marginal or not above):
            found[term.name] = test_of(source, _columns(source, [t, *above]), _columns(source, above))
    found |= {name: NestedTest("whole term", test) for name, test in without_columns(source).items()}
    return anova_table(found.values(), pd.Index(list(found), name="term"))


def without_columns(source: Inferred) -> dict[str, HypothesisTest]:
    """The test of each coded factor, and of each term that has one bin."""
    names = source.record.term_names
    return {each.terms[0]: each.test for each in source.record.term_tests() if each.terms[0] not in names}


def test_of(
    source: Inferred, contrasts: Floats, given: Floats, scale: tuple[float, float] | None = None
) -> NestedTest:
    """That ``contrasts`` are 0, if those ``given`` are. An F test takes this dispersion and residual df, or
    the fit's own."""
    record, wald, refit = source.record, source.wald, source.refit
    used = np.asarray(contrasts.any(axis=0) & ~given.any(axis=0))
    is_chosen = bool(used[list(wald.chosen)].any())
    if not len(given) and (is_chosen or not source.is_plain) and (test := _whole_term(source, contrasts)):
        return test
    if is_chosen:
        return NestedTest(CHOSEN)
    kept = ~np.isin(np.arange(len(used)), wald.aliased)
    contrasts, given = (
        estimable_part(each, source.null, record.columns.sizes) * kept for each in (contrasts, given)
    )
    if not (df := len(contrasts) - len(given)):
        return NestedTest("none: other terms determine it", HypothesisTest(df=0))
    if source.is_plain and refit:
        rise = refit.rise(contrasts, given)
        dispersion, df_resid = scale or (wald.estimate.dispersion, wald.estimate.df)
        return NestedTest.of_ratio(
            "LR" if df_resid == np.inf else "F", rise / df / max(dispersion, 1e-300), df, df_resid, rise
        )
    with suppress(UnavailableError):
        return wald_test(wald, contrasts, given, refit)
    return NestedTest("none: too few rows or clusters", HypothesisTest(df=df))


def anova_table(rows: Iterable[NestedTest], index: pd.Index) -> pd.DataFrame:
    values = [
        (test.df, test.df_resid, deviance, test.statistic, np.exp(test.log_p), kind)
        for kind, test, deviance in rows
    ]
    columns = ["df", "df_resid", "deviance", "statistic", "pvalue", "test"]
    return pd.DataFrame(values, index, columns).astype({"pvalue": float})


def _whole_term(source: Inferred, contrasts: Floats) -> NestedTest | None:
    """The summary's test of a curve, of bins or of a large factor, if the contrasts are just that term's."""
    record, used = source.record, np.flatnonzero(contrasts.any(axis=0))
    names = tuple(set(record.per_column(record.term_names)[used].tolist()))
    found = [test for test in record.term_tests() if test.terms == names and len(names) == 1]
    # The bins of a refit are given, so the test is of them and not of the fine bins.
    binned = {each.name for each in record.design.layout.terms.values() if each.is_binned}
    if not found or (record.design.refitted and names[0] in binned):
        return None
    term = record.design.spans[record.term_names.get_loc(names[0])]
    needed = len(set(range(term.start, term.stop)) - set(record.columns.aliased))
    return NestedTest("whole term", found[0].test) if len(contrasts) >= needed else None


def _columns(source: Inferred, terms: Sequence[int]) -> Floats:
    record = source.record
    return np.eye(len(record.design.columns))[
        record.per_column(np.isin(np.arange(len(record.term_names)), terms))
    ]
