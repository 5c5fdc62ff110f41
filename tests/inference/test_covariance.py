"""The covariances, against R's sandwich and clubSandwich (see references/make.R) and by their definitions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, stats

import mmstats
from benchmarks.coefficients import CASES, rate
from mmstats.errors import UnavailableError
from tests.inference.references import DATA, EXPECTED, text

pytestmark = pytest.mark.filterwarnings("ignore:Every term was pruned")
MODELS = {
    "gaussian": ("y", "gaussian"),
    "gamma": ("cost", "gamma"),
    "poisson": ("count", "poisson"),
    "probit": ("s + f", "probit"),
}


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("name", MODELS)
def test_each_sandwich_is_rs(name, cov_type):
    response, family = MODELS[name]
    result = mmstats.fit(f"{response} ~ x + z + t", DATA, family=family, cov_type=cov_type, select=False)
    np.testing.assert_allclose(result.bse, EXPECTED["errors"][name][cov_type], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"), [("rows", {}), ("rows", {"cov_type": "sandwich"}), ("clusters", {"clusters": "c"})]
)
def test_the_default_tests_are_clubsandwichs(name, options):
    result, expected = mmstats.fit("y ~ x + z + t", DATA, **options), EXPECTED[name]
    np.testing.assert_allclose(result.bse, expected["se"], rtol=1e-7)
    np.testing.assert_allclose(result.inference.df, expected["df"], rtol=1e-7)
    np.testing.assert_allclose(result.pvalues, expected["p"], rtol=1e-6)
    each = result.t_test(np.eye(4))
    np.testing.assert_allclose(each.pvalue, expected["p"], rtol=1e-6)
    np.testing.assert_allclose(each.conf_int(), result.conf_int())
    assert result.wald_test("x = 0").pvalue == pytest.approx(expected["p"][1])


def test_a_joint_test_is_near_clubsandwichs():
    test = mmstats.fit("y ~ x + z + t", DATA, clusters="c").wald_test("x = 0, z = 0")
    assert test.df_denom == pytest.approx(EXPECTED["joint"]["df"], rel=0.35)
    assert np.log(test.pvalue) == pytest.approx(np.log(EXPECTED["joint"]["p"]), rel=0.3)


def test_counts_get_hc2_but_in_no_direction_less_than_the_familys_variance():
    data = DATA.assign(y=np.where(DATA.t, 3, DATA["count"]))
    plain = smf.glm("y ~ z + t", data, family=sm.families.Poisson()).fit(tol=1e-12)
    scores = plain.model.score_obs(plain.params) / np.sqrt(1 - plain.get_hat_matrix_diag())[:, None]
    values, axes = linalg.eigh(scores.T @ scores, np.linalg.inv(plain.cov_params()))
    assert values.min() < 1 < values.max()
    result = mmstats.fit("y ~ z + t", data, family="poisson")
    np.testing.assert_allclose(result.cov_params(), axes * np.maximum(values, 1) @ axes.T, rtol=1e-4)


def test_single_trials_keep_the_familys_variance():
    result = mmstats.fit("event ~ z", DATA)
    np.testing.assert_allclose(result.pvalues, smf.logit("event ~ z", DATA).fit(disp=0).pvalues, rtol=1e-5)
    assert result.cov_type == "nonrobust"


@pytest.mark.parametrize("options", [{"select": False}, {"cov_type": "nonrobust"}])
def test_the_familys_variance_can_be_asked_for(options):
    result = mmstats.fit("count ~ z", DATA, family="poisson", **options)
    np.testing.assert_allclose(result.bse, smf.poisson("count ~ z", DATA).fit(disp=0).bse, rtol=1e-5)
    assert "standard errors are too small" in text(result)


def test_a_saturated_table_says_that_it_trusts_the_family():
    result = mmstats.fit("s + f ~ t", {"s": [20, 40], "f": [80, 60], "t": [0, 1]})
    assert result.bse["t"] == pytest.approx(np.sqrt(1 / 20 + 1 / 40 + 1 / 80 + 1 / 60))
    assert result.pvalues["t"] == pytest.approx(2 * stats.norm.sf(result.tvalues["t"]))
    assert "No residual degrees of freedom" in text(result)


def test_a_row_without_a_residual_gets_the_variance_of_the_others():
    data = DATA.assign(one=DATA.index == 5)
    error = mmstats.fit("y ~ one", data).bse.iloc[1]
    assert error == pytest.approx(smf.ols("y ~ one", data).fit().bse.iloc[1])


@pytest.mark.parametrize("options", [{}, {"clusters": "c"}])
def test_frequency_weights_are_repeated_rows(options):
    weighted = mmstats.fit("count ~ x + z", DATA, family="poisson", freq_weights="w", **options)
    repeated = mmstats.fit("count ~ x + z", DATA.loc[DATA.index.repeat(DATA.w)], family="poisson", **options)
    pd.testing.assert_frame_equal(weighted.conf_int(), repeated.conf_int(), rtol=1e-5)


def test_one_treated_cluster_gets_no_test_and_the_other_terms_do(tmp_path):
    with pytest.warns(mmstats.MMStatsWarning, match="Too few clusters inform u,"):
        result = mmstats.fit("y ~ z + u", DATA.assign(u=(DATA.c == 3) * 1), clusters="c")
    result.save(tmp_path / "model.json")
    for each in (result, mmstats.load(tmp_path / "model.json")):
        assert each.pvalues.isna().tolist() == [False, False, True]
        with pytest.raises(UnavailableError, match="Too few clusters inform u"):
            each.t_test("u = 0")


def test_very_many_clusters_of_two_equal_rows_are_single_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(size=4000), "y": rng.normal(size=4000), "c": range(4000)})
    doubled, single = mmstats.fit("y ~ x", pd.concat([data, data]), clusters="c"), mmstats.fit("y ~ x", data)
    np.testing.assert_allclose(doubled.bse, single.bse, rtol=1e-8)
    np.testing.assert_allclose(doubled.inference.df, single.inference.df, rtol=0.05)


def test_a_models_unpruned_fit_has_the_covariance_of_its_own_rows(tmp_path):
    data = DATA.assign(g=DATA.index % 2)
    mmstats.fit("y ~ z", data, "g", merge=False).save(tmp_path / "model.json")
    loaded = mmstats.load(tmp_path / "model.json")
    alone = mmstats.fit("y ~ z", data[data.g == 1])
    np.testing.assert_allclose(loaded.models[loaded.assignment[1]].unpruned.pvalues, alone.pvalues, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_rates(name):
    runs, (low, high) = 40, CASES[name].limits
    slack = 2.5 * np.sqrt(0.07 * 0.93 / runs)
    assert low - slack <= rate(CASES[name], runs) <= high + slack


@pytest.mark.filterwarnings("ignore:.*separated")
@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"clusters": "c"}),
        ("y", {"sampling_weights": "w"}),
        ("event", {}),
        ("cost", {"family": "poisson"}),
    ],
)
def test_partitions_give_the_same_tests(response, options):
    partitioned = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=4)
    tables = (mmstats.fit(f"{response} ~ x + z + t", data, **options).tidy() for data in (DATA, partitioned))
    pd.testing.assert_frame_equal(*tables, rtol=1e-5)


def test_compare_allows_for_the_bias_of_hc0():
    halves = DATA[::2], DATA[1::2].assign(y=DATA.y + 2)
    plain, small = (
        mmstats.compare(*(mmstats.fit("y ~ x + z", half, cov_type=kind) for half in halves)).iloc[0]
        for kind in ("HC0", "HC2")
    )
    assert plain.statistic > small.statistic
    assert plain.pvalue > stats.f.sf(plain.statistic / 3, 3, 27)


def test_a_loaded_default_fit_says_how_to_get_chows_test(tmp_path):
    mmstats.fit("y ~ z", DATA[::2]).save(tmp_path / "model.json")
    with pytest.raises(mmstats.MMStatsError, match="cov_type='nonrobust'"):
        mmstats.compare(
            mmstats.load(tmp_path / "model.json"), mmstats.fit("y ~ z", DATA[1::2]), equal_variance=True
        )
