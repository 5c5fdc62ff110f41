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
