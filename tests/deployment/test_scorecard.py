"""The scorecard and the reasons."""

import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.errors import DataError, UnavailableError
from tests.deployment.loans import loans

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
TRAIN, NEW = loans(np.random.default_rng(0), 6000), loans(np.random.default_rng(1), 2000)
FORMULA = "bad ~ bins(income) + bins(age) + region + C(town) + noise.gt(1)"


def loaded(result, folder):
    result.save(folder / "model.json")
    return mmstats.load(folder / "model.json")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": "channel"},
        {"groups": "region", "intercepts": "own"},
        {"groups": mmstats.Search(["channel"])},
    ],
    ids=range(4),
)
def test_points_follow_the_odds_within_the_stated_rounding(options, tmp_path):
    result = loaded(mmstats.fit(FORMULA + " + region:noise.gt(1)", TRAIN, **options), tmp_path)
    card, new = (
        result.scorecard(pdo=30, base_points=500, base_odds=20),
        NEW.assign(channel=NEW.channel.mask(NEW.index < 5, "phone"), income=NEW.income.mask(NEW.index == 9)),
    )
    score, mean = card.score(new, "pooled"), result.predict(new, "pooled")
    exact = 500 + 30 * np.log2((1 - mean) / mean / 20)
    assert (
        score.dtype.kind == "i"
        and 0 < (score - exact).abs().max() <= 30 * np.log2(1 + card.max_odds_error) < 4
    )
    assert (card.probability(score) - mean).abs().max() <= card.max_probability_error
    assert f"{card.max_odds_error:.1%}" in repr(card)


def test_the_score_is_the_sum_of_the_tables_points():
    result = mmstats.fit("bad ~ bins(income, cuts=[-1, 0, 1]) + region + I(age < 30)", TRAIN, "channel")
    card, rows = result.scorecard(), result.augment(NEW.dropna())
    assert result.n_models == 2
    points = card.table.set_index(["model", "term", "bin"]).points
    band = pd.cut(rows.income, [-9, -1, 0, 1, 9], right=False, labels=["< -1", "[-1, 0)", "[0, 1)", ">= 1"])
    bins = {
        "(base)": "",
        "bins(income, cuts=[-1, 0, 1])": band,
        "region": rows.region,
        "I(age < 30)": (rows.age < 30).astype(str),
    }
    total = sum(
        points[list(zip(rows[".model"], [term] * len(rows), rows.assign(b=own).b, strict=True))].to_numpy()
        for term, own in bins.items()
    )
    assert (card.score(rows) == total).all()
    assert (
        card.score(NEW).isna().equals(NEW.age.isna())
        and card.table.query("term != '(base)'").groupby(["model", "term"]).points.min().eq(0).all()
    )


@pytest.mark.parametrize(
    ("formula", "options", "why"),
    [
        ("bad ~ income", {}, r"bins\(income\)"),
        ("bad ~ s(age)", {}, r"bins\(age\)"),
        ("y ~ region", {}, "logistic"),
        ("bad ~ region", {"offset": "noise"}, "offset"),
    ],
)
def test_what_has_no_table_of_points_is_refused(formula, options, why):
    with pytest.raises(UnavailableError, match=why):
        mmstats.fit(formula, TRAIN, **options).scorecard()


def test_an_indicator_has_points_for_its_two_values_only():
    card = mmstats.fit("bad ~ young", TRAIN.assign(young=1 * (TRAIN.age < 30))).scorecard()
    assert card.table.bin.tolist() == ["", "0", "1"]
    with pytest.raises(DataError, match="no points for"):
        card.score({"young": [0.5]})


def test_a_reason_costs_what_the_term_adds_to_its_average(tmp_path):
    result = loaded(mmstats.fit("bad ~ income + age + I(age**2) + region", TRAIN), tmp_path)
    new = pd.DataFrame(
        {"income": [-4, 0.5, 3, np.nan], "age": [50, 18, 55, 30], "region": ["c", "a", "a", "a"]},
        index=list("wxyz"),
    )
    found = result.reasons(new, n=2)
    assert found[["reason_1", "reason_2"]].to_numpy().tolist() == [
        ["income", "region"],
        ["age", None],
        [None, None],
        [None, None],
    ]
    assert found.cost_1["w"] == pytest.approx(result.params["income"] * (-4 - TRAIN.dropna().income.mean()))
    assert found.index.equals(new.index) and np.isnan(found.cost_2["x"])


def test_reasons_do_not_depend_on_the_coding():
    first, second = (
        mmstats.fit(f"bad ~ {right} + noise", TRAIN, select=False).reasons(NEW)
        for right in ("income * region", "I(income + 9) * C(region, Sum)")
    )
    pd.testing.assert_frame_equal(first, second)


def test_each_segment_has_its_own_costs_and_is_a_reason():
    result = mmstats.fit(
        "bad ~ income",
        TRAIN.assign(bad=TRAIN.bad | ((TRAIN.channel == "web") & (TRAIN.index % 9 == 0))),
        "channel",
    )
    found = result.reasons(pd.DataFrame({"income": -2.0, "channel": ["web", "branch"]}))
    assert found.reason_2.tolist() == ["segment (channel)", None]
    np.testing.assert_allclose(
        found.cost_1, result.group_params.loc["income", ["web", "branch"]] * (-2 - TRAIN.income.mean())
    )
