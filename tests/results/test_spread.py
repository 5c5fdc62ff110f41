import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.errors import UnavailableError


def test_a_mixture_of_groups_reads_like_a_multilevel_result():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=400), "g": np.arange(400) % 10})
    data["y"] = np.where(data.g < 7, 2, -1) * data.x + rng.normal(size=400)
    mixture, known = (
        mmstats.fit("y ~ x", data, "g", components=2),
        mmstats.fit("y ~ x", data, "g", alpha=0.001),
    )
    pd.testing.assert_series_equal(mixture.assignment, known.assignment)
    assert mixture.heterogeneity.loc["x", "status"] == "varies"
    assert mixture.heterogeneity.loc["x", "sd"] == pytest.approx(3 * np.sqrt(0.21) * data.x.std(), rel=0.1)
    assert mixture.bounds(0.001) == pytest.approx(known.bounds(), rel=0.2)


def test_a_mixture_of_rows_has_no_assignment():
    x = np.linspace(0, 1, 50)
    result = mmstats.fit("y ~ x", {"x": x, "y": 5 * x + np.sin(99 * x)}, components=1)
    assert result.heterogeneity.to_dict("list") == {"status": ["shared"] * 2, "sd": [0, 0]}
    assert not hasattr(result, "assignment")
    with pytest.raises(UnavailableError, match="without groups"):
        _ = result.assignment
