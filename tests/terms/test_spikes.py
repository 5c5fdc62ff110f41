"""Values at which the response leaves its curve."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mmstats

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def simulate(jump=3.0, rows=6000, seed=0):
    rng = np.random.default_rng(seed)
    x, years = rng.integers(0, 60, rows).astype(float), rng.uniform(0.1, 2, rows)
    eta = x / 30 - 2 + jump * (1 * (x == 17) - (x == 44))
    responses = {
        "normal": rng.normal(eta),
        "bad": rng.binomial(1, expit(eta)),
        "claims": rng.poisson(years * np.exp(eta)),
    }
    responses["amount"] = rng.poisson(np.exp(eta) / 5) * rng.lognormal(0, 2, rows)
    return pd.DataFrame(responses | {"x": x, "years": years, "eta": eta, "g": rng.integers(0, 3, rows)})


DATA = simulate()


def spikes(result):
    return {float(value[2:]) for value in result.effects().value if str(value).startswith("= ")}


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("normal", {}),
        ("bad", {}),
        ("claims", {"exposure": "years", "family": "poisson"}),
        ("normal", {"groups": "g"}),
    ],
)
def test_a_spike_has_its_own_effect_and_leaves_its_neighbours_alone(response, options):
    result = mmstats.fit(f"{response} ~ s(x)", DATA, **options)
    assert 17 in spikes(result) and len(spikes(result)) < 5
    eta = result.predict(pd.DataFrame({"x": [16.9, 17, 17.1], "years": 1, "g": 0}), which="linear")
    np.testing.assert_allclose(eta, np.array([0, 3, 0]) + 17 / 30 - 2, atol=0.5)
    assert result.tidy().query("term != 'Intercept'").pvalue.isna().all()


@pytest.mark.parametrize(("response", "family"), [("normal", None), ("bad", None), ("amount", "tweedie")])
def test_a_smooth_curve_seldom_has_spikes(response, family):
    found = [
        spikes(mmstats.fit(f"{response} ~ s(x)", simulate(0, 1000, seed), family=family))
        for seed in range(20)
    ]
    assert sum(map(bool, found)) <= 2


@pytest.mark.parametrize(
    "options", [{"select": False}, {"signs": {"x": 1}}, {"keep": "s(x)"}, {"clusters": "x"}, {"groups": "x"}]
)
def test_there_are_none_where_they_would_spoil_a_test_or_a_sign(options):
    assert not spikes(mmstats.fit("normal ~ s(x)", DATA, **options))


def test_they_are_the_same_on_dask_and_in_a_file(tmp_path):
    result = mmstats.fit("bad ~ s(x)", DATA)
    mmstats.fit("bad ~ s(x)", dd.from_pandas(DATA, npartitions=3)).save(tmp_path / "model.json")
    np.testing.assert_allclose(
        mmstats.load(tmp_path / "model.json").predict(DATA), result.predict(), rtol=1e-6
    )


def test_the_scale_of_sampling_weights_moves_no_knot():
    small = DATA.head(300)
    fits = [
        mmstats.fit("normal ~ s(x)", small.assign(w=small.years * scale), sampling_weights="w")
        for scale in (1, 1000)
    ]
    pd.testing.assert_series_equal(fits[0].params, fits[1].params)
