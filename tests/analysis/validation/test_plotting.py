import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mmstats
from mmstats.errors import OptionError


@pytest.fixture(scope="module")
def result():
    rng = np.random.default_rng(0)
    g, x, t = np.arange(450) % 3, rng.normal(size=450), rng.uniform(0.1, 9, 450)
    frame = pd.DataFrame({"g": np.array(["_a", "b", "c"])[g], "x": x, "t": t})
    frame["y"] = rng.poisson(t * np.exp(np.where(g == 1, -0.5, 0.5) * x))
    return mmstats.fit("y ~ x", frame, groups="g", family="poisson", exposure="t")


def names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_validation_plots_show_its_tables(result):
    found = mmstats.cross_validate(result, cv=3)
    ends = np.array(found.plot(ax=Figure()).collections[0].get_segments())[:, :, 0]
    assert ends == pytest.approx(100 * found.gains[["conf_low", "conf_high"]].to_numpy())
    ax = found.plot("groups", ax=Figure())
    deviance = found.by_group["deviance"].unstack()
    wanted = (deviance["multimodel"] - deviance["pooled"]).sort_values()
    assert names(ax) == wanted.index.tolist()
    assert ax.lines[1].get_xdata() == pytest.approx(wanted.to_numpy())
    rows = found.predictions
    (rate,) = found.plot("calibration", ax=Figure(), bins=1).lines[0].get_ydata()
    assert rate == pytest.approx(rows["observed"].sum() / rows["exposure"].sum())
    with pytest.raises(OptionError, match="metric must be"):
        found.plot("groups", ax=Figure(), metric="auc")


def test_stability_plots_show_its_tables(result):
    found = mmstats.stability(result, 4)
    assert [bar.get_width() for bar in found.plot(ax=Figure()).patches] == found.frequency.tolist()
    ax = found.plot("together", ax=Figure())
    assert np.array_equal(ax.images[0].get_array(), found.together.loc[names(ax), names(ax)])
    assert names(ax)[1] != "b"
    slopes = found.weights["estimate"].xs("x", level="column")
    assert found.plot("weights", ax=Figure(), column="x").lines[1].get_xdata() == pytest.approx(
        sorted(slopes)
    )
    legend = found.plot("weights", ax=Figure()).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["_a", "b", "c"]
