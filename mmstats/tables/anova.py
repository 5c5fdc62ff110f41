"""Tests of whole terms: `anova` and `drop1` of one fit, and each step of an `anova` of several.

A plain GLM with its rows at hand gets R's likelihood-ratio or F test. A curve, bins or a large factor may get
the summary's test of the whole term, which allows for the response having chosen its shape. The rest get
Wald's test. `InferenceSource` is what these tests, the margins and the rating table read of a result.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.errors import UnavailableError
from mmstats.inference.estimate import dense
from mmstats.inference.outcomes import HypothesisTest
from mmstats.inference.profiles import Constrained, NestedTest, estimable_part, wald_test
from mmstats.inference.wald import Wald
from mmstats.records.record import Record, SingleRecord
from mmstats.runtime.lazy import cached_property

# The columns that follow the shrunken estimate in a table, under the names that tidy() gives them.
INFERENCE_COLUMNS = ("unpruned", "std_error", "pvalue", "conf_low", "conf_high")
# What the "test" column says where a p-value would be false.
CHOSEN_BY_RESPONSE = "none: the response chose these columns"


@dataclass(frozen=True, eq=False)
class InferenceSource:
    """A record with what its tests need. ``wald`` has the estimate that is tested: the unpruned one or, with
    groups, the common one. ``refit`` fits that again under constraints, and needs the rows."""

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
        width = len(self.wald.names)
        return np.hstack([dense(self.record.columns.aliases, width), dense(self.wald.estimate.null, width)])

    def is_estimable(self, rows: Floats, rounding: float = 1e-7) -> Bools:
        """Whether the data determine each of these combinations (rows × columns) of the coefficients."""
        return (np.abs(rows @ self.null) <= rounding * (np.abs(rows) @ np.abs(self.null))).all(axis=1)

    def of_rows(self, rows: Floats, alpha: float) -> dict[str, Floats]:
        """The `INFERENCE_COLUMNS` of these combinations (rows × columns) of the coefficients. One that the
        data do not determine has only its value."""
        table = self.wald.of_rows(rows * ~np.isin(np.arange(rows.shape[1]), self.wald.aliased), alpha)
        table[1:, ~self.is_estimable(rows)] = np.nan
        return dict(zip(INFERENCE_COLUMNS, table, strict=True))


def term_tests(source: InferenceSource, marginal: bool) -> pd.DataFrame:
    """A row a term, tested in the model without the interactions that contain it. Unless ``marginal``, a term
    that is part of an interaction is left out, as R's drop1 does."""
    layout, tests = source.record.design.layout, {}
    codes = [set(layout.codes_of(t)) for t in range(len(layout.spans))]
    for t, span in enumerate(layout.spans):
        above = [other for other in range(len(codes)) if codes[t] < codes[other]]
        if codes[t] and (marginal or not above):
            contrasts = _coefficients_of(source.record, [t, *above])
            tests[span.name] = contrast_test(source, contrasts, _coefficients_of(source.record, above))
    tests |= {name: NestedTest("whole term", test) for name, test in columnless_term_tests(source).items()}
    return anova_table(tests.values(), pd.Index(list(tests), name="term"))


def columnless_term_tests(source: InferenceSource) -> dict[str, HypothesisTest]:
    """By name, the test of each term that has no columns: a coded factor, or bins that merged into one."""
    names = source.record.term_names
    return {each.terms[0]: each.test for each in source.record.term_tests() if each.terms[0] not in names}


def contrast_test(
    source: InferenceSource, contrasts: Floats, given: Floats, scale: tuple[float, float] | None = None
) -> NestedTest:
    """Test that the ``contrasts`` (any number × columns) are 0, in the model in which those ``given`` are.

    The contrasts include the given ones. ``scale`` is the dispersion and the residual degrees of freedom of
    an F test, which by default are the fit's own.
    """
    record, wald, refit = source.record, source.wald, source.refit
    used = np.asarray(contrasts.any(axis=0) & ~given.any(axis=0))
    is_chosen = bool(used[list(wald.chosen)].any())
    if (
        not len(given)
        and (is_chosen or not source.is_plain)
        and (test := _whole_term_test(source, contrasts))
    ):
        return test
    if is_chosen:
        return NestedTest(CHOSEN_BY_RESPONSE)
    kept = ~np.isin(np.arange(len(used)), wald.aliased)
    contrasts, given = (
        estimable_part(each, source.null, record.columns.sizes) * kept for each in (contrasts, given)
    )
    if not (df := len(contrasts) - len(given)):
        return NestedTest("none: other terms determine it", HypothesisTest(df=0))
    if source.is_plain and refit:
        rise = refit.rise(contrasts, given)
        dispersion, df_resid = scale or (wald.estimate.dispersion, wald.estimate.df)
        kind = "LR" if df_resid == np.inf else "F"
        return NestedTest.of_ratio(kind, rise / df / max(dispersion, 1e-300), df, df_resid, rise)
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


def _whole_term_test(source: InferenceSource, contrasts: Floats) -> NestedTest | None:
    """The summary's test of a curve, of bins or of a large factor, if the contrasts are just that term's."""
    record, used = source.record, np.flatnonzero(contrasts.any(axis=0))
    names = tuple(set(record.per_column(record.term_names)[used].tolist()))
    tests = [each.test for each in record.term_tests() if each.terms == names and len(names) == 1]
    # The bins of a refit are given, so the test is of them and not of the fine bins.
    binned = {term.name for term in record.design.layout.terms.values() if term.is_binned}
    if not tests or (record.design.refitted and names[0] in binned):
        return None
    span = record.design.spans[record.term_names.get_loc(names[0])]
    needed = len(set(range(span.start, span.stop)) - set(record.columns.aliased))
    return NestedTest("whole term", tests[0]) if len(contrasts) >= needed else None


def _coefficients_of(record: Record, spans: Sequence[int]) -> Floats:
    """The contrasts that pick out each coefficient of the spans at these positions."""
    picked_spans = np.isin(np.arange(len(record.design.spans)), spans)
    return np.eye(len(record.design.columns))[record.per_column(picked_spans)]
