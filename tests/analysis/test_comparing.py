from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.stats.multitest import multipletests

import mmstats
from benchmarks.compare import FITS, false_differences
from mmstats import Gaussian, compare, s_score
from mmstats.errors import DataError, OptionError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def sample(seed, rows=150, level=0.0, levels="abc"):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, rows))
    eta = level + 0.5 * x
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": rng.choice(list(levels), rows),
            "id": np.arange(rows) % 25,
            "y": rng.normal(eta),
            "hit": rng.binomial(1, special.expit(eta)),
            "n": rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, rows)),
        }
    )


A, B = sample(0), sample(1, 220)
BOTH = pd.concat([A.assign(s=0), B.assign(s=1)])


def ols(formula, data):
    return smf.ols(formula, data).fit()


def formulaic(formula, data):
    pytest.importorskip("formulaic")
    pytest.importorskip("statsmodels", minversion="0.15")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("statsmodels.formula.options.formula_engine", "formulaic")
        return ols(formula, data)


def row(*results, **given):
    return compare(*results, **given).iloc[0]


def wald(a, b, names):
    gap = (a.params - b.params)[names]
    return gap @ np.linalg.solve((a.cov_params() + b.cov_params()).loc[names, names], gap)


@pytest.mark.parametrize(
    "fit",
    [
        lambda d: ols("y ~ x + g", d),
        lambda d: smf.ols("y ~ x + g", d).fit(cov_type="HC3"),
        lambda d: smf.ols("y ~ x + g", d).fit(cov_type="HAC", cov_kwds={"maxlags": 2}),
        lambda d: smf.wls("y ~ x + g", d, weights=1 + d.z**2).fit(cov_type="HC1"),
        lambda d: smf.logit("hit ~ x + g", d).fit(disp=0, cov_type="cluster", cov_kwds={"groups": d.id}),
        lambda d: smf.probit("hit ~ x + g", d).fit(disp=0),
        lambda d: smf.poisson("n ~ x + g", d).fit(disp=0, cov_type="HC0"),
        lambda d: smf.negativebinomial("n ~ x + g", d).fit(disp=0),
        lambda d: smf.glm("n ~ x + g", d, family=sm.families.Poisson()).fit(scale="X2"),
        lambda d: smf.glm("hit ~ x + g", d, family=sm.families.Binomial()).fit(cov_type="HC0"),
        lambda d: smf.gee("n ~ x + g", "id", d, family=sm.families.Poisson()).fit(),
    ],
)
def test_statsmodels_results_keep_their_covariance(fit):
    a, b = fit(A), fit(B)
    expected, found = wald(a, b, ["Intercept", "g[T.b]", "g[T.c]", "x"]), row(a, b)
    assert (found.statistic, found.df) == (pytest.approx(expected), 4)
    assert s_score(a, b) == pytest.approx(np.exp(-expected / 2))
    assert -1e-9 <= found.pvalue - stats.chi2.sf(expected, 4) < 0.15


@pytest.mark.parametrize("clusters", [None, "id"])
def test_our_results_are_compared_unpruned(clusters):
    ours = [mmstats.fit("hit ~ x + z + g", d, clusters=clusters) for d in (A, B)]
    # Ours is CR2. statsmodels' smaller covariance is corrected for its average bias, which is nearly the
    # same.
    rtol = 0.15 if clusters else 1e-3
    assert any((result.params == 0).any() for result in ours)
    theirs = [
        smf.glm("hit ~ x + z + g", d, family=sm.families.Binomial()).fit(
            **({"cov_type": "cluster", "cov_kwds": {"groups": d.id}} if clusters else {})
        )
        for d in (A, B)
    ]
    for terms in (None, "Intercept", ["g", "x"]):
        expected = compare(*theirs, terms=terms)
        pd.testing.assert_frame_equal(compare(*ours, terms=terms), expected, rtol=rtol)
        pd.testing.assert_frame_equal(compare(ours[0], theirs[1], terms=terms), expected, rtol=rtol)


