import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from mmstats.display.plots.estimates import interval_rows
from mmstats.display.plots.performance import Scored, binned_means, lift, shares_from_top


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 10_000))
def test_roc_equals_scikit_learns_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    y, score, weight = rng.permutation(40) % 2, rng.integers(0, 9, 40) / 10, rng.uniform(0.1, 3, 40)
    false, true, _ = roc_curve(y, score, sample_weight=weight, drop_intermediate=False)
    x, up = shares_from_top(score, weight * (1 - y), weight * y)
    assert x == pytest.approx(false)
    assert up == pytest.approx(true)


def test_calibration_equals_scikit_learns():
    rng = np.random.default_rng(0)
    p = rng.random(500)
    y = (rng.random(500) < p) * 1.0
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy="quantile")
    assert np.array(binned_means(Scored(y, p, np.ones(500)), 10)) == pytest.approx(
        np.array([predicted, observed])
    )


def test_a_perfect_ranking_lifts_by_the_inverse_of_the_event_rate():
    y = (np.arange(100) < 25) * 1.0
    share, height = lift({"m": Scored(y, y, np.ones(100))}, "", Figure()).lines[0].get_data()
    assert height == pytest.approx(np.minimum(4, 1 / share))


def test_a_legend_keeps_a_leading_underscore_and_one_wild_interval_does_not_set_the_scale():
    table = pd.DataFrame({"row": list("aabb"), "series": ["_x", "$y$"] * 2, "centre": [1.0, 2, 1, 2]})
    reach = np.array([1, 1, 1, 1e6])
    ax = interval_rows(
        table.assign(low=table["centre"] - reach, high=table["centre"] + reach), "", "", Figure()
    )
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_x", r"\$y\$"]
    assert ax.get_xlim() == pytest.approx((0, 3), abs=0.2)
