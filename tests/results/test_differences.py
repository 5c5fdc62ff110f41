import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import mmstats
from benchmarks.compare import FORMULA, POWER, TERMS, Segments, Source, false_terms, real_power
from mmstats.errors import OptionError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def fit(*sources, levels=0.0, slopes=0.0, **options):
    return Segments(sources, options).fit(np.random.default_rng(1), levels, slopes)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_the_term_behind_each_difference_is_found(family):
    sources = [Source(rows, family) for rows in (900, 800, 700)]
    result = fit(*sources, levels=[0, 0.8, 0], slopes=[0, 0, 0.8])
    table = result.differences
    found = table[table.pvalue_adjusted < 0.05]
    assert (found["first"] + found.second + found.term).tolist() == [
        *("M1M2Intercept", "M1M3x3", "M2M3Intercept", "M2M3x3")
    ]
    assert (table.pvalue_adjusted >= table.pvalue).all()
    assert result.compare("x3").pvalue.tolist() == pytest.approx(table[table.term == "x3"].pvalue.tolist())
    assert result.compare(["x1", "x2"]).df.tolist() == [2] * 3
    pd.testing.assert_frame_equal(result.compare(), result.comparisons)


@pytest.mark.parametrize("spanning", [False, True])
def test_a_term_has_the_sandwich_statistic_of_its_interaction(spanning):
    rng = np.random.default_rng(0)
    data = pd.concat([Source(900, funnel=True, clusters=60).draw(rng, g).assign(g=g) for g in (0, 1)])
    table = mmstats.fit(FORMULA, data, groups="g", clusters="cluster" if spanning else None).differences
    settings = {"groups": data.cluster} if spanning else None
    joint = smf.ols("y ~ (x1 + x2 + x3) * g", data).fit("pinv", "cluster" if spanning else "HC2", settings)
    assert table.statistic[1:].tolist() == pytest.approx((joint.tvalues[-3:] ** 2).tolist(), rel=0.12)


def test_weights_and_trials_count_as_rows():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.integers(0, 4, 600), "g": rng.integers(0, 2, 600)})
    data["y"] = rng.binomial(1, 0.2 + 0.15 * data.x * data.g)
    cells = data.groupby(["x", "g"]).y.agg(s="sum", n="size").reset_index().eval("f = n - s")
    expected = mmstats.fit("y ~ x", data, groups="g").differences
    counted = mmstats.fit("y ~ x", data.value_counts().reset_index(), groups="g", freq_weights="count")
    for result in (counted, mmstats.fit("s + f ~ x", cells, groups="g", cov_type="nonrobust")):
        pd.testing.assert_frame_equal(result.differences, expected, rtol=1e-3)


def test_what_a_model_cannot_estimate_is_not_tested():
    rng = np.random.default_rng(3)
    parts = [Source(200).draw(rng, g).assign(g=g, h=rng.choice(list("abc"[: 2 + g]), 200)) for g in (0, 1)]
    parts[0]["x2"] = 1.0
    table = mmstats.fit("y ~ x1 + x2 + h", pd.concat(parts), groups="g").differences.set_index("term")
    assert table.df.to_dict() == {"Intercept": 1, "h": 1, "x1": 1, "x2": 0}
    assert np.isnan(table.pvalue_adjusted["x2"])


def test_refusals_and_one_model():
    assert fit(Source(100), Source(100)).differences.empty
    result = fit(Source(100), Source(100), levels=[0, 1])
    with pytest.raises(OptionError, match="no term or column 'w'"):
        result.compare("w")
    result.remove_data()
    with pytest.raises(UnavailableError, match="needs the training rows"):
        result.compare("x1")


def test_merging_on_noise_does_not_make_terms_differ():
    own, adjusted = false_terms(Segments((Source(40),) * 12, {"merge": "pairwise"}), 15)
    assert own > 0.1
    assert adjusted <= 2 / 15


def test_overdispersion_does_not_make_terms_differ():
    assert false_terms(TERMS["overdispersed counts, 80 + 400"], 30)[0] <= 0.1


def test_power_of_two_means_is_the_textbook_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.normal(0, 2, 2000), "g": np.arange(2000) % 2})
    table = mmstats.fit("y ~ 1", data, groups="g", null="chi2").power(0.5)
    reach, sd = stats.norm.isf(0.025) + stats.norm.ppf(0.8), data.y.std()
    assert table.level.tolist() == pytest.approx([reach * sd * np.sqrt(2 / 1000)] * 2, rel=0.01)
    assert table.rows_needed.tolist() == pytest.approx([2 * (reach * sd / 0.5) ** 2] * 2, rel=0.01)


def test_power_agrees_with_itself_and_needs_no_rows():
    result = fit(Source(100), Source(200), Source(400))
    table, text = result.power(), str(result.summary())
    assert table.level.is_monotonic_decreasing
    assert result.power(table.level[0]).loc[0, ["power", "rows_needed"]].tolist() == pytest.approx(
        [0.8, 100], rel=0.011
    )
    assert f"A difference of about {table.level[1]:.2f} in y" in text
    result.remove_data()
    assert str(result.summary()) == text
    with pytest.raises(OptionError, match="power"):
        result.power(power=0.01)


def test_power_lists_only_groups_that_were_not_told_apart():
    result = fit(*[Source(200)] * 3, levels=[0, 0, 2])
    assert result.power().index.tolist() == [0, 1]
    assert "would have been seen" not in str(result.summary())


def test_groups_of_few_clusters_need_a_large_difference():
    few, many = (fit(*[Source(200, clusters=clusters)] * 3).power().level for clusters in (3, 40))
    assert (few > 3 * many).all()
    assert real_power(Segments((Source(200, clusters=3),) * 3), 40) >= 0.65


def test_the_default_test_has_the_stated_power():
    assert 0.7 <= real_power(POWER["linear, 2 groups of 100"], 150) <= 0.9


def test_power_allows_for_unlike_features():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(2000) % 2, "y": rng.normal(size=2000)})
    data["x"] = 3 * data.g + rng.normal(size=2000)
    level = mmstats.fit("y ~ x", data, groups="g", null="chi2").power().level
    se = mmstats.fit("y ~ x + g", data, select=False).bse["g"]
    assert stats.ncx2.sf(stats.chi2.isf(0.05, 2), 2, (level / se) ** 2) == pytest.approx(0.8, abs=0.01)


def test_a_low_risk_group_has_the_stated_power():
    assert real_power(POWER["logistic, 5 groups of 600, the first at low risk"], 50) >= 0.7