def test_a_result_without_rows_is_still_compared():
    a, b = (mmstats.fit("y ~ x", d, clusters="id") for d in (A, B))
    before = row(a, b)
    a.remove_data()
    assert row(a, b).statistic == pytest.approx(before.statistic)
    assert before.pvalue <= row(a, b).pvalue < before.pvalue + 0.1
    a, b = ols("y ~ x", A), ols("y ~ x", B)
    before = row(a, b)
    a.remove_data(), b.remove_data()
    assert row(a, b).pvalue == pytest.approx(before.pvalue)
    with pytest.raises(UnavailableError, match="average row"):
        compare(a, b, terms="Intercept")


@pytest.mark.parametrize("fit", [ols, mmstats.fit])
def test_linear_models_give_chows_and_welchs_tests(fit):
    a, b, full = fit("y ~ x + z", A), fit("y ~ x + z", B), ols("y ~ (x + z) * s", BOTH)
    for terms, smaller in ((None, "y ~ x + z"), ("x", "y ~ x + z * s")):
        expected = full.compare_f_test(ols(smaller, BOTH))[1]
        assert row(a, b, terms=terms, equal_variance=True).pvalue == pytest.approx(expected)
    few, noisy = A[:6], B[:40].assign(y=B.y / 3)
    welch = stats.ttest_ind(few.y, noisy.y, equal_var=False).pvalue
    assert row(fit("y ~ 1", few), fit("y ~ 1", noisy)).pvalue == pytest.approx(welch)


def test_the_intercept_is_compared_at_the_average_row_in_any_units():
    first, second = A, sample(1, 220, level=0.6)
    centre = pd.concat([first, second]).x.mean()
    expected = wald(*(ols("y ~ x", d.assign(x=d.x - centre)) for d in (first, second)), ["Intercept"])
    for fit in (ols, partial(mmstats.fit, cov_type="nonrobust")):
        a, b = (fit("y ~ x", d.assign(x=2000 + d.x * 7)) for d in (first, second))
        assert row(a, b, terms="Intercept").statistic == pytest.approx(expected)
        assert row(a, b, terms="Intercept").pvalue < 1e-4
        assert row(a, b, terms="x").pvalue > 0.05


@pytest.mark.parametrize("fit", [ols, mmstats.fit])
@pytest.mark.filterwarnings("ignore:.*rank")
def test_only_estimable_contrasts_are_compared(fit):
    for first in (A.assign(z=2 * A.x + 1), A.assign(z=0.0), A.assign(z=5.0)):
        both = pd.concat([first.assign(s=0), B.assign(s=1)])
        _, expected, df = ols("y ~ (x + z) * s", both).compare_f_test(ols("y ~ x + z", both))
        a, b = fit("y ~ x + z", first), fit("y ~ x + z", B)
        found = row(a, b, equal_variance=True)
        assert (found.df, found.pvalue) == (df, pytest.approx(expected))
        assert row(a, b, terms="Intercept").df == 1
        unknown = row(a, b, terms="z")
        assert (unknown.df, unknown.s_score, np.isnan(unknown.pvalue)) == (0, 1, True)


def test_different_features_and_levels_are_matched_by_name():
    a, b = ols("y ~ x + z + g", A), ols("y ~ g + x", sample(2, levels="abd"))
    assert row(a, b).statistic == pytest.approx(wald(a, b, ["Intercept", "g[T.b]", "x"]))
    assert row(a, b, terms="g[T.b]").df == 1
    assert row(ols("y ~ x * g", A), mmstats.fit("y ~ C(g) * x", B)).df == 6
    assert row(sm.OLS(A.y.to_numpy(), sm.add_constant(A[["x"]])).fit(), ols("y ~ x", B)).df == 2


