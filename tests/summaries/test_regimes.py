"""Where the size of a problem chooses the method, the summary says so."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

import mmstats
from tests.inference.references import text

pytestmark = pytest.mark.filterwarnings("ignore", category=mmstats.MMStatsWarning)


@pytest.mark.parametrize("rows", [100, 200])
def test_a_crowded_model_is_named(rows, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 29))).add_prefix("x")
    mmstats.fit("y ~ .", data.assign(y=data.x0 + rng.normal(size=rows))).save(tmp_path / "model.json")
    assert ("few for so many terms" in text(mmstats.load(tmp_path / "model.json"))) == (rows == 100)


@pytest.mark.parametrize("groups", [5, 30])
def test_pairs_have_holms_adjustment_however_many_they_are(groups):
    data = {
        "y": np.random.default_rng(0).normal(np.arange(groups * 10) % groups),
        "g": np.arange(groups * 10) % groups,
    }
    table = mmstats.fit("y ~ 1", data, "g", merge=False).comparisons
    np.testing.assert_allclose(table.pvalue_adjusted, multipletests(table.pvalue, method="holm")[1])


def test_a_mixture_too_large_for_its_hessian_has_not_diverged():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(2000, 200))).add_prefix("x")
    data["y"] = 30 * (data.index % 2) + data.x0 + rng.normal(size=2000)
    result = mmstats.fit("y ~ .", data, components=2, select=False, merge=False, control={"restarts": 1})
    assert result.n_models == 2 and "Above 400 parameters" in text(result)
    assert "no single finite answer" not in text(result)
