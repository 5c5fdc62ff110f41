from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import mmstats
from benchmarks.calibration import FORMULA, RESPONSES, quiet_fit, simulate


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize("options", [{}, {"null": "chi2"}, {"clusters": "id"}, {"merge": "pairwise"}])
def test_each_p_value_is_the_tail_of_its_statistic(response, options):
    rng = np.random.default_rng(0)
    data = simulate(rng, response, [12, 80, 200, 200], rng.normal(0, 0.6, (4, 4)))[0].assign(
        id=np.arange(492) % 41
    )
    result = quiet_fit(FORMULA, data, "g", family=RESPONSES[response][0], **options)
    tables = [
        result.tests,
        result.overall.to_frame().T,
        result.comparisons,
        result.differences,
        result.history,
    ]
    table = pd.concat([table[["statistic", "df", "df_resid", "pvalue"]] for table in tables]).dropna()
    tail = stats.f.sf(table.statistic / table.df, table.df, table.df_resid.clip(upper=1e7))
    np.testing.assert_allclose(table.pvalue, tail, rtol=0.02)
    assert (table.df == table.df.round()).all()


def test_two_means_have_welchs_test():
    rng = np.random.default_rng(0)
    noisy, quiet = rng.normal(1, 4, 40), rng.normal(0, 1, 300)
    welch = stats.ttest_ind(noisy, quiet, equal_var=False)
    found = mmstats.fit("y ~ 1", {"y": np.append(noisy, quiet), "g": np.arange(340) >= 40}, "g").overall
    assert found.statistic == pytest.approx(welch.statistic**2, rel=0.005)
    assert found.df_resid == pytest.approx(welch.df, rel=0.1)


def test_a_variance_that_grows_with_x_has_rao_and_scotts_correction():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=30_000), "g": np.arange(30_000) % 3})
    data["y"] = rng.normal(0.06 * data.g, np.abs(data.x) ** 1.5)
    plain = smf.ols("y ~ x * C(g)", data).fit()
    chosen = np.array(["g" in name for name in plain.params.index])
    model, sandwich = (
        cov[np.ix_(chosen, chosen)] for cov in (plain.normalized_cov_params.to_numpy(), plain.cov_HC2)
    )
    values = np.linalg.eigvals(np.linalg.solve(model, sandwich)).real
    ratio = smf.ols("y ~ x", data).fit().ssr - plain.ssr
    df = values.sum() ** 2 / (values**2).sum()
    expected = stats.chi2.sf(ratio / values.sum() * df, df)
    assert quiet_fit("y ~ x", data, "g").overall.pvalue == pytest.approx(expected, rel=0.05)


def test_clusters_that_span_the_groups_give_the_paired_t_test():
    rng = np.random.default_rng(2)
    y = rng.normal(0, 3, 15) + rng.normal([[0], [0.8]], 1, (2, 15))
    data = {"y": y.ravel(), "g": np.repeat([0, 1], 15), "id": np.tile(np.arange(15), 2)}
    assert quiet_fit("y ~ 1", data, "g", clusters="id").overall.pvalue == pytest.approx(
        stats.ttest_rel(*y).pvalue, rel=0.05
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_group_without_events_is_evidence_where_many_were_expected(family):
    data = {"y": np.append(np.zeros(40), np.arange(400) % 4 == 0), "g": np.arange(440) >= 40}
    assert quiet_fit("y ~ 1", data, "g", family=family).overall.pvalue < 0.001


def test_a_small_group_that_happens_to_have_no_events_is_not_overwhelming_evidence():
    # At a rate of 5%, 40 rows without an event happen one time in eight.
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=3040), "g": np.repeat([0, 1], [40, 3000])})
    data["y"] = rng.binomial(1, 0.05, 3040) * data.g
    with pytest.warns(mmstats.MMStatsWarning, match="no events in group 0"):
        result = mmstats.fit("y ~ x", data, "g")
    assert result.overall["pvalue"] > 0.1


def test_a_shift_of_level_is_seen_among_many_features():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(400, 30))).add_prefix("x").assign(g=np.arange(400) % 4)
    data["y"] = 0.6 * (data.g == 0) + rng.normal(size=400)
    assert mmstats.fit("y ~ .", data, "g").tests.pvalue_adjusted["intercepts"] < 0.01


def test_a_handful_of_rows_far_away_gets_its_own_model():
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"x": rng.normal(size=1004), "g": np.repeat(np.arange(11), [4] + [100] * 10)})
    result = mmstats.fit("y ~ x", data.assign(y=data.x + 100 * (data.g == 0) + rng.normal(size=1004)), "g")
    assert result.assignment.tolist() == ["M2"] + ["M1"] * 10
    assert result.predict({"x": [0.0], "g": [0]})[0] == pytest.approx(100, abs=2)


