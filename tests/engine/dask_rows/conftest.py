from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="session")
def data():
    """Sorted so that early partitions lack most groups, late ones lack the level "a", and one is all NaN."""
    rng, n = np.random.default_rng(0), 2400
    x, z, g = rng.normal(size=n), rng.normal(size=n), np.sort(rng.integers(0, 6, n))
    frame = pd.DataFrame({"x": x, "z": z, "g": g, "near": x + 0.1 * rng.normal(size=n)})
    frame["a"] = np.where(np.arange(n) < 500, rng.choice(["a", "b"], n), rng.choice(["b", "c"], n))
    frame["y"] = (rng.random(n) < expit(x * (2.5 * (g % 2) - 0.5) + (frame.a == "b"))).astype(int)
    frame["t"] = np.where(rng.random(n) < expit(z), 3 + 2 * x, -x) + 0.5 * rng.normal(size=n)
    frame["w"], frame["e"] = rng.integers(0, 3, n), rng.uniform(0.5, 2, n)
    frame["k"], frame["firm"] = rng.poisson(frame.e * np.exp(0.3 * x + g % 2)), rng.integers(0, 80, n)
    frame.loc[1200:1209, "x"] = np.nan
    return frame.set_axis(frame.index * 3 + 7)


@pytest.fixture(scope="session")
def split():
    """Cut a frame into uneven partitions: the first is empty, one has one row, and one has no usable row."""
    dd = pytest.importorskip("dask.dataframe")

    def cut(frame, edges=(0, 0, 499, 500, 1200, 1210, 2400)):
        parts = [frame.iloc[begin:end] for begin, end in pairwise(edges)]
        return dd.from_map(lambda number: parts[number], range(len(parts)), meta=frame[:0])

    return cut


@pytest.fixture(scope="session")
def assert_same(data):
    def check(found, expected):
        assert type(found) is type(expected)
        tables = [name for name in ("comparisons", "history", "relevance") if hasattr(expected, name)]
        pairs = [(getattr(found, name), getattr(expected, name)) for name in tables]
        pairs += [(found.tidy(), expected.tidy()), (found.glance(), expected.glance())]
        pairs += [(found.get_prediction(data).summary_frame(), expected.get_prediction(data).summary_frame())]
        for one, other in pairs:
            pd.testing.assert_frame_equal(one, other, rtol=1e-6, atol=1e-7)
        if hasattr(expected, "assignment"):
            pd.testing.assert_series_equal(found.assignment, expected.assignment)
        assert str(found.summary()) == str(expected.summary())

    return check
