import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg

import mmstats
from mmstats.inference.robust import Contrast


def test_traces_are_those_of_the_dense_matrix():
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(3, 12, 2)), rng.normal(size=(3, 12))
    scores, information = x * u[:, :, None], x.mT @ x
    contrast = Contrast.of(scores.sum(axis=1), information, np.zeros(3, dtype=int))
    flat = scores.reshape(-1, 2)
    dense = linalg.block_diag(*(scores @ np.linalg.inv(information) @ scores.mT))
    dense -= flat @ np.linalg.inv(information.sum(axis=0)) @ flat.T
    assert (contrast.statistic[0], contrast.df[0]) == pytest.approx((dense.sum(), 4))
    expected = [np.linalg.matrix_power(dense, power).trace() for power in (1, 2, 3)]
    assert np.ravel(contrast.traces(scores.mT @ scores)) == pytest.approx(expected)


def test_the_statistic_is_raos_score_test_of_all_interactions():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=600), "g": rng.integers(0, 3, 600), "y": rng.poisson(2, 600)})
    extra = smf.glm("y ~ x * C(g)", data).exog[:, [1, 2, 4, 5]]
    rao = smf.glm("y ~ x", data, family=sm.families.Poisson()).fit().score_test(extra)
    overall = mmstats.fit("y ~ x", data, "g", family="poisson", select=False).overall
    assert (overall["statistic"], overall["df"]) == pytest.approx((np.ravel(rao[0])[0], 4), rel=1e-4)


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
    assert mmstats.fit("y ~ .", data, "g").overall["pvalue"] < 0.01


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
