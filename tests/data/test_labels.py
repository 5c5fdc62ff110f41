"""Labels in another type than at the fit match, or are refused."""

import datetime
import uuid
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.errors import DataError
from mmstats.sklearn import MultimodelRegressor
from tests.design.learning import learn

DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
IDS = [2**60 + step for step in range(3)]
UUIDS = [uuid.UUID(int=number) for number in range(3)]
ZONED = pd.date_range("2024", periods=3, tz="Europe/Paris")


def table(labels):
    code, x = np.arange(90) % 3, np.sin(np.arange(90))
    y = 5 * code + x * code + np.cos(np.arange(90) * 7) / 10
    return pd.DataFrame({"y": y, "x": x, "g": pd.Series(labels).iloc[code].array, "h": "same"})


@pytest.mark.parametrize(
    "pair",
    [
        ([1, 2, 10], ["1", "2", "10"]),
        ([1, 2, 10], ["001", "2.0", " 10"]),
        ([1.0, 2.5, 0.1], pd.Categorical(["1", "2.5", "0.1"])),
        ([0.1, 1 / 3, 2.0], np.float32([0.1, 1 / 3, 2])),
        ([0.1, 0.2, 2.0], [Decimal("0.1"), Decimal("0.20"), Decimal(2)]),
        (IDS, list(map(str, IDS))),
        (DAYS, list(map(str, DAYS))),
        (pd.to_datetime(DAYS), list(map(str, DAYS))),
        (ZONED, ZONED.tz_convert("UTC").astype(str)),
        (pd.period_range("2024", periods=3, freq="M"), ["2024-01", "2024-02", "2024-03"]),
        (UUIDS, list(map(str, UUIDS))),
        ([True, False, "other"], ["True", "False", "other"]),
        (["a", "b", "c"], [b"a", b"b", b"c"]),
    ],
)
def test_either_type_finds_the_other(pair):
    for fitted, new in (pair, pair[::-1]):
        # A formula refuses text in a column that held numbers.
        formula = "y ~ x" if table(fitted).g.dtype.kind in "if" else "y ~ C(g)"
        for groups in ("g", ["h", "g"]):
            design, sample = learn(formula, table(fitted), groups=groups)
            encoded = design.encode(table(new), unseen="pooled")
            np.testing.assert_array_equal(encoded.groups, sample.groups)
            np.testing.assert_array_equal(encoded.x, sample.matrix())


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (["1", "2", "3"], ["01", "2", "4"], [-1, 1, -1]),
        ([1, 2, 3], ["4", "2", "other"], [-1, 1, -1]),
        ([0.1, 0.2, 0.3], [0.1000000001, 0.2, None], [-1, 1, -1]),
        ([0.1, 0.2, 0.3], ["0.1000000001", "0.2", None], [-1, 1, -1]),
        ([1, 2, 3], [None] * 3, [-1] * 3),
    ],
)
def test_new_labels_stay_unseen(fitted, new, expected):
    design, _ = learn("y ~ x", table(fitted), groups="g")
    assert design.encode(table(new)[:3], unseen="pooled").groups.tolist() == expected


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        (["a", "b", "c"], [0, 1, 2], "none can match"),
        (DAYS, ["1/1/24", "2/1/24", "3/1/24"], "none can match"),
        (ZONED, ZONED.tz_localize(None), "none can match"),
        (["07", "7", "8"], [7, 8, 8], "could be the fit's '07' or '7'"),
        (IDS, np.array(IDS, float), r"floats above 2\*\*53"),
        ([20240101, 20240102, 20240103], np.float32([20240101, 20240102, 20240103]), r"above 2\*\*24"),
    ],
)
def test_what_cannot_match_is_refused(fitted, new, message):
    with pytest.raises(DataError, match=message):
        learn("y ~ x", table(fitted), groups="g")[0].encode(table(new), unseen="pooled")


def test_scikit_learn_dask_and_a_holdout():
    data, text = table([1, 2, 10]), table(["1", "2", "10"])
    model = MultimodelRegressor("~ x", groups="g").fit(data[["x", "g"]], data.y)
    assert model.score(text[["x", "g"]], text.y) > 0.99
    same, other = (mmstats.cross_validate("y ~ x", data, "g", holdout=new).overall for new in (data, text))
    pd.testing.assert_frame_equal(same, other)
    dated = table(DAYS)
    result = mmstats.fit("y ~ x", dated, "g")
    np.testing.assert_allclose(result.predict(dd.from_pandas(dated, 2), "pooled").compute(), result.predict())
