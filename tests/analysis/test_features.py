"""combine_features, the transform."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mmstats
from benchmarks.collinear import noisy_copies
from mmstats.errors import DataError, OptionError


@pytest.fixture(scope="module")
def data():
    return noisy_copies(np.random.default_rng(0), 300, 0.5)


def test_it_finds_the_sets_and_weights_of_fit(data):
    table = mmstats.combine_features(data).combinations
    pd.testing.assert_frame_equal(table.iloc[:, :5], mmstats.fit("y ~ .", data).combinations.iloc[:, :5])
    assert table["set"].tolist() == np.repeat([1, 2, 3, 4], 8).tolist()
    assert not mmstats.combine_features(data, 0.95).sets


def test_by_default_nothing_is_lost(data):
    features = data.drop(columns="y")
    made = mmstats.combine_features(features).transform(features)
    assert made.shape == features.shape
    assert np.linalg.matrix_rank(np.hstack([made, features - features.mean()])) == 32
    rests = made.filter(regex="f0_._rest")
    assert rests.shape[1] == 7 and rests.corrwith(made["combined_1"]).abs().max() < 1e-12


def test_new_rows_use_what_was_learned(data):
    learned = pickle.loads(pickle.dumps(mmstats.combine_features(data, remainder=False)))
    new = data.iloc[[5, 5, 2], ::-1].assign(note="text")
    made = learned.transform(new)
    assert made.columns.tolist() == ["y", "note", *learned.sets] and made.index.tolist() == [5, 5, 2]
    table = learned.combinations.query("set == 2").set_index("term")
    standard = ((data - data.mean()) / data.std(ddof=0)).loc[new.index, table.index]
    np.testing.assert_allclose(made["combined_2"], standard @ (table["weight"] * table["sign"]))


def test_missing_values_spoil_only_their_own_set(data):
    holed = data.astype("Float64")
    holed.loc[:20, "f1_3"] = pd.NA
    made = mmstats.combine_features(holed, remainder=False).transform(holed)
    assert made.isna().sum().to_dict() == {
        "y": 0,
        "combined_1": 0,
        "combined_2": 21,
        "combined_3": 0,
        "combined_4": 0,
    }


def test_duplicates_leave_no_remainder_and_other_columns_are_left_alone():
    x = np.arange(50.0)
    frame = {"a": x, "b": -2 * x, "y": x, "flag": 1 * (x > 25), "one": np.ones(50), "text": x.astype(str)}
    made = mmstats.combine_features(frame, exclude="y").transform(frame)
    assert made.columns.tolist() == ["y", "flag", "one", "text", "combined_1"]
    np.testing.assert_allclose(made["combined_1"], (x - x.mean()) / x.std())


@pytest.mark.parametrize(
    "frame", [{"text": ["a", "b"]}, {"x": [1.0]}, {"x": np.zeros(0)}, {"x": [np.nan] * 3}]
)
def test_a_frame_with_nothing_to_combine_passes_through(frame):
    pd.testing.assert_frame_equal(mmstats.combine_features(frame).transform(frame), pd.DataFrame(frame))


def test_bad_input_is_named(data):
    learned = mmstats.combine_features(data)
    for new, message in (
        (data.drop(columns="f0_1"), "no column 'f0_1'"),
        (data.assign(f0_1="text"), "'f0_1' must hold numbers"),
        (data.assign(f0_1=np.inf), "'f0_1' has infinite"),
        (data.assign(combined_1=0), "already have a column 'combined_1'"),
        (pd.concat([data, data["f0_1"]], axis=1), "several columns named 'f0_1'"),
    ):
        with pytest.raises(DataError, match=message):
            learned.transform(new)
    with pytest.raises(DataError, match="no column 'why'"):
        mmstats.combine_features(data, exclude="why")
    for threshold in (0, 1.5, "high", False):
        with pytest.raises(OptionError, match="threshold must lie"):
            mmstats.combine_features(data, threshold)
