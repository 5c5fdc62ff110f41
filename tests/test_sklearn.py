import inspect
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special

import mmstats

pytest.importorskip("sklearn")
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from sklearn.utils.validation import check_is_fitted

from mmstats.sklearn import MultimodelClassifier, MultimodelRegressor

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"x": rng.normal(size=300), "y": rng.normal(size=300), "g": rng.choice(list("abc"), 300)}
    )
    return X, rng.binomial(1, special.expit(np.where(X.g == "a", -2, 2) * X.x + X.y))


@parametrize_with_checks([MultimodelClassifier(), MultimodelRegressor()])
def test_estimator_checks(estimator, check, monkeypatch):
    # Without this, the check of array API dispatch skips itself.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


@pytest.mark.parametrize("kind", [MultimodelClassifier, MultimodelRegressor])
def test_column_names_are_checked(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind())


def test_it_is_fit_on_frames_and_arrays(data):
    X, y = data
    weights = np.arange(300) % 3
    expected = mmstats.fit("event ~ x + y", X.assign(event=y), "g", freq_weights=weights).predict(X)
    coded = X.assign(g=pd.factorize(X.g)[0]).to_numpy()
    for rows, groups in ((X, "g"), (X, -1), (X.to_numpy(), 2), (coded, "x2")):
        model = MultimodelClassifier(groups=groups).fit(rows, np.array(["no", "yes"])[y], weights)
        np.testing.assert_allclose(model.predict_proba(rows)[:, 1], expected, atol=1e-6)
        assert model.result_.n_models == 2


def test_classes_go_one_against_the_rest(data):
    X, y = data[0][["x", "y"]], data[0].g
    theirs = OneVsRestClassifier(LogisticRegression(C=np.inf, tol=1e-10)).fit(X, y)
    ours = MultimodelClassifier(select=False).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert len(ours.results_) == 3


def test_another_link_predicts_the_likelier_class(data):
    model = MultimodelClassifier("~ y", family="cloglog").fit(*data)
    chance = model.result_.predict(data[0])
    np.testing.assert_allclose(model.predict_proba(data[0])[:, 1], chance)
    np.testing.assert_array_equal(model.predict(data[0]), chance > 0.5)


def test_exposure_is_a_column(data):
    X = data[0].assign(years=np.linspace(1, 2, 300))
    ours = MultimodelRegressor("~ y", family="poisson", exposure="years", select=False).fit(X, data[1])
    theirs = PoissonRegressor(alpha=0, tol=1e-10).fit(X[["y"]], data[1] / X.years, X.years)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X[["y"]]) * X.years, rtol=1e-5)


def test_a_grid_search_over_a_pipeline_in_two_processes(data):
    X = data[0][["x", "y"]]
    pipeline = make_pipeline(StandardScaler(), MultimodelRegressor("~ x0"))
    grid = {"multimodelregressor__groups": [None, mmstats.KMeans(2, ["x0"])]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, X.x.abs() + X.y / 10)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.9


def test_the_parameters_are_the_keywords_of_fit(data):
    model = MultimodelClassifier(cov_type="sandwich").fit(*data)
    assert model.result_.options.cov_type == "HC2"
    keywords = set(inspect.signature(mmstats.fit).parameters)
    assert set(model.get_params()) == keywords - {"data", "freq_weights"} | {"unseen"}
    with pytest.raises(TypeError, match="unexpected keyword argument 'freq_weights'"):
        MultimodelClassifier(freq_weights="w")


def test_a_new_group(data):
    model, new = MultimodelClassifier(groups="g").fit(*data), data[0].assign(g="new")
    np.testing.assert_allclose(model.predict_proba(new)[:, 1], model.result_.predict(new, "pooled"))
    with pytest.raises(mmstats.MMStatsError, match="never saw"):
        model.set_params(unseen="error").predict(new)


def test_missing_values_are_refused_unless_the_formula_fills_them(data):
    gappy = data[0].assign(x=data[0].x.where(data[0].index > 1))
    with pytest.raises(mmstats.MMStatsError, match="missing x in 2 rows"):
        MultimodelClassifier().fit(gappy, data[1])
    with pytest.raises(mmstats.MMStatsError, match="values in 2 rows"):
        MultimodelClassifier().fit(*data).predict(gappy)
    assert len(MultimodelClassifier("~ x.fillna(0)").fit(gappy, data[1]).predict(gappy)) == 300


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"formula": "y ~ x"}, "one-sided"),
        ({"groups": np.zeros(300)}, "name or position"),
        ({"groups": 3}, "name or position"),
        ({"groups": "G"}, "Did you mean 'g'"),
        ({"family": "poisson"}, "Use MultimodelRegressor"),
        ({"unseen": "nan"}, "unseen must be"),
    ],
)
def test_bad_parameters(data, given, message):
    with pytest.raises(mmstats.MMStatsError, match=message):
        MultimodelClassifier(**given).fit(*data)


def test_scikit_learn_is_imported_only_when_asked_for():
    code = (
        "import sys, mmstats; assert not {'sklearn', 'distributed'} & set(sys.modules); "
        "print(mmstats.sklearn.MultimodelRegressor())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "MultimodelRegressor()"


@pytest.mark.parametrize("model", [MultimodelClassifier(), MultimodelRegressor()])
def test_a_failed_refit_leaves_the_estimator_unfitted(model):
    X = pd.DataFrame({"x": np.sin(np.arange(60))})
    model.fit(X, np.arange(60) % 2)
    with pytest.raises(mmstats.MMStatsError, match="NaN"):
        model.fit(X.mask(X > 0.9), np.arange(60) % 2 + 5)
    for use in (lambda: model.predict(X), lambda: check_is_fitted(model), lambda: model.result_):
        with pytest.raises(NotFittedError):
            use()


@pytest.mark.parametrize("kind", [MultimodelClassifier, MultimodelRegressor])
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_a_search_takes_nan_in_a_candidate_but_not_in_a_plain_feature(kind, form):
    rng = np.random.default_rng(0)
    X, gaps = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["x0", "x1"]), rng.random(1500) < 0.4
    X["x1"], y = X.x1.mask(gaps), rng.binomial(1, special.expit(np.where(gaps, -3, 3) * X.x0))
    model = kind("~ x0", mmstats.Search(["x1"])).fit(form(X), y)
    predict = model.predict if kind is MultimodelRegressor else lambda rows: model.predict_proba(rows)[:, 1]
    missing, present = predict(form(pd.DataFrame({"x0": 1.0, "x1": [np.nan, 0]})))
    assert model.result_.segmented_by == "x1" and missing < 0.25 and present > 0.75
    spoilt = form(X.assign(x0=X.x0.mask(X.index == 3)))
    for call in (lambda: predict(spoilt), lambda: model.fit(spoilt, y)):
        with pytest.raises(mmstats.MMStatsError, match=r"X has NaN .*1 row"):
            call()


def test_an_array_may_have_nan_that_the_formula_fills(data):
    X, y = data
    gaps = X[["x"]].mask(X.x > 1).to_numpy()
    found, filled = (
        MultimodelClassifier(formula).fit(rows, y).predict_proba(rows)
        for formula, rows in (("~ x0.fillna(0)", gaps), ("~ x0", np.nan_to_num(gaps)))
    )
    np.testing.assert_allclose(found, filled)
