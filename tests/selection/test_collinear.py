"""Finding collinear sets, combining them, and naming the columns that others determine."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statsmodels.api import OLS, add_constant
from statsmodels.stats.outliers_influence import variance_inflation_factor

import mmstats
from benchmarks import collinear

DATA = Path(__file__).parents[3] / "shared" / "data"


def copies(seed=0, rows=400, noises=(0.4,) * 4):
    """Copies c0, c1, ... of the factor behind y, and an unrelated z."""
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal(rows)
    x = factor[:, None] + rng.standard_normal((rows, len(noises))) * noises
    return pd.DataFrame(x).add_prefix("c").assign(z=rng.standard_normal(rows), y=rng.normal(factor))


@pytest.mark.parametrize("noise", [0.3, 0.5, 1.0])
def test_combining_noisy_copies_predicts_better_than_selecting(noise):
    losses = collinear.copies_losses(300, noise, 0, runs=8)
    assert losses["combined"] <= 0.98 * losses["ARD alone"] and losses["combined"] < losses["one a set"]


@pytest.mark.parametrize(("noise", "difference"), [(0.1, 2), (0.5, 0.5)])
def test_a_difference_of_two_copies_is_not_lost(noise, difference):
    losses = collinear.copies_losses(300, noise, difference, runs=6)
    assert losses["combined"] <= 1.01 * losses["ARD alone"]


def test_combining_steadies_the_weights_of_the_notes_design():
    spreads = collinear.weight_spreads(2, runs=30)
    assert spreads["ARD alone"] >= 3 * spreads["combined"]


@pytest.mark.skipif(not DATA.is_dir(), reason="the thesis's data sets are not beside the checkout")
@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_combining_does_not_harm_the_real_sets():
    for name, frame in collinear.thesis_sets(DATA).items():
        losses = collinear.split_losses(frame, runs=5)
        assert losses["combined"] <= 1.005 * losses["ARD alone"], name


def test_weights_follow_the_noise_and_signs_the_direction():
    data = copies(noises=(0.3, 0.3, 0.6)).assign(c1=lambda d: -100 * d["c1"])
    result = mmstats.fit("y ~ .", data)
    table = result.combinations.set_index("term")
    assert table["sign"].to_dict() == {"c0": 1, "c1": -1, "c2": 1} and table["enough"].all()
    assert table["weight"].sum() == pytest.approx(1) and table["weight"]["c2"] < table["weight"]["c0"] / 1.5
    standardised = (result.params * data.std())[table.index]
    np.testing.assert_allclose(standardised / standardised.abs().sum(), table["weight"] * table["sign"])
    assert "Collinear features" in str(result.summary())
    np.testing.assert_allclose(result.bse, OLS(data["y"], add_constant(data.iloc[:, :4])).fit().HC2_se)


def test_a_member_that_matters_alone_is_told_from_its_neighbours():
    data = copies().assign(y=lambda d: 3 * d["c2"] + np.random.default_rng(1).standard_normal(400))
    result = mmstats.fit("y ~ .", data, min_log_bayes_factor=3)
    assert result.selected == ["c2"]
    assert len(result.combinations) == 4 and not result.combinations["enough"].any()


def test_a_threshold_is_strict_and_loose_sets_must_look_like_copies():
    data = copies(noises=(1,) * 8)
    assert len(mmstats.fit("y ~ .", data).combinations) == 8
    for combine in (0.7, False):
        assert mmstats.fit("y ~ .", data, combine=combine).combinations.empty
    for j in range(1, 8):
        data[f"c{j}"] = 0.6 * data[f"c{j - 1}"] + np.random.default_rng(j).standard_normal(400) * 1.1
    assert mmstats.fit("y ~ .", data).combinations.empty


@pytest.mark.parametrize(
    "terms", ["x + I(x**2) + I(x**3)", "bs(x, df=6)", "x + log(x)", "high + higher", "x * z"]
)
def test_terms_related_by_design_are_left_alone(terms):
    rng = np.random.default_rng(0)
    x = rng.uniform(5, 9, 300)
    data = {"x": x, "z": rng.normal(x, 0.3), "high": 1 * (x > 7), "higher": 1 * (x > 7.2)}
    data["y"] = rng.normal((x - 7) ** 2)
    combined, alone = (mmstats.fit(f"y ~ {terms}", data, combine=choice) for choice in (True, False))
    assert combined.combinations.empty
    pd.testing.assert_series_equal(combined.params, alone.params)


@pytest.mark.parametrize("options", [{"groups": "g"}, {"groups": "g", "shrink": False}, {"components": 2}])
def test_several_models_share_the_sets(options):
    data = copies(rows=300).assign(g=np.arange(300) % 2)
    data["y"] = (2 * data["g"] - 1) * (2 * data[["c0", "c1", "c2", "c3"]].mean(axis=1) + data["y"] / 4)
    result = mmstats.fit("y ~ c0 + c1 + c2 + c3 + z", data, **options)
    assert result.n_models == 2 and result.combinations["term"].tolist() == ["c0", "c1", "c2", "c3"]
    assert set(result.selected) >= {"c0", "c1", "c2", "c3"}
    np.testing.assert_allclose(result.params.loc["c0":"c3"].abs(), 0.56, atol=0.12)
    assert "Collinear features" in str(result.summary())


def test_diagnostics_match_statsmodels():
    data = copies()
    x = data.drop(columns="y")
    found = mmstats.fit("y ~ .", data).collinearity()
    expected = [variance_inflation_factor(add_constant(x).to_numpy(), j + 1) for j in range(5)]
    np.testing.assert_allclose(found.vif, expected)
    assert found.condition_number == pytest.approx(np.linalg.cond((x - x.mean()) / x.std()))


@pytest.mark.parametrize("groups", [None, np.arange(400) % 3])
def test_dependent_columns_are_named_and_cost_no_degrees_of_freedom(groups):
    data = copies().assign(twin=lambda d: 2 * d["z"], total=lambda d: d["c0"] + d["c1"] + 1)
    with pytest.warns(mmstats.MMStatsWarning, match="twin and total"):
        result = mmstats.fit("y ~ .", data, groups)
    clean = mmstats.fit("y ~ . - twin - total", data, groups)
    np.testing.assert_allclose(result.predict(), clean.predict(), atol=1e-8)
    assert result.collinearity().aliased == ["twin", "total"]
    assert np.isinf(result.collinearity().vif[["z", "twin", "total"]]).all()
    assert (result.relevance["status"][["twin", "total"]] == "aliased").all()
    if groups is None:
        assert result.unpruned.df_resid == 400 - 6 and np.isnan(result.pvalues["twin"])
    else:
        assert result.overall["df"] == 2 * 6
