import numpy as np
import pandas as pd
import pytest

from mmstats import MMStatsError
from mmstats.analysis.validation.splits import make_scheme
from tests.design.learning import learn


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=402), "y": rng.binomial(1, 0.3, 402), "g": np.arange(402) % 20}
    )
    frame.loc[[0, 1], "x"] = np.nan
    return frame.assign(person=np.arange(402) // 3, fold=np.arange(402) % 4)


def splits(data, cv=5, repeats=None, test_size=None, split_by=None, seed=0, **roles):
    sample = learn("y ~ x", data, **roles)[1]
    found = make_scheme(sample, sample.y, cv, repeats, test_size, split_by, seed).splits
    used = data.iloc[sample.kept]
    return [(used.iloc[split.train(len(used))], used.iloc[split.test]) for split in found]


def test_folds_hold_out_each_row_once_a_repeat_and_share_the_events(data):
    pairs = splits(data, repeats=2)
    assert (pd.concat(test for _, test in pairs).index.value_counts() == 2).all()
    assert np.ptp([test.y.sum() for _, test in pairs]) <= 1
    assert not pairs[0][1].equals(pairs[5][1])


def test_groups_are_dealt_evenly_but_their_events_are_not(data):
    tests = [test for _, test in splits(data, groups="g")]
    assert all((test.g.value_counts() == 4).all() for test in tests)
    events = np.array([test.groupby("g").y.sum() for test in tests])
    assert (np.ptp(events, axis=0) > 1).mean() > 0.5
    assert np.ptp(events.sum(axis=1)) <= 6


def test_random_splits(data):
    pairs = splits(data, "random", test_size=0.25, groups="g")
    assert len({tuple(test.index) for _, test in pairs}) == 50
    assert all((test.g.value_counts() == 5).all() and len(train) == 300 for train, test in pairs)


@pytest.mark.parametrize("given", [{}, {"cv": "random", "repeats": 3}, {"cv": "groups"}, {"split_by": "g"}])
def test_clusters_stay_whole(data, given):
    for train, test in splits(data, groups="g", clusters="person", **given):
        assert len(test)
        assert not set(train.person) & set(test.person)


def test_given_folds_count_the_rows_of_the_data(data):
    selection = pytest.importorskip("sklearn.model_selection")
    pairs = [(np.flatnonzero(data.fold != k), np.flatnonzero(data.fold == k)) for k in range(4)]
    for cv in (
        "fold",
        data.fold.to_numpy(),
        list(data.fold),
        pairs,
        iter(pairs),
        selection.PredefinedSplit(data.fold),
    ):
        assert [(set(test.fold), len(train)) for train, test in splits(data, cv)] == [
            ({k}, 300) for k in range(4)
        ]


def test_splitters_get_the_clusters_and_may_not_cut_them(data):
    selection = pytest.importorskip("sklearn.model_selection")
    assert len(splits(data, selection.GroupKFold(3), clusters="person")) == 3
    forecasts = splits(data, selection.TimeSeriesSplit(3), clusters="g")
    assert [len(train) for train, _ in forecasts] == [100, 200, 300]
    with pytest.raises(MMStatsError, match="both sides"):
        splits(data, selection.KFold(3), clusters="g")
    with pytest.raises(MMStatsError, match="pass split_by="):
        splits(data, selection.LeaveOneGroupOut())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cv": 1}, "from 2 to the number of rows, 400"),
        ({"cv": 21, "clusters": "g"}, "number of clusters, 20"),
        ({"cv": "fodl"}, "no column 'fodl'"),
        ({"cv": 2.5}, "cv must be"),
        ({"cv": "groups"}, "Fit with groups="),
        ({"cv": "fold", "repeats": 2}, "repeats is for"),
        ({"repeats": 0}, "repeats must be"),
        ({"repeats": 10**9}, "at most 10,000"),
        ({"test_size": 0.2}, "test_size is for"),
        ({"cv": "random", "test_size": 30}, "between 0 and 1"),
        ({"cv": [([2, 3], [3, 4])]}, "score rows that it fits"),
        ({"cv": [([2, 3], [999])]}, "positions below 402"),
        ({"cv": [([2, 3], [0])]}, "no usable rows"),
        ({"split_by": [np.nan] * 402}, "missing in 400 rows"),
    ],
)
def test_bad_arguments(data, given, message):
    with pytest.raises(MMStatsError, match=message):
        splits(data, **given)
