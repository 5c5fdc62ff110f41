"""Rows that a fit or a holdout loses are never lost in silence."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.display.numbers import format_number


def loans(rate=0.35, share=0.4):
    rng = np.random.default_rng(0)
    gap = np.arange(2000) < 2000 * share
    data = pd.DataFrame({"x": rng.normal(size=2000), "job": pd.Categorical(rng.choice(["a", "b"], 2000))})
    data["bad"] = rng.random(2000) < np.where(gap, rate, 0.1)
    data["debt ratio"] = np.where(gap, np.nan, rng.normal(size=2000))
    data.loc[:1000:50, "job"] = None
    return data


FORMULA = "bad ~ x + `debt ratio` + job"


def test_the_warning_gives_both_rates_and_advice_that_keeps_the_rows(tmp_path):
    data = loans()
    with pytest.warns(mmstats.MMStatsWarning, match="40% of the rows were dropped"):
        result = mmstats.fit(FORMULA, data, select=False)
    (warning,), used = result.warnings, data.notna().all(axis=1)
    assert f"is {data.bad[~used].mean():.1%}, against {data.bad[used].mean():.1%}" in warning
    formula = FORMULA
    for new, old in re.findall(
        r"(?:write|, and) (\S.*?) in place of (`.*?`|\w+)", warning.partition("keep")[2]
    ):
        formula = formula.replace(old, new)
    assert mmstats.fit(formula, data).nobs == 2000
    result.save(tmp_path / "model.json")
    assert mmstats.load(tmp_path / "model.json").warnings == [warning]
    with pytest.warns(mmstats.MMStatsWarning):
        # The first partition has no row that is used.
        assert mmstats.fit(FORMULA, dd.from_pandas(data, 4), select=False).warnings == [warning]


@pytest.mark.parametrize(
    "data",
    [loans(rate=0.1), loans(rate=0.9, share=0.02), loans().assign(bad=lambda d: d.bad.where(d.index > 800))],
)
def test_no_warning_if_they_are_alike_or_few_or_have_no_response(data):
    assert mmstats.fit(FORMULA, data, select=False).warnings == []


def test_counts_are_compared_per_unit_of_exposure():
    data = loans().assign(t=lambda d: np.where(d["debt ratio"].isna(), 5.0, 1.0))
    data["n"] = np.random.default_rng(1).poisson(data.t)
    assert mmstats.fit("n ~ `debt ratio`", data, family="poisson", exposure="t", select=False).warnings == []
    with pytest.warns(
        mmstats.MMStatsWarning, match=f"their mean of n is {format_number(data.n[:800].mean())},"
    ):
        mmstats.fit("n ~ `debt ratio`", data, family="poisson", select=False)


@pytest.mark.parametrize("as_table", [False, True])
def test_holdout_rows_that_cannot_be_scored_are_counted(as_table, tmp_path):
    data = loans(rate=0.1)
    later = data.index % 4 == 1
    result = mmstats.fit(FORMULA, data[~later] if as_table else data, select=False)
    found = mmstats.cross_validate(result, holdout=data[later] if as_table else later)
    assert len(found.predictions) == 300
    mmstats.report(result, tmp_path / "report.md", validation=found)
    for text in (str(found.summary()), (tmp_path / "report.md").read_text()):
        assert "a holdout of 500 rows, of which 200 could not be scored" in " ".join(text.split())
        assert "(missing debt ratio: 200)" in " ".join(text.split())
