"""Fits with about as many columns as rows, or more."""

import numpy as np
import pytest

import mmstats
from benchmarks.selection import Case, measure
from mmstats.errors import DataError, OptionError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def draw(case, seed=0):
    x, y = case.draw(np.random.default_rng(seed), case.rows)
    return x.assign(y=y)


@pytest.mark.parametrize("columns", [97, 101, 300])
@pytest.mark.parametrize(("family", "effect", "limit"), [("linear", 1, 1.25), ("logistic", 2.5, 0.4)])
def test_few_useful_terms_are_found_on_either_side_of_the_square(family, effect, limit, columns):
    found = measure(Case(family, 100, columns, 3, effect), "mmstats", runs=4)
    assert found["useful"] == 3 and found["useless"] <= 2 and found["loss"] < limit


def test_terms_that_hide_each_other_are_found():
    found = measure(Case("linear", 120, 400, 18, 1), "mmstats", runs=2)
    assert found["useful"] == 18 and found["loss"] < 2


def test_noise_alone_keeps_almost_nothing():
    assert measure(Case("linear", 80, 300, 0, 0), "mmstats", runs=4)["useless"] <= 1


def test_many_weak_terms_are_shrunken_alike_and_beat_the_lasso():
    case = Case("linear", 100, 50, 50, 0.2)
    assert measure(case, "mmstats", runs=2)["loss"] < measure(case, "lasso", runs=2)["loss"]
    assert "shrunken alike" in str(mmstats.fit("y ~ .", draw(case)).summary())


@pytest.mark.parametrize("select", ["laplace", "variational", "diagonal"])
def test_a_wide_fit_obeys_its_options(select):
    data = draw(Case("logistic", 120, 150, 2, 2.5))
    result = mmstats.fit("y ~ .", data, select=select, keep="x99", min_log_bayes_factor=6)
    assert result.selected == ["x0", "x1", "x99"] and result.converged


def test_a_collinear_set_too_large_for_the_rows_is_selected_one_by_one():
    rng = np.random.default_rng(0)
    data = draw(Case("linear", 60, 150, 0, 0)) + 3 * rng.standard_normal((60, 1))
    data["y"] = 3 * (data["x0"] - data["x1"]) + rng.standard_normal(60)
    assert mmstats.fit("y ~ .", data).selected == ["x0", "x1"]


def test_inference_that_does_not_exist_says_so():
    data = draw(Case("linear", 40, 60, 2, 2))
    with pytest.warns(mmstats.MMStatsWarning, match="more columns than rows"):
        result = mmstats.fit("y ~ .", data)
    for ask in (
        lambda: result.bse,
        lambda: result.pvalues,
        result.conf_int,
        lambda: result.get_prediction(data),
        lambda: mmstats.full_covariance_prior(result),
    ):
        with pytest.raises(UnavailableError, match="more columns"):
            ask()
    assert result.tidy()["pvalue"].isna().all()
    assert "no standard errors" in " ".join(str(result.summary()).split())
    with pytest.raises(OptionError, match="more columns than rows"):
        mmstats.fit("y ~ .", data, select=False)
    with pytest.raises(DataError, match="more than there are rows"):
        mmstats.fit("y ~ .", data, np.arange(40) % 2)
