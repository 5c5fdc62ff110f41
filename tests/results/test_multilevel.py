import numpy as np
import pandas as pd
import pytest

import mmstats

FORMULA = "y ~ x + z + noise"


def simulate(slopes, size=150, seed=5):
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(len(slopes)), size)
    data = pd.DataFrame(rng.normal(size=(len(codes), 3)), columns=["x", "z", "noise"])
    y = np.asarray(slopes)[codes] * data.x + 0.5 * data.z + rng.normal(size=len(codes))
    return data.assign(g=[f"region {code}" for code in codes], y=y)


@pytest.fixture(scope="module")
def data():
    return simulate([0, 0, 0, 1, 1, 2])


@pytest.fixture(scope="module")
def result(data):
    return mmstats.fit(FORMULA, data, "g")


def test_models_come_largest_first_and_predict_their_groups(result, data):
    assert result.assignment.tolist() == ["M1"] * 3 + ["M2"] * 2 + ["M3"]
    assert result.params.loc["x"].to_numpy() == pytest.approx([0, 1, 2], abs=0.2)
    for label, model in result.models.items():
        rows = data[data.g.map(result.assignment) == label]
        pd.testing.assert_series_equal(model.params, result.params[label], check_names=False)
        pd.testing.assert_series_equal(model.fittedvalues, result.predict(rows))
        pd.testing.assert_series_equal(model.unpruned.bse, mmstats.fit(FORMULA, rows).bse)
        assert model.get_hat_matrix_diag().sum() == pytest.approx(model.df_model + 1)


def test_each_mark_describes_the_coefficients(result):
    assert result.heterogeneity.loc["x", "status"] == "varies"
    for term, status in result.heterogeneity["status"].items():
        values = result.params.loc[term]
        differing = "varies" if term == "x" else "may vary"
        assert status == (differing if values.nunique() > 1 else "shared" if values.any() else "dropped")


def test_unseen_groups(result, data):
    new = data.head(3).assign(g=["region 0", "Nrth", "region 5"])
    with pytest.raises(mmstats.MMStatsError, match=r"'Nrth'.*unseen='pooled'"):
        result.predict(new)
    assert result.predict(new, unseen="nan").isna().tolist() == [False, True, False]
    pooled = result.pooled_params @ [1, *new.iloc[1, :3]]
    assert result.predict(new, unseen="pooled").iloc[1] == pytest.approx(pooled)
    assert result.augment(new, unseen="pooled")[".model"].tolist() == ["M1", "pooled", "M3"]
    same_row = data.iloc[[0, 0]].assign(x=2.0, g=["region 0", "Nrth"])
    seen, unseen = result.get_prediction(same_row, unseen="pooled").se_mean
    assert unseen > 3 * seen


def test_adjusted_p_values_are_never_below_the_test_that_parted_the_models(result):
    table, splits = result.comparisons, result.history.query("action == 'split'")
    assert (table["pvalue_adjusted"] >= table["pvalue"]).all()
    assert table["log_pvalue_adjusted"].min() >= splits["log_pvalue_adjusted"].min()
    assert table["s_score"].to_numpy() == pytest.approx(np.exp(-table["statistic"] / 2))


def test_broom_tables(result, data):
    tidy = result.tidy().set_index(["model", "term"])
    assert tidy.loc["M2", "estimate"].tolist() == result.params["M2"].tolist()
    assert tidy.loc["M2", "pvalue"].tolist() == result.models["M2"].pvalues.tolist()
    assert result.glance().loc[0, ["n_models", "n_groups", "nobs"]].tolist() == [3, 6, 900]
    augmented = result.augment()
    assert (augmented[".fitted"] + augmented[".resid"]).to_numpy() == pytest.approx(data.y)
    assert ".resid" not in result.augment(data.drop(columns="y"))


def test_the_summary_gives_the_verdict_in_every_format(result):
    summary = result.summary()
    for text in (summary.as_text(), summary.as_html(), summary.as_latex(), summary.as_markdown()):
        assert "6 groups need 3 models" in text
        assert "region 3, region 4" in text
    for table, expected in zip(summary.named("tests"), (result.tests, result.comparisons), strict=True):
        assert [float(row[5]) for row in table.rows] == pytest.approx(
            expected["pvalue"].tolist(), rel=0.01, abs=0
        )


def test_identical_groups_have_no_evidence_of_a_difference():
    assert "no evidence that the groups differ" in str(mmstats.fit(FORMULA, simulate([1] * 4), "g").summary())


