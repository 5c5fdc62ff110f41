"""Each method of statsmodels' GLMResults is right, or refuses."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from statsmodels.genmod.generalized_linear_model import GLMResults
from statsmodels.iolib.summary2 import summary_col

import mmstats

matplotlib.use("agg")
FORMULA = "y ~ x + noise + f"


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(3), 300
    frame = pd.DataFrame(
        {"x": rng.normal(size=n), "noise": rng.normal(size=n), "f": rng.choice(list("abc"), n)}
    )
    frame = frame.assign(y=rng.binomial(1, expit(frame.x + (frame.f == "b"))), w=rng.integers(1, 4, n))
    return frame.set_axis(np.arange(n) // 2)


@pytest.fixture(scope="module")
def ours(data):
    result = mmstats.fit(FORMULA, data)
    assert result.params["noise"] == 0
    return result


@pytest.fixture(scope="module")
def theirs(data):
    return smf.glm(FORMULA, data, family=sm.families.Binomial()).fit(tol=1e-13)


def test_it_is_a_glm_result(ours):
    assert isinstance(ours, GLMResults)
    assert isinstance(ours.unpruned, GLMResults)


def test_inference_is_that_of_the_unpruned_fit(ours, theirs):
    for name in ("bse", "tvalues", "pvalues"):
        pd.testing.assert_series_equal(getattr(ours, name), getattr(theirs, name))
    pd.testing.assert_series_equal(ours.unpruned.params, theirs.params)
    pd.testing.assert_frame_equal(ours.conf_int(), theirs.conf_int())
    pd.testing.assert_frame_equal(ours.cov_params(), theirs.cov_params())
    assert ours.cov_params(column=[1, 2]) == pytest.approx(theirs.cov_params().to_numpy()[1:3, 1:3])
    assert ours.unpruned.llf == pytest.approx(theirs.llf)


@pytest.mark.parametrize("hypothesis", ["noise = 0", "noise = 1", "x = noise, f[T.b] = 1", np.eye(5)[1:3]])
@pytest.mark.parametrize("method", ["t_test", "wald_test", "f_test"])
def test_a_pruned_term_can_be_tested(ours, theirs, method, hypothesis):
    found, expected = (getattr(result, method)(hypothesis) for result in (ours, theirs))
    assert np.ravel(found.statistic) == pytest.approx(np.ravel(expected.statistic), rel=1e-5)
    if method != "f_test":
        assert found.pvalue == pytest.approx(expected.pvalue, rel=1e-4)
    assert str(found)


def test_tests_of_terms_and_of_pairs_of_levels(ours, theirs):
    pd.testing.assert_frame_equal(
        ours.wald_test_terms().table, theirs.wald_test_terms(scalar=True).table, check_dtype=False
    )
    pd.testing.assert_frame_equal(
        ours.t_test_pairwise("f").result_frame, theirs.t_test_pairwise("f").result_frame
    )


def test_a_wald_test_does_not_depend_on_units(data, ours):
    scaled = mmstats.fit(FORMULA, data.assign(x=data.x * 1e9, noise=data.noise / 1e9))
    assert scaled.wald_test("x = 0, noise = 0").pvalue == pytest.approx(
        ours.wald_test("x = 0, noise = 0").pvalue
    )


def test_margins_and_the_score_test_are_unpruned(ours, theirs, data):
    pd.testing.assert_frame_equal(ours.get_margeff().summary_frame(), theirs.get_margeff().summary_frame())
    extra = data[["x"]].to_numpy() ** 2
    assert ours.score_test(extra)[1] == pytest.approx(theirs.score_test(extra)[1])


def test_residuals_and_criteria_belong_to_the_coefficients_that_predict(ours, theirs, data):
    mean = theirs.model.predict(ours.params.to_numpy())
    at_ours = GLMResults(theirs.model, ours.params.to_numpy(), theirs.normalized_cov_params, 1.0)
    assert ours.fittedvalues.index.equals(data.index)
    assert ours.fittedvalues.to_numpy() == pytest.approx(mean)
    for name in (
        "resid_response",
        "resid_pearson",
        "resid_deviance",
        "resid_working",
        "resid_anscombe",
        "null",
    ):
        assert np.asarray(getattr(ours, name)) == pytest.approx(getattr(at_ours, name)), name
    for name in ("llf", "deviance", "pearson_chi2", "llnull", "null_deviance"):
        assert getattr(ours, name) == pytest.approx(getattr(at_ours, name)), name
    edf = ours.relevance["edf"].sum()
    assert 2 < edf < 4
    assert ours.aic == pytest.approx(2 * edf - 2 * ours.llf)
    assert ours.bic == pytest.approx(edf * np.log(len(data)) - 2 * ours.llf)
    assert ours.pseudo_rsquared() == pytest.approx(at_ours.pseudo_rsquared())
    assert ours.get_distribution(data).mean() == pytest.approx(mean)


def test_leverage_allows_for_the_prior(ours):
    influence = ours.get_influence()
    assert influence.hat_matrix_diag.sum() == pytest.approx(ours.df_model + 1, rel=1e-3)
    assert np.isfinite(influence.summary_frame()).all(axis=None)
    assert (influence.d_params[:, -1] == 0).all()


@pytest.mark.parametrize("link", [sm.families.links.Logit, sm.families.links.Probit])
def test_unpruned_influence_is_statsmodels(data, link):
    ours = mmstats.fit(FORMULA, data, family=sm.families.Binomial(link()), select=False).get_influence(
        observed=False
    )
    theirs = (
        smf.glm(FORMULA, data, family=sm.families.Binomial(link()))
        .fit(tol=1e-13)
        .get_influence(observed=False)
    )
    pd.testing.assert_frame_equal(ours.summary_frame(), theirs.summary_frame(), atol=1e-6)


def test_influence_approximates_leaving_a_weighted_line_out(data):
    data = data.reset_index(drop=True)
    full = mmstats.fit(FORMULA, data, freq_weights="w", select=False)
    without = mmstats.fit(FORMULA, data.drop(index=data.w.idxmax()), freq_weights="w", select=False)
    change = full.get_influence().d_params[data.w.idxmax()]
    assert change == pytest.approx((full.params - without.params).to_numpy(), rel=0.05, abs=1e-4)


def test_working_residuals_with_trials_are_on_the_link_scale(data):
    result = mmstats.fit("y + w ~ x", data, select=False)
    mean, share = result.fittedvalues, data.y / (data.y + data.w)
    assert result.resid_working.to_numpy() == pytest.approx(((share - mean) / mean / (1 - mean)).to_numpy())
    assert (result.resid_deviance**2).sum() == pytest.approx(result.deviance)


@pytest.mark.parametrize("roles", [{"exposure": "w"}, {"offset": "noise"}, {"freq_weights": "w"}])
def test_margins_refuse_what_statsmodels_would_ignore(data, roles):
    with pytest.raises(mmstats.MMStatsError, match=r"ignore|mistreat"):
        mmstats.fit("y ~ x", data, family="poisson", **roles).get_margeff()


def test_prediction_intervals_are_unpruned_and_hold_the_prediction(ours, theirs, data):
    found, expected = (result.get_prediction(data).summary_frame() for result in (ours, theirs))
    assert found["mean"].to_numpy() == pytest.approx(ours.predict(data).to_numpy())
    assert found["mean_se"].to_numpy() == pytest.approx(expected["mean_se"].to_numpy(), rel=1e-5)
    lower = np.minimum(expected["mean_ci_lower"].to_numpy(), found["mean"].to_numpy())
    assert found["mean_ci_lower"].to_numpy() == pytest.approx(lower, rel=1e-5)


@pytest.mark.parametrize("plot", ["plot_partial_residuals", "plot_added_variable", "plot_ceres_residuals"])
def test_statsmodels_plots_draw_every_row(ours, data, plot):
    figure = getattr(ours, plot)("x")
    assert len(figure.axes[0].lines[0].get_xdata()) == len(data)


def test_without_its_rows_it_still_tests_and_says_what_it_cannot_do(data, ours):
    result = mmstats.fit(FORMULA, data)
    result.remove_data()
    assert str(result.summary()) == str(ours.summary())
    assert result.t_test("noise = 1").pvalue == ours.t_test("noise = 1").pvalue
    assert result.unpruned.llf == ours.unpruned.llf
    with pytest.raises(mmstats.MMStatsError, match="needs the training rows"):
        result.get_influence()


@pytest.mark.parametrize("kind", ["response", "pearson", "deviance", "working", "anscombe_scaled"])
def test_residuals_of_a_proportion(data, kind):
    shares = data.assign(p=np.random.default_rng(0).binomial(data.w + 4, 0.4) / (data.w + 4), n=data.w + 4)
    ours = mmstats.fit("p ~ x", shares, family="binomial", var_weights="n", select=False)
    theirs = smf.glm("p ~ x", shares, family=sm.families.Binomial(), var_weights=shares.n).fit(tol=1e-13)
    np.testing.assert_allclose(*(getattr(fit, f"resid_{kind}") for fit in (ours, theirs)), atol=1e-7)


def test_summary_col_takes_only_coefficients_that_go_with_their_stars(ours, theirs):
    with pytest.raises(mmstats.MMStatsError, match=r"summary_col\(\[result.unpruned\]\)"):
        summary_col([ours], stars=True)
    assert str(summary_col([ours.unpruned], stars=True)) == str(summary_col([theirs], stars=True))
