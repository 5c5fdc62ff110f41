import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import mmstats
from mmstats.errors import MMStatsError, OptionError, UnavailableError


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=300), "w": rng.choice([0.1, 10], 300), "g": np.arange(300) % 10}
    )
    frame["n"] = rng.poisson(frame.w * np.exp(frame.x))
    return frame.assign(y=frame.x + rng.normal(size=300) / np.sqrt(frame.w))


@pytest.fixture(scope="module")
def both(data):
    theirs = smf.glm("n ~ x", data, family=sm.families.Poisson(), exposure=data.w).fit(tol=1e-12)
    return mmstats.fit("n ~ x", data, family="poisson", exposure="w", select=False), theirs


@pytest.mark.parametrize("which", [None, "mean", "linear"])
@pytest.mark.parametrize("transform", [True, False])
def test_predictions_are_statsmodels(data, both, which, transform):
    exog = data[:4] if transform else both[1].model.exog[:4]
    given = {"exog": exog, "transform": transform, "exposure": data.w[:4].to_numpy()}
    ours, theirs = (fit.get_prediction(**given, which=which, row_labels=list("abcd")) for fit in both)
    pd.testing.assert_frame_equal(ours.summary_frame(), theirs.summary_frame(), rtol=1e-5)
    np.testing.assert_allclose(*(fit.predict(**given, which=which or "mean") for fit in both), rtol=1e-5)
    if which is None:
        np.testing.assert_allclose(ours.var_pred_mean, theirs.var_pred_mean, rtol=1e-5)
        np.testing.assert_allclose(ours.linpred.conf_int(), theirs.linpred.conf_int(), rtol=1e-5)


def test_other_spellings(data, tmp_path):
    result = mmstats.fit("y ~ x", data)
    np.testing.assert_allclose(result.get_distribution(exog=data).mean(), result.predict())
    assert str(result.summary2(title="Mine", alpha=0.1, yname=None)).startswith("Mine")
    assert result.cov_kwds["use_t"]
    result.save(fname=tmp_path / "model.json", remove_data=True)
    assert result.training is None
    assert mmstats.load(tmp_path / "model.json").params.equals(result.params)


@pytest.mark.parametrize(
    "call",
    [
        lambda r, d: r.predict(d, exog=d),
        lambda r, d: r.predict(d, linear=True),
        lambda r, d: r.predict(np.ones((2, 2)), transform=False),
        lambda r, d: r.predict(np.ones((2, 3)), transform=False, exposure=1),
        lambda r, d: r.predict(np.ones((2, 2)), transform=False, exposure=-1),
        lambda r, d: r.predict(np.ones((2, 2))),
        lambda r, d: r.get_prediction(d, average=True),
        lambda r, d: r.get_prediction(d, which="var_unscaled"),
        lambda r, d: r.get_prediction(d, row_labels=["a"]),
        lambda r, d: r.get_prediction(d).conf_int(method="delta"),
        lambda r, d: r.summary("y"),
        lambda r, d: r.summary(xname=["a", "b"]),
        lambda r, d: r.summary2(float_format="%.2f"),
        lambda r, d: r.save(),
    ],
)
def test_what_is_not_supported_is_refused(data, both, call):
    with pytest.raises(MMStatsError):
        call(both[0], data)


def test_intervals_for_new_values_are_weighted_least_squares(data):
    result = mmstats.fit("y ~ x", data, var_weights="w", select=False)
    expected = (
        smf.wls("y ~ x", data, weights=data.w).fit().get_prediction(data, weights=data.w).summary_frame()
    )
    for new in (data, None):
        pd.testing.assert_frame_equal(result.get_prediction(new).summary_frame(), expected)


@pytest.mark.parametrize("options", [{}, {"groups": "g"}, {"components": 1}])
def test_intervals_for_new_values_need_their_weights(data, options):
    result = mmstats.fit("y ~ x", data, var_weights="w", **options)
    low, high = result.get_prediction(data).conf_int(obs=True).T
    assert ((low < data.y) & (data.y < high)).groupby(data.w).mean().between(0.9, 0.99).all()
    unnamed = mmstats.fit("y ~ x", data, var_weights=data.w.to_numpy(), **options)
    for prediction in (result.get_prediction(data.drop(columns="w")), unnamed.get_prediction(data)):
        assert "obs_ci_lower" not in prediction.summary_frame()
        with pytest.raises(UnavailableError, match="var_weights"):
            prediction.conf_int(obs=True)
    if options:
        with pytest.raises(OptionError, match=r"tidy\(alpha\)"):
            result.summary(alpha=0.1)


def test_cov_type_can_be_set_as_in_statsmodels():
    result = mmstats.fit("y ~ x", {"x": [1, 2, 3, 4, 5, 6], "y": [1.0, 2.5, 2.8, 4.4, 4.9, 6.3]})
    result.cov_type = "HC0"
    assert result.cov_type == "HC0"
