"""With selection off, the fit is statsmodels' GLM."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import mmstats

families, links = sm.families, sm.families.links
FORMULA = "y ~ x + z + f"
CASES = {
    "logit": (families.Binomial, lambda rng, eta: rng.binomial(1, expit(eta))),
    "probit": (lambda: families.Binomial(links.Probit()), lambda rng, eta: rng.binomial(1, expit(eta))),
    "cloglog": (lambda: families.Binomial(links.CLogLog()), lambda rng, eta: rng.binomial(1, expit(eta))),
    "gaussian": (families.Gaussian, lambda rng, eta: rng.normal(eta)),
    "poisson": (families.Poisson, lambda rng, eta: rng.poisson(np.exp(eta))),
    "gamma": (lambda: families.Gamma(links.Log()), lambda rng, eta: rng.gamma(2, np.exp(eta))),
    "negative binomial": (
        lambda: families.NegativeBinomial(alpha=0.5),
        lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta))),
    ),
    "tweedie": (
        lambda: families.Tweedie(var_power=1.4),
        lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta))),
    ),
    "inverse gaussian": (
        lambda: families.InverseGaussian(links.Log()),
        lambda rng, eta: rng.wald(np.exp(eta), 9),
    ),
}


def simulate(case, n=450):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.normal(size=n), "z": rng.normal(50, 10, n), "f": rng.choice(list("abc"), n)}
    )
    data = data.assign(g=rng.integers(0, 3, n), c=rng.integers(0, 40, n), o=rng.normal(0, 0.3, n))
    data = data.assign(w=rng.integers(1, 4, n), v=rng.uniform(0.5, 2, n), e=rng.uniform(0.5, 2, n))
    return data.assign(y=CASES[case][1](rng, 0.5 * data.x + 0.3 * (data.f == "b") + data.o))


def reference(formula, data, family, fit_options=None, **roles):
    model = smf.glm(formula, data, family=family, **{role: data[column] for role, column in roles.items()})
    return model.fit(tol=1e-12, atol=1e-12, tol_criterion="params", **(fit_options or {}))


def assert_same(ours, theirs):
    pd.testing.assert_series_equal(ours.params, theirs.params, rtol=1e-6, atol=1e-8)
    pd.testing.assert_series_equal(ours.bse, theirs.bse, rtol=1e-6, atol=0)
    assert ours.bic == pytest.approx(ours.bic_llf)
    llf, model = theirs.llf, theirs.model
    if ours.record.family.has_dispersion:
        # statsmodels takes the likelihood at Pearson's dispersion, and R at the mean deviance.
        scale = theirs.deviance / model.freq_weights[model.family.variance(model.endog) > 0].sum()
        llf = model.family.loglike(model.endog, theirs.mu, model.var_weights, model.freq_weights, scale)
    shift = 2 * (theirs.llf - llf)
    assert [ours.llf, ours.aic, ours.bic] == pytest.approx(
        [llf, theirs.aic + shift, theirs.bic_llf + shift], abs=1e-6
    )
    for name in ("deviance", "pearson_chi2", "scale", "df_model", "df_resid", "nobs"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-6), name


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "roles", [{}, {"freq_weights": "w", "offset": "o"}, {"var_weights": "v", "offset": "o"}]
)
def test_every_family_with_weights_and_offsets(case, roles):
    data, family = simulate(case), CASES[case][0]
    ours, theirs = (
        mmstats.fit(FORMULA, data, family=family(), select=False, **roles),
        reference(FORMULA, data, family(), **roles),
    )
    assert_same(ours, theirs)
    assert ours.null_deviance == pytest.approx(theirs.null_deviance, rel=1e-6)
    assert ours.predict(data).to_numpy() == pytest.approx(theirs.fittedvalues.to_numpy(), rel=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_unmerged_unshrunken_groups_are_a_glm_each(case):
    data, family = simulate(case), CASES[case][0]
    result = mmstats.fit(
        FORMULA, data, "g", family=family(), select=False, merge=False, shrink=False, offset="o"
    )
    for group, rows in data.groupby("g"):
        assert_same(result.models[result.assignment[group]], reference(FORMULA, rows, family(), offset="o"))
    assert result.llf == pytest.approx(sum(model.llf for model in result.models.values()))


def test_exposure():
    data = simulate("poisson")
    ours = mmstats.fit(FORMULA, data, family="poisson", select=False, exposure="e", offset="o")
    assert_same(ours, reference(FORMULA, data, families.Poisson(), exposure="e", offset="o"))


def test_two_column_binomial():
    data = simulate("poisson").assign(failures=lambda d: d.w)
    formula = "y + failures ~ x + f"
    assert_same(mmstats.fit(formula, data, select=False), reference(formula, data, families.Binomial()))


@pytest.mark.parametrize(
    "formula", ["y ~ 0 + f + x", "y ~ 0 + x + z", "y ~ f * x + bs(z, df=4)", "y ~ 1", "y ~ f:x"]
)
def test_other_shapes_of_formula(formula):
    data = simulate("gaussian")
    assert_same(mmstats.fit(formula, data, select=False), reference(formula, data, families.Gaussian()))


@pytest.mark.parametrize("case", ["logit", "gaussian", "poisson"])
def test_hc0_under_canonical_links(case):
    data, family = simulate(case), CASES[case][0]
    sandwich = mmstats.fit(FORMULA, data, family=family(), select=False, cov_type="HC0")
    assert_same(sandwich, reference(FORMULA, data, family(), {"cov_type": "HC0"}))


def test_linear_tests_are_the_exact_ones():
    data = simulate("gaussian", n=15)
    ours, theirs = mmstats.fit(FORMULA, data, cov_type="nonrobust"), smf.ols(FORMULA, data).fit()
    pd.testing.assert_series_equal(ours.pvalues, theirs.pvalues)
    pd.testing.assert_frame_equal(ours.conf_int(0.1), theirs.conf_int(0.1))
    intervals = ours.unpruned.get_prediction(data).summary_frame()
    pd.testing.assert_frame_equal(intervals, theirs.get_prediction(data).summary_frame())


def test_a_negative_binomial_by_name_has_its_alpha_estimated():
    data = simulate("negative binomial")
    ours = mmstats.fit(FORMULA, data, family="negative_binomial", select=False)
    theirs = smf.negativebinomial(FORMULA, data).fit(method="newton", disp=False)
    assert ours.family.alpha == pytest.approx(theirs.params["alpha"], rel=1e-4)
    assert ours.llf == pytest.approx(theirs.llf, abs=1e-6)
    assert ours.aic == pytest.approx(theirs.aic, abs=1e-5)


def test_the_line_search_survives_a_start_far_from_the_answer():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.exponential(size=300) ** 2 / 4})
    data["y"] = rng.poisson(np.exp(data.x))
    ours = mmstats.fit("y ~ x", data, family="poisson", select=False)
    assert_same(ours, reference("y ~ x", data, families.Poisson()))


def test_a_cubic_in_calendar_years_keeps_its_digits():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"year": rng.integers(1990, 2021, 300).astype(float), "y": rng.normal(size=300)})
    ours = mmstats.fit("y ~ year + I(year**2) + I(year**3)", data, select=False)
    theirs = smf.ols("y ~ t + I(t**2) + I(t**3)", data.assign(t=data.year - 2005)).fit()
    assert ours.llf == pytest.approx(theirs.llf, abs=1e-6)
    assert ours.bse.iloc[-1] == pytest.approx(theirs.bse.iloc[-1], rel=1e-6)
