"""Real frames give the same answer as the clean input, for every kind of fit."""

from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mmstats
from tests.hard_cases import KINDS, fit, make_frame, squeezed

FRAME = make_frame()
FORMULA = "y ~ x + k + a + flag"
every_kind = pytest.mark.parametrize("kind", KINDS)

FORMS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object).assign(x=frame.x.map(Decimal)),
    "narrow": lambda frame: frame.astype({"x": "float32", "y": "float32", "k": "uint8"}),
    "unused levels": lambda frame: frame.astype(
        {
            "a": pd.CategoricalDtype(["none", "low", "mid", "other", "top"]),
            "g": pd.CategoricalDtype(["centre", "east", "north", "south", "west"]),
        }
    ),
    "polars": lambda frame: pl.from_pandas(frame).with_columns(pl.col("g").cast(pl.Categorical)),
    "dict": lambda frame: {name: np.array(column.tolist()) for name, column in frame.items()},
    "rows": lambda frame: frame.to_dict("records"),
    "repeated index": lambda frame: frame.set_axis(frame.index % 3),
}


@cache
def clean(kind):
    return fit(FORMULA, FRAME, kind)


def assert_same(result, expected, tolerance=1e-9):
    """The same coefficients, selection, tests and merges, whatever they are called."""
    ours, theirs = result.tidy(), expected.tidy()
    assert ours["status"].tolist() == theirs["status"].tolist()
    numbers = ours.select_dtypes("number").columns
    np.testing.assert_allclose(ours[numbers], theirs[numbers], rtol=tolerance, atol=tolerance)
    assert_same_segments(result, expected, tolerance)


def assert_same_segments(result, expected, tolerance):
    if isinstance(expected, mmstats.MultilevelResult):
        assert result.assignment.tolist() == expected.assignment.tolist()
        np.testing.assert_allclose(result.overall, expected.overall, rtol=tolerance, atol=tolerance)
    if hasattr(expected, "comparisons"):
        columns = ["statistic", "df", "pvalue", "pvalue_adjusted"]
        ours, theirs = result.comparisons[columns], expected.comparisons[columns]
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def tolerance_of(kind):
    """Searches that take different paths stop within their tolerance of each other."""
    return 5e-3 if "mixture" in kind else 1e-4


