"""Few events: against R's brglm2, and against the penalised likelihood maximised directly."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, log_expit

import mmstats
from tests.inference.references import DATA, EXPECTED, text

pytestmark = pytest.mark.filterwarnings("ignore:.*(separated|pruned)")


@pytest.mark.parametrize(
    ("family", "response"), [("binomial", "event"), ("probit", "event"), ("poisson", "rare")]
)
def test_a_separated_fit_is_brglms(family, response):
    result = mmstats.fit(f"{response} ~ x + z + t", DATA, family=family, select=False)
    np.testing.assert_allclose(result.params, EXPECTED["firth"][family]["coef"], rtol=1e-4)
    np.testing.assert_allclose(result.bse, EXPECTED["firth"][family]["se"], rtol=1e-4)
    assert "Firth's" in text(result)


def ratio(x, y, value):
    """The penalised likelihood ratio of "the last coefficient has this value"."""

    def loss(coefs):
        eta = x @ coefs
        prior = np.linalg.slogdet(x.T * (expit(eta) * expit(-eta)) @ x)[1]
        return -2 * log_expit(eta * (2 * y - 1)).sum() - prior

    held = optimize.minimize(lambda rest: loss(np.append(rest, value)), np.zeros(x.shape[1] - 1))
    return held.fun - optimize.minimize(loss, np.zeros(x.shape[1])).fun


@pytest.mark.parametrize(("rows", "events"), [(60, 0), (60, 1), (30000, 0), (30000, 1)])
def test_tests_and_intervals_come_from_the_profile(rows, events, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"z": rng.normal(size=rows), "t": (np.arange(rows) < 20) * 1})
    data["y"] = np.where(data.t, data.index < events, rng.binomial(1, expit(data.z)))
    x, y = np.column_stack([np.ones(rows), data.z, data.t]), data.y.to_numpy()
    result = mmstats.fit("y ~ z + t", data)
    assert result.tvalues["t"] ** 2 == pytest.approx(ratio(x, y, 0), rel=1e-3)
    for alpha, tolerance in ((0.05, 1e-3), (0.2, 0.05), (0.01, 0.05)):
        ratios = [ratio(x, y, end) for end in result.conf_int(alpha).loc["t"]]
        assert ratios == pytest.approx([stats.chi2.isf(alpha, 1)] * 2, rel=tolerance)
    assert result.conf_int(result.pvalues["t"]).loc["t", 1] == pytest.approx(0, abs=1e-4)
    result.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(mmstats.load(tmp_path / "model.json").tidy(), result.tidy())


def test_maximum_likelihood_stays_where_it_is_asked_for_or_events_are_enough():
    def log_odds_ratio(events, **options):
        data = {"y": [1] * events + [0] * (50 - events) + [1, 0] * 25, "t": [1] * 50 + [0] * 50}
        return mmstats.fit("y ~ t", data, **options).unpruned.params["t"]

    assert log_odds_ratio(1) == pytest.approx(np.log(1.5 / 49.5), rel=1e-5)
    assert log_odds_ratio(1, select=False) == pytest.approx(np.log(1 / 49))
    assert log_odds_ratio(8) == pytest.approx(np.log(8 / 42))


def test_a_fitted_risk_of_one_leaves_usable_errors():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.normal(size=(2, 500)).T, columns=["x", "z"])
    data["y"] = rng.random(500) < np.exp(-0.5 + 0.15 * data.x - 0.15 * data.z)
    with pytest.warns(mmstats.MMStatsWarning, match="out of range"):
        result = mmstats.fit("y ~ x + z", data, family="binomial(log)", select=False)
    assert result.predict().max() == pytest.approx(1)
    sandwich = mmstats.fit("y ~ x + z", data, family="poisson", select=False, cov_type="HC0")
    np.testing.assert_allclose(result.bse, sandwich.bse, rtol=0.3)
    assert "separated" not in text(result)
