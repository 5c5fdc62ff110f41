"""Hard fits are finite, and name their trouble in one warning and in the summary."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmstats
from tests.hard_cases import KINDS, fit, make_frame

FRAME = make_frame()
EAST = FRAME.g == "east"
GROUPED = ["multilevel", "mixture of groups"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def finite_fit(formula, data, kind, trouble, **options):
    result = fit(formula, data, kind, **options)
    assert any(trouble in text for text in result.warnings), result.warnings
    assert np.isfinite(result.params).all(axis=None) and np.isfinite([result.llf, result.log_evidence]).all()
    bands = result.get_prediction(data).summary_frame()
    assert np.isfinite(bands["mean"]).all() and not bands.isna().any(axis=None)
    np.testing.assert_allclose(result.augment()[".fitted"], bands["mean"])
    assert result.tidy()["pvalue"].dropna().between(0, 1).all() and result.glance()["nobs"][0] == len(data)
    return result


@every_kind
def test_easy_data_give_no_warning(kind):
    assert fit("y ~ x + a", FRAME, kind).warnings == []


@every_kind
def test_complete_separation(kind):
    data = FRAME.assign(event=FRAME.x > 0)
    result = finite_fit("event ~ x + a", data, kind, "separat" if "mixture" in kind else " by x")
    assert ((result.predict() > 0.5) == data.event)[data.x.abs() > 0.1].all()


@pytest.mark.parametrize("kind", ["single", *GROUPED])
@pytest.mark.parametrize(("response", "family"), [("event", None), ("claims", "poisson")])
def test_a_level_without_events(kind, response, family):
    data = FRAME.assign(y=FRAME[response].mask(FRAME.a == "mid", 0))
    trouble = "no events" if "mixture" in kind else "by a[T.mid]"
    result = finite_fit("y ~ x + a", data, kind, trouble, family=family)
    assert result.predict()[data.a == "mid"].mean() < 0.02 * data.y.mean()


def test_separation_in_one_group_leaves_the_others_their_maximum_likelihood():
    data = FRAME.assign(event=FRAME.event.mask(EAST, 1 * (FRAME.x < 0)))
    result = finite_fit("event ~ x", data, "multilevel", "separated within group east", merge=False)
    reference = smf.logit("event ~ x", data[data.g == "north"]).fit(disp=0)
    north = result.models[result.assignment["north"]].unpruned
    np.testing.assert_allclose(north.bse, reference.bse, rtol=1e-6)
    assert north.warnings == []


@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize(("value", "words"), [(0, "no events"), (1, "only events")])
def test_a_group_with_one_outcome(kind, value, words):
    data = FRAME.assign(event=FRAME.event.mask(EAST, value))
    result = finite_fit("event ~ x", data, kind, f"{words} in group east")
    assert abs(result.predict()[EAST].mean() - value) < 0.3


@every_kind
def test_no_events_at_all(kind):
    result = finite_fit("event ~ x", FRAME.assign(event=0), kind, "no events")
    assert result.predict().max() < 0.01


@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_group_with_fewer_rows_than_columns(kind, rows):
    data = FRAME.assign(g=FRAME.g.mask(FRAME.index < rows, "tiny"))
    assert finite_fit("y ~ x + a", data, kind, "Too little data to judge group tiny").n_models == 2


@pytest.mark.parametrize("shrink", [True, False])
@pytest.mark.parametrize("level", ["low", "top"])
def test_a_level_absent_from_a_group_costs_the_test_one_degree_of_freedom(level, shrink):
    data = FRAME[~(EAST & (FRAME.a == level))]
    result = finite_fit("y ~ x + a", data, "multilevel", "a in east", shrink=shrink)
    assert result.overall["df"] == 3 * 4 - 1
    assert result.assignment["east"] == result.assignment["west"] != result.assignment["north"]
    assert np.isfinite(result.predict(FRAME)).all()


def test_a_feature_constant_within_each_group():
    data = FRAME.assign(c=FRAME.g.map({"north": 1, "south": 2.5, "east": 4, "west": 0}))
    result = finite_fit("y ~ x + c", data, "multilevel", "c in every group")
    # Each group can estimate two coefficients, and all together three.
    assert result.overall["df"] == 4 * 2 - 3


@pytest.mark.parametrize("kind", GROUPED)
def test_the_groups_column_in_the_formula(kind):
    assert finite_fit("y ~ x + g", FRAME, kind, "groups column is also in the formula, in g").n_models == 2


@pytest.mark.parametrize("kind", GROUPED)
def test_a_single_group_is_one_model(kind):
    result = finite_fit("y ~ x", FRAME.assign(g="all"), kind, "single group, all", select=False)
    np.testing.assert_allclose(result.params["M1"], smf.ols("y ~ x", FRAME).fit().params, atol=1e-6)


@pytest.mark.parametrize("kind", ["single", *GROUPED])
def test_every_term_pruned(kind):
    # Each response comes with both signs of the feature, so the feature explains exactly nothing.
    data = pd.concat([FRAME, FRAME.assign(x=-FRAME.x)], ignore_index=True)
    result = finite_fit("y ~ x", data, kind, "Every term was pruned")
    assert (result.params.loc["x"] == 0).all()


@every_kind
@pytest.mark.parametrize("slope", [2, 0])
def test_a_perfect_fit(kind, slope):
    data = FRAME.assign(y=3.5 + slope * FRAME.x)
    result = finite_fit("y ~ x + k", data, kind, "perfect")
    np.testing.assert_allclose(result.predict(), data.y, atol=1e-6)
    assert getattr(result, "n_models", 1) == 1


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("options", [{}, {"select": False}, {"merge": False}])
def test_perfect_fits_that_differ_beside_a_tiny_group(rows, options):
    data = FRAME.assign(g=FRAME.g.mask(FRAME.index < rows, "tiny"))
    data["y"] = np.where(data.g == "east", 1 - data.x + data.t, 2 * data.x + (data.a == "top"))
    result = finite_fit("y ~ x + t + a", data, "multilevel", "perfect", **options)
    np.testing.assert_allclose(result.predict(), data.y, atol=1e-4)


@pytest.mark.parametrize("kind", ["single", "multilevel", "mixture"])
def test_no_convergence(kind):
    control = mmstats.Control(max_iterations=1, restarts=1, permutations=3)
    result = finite_fit("event ~ x + a", FRAME, kind, "did not converge", control=control)
    assert not result.glance()["converged"][0]


@pytest.mark.parametrize("kind", ["single", "multilevel"])
def test_a_maximum_on_the_edge_of_the_valid_means(kind):
    data = FRAME.assign(event=np.random.default_rng(0).random(len(FRAME)) < 0.5 * np.exp(FRAME.x))
    result = finite_fit("event ~ x", data, kind, "log link may be pushing", family="binomial(log)")
    assert result.predict().max() == pytest.approx(1, abs=0.2)


def test_a_mean_that_underflows_adds_nothing_to_the_likelihood():
    data = FRAME[FRAME.g == "north"]
    outlier = data[:1].assign(x=-1e4, claims=0)
    options = {"family": "negative_binomial", "select": False}
    result = fit("claims ~ x", pd.concat([data, outlier]), "single", **options)
    assert result.llf == pytest.approx(fit("claims ~ x", data, "single", **options).llf)


def test_a_model_without_spare_rows_has_endless_intervals():
    data = FRAME.assign(g=FRAME.g.mask(FRAME.index < 2, "pair"))
    result = finite_fit("y ~ x", data, "multilevel", "standard errors in M5", merge=False, shrink=False)
    assert (result.get_prediction(data[:2]).conf_int(obs=True) == [-np.inf, np.inf]).all()


@every_kind
@pytest.mark.parametrize(
    ("extra", "trouble"), [("same", "'u' in every row"), ("one", "constant"), ("I(2 * x)", "I(2 * x)")]
)
def test_a_column_that_adds_nothing_changes_nothing(kind, extra, trouble):
    result = finite_fit(f"y ~ x + a + {extra}", FRAME.assign(same="u", one=7.0), kind, trouble)
    np.testing.assert_allclose(result.predict(), fit("y ~ x + a", FRAME, kind).predict(), atol=1e-4)
