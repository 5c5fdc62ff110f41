import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, stats

import mmstats
from benchmarks.overdispersion import draw, rates

FORMULA = "y ~ x + z"


@pytest.fixture
def data():
    return draw(np.random.default_rng(0), "alpha 2", 200, 5)


def text(result):
    return " ".join(str(result.summary()).split())


@pytest.mark.parametrize("family", [sm.families.Poisson(), sm.families.NegativeBinomial(alpha=0.1)])
def test_the_covariance_is_hc3_floored_at_the_quasi_likelihood_one(data, family):
    result, plain = (
        mmstats.fit(FORMULA, data, family=family),
        smf.glm(FORMULA, data, family=family).fit(tol=1e-12),
    )
    scores = plain.model.score_obs(plain.params) / (1 - plain.get_hat_matrix_diag(observed=False))[:, None]
    values, axes = linalg.eigh(scores.T @ scores, np.linalg.inv(plain.cov_params()))
    expected = axes * np.maximum(values, plain.pearson_chi2 / plain.df_resid) @ axes.T
    assert result.cov_type == "overdispersed"
    np.testing.assert_allclose(result.cov_params(), expected, rtol=1e-4)
    np.testing.assert_allclose(result.pvalues, 2 * stats.t.sf(abs(result.tvalues), 197))


@pytest.mark.parametrize("options", [{"select": False}, {"cov_type": "nonrobust"}])
def test_the_plain_covariance_can_be_asked_for(data, options):
    result = mmstats.fit(FORMULA, data, family="poisson", **options)
    np.testing.assert_allclose(result.bse, smf.poisson(FORMULA, data).fit(disp=0).bse, rtol=1e-5)
    assert result.cov_type == "nonrobust"
    assert "standard errors are too small" in text(result)


def test_an_estimated_alpha_is_left_alone(data):
    assert mmstats.fit(FORMULA, data, family="negative_binomial").cov_type == "nonrobust"


def test_frequency_weights_are_repeated_rows(data):
    data["w"] = 1 + data.index % 3
    weighted = mmstats.fit(FORMULA, data, family="poisson", freq_weights="w")
    repeated = mmstats.fit(FORMULA, data.loc[data.index.repeat(data.w)], family="poisson")
    pd.testing.assert_frame_equal(weighted.conf_int(), repeated.conf_int(), rtol=1e-5)


def test_each_model_is_judged_by_itself_and_saving_and_the_report_see_it(data, tmp_path):
    calm = draw(np.random.default_rng(1), "Poisson", 100, 40)
    result = mmstats.fit(FORMULA, pd.concat([data.assign(g=0), calm.assign(g=1)]), "g", family="poisson")
    result.save(tmp_path / "model.json")
    loaded = mmstats.load(tmp_path / "model.json")
    assert [model.cov_type for model in loaded.models.values()] == ["overdispersed", "nonrobust"]
    assert "The counts in M1 vary more than this family allows" in text(loaded)
    pd.testing.assert_frame_equal(loaded.tidy(), result.tidy())
    mmstats.report(result, tmp_path / "report.html")
    assert "overdispersion-robust" in (tmp_path / "report.html").read_text()


def test_the_summary_of_groups_notes_overdispersed_trials():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"s": rng.binomial(50, rng.beta(2, 2, 100)), "g": np.arange(100) % 2})
    result = mmstats.fit("s + f ~ 1", data.eval("f = 50 - s"), "g")
    assert result.models["M1"].cov_type == "nonrobust"
    assert "standard errors are too small" in text(result)


def test_overdispersed_counts_keep_their_error_rates():
    allowed, useless, covered, differ = rates("alpha 2", 100, 5, 100)
    assert allowed == 1
    assert max(useless, 1 - covered, differ) <= 0.12


@pytest.mark.filterwarnings("ignore:Every term was pruned")
def test_poisson_counts_are_left_alone():
    assert rates("Poisson", 100, 0.5, 100)[0] <= 0.02