@pytest.mark.parametrize("kind", ["single", "multilevel", "mixture"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_frame(kind, form):
    data = FORMS[form](FRAME)
    result, expected = fit(FORMULA, data, kind), clean(kind)
    assert squeezed(result.summary()) == squeezed(expected.summary())
    for predicted in (result.predict(FRAME), expected.predict(data), result.augment()[".fitted"]):
        np.testing.assert_allclose(predicted, expected.predict(), atol=1e-9)


@every_kind
def test_other_categories_at_prediction(kind):
    new = FRAME[FRAME.a != "low"]
    recoded = new.astype({"a": pd.CategoricalDtype(["top", "new", "mid"], ordered=True), "g": "category"})
    pd.testing.assert_series_equal(clean(kind).predict(recoded), clean(kind).predict(new))


@every_kind
def test_awkward_column_names(kind):
    data = FRAME.rename(
        columns={"y": "売上", "x": "unit price", "k": "Sepal.Length", "a": "größe", "flag": "C"}
    )
    result = fit("売上 ~ `unit price` + Sepal.Length + größe + C", data, kind)
    assert_same(result, clean(kind))
    np.testing.assert_allclose(result.predict(data), clean(kind).predict(FRAME))


@pytest.mark.parametrize("kind", ["multilevel", "mixture of groups"])
@pytest.mark.parametrize("groups", ["number", "day", "instant", ["high", "low"]], ids=str)
def test_groups_of_any_type(kind, groups):
    code = FRAME.g.map({"east": 0, "north": 1, "south": 2, "west": 3})
    day = pd.Timestamp("2024-02-28") + pd.to_timedelta(code, "D")
    data = FRAME.assign(
        number=code * 5, day=day.dt.date, instant=day.dt.tz_localize("UTC"), high=code > 1, low=code % 2
    )
    result = fit(FORMULA, data, kind, groups=groups)
    assert_same(result, clean(kind))
    np.testing.assert_allclose(result.predict(data[::-7]), clean(kind).predict(FRAME[::-7]))


@every_kind
def test_frequency_weights_are_repeated_rows(kind):
    data = FRAME.assign(w=np.arange(len(FRAME)) % 4)
    weighted = fit("y ~ center(x) + a", data, kind, freq_weights="w")
    expanded = fit("y ~ center(x) + a", data.loc[data.index.repeat(data.w)], kind)
    assert_same(weighted, expanded, tolerance_of(kind))
    assert weighted.llf == pytest.approx(expanded.llf, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("single", {}),
        ("single", {"select": "variational"}),
        ("multilevel", {}),
        ("mixture of groups", {}),
        ("multilevel", {"merge": "pairwise", "shrink": False}),
        ("multilevel", {"merge": "clique", "null": "chi2"}),
        ("multilevel", {"groups": mmstats.KMeans(3)}),
    ],
)
def test_aggregated_trials_are_their_rows(kind, options):
    options = options | {"cov_type": "nonrobust"}
    rows = make_frame(800).assign(x=lambda frame: frame.x.round())
    cells = rows.groupby(["g", "x", "a"]).event.agg(hits="sum", n="size").reset_index()
    expected = fit("event ~ x + a", rows, kind, **options)
    assert_same(fit("hits + I(n - hits) ~ x + a", cells, kind, **options), expected, 1e-4)
    shares = fit("hits / n ~ x + a", cells, kind, family="binomial", var_weights="n", **options)
    assert_same(shares, expected, 1e-4)


@every_kind
@pytest.mark.parametrize("role", ["freq_weights", "var_weights"])
def test_rows_of_zero_weight_are_absent_whatever_they_hold(kind, role):
    junk = FRAME[:9].assign(x=np.inf, y=1e9, a="odd", g="nowhere", w=0)
    result = fit(FORMULA, pd.concat([junk, FRAME.assign(w=1)]), kind, **{role: "w"})
    assert_same(result, clean(kind), 1e-7)
    assert result.nobs == len(FRAME)


@every_kind
@pytest.mark.parametrize("unit", [1e6, 1e-6])
def test_units(kind, unit):
    result = fit(FORMULA, FRAME.assign(x=FRAME.x * unit, k=FRAME.k / unit), kind)
    ours, theirs, tolerance = result.tidy(), clean(kind).tidy(), tolerance_of(kind)
    assert ours["status"].tolist() == theirs["status"].tolist()
    np.testing.assert_allclose(ours["statistic"], theirs["statistic"], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(result.predict(), clean(kind).predict(), atol=tolerance)
    assert_same_segments(result, clean(kind), tolerance)


@pytest.mark.parametrize("seed", range(3))
def test_segments_ignore_how_a_factor_is_coded(seed):
    def predictions(term, data):
        formula = f"y ~ x + {term} + flag"
        return fit(formula, data, "multilevel", groups=mmstats.KMeans(5), random_state=seed).predict()

    expected = predictions("a", FRAME)
    np.testing.assert_allclose(predictions("C(a, Sum)", FRAME), expected, atol=1e-5)
    np.testing.assert_allclose(predictions("a", FRAME.replace({"low": "zero"})), expected, atol=1e-5)


@every_kind
def test_one_mask_for_every_input(kind):
    roles = {"var_weights": "k", "offset": "t"} | ({} if "mixture" in kind else {"clusters": "site"})
    data = FRAME.assign(site=FRAME.index % 30, z=np.sqrt(FRAME.index)).set_axis(FRAME.index % 5)
    holed = ["y", "x", "z", "a", *roles.values(), *["g"] * ("groups" in KINDS[kind])]
    position = np.arange(len(data))
    for at, name in enumerate(holed):
        # Neighbouring columns share a hole, which must be counted once.
        data[name] = data[name].mask((position == at) | (position == at + 1))
    formula, lost = "y ~ center(x) + bs(z, df=3) + a", len(holed) + 1
    result, expected = fit(formula, data, kind, **roles), fit(formula, data[lost:], kind, **roles)
    assert_same(result, expected)
    assert squeezed(f"{len(data) - lost} used; {lost} dropped") in squeezed(result.summary())
    assert sum(result.design.counts.dropped.values()) == lost
    assert len(result.augment()) == result.nobs == len(data) - lost

    needed = [name for name in holed if name not in ("y", "k", "site")]
    predicted, bands = result.predict(data), result.get_prediction(data).summary_frame()
    assert predicted.index.equals(data.index) and bands.index.equals(data.index)
    for values in (predicted, *(bands[name] for name in bands), result.augment(data)[".fitted"]):
        np.testing.assert_array_equal(values.isna(), data[needed].isna().any(axis=1))
    np.testing.assert_allclose(predicted[lost:], expected.predict())


@every_kind
def test_no_rows_and_no_complete_rows_at_prediction(kind):
    for new in (FRAME[:0], FRAME[:2].assign(x=None)):
        predicted, bands = clean(kind).predict(new), clean(kind).get_prediction(new).summary_frame()
        assert len(predicted) == len(bands) == len(clean(kind).augment(new)) == len(new)
        assert predicted.isna().all() and bands.isna().all(axis=None)


@every_kind
@pytest.mark.parametrize("role", ["exposure", "offset"])
def test_an_exposure_or_offset_is_read_again(kind, role):
    result = fit("claims ~ x", FRAME, kind, family="poisson", **{role: "t"})
    doubled = FRAME.assign(t=2 * FRAME.t if role == "exposure" else FRAME.t + np.log(2))
    np.testing.assert_allclose(result.predict(doubled), 2 * result.predict())
    np.testing.assert_allclose(
        result.get_prediction(doubled).conf_int(), 2 * result.get_prediction().conf_int()
    )
    for method in (result.predict, result.get_prediction, result.augment):
        with pytest.raises(mmstats.MMStatsError, match=f"no column 't', which the fit used as {role}"):
            method(FRAME.drop(columns="t"))


@pytest.mark.parametrize("kind", ["single", "multilevel", "mixture"])
@pytest.mark.parametrize("unit", [1e28, 1e-30])
def test_units_of_the_response_up_to_the_limits(kind, unit):
    result = fit(FORMULA, FRAME.assign(y=FRAME.y * unit), kind)
    np.testing.assert_allclose(result.predict() / unit, clean(kind).predict(), atol=tolerance_of(kind))
    assert_same_segments(result, clean(kind), tolerance_of(kind))


def test_one_row_as_a_dict_and_weights_as_a_masked_array():
    result = fit(FORMULA, FRAME, "multilevel", var_weights=np.ma.masked_equal(FRAME.t.to_numpy(), 2))
    assert_same(result, fit(FORMULA, FRAME[FRAME.t != 2], "multilevel", var_weights="t"))
    assert result.predict(FRAME.iloc[3].to_dict()).tolist() == [result.predict(FRAME)[3]]


def test_a_series_follows_its_index():
    shuffled = FRAME.sample(frac=1, random_state=0)
    result = fit(FORMULA, FRAME, "multilevel", groups=shuffled.g, var_weights=shuffled.t)
    assert_same(result, fit(FORMULA, FRAME, "multilevel", var_weights="t"))
    np.testing.assert_allclose(result.predict(FRAME, groups=shuffled.g), result.predict())
    with pytest.raises(mmstats.MMStatsError, match="labels repeat"):
        fit(
            FORMULA,
            FRAME.set_axis(FRAME.index // 2),
            "single",
            offset=shuffled.t.set_axis(shuffled.index // 2),
        )
