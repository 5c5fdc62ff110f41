"""The forest plot, actual against expected, and the lifts."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure

import mmstats
from mmstats import fit
from mmstats.errors import OptionError
from tests.tables.references import DATA

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")

RATES = fit("n ~ x + f", DATA, family="poisson", exposure="t")


def drawn(axes):
    return [line.get_ydata() for line in axes.lines], [
        bar.get_height() for bar in axes.figure.axes[1].patches
    ]


def test_a_forest_has_each_groups_own_odds_ratio_and_the_common_one():
    data = DATA.assign(g=DATA.g.replace({f"g{n:02}": f"c{n % 3}" for n in range(1, 13)}))
    result = fit("y ~ x", data, "g")
    axes = result.plot("forest", Figure())
    texts = [text.get_text() for text in axes.texts]
    for _, rows in data.groupby("g"):
        own = smf.logit("y ~ x", rows).fit(disp=0)
        assert "{:.2f} ({:.2f} to {:.2f})".format(*np.exp([own.params.x, *own.conf_int().loc["x"]])) in texts
        assert f"{rows.y.sum()} / {len(rows)}" in texts
    assert texts[-1].startswith(f"{np.exp(result.common.estimate['x']):.2f}") and axes.get_xscale() == "log"
    assert f"p = {result.heterogeneity.pvalue['x']:.3g}" in axes.get_title("left")
    with pytest.raises(OptionError, match=r"one of f\[T.b\] and f\[T.c\]"):
        fit("y ~ x + f", data, "g").plot("forest", Figure(), term="f")


def test_actual_against_expected_is_by_exposure():
    (actual, expected), sizes = drawn(RATES.plot("actual_expected", Figure(), by="h"))
    totals = DATA.assign(fitted=RATES.predict()).groupby("h")[["n", "fitted", "t"]].sum()
    np.testing.assert_allclose(
        [actual, expected, sizes], [totals.n / totals.t, totals.fitted / totals.t, totals.t]
    )


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (DATA.x.mask(DATA.index < 9), 11),
        (DATA.zip.astype(str), 40),
        (pd.Timestamp("2020") + pd.to_timedelta(DATA.index, "D").to_series(DATA.index), 10),
    ],
    ids=["number", "levels", "dates"],
)
def test_any_column_makes_a_few_bands(values, count):
    sizes = drawn(RATES.plot("actual_expected", Figure(), by="v", data=DATA.assign(v=values)))[1]
    assert len(sizes) == count and sum(sizes) == pytest.approx(DATA.t.sum())


def test_deciles_hold_equal_exposure():
    (_, expected), sizes = drawn(RATES.plot("deciles", Figure()))
    np.testing.assert_allclose(sizes, DATA.t.sum() / 10, rtol=0.03)
    assert (np.diff(expected) > 0).all()


def test_in_a_double_lift_the_better_model_follows_the_actual():
    other = RATES.update("~ . - x")
    (actual, ours, theirs), _ = drawn(RATES.plot("double_lift", Figure(), other=other))
    assert np.abs(ours - actual).sum() < np.abs(theirs - actual).sum() / 2
    np.testing.assert_allclose(
        drawn(RATES.plot("double_lift", Figure(), other=other.predict()))[0][2], theirs
    )


def test_every_spelling_of_leaving_a_centre_out_agrees():
    result = fit("y ~ x", DATA.assign(hospital=DATA.zip % 4))
    spellings = [{"cv": "hospital"}, {"split_by": "hospital"}, {"cv": "groups", "split_by": "hospital"}]
    first, *others = (mmstats.cross_validate(result, **each) for each in spellings)
    assert first.scheme == "each group left out in turn"
    for other in others:
        pd.testing.assert_frame_equal(other.gains, first.gains)