def test_gaussians_and_distributions():
    a, b = Gaussian([0, 7, 1], [0.5, 0.5, np.inf], ["x", "y", "z"]), Gaussian([2, 9], 0.5, ["x", "z"])
    assert row(a, b)[["statistic", "df", "pvalue"]].tolist() == pytest.approx([4, 1, stats.chi2.sf(4, 1)])
    assert row(Gaussian([0, 1], [0, 1]), Gaussian([1, 1], [0, 1])).pvalue == 0
    assert row(Gaussian(0, 1e-6), Gaussian(1, 1e-6)).log_pvalue == pytest.approx(-250_000, rel=1e-3)
    assert s_score(stats.uniform(0, 1), stats.uniform(0.5, 1)) == pytest.approx(0.5)
    fit = ols("y ~ x", A)
    assert s_score(fit, Gaussian(0, 0, ["x"])) == pytest.approx(np.exp(-(fit.tvalues["x"] ** 2) / 2))


def test_several_results_are_named_and_adjusted():
    fits = {name: ols("y ~ x", sample(k, level=0.2 * k)) for k, name in enumerate("pqr")}
    table = compare(fits)
    assert (table["first"] + table["second"]).tolist() == ["pq", "pr", "qr"]
    assert table.pvalue_adjusted.tolist() == pytest.approx(multipletests(table.pvalue, method="holm")[1])
    pd.testing.assert_frame_equal(table, compare(*fits.values(), names=list("pqr")))
    for names in ("pqr", 3):
        with pytest.raises(mmstats.MMStatsError, match="names must hold 3 different names"):
            compare(fits, names=names)
    assert list(table) == list(
        mmstats.fit("y ~ x", BOTH, groups="s", merge=False).comparisons.drop(columns=["df_resid", "tested"])
    )


@pytest.mark.parametrize("fit", [ols, mmstats.fit, formulaic])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("g", "C(g, levels=['b', 'a', 'c'])", "reference level 'a' in one and 'b'"),
        ("g", "C(g, Sum)", "different contrasts"),
        ("center(x)", "center(x)", "learned from different rows"),
        ("x", "center(x)", "transformed differently"),
        ("scale(x)", "scale(x)", "learned from different rows"),
        ("bs(x, df=4)", "bs(x, df=4)", "learned from different rows"),
        ("I(x - x.mean())", "I(x - x.mean())", "learned from different rows"),
    ],
)
def test_coefficients_that_mean_different_things_are_refused(fit, first, second, message):
    a, b = fit(f"y ~ z + {first}", A), fit(f"y ~ z + {second}", B)
    with pytest.raises(DataError, match=message):
        compare(a, b)
    assert row(a, b, terms="z").df == 1


def test_a_slope_depends_on_the_reference_level_only_in_an_interaction():
    other = B.assign(g=pd.Categorical(B.g, list("bac")))
    assert row(ols("y ~ x + g", A), ols("y ~ x + g", other), terms="x").df == 1
    for formula, terms in (("y ~ x * g", "x"), ("y ~ x + g", "g")):
        with pytest.raises(DataError, match="reference level"):
            s_score(mmstats.fit(formula, A), ols(formula, other), terms)
    assert row(ols("y ~ center(x)", A), ols("y ~ center(x)", B), terms="center(x)").df == 1


@pytest.mark.parametrize(
    "term", ["center(x)", "standardize(x)", "bs(x, df=4)", "cr(x, df=3) - 1", "C(g, Sum)"]
)
def test_transforms_that_learned_the_same_are_compared(term):
    assert s_score(mmstats.fit(f"y ~ {term}", A), ols(f"y ~ {term}", A)) == pytest.approx(1)


