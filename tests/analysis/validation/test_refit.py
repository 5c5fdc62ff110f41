import pickle

import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.analysis.validation.methods import Procedure


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "z": rng.uniform(1, 2, 400)}, index=rng.permutation(400))
    frame["g"], frame["kind"] = rng.choice(list("abc"), 400), rng.choice(list("uvw"), 400)
    frame["y"] = rng.poisson(frame.z * np.exp(0.5 * frame.x * (frame.g == "a")))
    frame.iloc[[3, 17], 0] = np.nan
    return frame


ROWS = np.arange(0, 398, 2)


def refit(result, rows, **changes):
    return Procedure.of(result).changed(**changes).fit(rows)


def predict(procedure, fitted, rows):
    repeat = procedure.fit(fitted)
    return repeat.predict(procedure.frame.take(rows), "pooled", **procedure.arguments(repeat)).to_numpy()


@pytest.mark.parametrize("groups", [None, "g", mmstats.KMeans(2, ["x"])])
def test_a_repeat_is_a_fit_of_those_rows(data, groups):
    def double(x):
        return 2 * x

    formula, given = "y ~ bs(x, df=4) + double(z) + kind", {"family": "poisson", "exposure": "z"}
    repeat = refit(mmstats.fit(formula, data, groups, **given), ROWS, merge=False)
    direct = mmstats.fit(formula, data.dropna().iloc[ROWS], groups, merge=False, **given)
    np.testing.assert_allclose(repeat.params, direct.params, atol=1e-10)


def test_arrays_follow_their_rows(data):
    named = mmstats.fit("y ~ x", data, "g", family="poisson", exposure="z", var_weights="z")
    z = data.z.to_numpy()
    arrays = mmstats.fit("y ~ x", data, data.g.to_numpy(), family="poisson", exposure=z, var_weights=z)
    one, other = (Procedure.of(result) for result in (named, arrays))
    np.testing.assert_allclose(predict(one, ROWS, ROWS + 1), predict(other, ROWS, ROWS + 1))


def test_the_pooled_model_does_not_take_the_groups_into_the_dot(data):
    result = mmstats.fit("y ~ .", data, "g")
    assert list(Procedure.of(result).pooled().fit(ROWS).params.index) == list(result.params.index)


@pytest.mark.parametrize("lacking", ["u", "w"])
def test_a_level_and_a_group_may_be_lacking(data, lacking):
    procedure = Procedure.of(mmstats.fit("y ~ x + C(kind, Treatment('u'))", data, "g", family="poisson"))
    rows = np.flatnonzero((procedure.frame.kind != lacking) & (procedure.frame.g != "b"))
    assert np.isfinite(predict(procedure, rows, np.arange(398))).all()


def test_weights_stand_for_repeated_rows(data):
    procedure = Procedure.of(mmstats.fit("y ~ x", data, family="poisson"))
    weighted = procedure.fit(ROWS, freq_weights=np.full(len(ROWS), 2))
    np.testing.assert_allclose(weighted.params, procedure.fit(np.tile(ROWS, 2)).params, atol=1e-6)


def test_a_pickled_result_can_be_repeated(data):
    result = mmstats.fit("y ~ x + C(kind, Treatment('v')) + C(g, Sum)", data)
    pd.testing.assert_series_equal(
        refit(pickle.loads(pickle.dumps(result)), ROWS).params, refit(result, ROWS).params
    )


def test_results_that_cannot_be_repeated(data):
    result = mmstats.fit("y ~ x", data, "g")
    with pytest.raises(mmstats.MMStatsError, match="whole result"):
        refit(result.models["M1"], ROWS)
    result.remove_data()
    with pytest.raises(mmstats.MMStatsError, match="needs the training rows"):
        refit(result, ROWS)
