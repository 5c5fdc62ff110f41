import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from mmstats.families import resolve_family
from mmstats.results.adapter import statsmodels_family
from mmstats.scoring.metrics import HeldOutRows, measure

reference = pytest.importorskip("sklearn.metrics")


def held(family, y, weight=None, offset=None, sets=None, fold=None):
    zeros = np.zeros(len(y), dtype=np.intp)
    weight, sets = np.ones(len(y)) if weight is None else weight, zeros if sets is None else sets
    offset, fold = zeros * 1.0 if offset is None else offset, zeros if fold is None else fold
    return HeldOutRows(
        resolve_family(family), y * 1.0, weight, weight, weight, offset, fold, sets, sets.max() + 1
    )


def values(rows, eta):
    return {name: score.value for name, score in measure(rows, eta).items()}


def draw(family, seed=0, n=300):
    rng = np.random.default_rng(seed)
    eta, weight = rng.normal(size=n).round(1), rng.uniform(0.2, 3, n)
    y = {
        "binomial": rng.binomial(1, special.expit(eta)),
        "gaussian": rng.normal(eta),
        "gamma": rng.gamma(2, np.exp(eta) / 2),
        "inverse_gaussian": rng.wald(np.exp(eta), 5),
    }.get(family, rng.poisson(np.exp(eta)))
    return y, eta, weight


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(0, 1000))
def test_binomial_measures_equal_scikit_learns_in_each_set(seed):
    y, eta, weight = draw("binomial", seed)
    sets = np.arange(len(y)) % 3
    ours = values(held("binomial", y, weight, sets=sets), eta)
    for at in range(3):
        pair, w = (y[sets == at], special.expit(eta[sets == at])), {"sample_weight": weight[sets == at]}
        alarms, hits, _ = reference.roc_curve(*pair, **w)
        expected = {
            "deviance": 2 * reference.log_loss(*pair, **w),
            "auc": reference.roc_auc_score(*pair, **w),
            "gini": 2 * reference.roc_auc_score(*pair, **w) - 1,
            "ks": (hits - alarms).max(),
            "brier": reference.brier_score_loss(*pair, **w),
        }
        assert {name: ours[name][at] for name in expected} == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("family", "power"),
    [("gaussian", 0), ("poisson", 1), ("tweedie", 1.5), ("gamma", 2), ("inverse_gaussian", 3)],
)
def test_other_measures_equal_scikit_learns(family, power):
    y, eta, weight = draw(family)
    pair, w = (y, resolve_family(family).mean(eta)), {"sample_weight": weight}
    expected = {
        "deviance": reference.mean_tweedie_deviance(*pair, power=power, **w),
        "rmse": reference.root_mean_squared_error(*pair, **w),
        "mae": reference.mean_absolute_error(*pair, **w),
    } | ({"r2": reference.r2_score(*pair, **w)} if power == 0 else {})
    ours = values(held(family, y, weight), eta)
    assert {name: ours[name][0] for name in expected} == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson", "gamma", "negative_binomial"])
def test_the_slope_and_deviance_equal_statsmodels(family):
    y, eta, weight = draw(family)
    offset, theirs = np.linspace(-0.3, 0.3, len(y)), statsmodels_family(resolve_family(family))
    fit = sm.GLM(y, sm.add_constant(eta), theirs, offset=offset, var_weights=weight).fit(tol=1e-12)
    ours = values(held(family, y, weight, offset), eta)
    assert ours["calibration_slope"] == pytest.approx(fit.params[1], rel=1e-5)
    if family != "binomial":
        deviance = theirs.deviance(y, theirs.fitted(eta + offset), var_weights=weight)
        assert ours["deviance"] == pytest.approx(deviance / weight.sum())


def test_the_gini_of_counts_is_that_of_the_lorenz_curve():
    y, eta, exposure = draw("poisson")
    rates = np.unique(eta)
    along, up = (np.append(0, np.cumsum([v[eta == r].sum() for r in rates])) / v.sum() for v in (exposure, y))
    ours = values(held("poisson", y, offset=np.log(exposure)), eta)
    assert ours["gini"] == pytest.approx(1 - 2 * reference.auc(along, up))
    assert ours["observed_expected"] == pytest.approx(y.sum() / (exposure @ np.exp(eta)))


def test_trials_count_one_by_one():
    y, eta, _ = draw("binomial")
    levels, codes, trials = np.unique(eta, return_inverse=True, return_counts=True)
    counted = values(held("binomial", np.bincount(codes, y) / trials, trials * 1.0), levels)
    for name, value in values(held("binomial", y), eta).items():
        assert counted[name] == pytest.approx(value, rel=1e-6), name


@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson"])
def test_an_influence_is_the_derivative_in_the_rows_weight(family):
    y, eta, weight = draw(family)
    nudge = np.random.default_rng(1).normal(size=len(y))
    up, down = (values(held(family, y, weight * (1 + step * nudge)), eta) for step in (1e-4, -1e-4))
    for name, score in measure(held(family, y, weight), eta).items():
        assert (up[name] - down[name]) / 2e-4 == pytest.approx(score.influence @ nudge, rel=2e-3), name


def test_predictions_that_differ_only_between_folds_rank_nothing():
    y, fold = np.array([1, 1, 1, 0, 1, 0, 0, 0]), np.repeat([0, 1], 4)
    ours = values(held("binomial", y, fold=fold), fold - 0.5)
    assert ours["auc"] == 0.5
    assert np.isnan(ours["calibration_slope"])


def test_a_set_of_one_class_has_no_ranks():
    ours = values(held("binomial", np.array([0, 1, 0, 0]), sets=np.array([0, 0, 1, 1])), np.arange(4.0))
    np.testing.assert_array_equal([ours["auc"], ours["ks"]], [[1, np.nan], [1, np.nan]])
    assert np.isfinite(ours["deviance"]).all()