def test_groups_that_share_one_model_get_the_fit_without_groups():
    data = simulate([1] * 4)
    grouped, plain = mmstats.fit(FORMULA, data, "g"), mmstats.fit(FORMULA, data)
    assert grouped.params["M1"].to_numpy() == pytest.approx(plain.params.to_numpy())
    assert grouped.pooled_params.to_numpy() == pytest.approx(plain.params.to_numpy())
    assert grouped.log_evidence == pytest.approx(plain.log_evidence)


def test_a_tiny_group_is_not_called_the_same(data):
    data = pd.concat([data, data.head(3).assign(g="hamlet")])
    with pytest.warns(mmstats.MMStatsWarning, match="Too little data to judge group hamlet"):
        result = mmstats.fit(FORMULA, data, "g", merge=False)
    label = result.assignment["hamlet"]
    assert result.comparisons["pvalue"].isna().tolist() == (result.comparisons["second"] == label).tolist()
    assert "hamlet (?)" in str(result.summary())


@pytest.mark.parametrize(("slopes", "size", "models"), [([0, 2] * 80, 20, 2), (np.arange(20), 100, 20)])
def test_the_summary_stays_readable_with_many_groups_or_models(slopes, size, models):
    result = mmstats.fit(FORMULA, simulate(slopes, size), "g")
    lines = str(result.summary()).splitlines()
    assert result.n_models == models
    assert max(map(len, lines)) <= 100
    assert len(lines) < 120
    assert result.comparisons["pvalue"].max() <= 0.05


def test_the_callers_own_function_is_found(data):
    def squash(values):
        return np.tanh(values)

    ours, plain = (
        mmstats.fit("y ~ squash(x)", data, "g"),
        mmstats.fit("y ~ x", data.assign(x=np.tanh(data.x)), "g"),
    )
    pd.testing.assert_series_equal(ours.predict(data), plain.predict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge": "trees"}, "merge must be one of 'tree'"),
        ({"alpha": 5}, "alpha must lie between 0 and 1"),
        ({"cov_type": "cluster"}, "needs clusters="),
        ({"clusters": "z", "null": "chi2"}, "use null='robust'"),
        ({"keep": "nose"}, "Did you mean 'noise'"),
        ({"select": "variational"}, "is for logistic models"),
        ({"control": {"tolerence": 1}}, "tolerence"),
    ],
)
def test_bad_options_are_named(data, options, message):
    with pytest.raises(mmstats.MMStatsError, match=message):
        mmstats.fit(FORMULA, data, "g", **options)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"groups": "housing"}, 'groups="housing"'),
        ({"groups": ["housing", "telephone"]}, 'groups=["housing", "telephone"]'),
        ({"groups": mmstats.KMeans(3)}, "groups=<3 k-means segments>"),
        ({"groups": np.arange(1000) % 2}, "groups=<array>"),
        ({"freq_weights": "dependents"}, 'freq_weights="dependents"'),
        ({"offset": np.zeros(1000)}, "offset=<array>"),
    ],
)
def test_the_summary_shows_the_call_as_it_was_made(arguments, shown):
    result = mmstats.fit("bad ~ age", mmstats.datasets.load("german_credit"), **arguments)
    assert f'fit("bad ~ age", {shown})' in str(result.summary())


def test_a_separated_group_is_named_though_it_shares_a_model():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=625), "g": np.repeat(list("abcd"), [200, 200, 200, 25])})
    data["y"] = data.x + rng.logistic(size=625) * 0.4 * (data.g != "d") > 0
    with pytest.warns(mmstats.MMStatsWarning, match="separated within group d"):
        assert mmstats.fit("y ~ x", data, "g").n_models == 1


def test_a_long_tail_does_not_set_the_size_shown_for_a_curve():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(0, 1.2, 3000), "g": rng.choice(["a", "b"], 3000)})
    data["y"] = rng.normal(data.x * np.where(data.g == "a", 2, -1))
    result = mmstats.fit("y ~ s(x)", data, "g")
    (table,) = result.summary().named("coefficients")
    shown = dict(zip(table.header, table.rows[-1], strict=True))
    spread = (data.x - data.x.mean()).abs().mean()
    assert shown[""] == "s(x)" and np.ptp(data.x) > 20 * spread
    sizes = [float(shown[result.assignment[group]]) for group in "ab"]
    np.testing.assert_allclose(sizes, [2 * spread, -spread], rtol=0.1)


def test_the_two_tests_of_the_groups_can_be_read_by_name():
    credit = mmstats.datasets.load("german_credit")
    result = mmstats.fit("bad ~ duration_months + age", credit, groups="checking_status")
    roots = result.record.tests
    assert (roots.intercepts, roots.slopes) == (roots[0], roots[1])
    assert roots.slopes.statistic == result.tests.loc["slopes", "statistic"]
