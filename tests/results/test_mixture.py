"""A mixture as its user meets it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mmstats
from mmstats.errors import DataError, OptionError, UnavailableError

QUICK = mmstats.Control(restarts=2)


def rows(seed, n=400):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    second = rng.random(n) < special.expit(-0.7 + 1.5 * z)
    y = np.where(second, -2 - x, 2 + x) + rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "y": y, "second": second}, index=np.arange(n)[::-1] // 2)


@pytest.fixture(scope="module")
def data():
    return rows(0)


@pytest.fixture(scope="module")
def plain(data):
    return mmstats.fit("y ~ x", data, components=3, control=QUICK)


@pytest.fixture(scope="module")
def gated(data):
    return mmstats.fit("y ~ x", data, components=2, gating="~ z", control=QUICK)


@pytest.fixture(scope="module")
def shops():
    rng = np.random.default_rng(0)
    shop, x, days = np.arange(300) % 30, rng.normal(size=300), rng.uniform(0.5, 2, 300)
    sales = rng.poisson(days * np.exp(np.where(shop < 20, 0.5, 2) + 0.3 * x))
    return pd.DataFrame({"shop": [f"s{s:02}" for s in shop], "x": x, "days": days, "sales": sales})


@pytest.fixture(scope="module")
def grouped(shops):
    return mmstats.fit(
        "sales ~ x", shops, "shop", family="poisson", exposure="days", components=2, control=QUICK
    )


def component_means(result, data):
    return np.column_stack([np.ones(len(data)), data["x"]]) @ result.params.to_numpy()


def test_the_public_numbers_agree_with_each_other(plain, data):
    means, sd = component_means(plain, data), [model.scale**0.5 for model in plain.models.values()]
    joint = plain.proportions.to_numpy() * stats.norm.pdf(data[["y"]], means, sd)
    assert plain.n_models == 2
    np.testing.assert_allclose(plain.params, [[2, -2], [1, -1]], atol=0.25)
    assert plain.llf == pytest.approx(np.log(joint.sum(axis=1)).sum())
    np.testing.assert_allclose(plain.responsibilities, joint / joint.sum(axis=1, keepdims=True), atol=1e-10)
    np.testing.assert_allclose(plain.predict(data), means @ plain.proportions)
    assert plain.responsibilities.index.equals(data.index)
    assert sum(model.nobs for model in plain.models.values()) == plain.nobs == 400


def test_membership_with_and_without_a_response(plain):
    new = rows(1, 6).assign(y=[5, -5, np.nan, 0, 0, 0], x=[0, 0, 0, np.nan, 0, 0])
    found = plain.membership(new).to_numpy()
    np.testing.assert_allclose(found[:3], [[1, 0], [0, 1], plain.proportions], atol=1e-4)
    assert np.isnan(found[3]).all()
    for blind in (plain.membership(new.drop(columns="y")), plain.membership(new, response=False)):
        np.testing.assert_allclose(blind.iloc[0], plain.proportions)
    assert plain.predict(new).isna().tolist() == [False] * 3 + [True] + [False] * 2
    assert plain.membership(new.iloc[:0]).shape == (0, 2)


def test_a_gate_predicts_new_rows(plain, gated):
    new, gate = rows(1, 2000), gated.gate.set_index("term")
    assert np.mean((gated.predict(new) - new["y"]) ** 2) < 0.85 * np.mean(
        (plain.predict(new) - new["y"]) ** 2
    )
    odds = gate.loc["Intercept", "estimate"] + gate.loc["z", "estimate"] * new["z"]
    np.testing.assert_allclose(gated.membership(new, response=False)["M2"], special.expit(odds))
    assert (np.abs(gate["unpruned"] - [-0.7, 1.5]) < 2.5 * gate["std_error"]).all()


def test_intervals_for_new_values_cover(gated):
    new = rows(2, 4000)
    frame = gated.get_prediction(new).summary_frame(alpha=0.1)
    assert new["y"].between(frame["obs_ci_lower"], frame["obs_ci_upper"]).mean() == pytest.approx(
        0.9, abs=0.03
    )
    np.testing.assert_allclose(frame["mean"], gated.predict(new))


def test_the_mean_s_standard_error_matches_its_spread():
    options = {"components": 2, "gating": "~ z", "select": False, "control": mmstats.Control(restarts=1)}
    fits = (mmstats.fit("y ~ x", rows(seed, 300), **options) for seed in range(30))
    frame = pd.concat(fit.get_prediction({"x": [0.5], "z": [1.0]}).summary_frame() for fit in fits)
    assert frame["mean_se"].mean() == pytest.approx(frame["mean"].std(), rel=0.3)


def test_groups_known_and_new(grouped, shops):
    assert grouped.group_responsibilities.idxmax(axis=1).tolist() == ["M1"] * 20 + ["M2"] * 10
    np.testing.assert_allclose(grouped.responsibilities, grouped.group_responsibilities.loc[shops["shop"]])
    last = shops[shops["shop"] == "s29"]
    np.testing.assert_allclose(grouped.predict(last), grouped.models["M2"].predict(last), rtol=1e-6)

    renamed = shops.assign(shop="new " + shops["shop"])
    with pytest.raises(DataError, match="new s00"):
        grouped.predict(renamed)
    means = np.exp(component_means(grouped, shops)) * shops[["days"]].to_numpy()
    np.testing.assert_allclose(grouped.predict(renamed, "pooled"), means @ grouped.proportions)
    for found in (grouped.membership(renamed), grouped.membership(shops, groups=renamed["shop"].to_numpy())):
        np.testing.assert_allclose(np.log(found), np.log(grouped.responsibilities), atol=1e-6)


def test_no_exposure_means_no_events(grouped, shops):
    frame = grouped.get_prediction(shops.head(2).assign(days=[0, 1])).summary_frame()
    assert frame.iloc[0].tolist() == [0, 0, 0, 0]
    assert 0 < frame["mean_ci_lower"].iloc[1] < frame["mean"].iloc[1] < frame["mean_ci_upper"].iloc[1]


def test_tables(plain, data):
    assert plain.tidy()[["model", "term"]].agg(" ".join, axis=1).tolist()[1:3] == ["M1 x", "M2 Intercept"]
    first, second = plain.models.values()
    gaussians = (mmstats.Gaussian(model.unpruned.params, model.cov_params()) for model in (first, second))
    pair = plain.comparisons.iloc[0]
    assert pair["statistic"] == pytest.approx(mmstats.similarity.separation(*gaussians).statistic)
    assert pair["pvalue_adjusted"] == plain.glance()["pvalue"].item() < 1e-10
    assert plain.history["action"].tolist()[-2:] == ["split", "keep"]
    assert plain.starts["components"].tolist() == [3, 3]
    assert plain.trace.iloc[-1] + np.log(2) == pytest.approx(plain.log_evidence)
    assert np.mean((plain.augment()[".model"] == "M2") == data["second"]) > 0.85


def test_summaries_name_the_null(plain, gated, grouped):
    text = " ".join(str(plain.summary()).split())
    assert "The rows need 2 models" in text
    assert "parametric bootstrap" in text
    assert "Log odds of membership" in str(gated.summary())
    assert "The 30 groups need 2 models" in str(grouped.summary())
    assert "rows belong to this component" in str(plain.models["M1"].summary())


def test_one_model_is_a_result_too(data):
    result = mmstats.fit("x ~ z", data, components=2, control=QUICK)
    assert "no evidence of a mixture" in str(result.summary())
    assert result.comparisons.empty
    assert (result.responsibilities["M1"] == 1).all()


def test_two_exact_lines_are_found_with_a_warning(data):
    exact = data.assign(y=np.where(data["second"], 1 - data["x"], 2 * data["x"]))
    with pytest.warns(mmstats.MMStatsWarning, match="perfect"):
        result = mmstats.fit("y ~ x", exact, components=3, control=QUICK)
    np.testing.assert_allclose(result.params, [[0, 1], [2, -1]], atol=1e-6)
    assert "always emptied" in " ".join(str(result.summary()).split())


def test_weak_identification_warns_once(data):
    with pytest.warns(mmstats.MMStatsWarning, match="weakly identified") as caught:
        result = mmstats.fit("second ~ x", data, components=2, merge=False, control=QUICK)
    assert len(caught) == 1
    assert "fewer may well do" in str(result.summary())


@pytest.mark.parametrize("name", ["plain", "gated", "grouped"])
def test_it_lives_without_its_rows(request, data, shops, tmp_path, name):
    result, new = request.getfixturevalue(name), shops if name == "grouped" else data
    result.save(tmp_path / "mixture.json")
    emptied = pickle.loads(pickle.dumps(result))
    emptied.remove_data()
    for copy in (mmstats.MixtureResult.load(tmp_path / "mixture.json"), emptied):
        assert str(copy.summary()) == str(result.summary())
        pd.testing.assert_frame_equal(copy.membership(new), result.responsibilities)
        with pytest.raises(UnavailableError, match="training rows"):
            _ = copy.responsibilities


def test_a_component_has_no_rows_of_its_own(plain):
    with pytest.raises(UnavailableError, match="share theirs"):
        _ = plain.models["M1"].resid_pearson


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"components": value}, "whole number") for value in (0, 2.5, True, "many", [2])),
        ({"gating": "~ z"}, "Pass components"),
        ({"concentration": 0.1}, "Pass components"),
        ({"components": 2, "concentration": 0}, "concentration must"),
        ({"components": 2, "clusters": "second"}, "Pass them as groups"),
        ({"components": 2, "null": "chi2"}, "does not apply"),
        ({"components": 2, "cov_type": "sandwich"}, "does not apply"),
    ],
)
def test_bad_options(data, options, message):
    with pytest.raises(OptionError, match=message):
        mmstats.fit("y ~ x", data, **options)
