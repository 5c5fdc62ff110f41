"""The SQL, run in real databases, against predict."""

import numpy as np
import pandas as pd
import pytest
import sqlglot
from hypothesis import assume, given, settings

import mmstats
from mmstats.errors import OptionError, UnavailableError
from tests.scoring.sql_cases import CASES, MODELS, NEW, TERMS, TRAIN, fitted, in_duckdb, in_sqlite

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def check(result, unseen):
    expected = result.predict(NEW, unseen)
    assert expected.notna().any()
    for run in (in_sqlite, in_duckdb):
        found = run(result, NEW, unseen=unseen)
        assert found.columns.tolist() == [*NEW.columns, "prediction"]
        np.testing.assert_allclose(found.prediction.astype(float), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("term", TERMS)
def test_each_kind_of_term(term):
    result = fitted([term], ("y", {"select": "laplace" if term in ("C(zip)", "s(code)") else False}))
    check(result, "nan")
    check(result, "pooled")


@pytest.mark.parametrize("model", MODELS, ids=range(len(MODELS)))
@pytest.mark.parametrize("unseen", ["nan", "pooled"])
def test_each_kind_of_model(model, unseen):
    check(fitted(["f", "s(u)"], model), unseen)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(CASES)
def test_random_formulas(case):
    result = fitted(*case[:2])
    assume(result is not None)
    check(result, case[2])


def test_a_loaded_model_gives_the_same_text(tmp_path):
    result = fitted(["s(code)", "bins(f)", "pd.cut(x, [-9, 0, 1, 9])", "bs(u, df=4)"], MODELS[11])
    result.save(tmp_path / "model.json")
    assert mmstats.load(tmp_path / "model.json").to_sql() == result.to_sql()


@pytest.mark.parametrize(
    "dialect",
    ["PostgreSQL", "snowflake", "bigquery", "redshift", "spark", "databricks", "trino", "mysql", "tsql"],
)
def test_labels_stay_text_in_the_warehouses(dialect):
    result, name = (
        fitted(["f:g"], ("y", {"select": False})),
        dialect.lower().replace("postgresql", "postgres"),
    )
    (statement,) = sqlglot.parse(result.to_sql("loans", dialect), name)
    texts = {each.this for each in statement.find_all(sqlglot.exp.Literal) if each.is_string}
    assert texts == set(TRAIN.iloc[:, 5]) and {
        each.name for each in statement.find_all(sqlglot.exp.Column)
    } <= {"*", *TRAIN.columns}


def test_a_row_that_predict_refuses_is_null():
    result, new = (
        mmstats.fit("y ~ s(log(u)) + I(1 / side.add(1))", TRAIN, select=False),
        TRAIN.head(3).assign(u=[0, 1, -1], side=[0, -1, 0]),
    )
    for run in (in_sqlite, in_duckdb):
        assert run(result, new).prediction.isna().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("term", "named"),
    [
        ("own(u)", r"own\(u\) cannot .* own"),
        ("day.dt.month", "day.dt.month cannot"),
        ("C(day)", "dates"),
        ("np.arcsinh(u)", "arcsinh"),
        ("te(cr(u, df=3), cr(years, df=3))", "te"),
    ],
)
def test_what_sql_cannot_hold_is_refused_by_name(term, named):
    data = TRAIN.assign(day=pd.Timestamp("2020") + pd.to_timedelta(TRAIN.code * 20, "D"))
    with pytest.raises(UnavailableError, match=named):
        mmstats.fit(f"y ~ {term}", data, select=False, namespace={"own": lambda u: u + 1}).to_sql()


def test_bad_arguments_say_why():
    result = mmstats.fit("y ~ u", TRAIN, offset=TRAIN.years.to_numpy())
    with pytest.raises(UnavailableError, match="offset as an array"):
        result.to_sql()
    with pytest.raises(OptionError, match="Unknown dialect"):
        result.to_sql(dialect="excel")