def test_a_small_rate_table_shows_a_region_with_thrice_the_rate():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(
        {"g": np.repeat(range(5), 4), "age": np.tile(range(4), 5), "e": rng.uniform(500, 2000, 20)}
    )
    table["y"] = rng.poisson(table.e * 0.2 * np.exp(0.1 * table.age) * np.where(table.g == 0, 3, 1))
    result = mmstats.fit("y ~ age", table, "g", family="poisson", exposure="e")
    assert result.assignment.tolist() == ["M2"] + ["M1"] * 4
    assert result.overall["pvalue"] < 0.01


def test_a_missed_curve_does_not_part_identical_groups_of_single_trials():
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.standard_t(6, 3000)
        y = rng.random(3000) < np.where(np.abs(x) > 2.5, 0.5, 1 / (1 + np.exp(-3 * x)))
        test = mmstats.fit("y ~ x", {"x": x, "y": y, "g": np.arange(3000) % 6}, "g").tests.loc["slopes"]
        found.append(test.statistic / test.df)
    assert 0.7 < np.mean(found) < 1.25


def test_groups_whose_features_do_not_vary_add_nothing_to_the_test_of_slopes():
    rng = np.random.default_rng(3)
    g = np.repeat(np.arange(46), [30] * 6 + [1] * 30 + [4] * 10)
    data = pd.DataFrame(rng.normal(size=(len(g), 3)), columns=["a", "b", "y"]).assign(g=g)
    data.loc[g >= 36, ["a", "b"]] = data.groupby("g")[["a", "b"]].transform("first")
    ratio = (
        smf.ols("y ~ C(g) + a + b", data[g < 6]).fit().ssr
        - smf.ols("y ~ C(g) * (a + b)", data[g < 6]).fit().ssr
    )
    own = sum(smf.ols("y ~ a + b", rows).fit().ssr for _, rows in data[g < 6].groupby("g"))
    own += smf.ols("y ~ C(g)", data[g >= 36]).fit().ssr
    found = quiet_fit("y ~ a + b", data, "g", null="chi2").tests.loc["slopes"]
    assert (found.df, found.df_resid) == pytest.approx((10, 6 * 27 + 10 * 3))
    assert found.statistic == pytest.approx(ratio / (own / found.df_resid))


def test_each_term_has_the_f_test_of_its_interaction_with_the_groups():
    rng, names = np.random.default_rng(4), list("abcdefhijk")
    data = pd.DataFrame(rng.normal(size=(900, 11)), columns=[*names, "y"]).assign(g=np.arange(900) % 5)
    data["b"] *= data.g > 0
    data["c"] += data.a
    data["k"] = pd.cut(data.k, [-9, -0.5, 0.5, 9])
    data["y"] += data.g * data.d / 8
    found = quiet_fit(f"y ~ {' + '.join(names)}", data, "g", null="chi2", combine=False).heterogeneity
    whole = smf.ols(f"y ~ C(g) * ({' + '.join(names)})", data).fit()
    for name in names:
        others = " + ".join(other for other in names if other != name)
        pvalue = whole.compare_f_test(smf.ols(f"y ~ {name} + C(g) * ({others})", data).fit())[1]
        assert found.pvalue[name] == pytest.approx(pvalue)


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize("options", [{}, {"clusters": "id"}, {"vary": ["x1", "x2", "f", "w"]}])
def test_terms_that_share_their_work_have_the_tests_that_each_has_alone(response, options):
    rng = np.random.default_rng(5)
    data = simulate(rng, response, [3, 15, 80, 200, 202], rng.normal(0, 0.4, (5, 4)))[0]
    data = data.assign(
        id=np.arange(500) % 41, f=rng.choice(list("uvw"), 500), w=data.g**2, z=rng.normal(size=500)
    )
    tests = quiet_fit(
        f"{FORMULA} + f + w + z", data, "g", family=RESPONSES[response][0], **options
    ).training.fit.tests
    sets = [tests.slope_columns[:2], *tests.slope_columns[:, None]]
    for columns, found in zip(sets, tests.by_slopes(sets), strict=True):
        alone = tests.among_all(tests.of(np.eye(tests.problem.basis.width)[columns]))
        assert astuple(found) == pytest.approx(astuple(alone), rel=1e-6, nan_ok=True)


def test_one_extreme_value_does_not_make_the_other_groups_flat():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(4), 500)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=2000)})
    data["y"] = rng.normal(np.where(g % 2, 1, -1) * data.x)
    data.loc[0, "x"] = 99_999_999
    slopes = quiet_fit("y ~ x", data, "g").tests.loc["slopes"]
    assert slopes.df == 3 and slopes.pvalue < 1e-20


def test_the_order_of_the_rows_does_not_matter_to_groups_with_one_degree_of_freedom():
    rng, g = np.random.default_rng(2), np.repeat(np.arange(30), [2, 3] * 15)
    data = pd.DataFrame({"g": g, "z": rng.normal(size=30)[g], "y": rng.poisson(1, 75)})
    orders = (data, data[::-1], data.sample(frac=1, random_state=0))
    first, *others = (
        quiet_fit("y ~ z", rows, "g", family="tweedie").tests.statistic.iloc[0] for rows in orders
    )
    assert others == pytest.approx([first] * 2)