def test_other_refusals():
    a, labelled = ols("y ~ x", A), B.assign(hit=B.hit.map({0: "no", 1: "yes"}))
    logit, binomial = mmstats.fit("hit ~ x", A), sm.families.Binomial()
    for results, given, message in [
        ((logit, smf.probit("hit ~ x", B).fit(disp=0)), {}, r"different links \(logit and probit"),
        ((a, ols("n ~ x", B)), {}, "different responses"),
        (
            (mmstats.fit("hit ~ x", labelled), smf.glm("hit ~ x", labelled, family=binomial).fit()),
            {},
            r"different events \(yes and no",
        ),
        ((a, ols("y ~ 0 + z", B)), {}, "share no coefficient"),
        ((a, mmstats.fit("y ~ x", B, groups="g")), {}, r"models\['M1'\]"),
        ([mmstats.fit("y ~ I(x / k)", A, namespace={"k": k}) for k in (1, 2)], {}, "different constants"),
        ((a,), {}, "two results or more"),
        ((a, 3), {}, "M2 has the type int"),
        ((a, smf.ols("y ~ x", B).fit_regularized(alpha=0.1)), {}, "penalised"),
        ((a, smf.rlm("y ~ x", B).fit()), {}, "RLM"),
        ((a, a), {"terms": "xx"}, "Did you mean 'x'"),
        ((a, a), {"terms": []}, "terms is empty"),
        ((a, a), {"names": ["p", "p"]}, "different names"),
        ((logit, logit), {"equal_variance": True}, "linear models"),
        ((a, Gaussian([1, 2, 3], 1)), {}, "numbers of coefficients"),
    ]:
        with pytest.raises(mmstats.MMStatsError, match=message):
            compare(*results, **given)


def test_models_of_one_fit_are_not_independent():
    result = mmstats.fit("y ~ x", BOTH.assign(y=BOTH.y + BOTH.s), groups="s")
    with pytest.warns(mmstats.MMStatsWarning, match="chose their groups"):
        compare(result.models)


def test_components_of_one_mixture_are_refused():
    result = mmstats.fit("y ~ x", A.assign(y=A.y + 9 * (A.z > 0)), components=2, control={"restarts": 1})
    with pytest.raises(OptionError, match="one mixture"):
        compare(result.models)


@pytest.mark.parametrize("fit", [ols, mmstats.fit])
def test_rounding_in_perfect_fits_is_no_evidence(fit):
    a, b, c = (fit("y ~ x", d.assign(y=slope * d.x)) for d, slope in ((A, 0.3), (B, 0.3), (B, 0.31)))
    assert row(a, b).pvalue > 0.9
    assert row(a, c).pvalue < 1e-100


def test_too_few_clusters_give_no_pvalue():
    a, b = (mmstats.fit("y ~ x + z + g", d, clusters=d.id % 2) for d in (A, B))
    assert np.isnan(row(a, b).pvalue)


def test_power_takes_two_results():
    a, b = (smf.logit("hit ~ x + z", d).fit(disp=0) for d in (A, B))
    cov = a.cov_params() + b.cov_params()
    assert mmstats.power({"x": 0.5}, (a, b)) == pytest.approx(mmstats.power([0, 0.5, 0], cov))
    expected = 370 * cov.loc["x", "x"] * (stats.norm.isf(0.025) + stats.norm.ppf(0.8)) ** 2 / 0.2**2
    assert mmstats.rows_needed({"x": 0.2}, (a, b), terms="x") == pytest.approx(expected, abs=1)
    with pytest.raises(OptionError, match="share no coefficient 'w'"):
        mmstats.power({"w": 1}, (a, b))
    with pytest.raises(OptionError, match="rows is missing"):
        mmstats.rows_needed(0.5, 2.0)


@pytest.mark.parametrize(
    "case", ["linear, 80 + 2,000, weak effects", "linear, 100 + 100 rows, each 4 times, `clusters=`"]
)
def test_equal_models_are_seldom_called_different(case):
    assert max(false_differences(FITS[case], 30)) <= stats.binom.isf(0.01, 30, 0.05) / 30
