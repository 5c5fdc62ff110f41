"""The common effects, and the models' estimates that rest on them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmstats
from tests.models.multilevel.test_structure import FORMULA, NESTED, simulate

pytestmark = pytest.mark.filterwarnings("ignore", category=mmstats.MMStatsWarning)
FOLDER = Path(__file__).with_name("references")
INFERENCE = ["std_error", "conf_low", "conf_high", "pvalue"]


@pytest.mark.parametrize(("response", "name"), [("event", "binary"), ("score", "normal")])
def test_common_effects_are_lme4s_fixed_effects(response, name):
    lme4 = pd.DataFrame(json.loads((FOLDER / "glmer.json").read_text())[name])
    trial = pd.read_csv(FOLDER / "trial.csv")
    common = mmstats.fit(f"{response} ~ treated + age + size", trial, "centre", vary="Intercept").common
    assert np.abs((common.estimate.to_numpy() - lme4.estimate) / lme4.std_error).max() < 0.15
    np.testing.assert_allclose(common.std_error, lme4.std_error, rtol=0.12)
    # The size is a feature of the 16 centres.
    assert 10 < common.df["size"] < 16 and common.df["treated"] > 100


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_a_varying_slope_has_the_error_of_the_mixed_model_and_few_degrees_of_freedom():
    rng = np.random.default_rng(1)
    data = simulate(rng.normal(size=10), rng.normal(1, 0.5, 10))
    common = mmstats.fit("y ~ x", data, "g").common.loc["x"]
    mixed = smf.mixedlm("y ~ x", data, groups="g", re_formula="1", vc_formula={"x": "0 + x"}).fit()
    assert (common.estimate, common.std_error) == pytest.approx(
        (mixed.fe_params["x"], mixed.bse_fe["x"]), rel=0.02
    )
    assert 9 <= common.df < 14


def test_a_shared_term_has_one_row_in_every_model_and_each_estimate_is_in_its_interval():
    result = mmstats.fit(FORMULA, NESTED, "g")
    tidy = result.tidy().set_index("term")
    for column in ("z", "f[T.b]"):
        np.testing.assert_allclose(tidy.loc[column, INFERENCE], [result.common.loc[column, INFERENCE]] * 4)
    assert tidy.loc["x", "conf_low"].round(10).nunique() == 2
    assert tidy.estimate.between(tidy.conf_low, tidy.conf_high).all()
    np.testing.assert_allclose(
        result.models["M2"].conf_int(), tidy.query("model == 'M2'")[["conf_low", "conf_high"]]
    )


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"clusters": "id"}])
def test_without_any_spread_it_is_the_fit_without_groups(options):
    one = simulate([0], rows=200).reset_index(names="id")
    data = pd.concat([one.assign(g=g) for g in range(3)], ignore_index=True)
    common, plain = mmstats.fit(FORMULA, data, "g", **options).common, mmstats.fit(FORMULA, data, **options)
    np.testing.assert_allclose(
        common[["estimate", "std_error"]], plain.tidy()[["unpruned", "std_error"]], rtol=1e-6
    )


def test_an_empty_cell_keeps_its_profile_test_beside_groups():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.arange(630) < 30, "g": np.arange(630) % 3})
    data["y"] = (rng.random(630) < 0.15 + 0.2 * data.g) & ~data.x
    result = mmstats.fit("y ~ x", data, "g", vary="Intercept")
    assert result.n_models > 1 and result.common.pvalue["x[T.True]"] < 0.001
    assert result.models["M1"].pvalues["x[T.True]"] == pytest.approx(result.common.pvalue["x[T.True]"])
