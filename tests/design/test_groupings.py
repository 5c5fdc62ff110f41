import numpy as np
import pandas as pd
import pytest

from mmstats.design.groupings import KMeans
from mmstats.errors import DataError, OptionError
from tests.design.copies import reloaded
from tests.design.learning import learn


@pytest.mark.parametrize("rows", [300, 15_000])
def test_finds_separate_clouds_and_numbers_them_in_order(rows):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 3, rows)
    points = np.array([[0, 0], [15, 30], [30, 0]])[truth] + rng.normal(size=(rows, 2))
    data = pd.DataFrame({"u": points[:, 0], "v": points[:, 1], "y": rng.normal(size=rows)})
    for formula, groups in (("y ~ u + v", KMeans(3)), ("y ~ 1", KMeans(3, ["u", "v"]))):
        design, sample = learn(formula, data, groups=groups)
        np.testing.assert_array_equal(sample.groups, truth)
        encoded = reloaded(design).encode({"u": [29, 1, np.nan], "v": [1, 1, 1]})
        assert (encoded.groups.tolist(), encoded.complete.tolist()) == ([2, 0, -1], [True, True, False])


def test_features_may_be_any_collection_of_names():
    for names in ({"u": 1, "v": 2}.keys(), iter("uv"), pd.Index(["u", "v", "u"])):
        assert KMeans(2, names).features == ("u", "v")


@pytest.mark.parametrize("right", ["x + z + a", "k + b + flag"])
@pytest.mark.parametrize("seed", range(3))
def test_segments_ignore_row_order_and_units(frame, right, seed):
    order = np.random.default_rng(seed).permutation(120)
    changed = frame.assign(x=frame.x * 1e6, z=frame.z * 1e-6 + 3e-6, k=frame.k * 0.1).iloc[order]
    one, other = (
        learn(f"y ~ {right}", data, groups=KMeans(5), random_state=seed)[1] for data in (frame, changed)
    )
    np.testing.assert_array_equal(one.groups[order], other.groups)
    assert set(one.groups) == set(range(5))


def test_impossible_requests(frame):
    with pytest.raises(OptionError, match="whole number"):
        KMeans(2.5)
    with pytest.raises(DataError, match="3 segments from 2 different rows"):
        learn("y ~ b", frame, groups=KMeans(3))
    with pytest.raises(DataError, match="feature that varies"):
        learn("y ~ 1", frame, groups=KMeans(3))
