"""A term that was dropped is not needed at prediction."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.cli import main
from mmstats.errors import DataError
from mmstats.sklearn import MultimodelRegressor

rng = np.random.default_rng(0)
# Each row comes with every value of z and a, which therefore explain nothing at all.
DATA = pd.DataFrame({"x": rng.normal(size=80), "g": np.arange(80) % 2})
DATA["y"] = DATA.x * (1 + DATA.g) + 8 * DATA.g + rng.normal(size=80) / 3
DATA = DATA.merge(pd.DataFrame({"z": [1.0, 2.0, 1.0, 2.0], "a": [*"uuvv"]}), how="cross")
FORMULA = "y ~ x * a + log(z)"
CHANGES = {
    "absent": lambda rows: rows.drop(columns=["z", "a"]),
    "missing": lambda rows: rows.assign(z=np.nan, a=None),
    "new level": lambda rows: rows.assign(a="new"),
    "infinite": lambda rows: rows.assign(z=0.0),
    "text": lambda rows: rows.assign(z="n/a"),
}


@pytest.fixture(scope="module", params=[{}, {"groups": "g"}, {"components": 2}], ids=str)
def result(request):
    found = mmstats.fit(FORMULA, DATA, **request.param)
    assert found.selected == ["x"]
    return found


@pytest.mark.parametrize("change", CHANGES)
def test_every_way_to_predict(result, change):
    new, expected = CHANGES[change](DATA), result.predict(DATA)
    bands = result.get_prediction(new).summary_frame()
    lazy = result.predict(dd.from_pandas(new, 2)).compute()
    for found in (result.predict(new), result.augment(new)[".fitted"], bands["mean"], lazy):
        np.testing.assert_array_equal(found, expected)
    assert (bands.filter(like="lower") == -np.inf).all(axis=None)
    assert (bands.filter(regex="upper|se") == np.inf).all(axis=None)


def test_whole_rows_keep_their_intervals_and_kept_terms_are_needed(result):
    new = DATA[:4].assign(z=[np.nan, 2, 1, 2], x=[*DATA.x[:3], np.nan])
    found, expected = (result.get_prediction(rows).summary_frame() for rows in (new, DATA[:4]))
    pd.testing.assert_frame_equal(found[1:3], expected[1:3])
    assert found.loc[3].isna().all()
    with pytest.raises(DataError, match="no column 'x'"):
        result.predict(DATA.drop(columns="x"))


def test_a_kept_interaction_needs_its_factors():
    result = mmstats.fit("y ~ x + z:a", DATA.assign(y=DATA.y + 9 * DATA.z * (DATA.a == "v")))
    assert result.predict(DATA.assign(a=None)).isna().all()


def test_the_command_line_and_scikit_learn(result, tmp_path):
    model, rows, out = (str(tmp_path / name) for name in ("model.json", "rows.csv", "out.csv"))
    result.save(model)
    estimator = MultimodelRegressor("~ x * a + log(z)").fit(DATA.drop(columns="y"), DATA.y)
    for change in ("absent", "missing", "new level"):
        CHANGES[change](DATA).to_csv(rows, index=False)
        assert main(["predict", model, rows, "-o", out]) == 0
        np.testing.assert_allclose(pd.read_csv(out).prediction, result.predict(DATA))
    new = DATA.drop(columns="y").assign(z=np.nan, a="new")
    np.testing.assert_allclose(estimator.predict(new), estimator.result_.predict())
