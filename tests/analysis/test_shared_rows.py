import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmstats
from mmstats import compare, fit


@pytest.fixture(params=["measured", "binary"])
def data(request):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "y"])
    return frame if request.param == "measured" else frame.assign(y=(frame.y > frame.a) * 1)


@pytest.fixture
def loaded(tmp_path):
    def save_and_load(result):
        result.save(tmp_path / "model.json")
        return mmstats.load(tmp_path / "model.json")

    return save_and_load


def test_fits_of_the_same_rows_are_refused(data, loaded):
    first = fit("y ~ a", data)
    for second in (
        first,
        fit("y ~ a + b", data),
        fit("y ~ b", data.set_axis([0] * 200)),
        fit("y ~ a", data[data.b > 0]),
        fit("y ~ a + b", data.sample(frac=1, random_state=0, ignore_index=True)),
        (smf.logit if data.y.nunique() == 2 else smf.ols)("y ~ a", data).fit(),
        loaded(first),
        loaded(fit("y ~ a + b", data)),
    ):
        with pytest.raises(mmstats.MMStatsError, match="M1 and M2 were fitted on the same rows"):
            compare(first, second)


def test_two_experiments_of_one_design_are_compared(data, loaded):
    first, second = fit("y ~ a", data), fit("y ~ a", data.assign(y=data.y.to_numpy()[::-1]))
    assert compare(loaded(first), second).pvalue.item() == pytest.approx(compare(first, second).pvalue.item())


def test_tables_of_counts_are_compared(loaded):
    def arm(events, others):
        return fit("y ~ 1", {"y": [1] * events + [0] * others})

    assert compare(arm(30, 70), arm(30, 170)).pvalue.item() < 0.01
    assert compare(arm(30, 70), loaded(arm(30, 70))).pvalue.item() == pytest.approx(1)
    cells = pd.DataFrame({"y": [0, 1] * 10, "dose": np.arange(20) // 2, "men": 20, "women": [10, 30] * 10})
    men, women = (fit("y ~ dose", cells, freq_weights=name) for name in ("men", "women"))
    assert compare(men, women).pvalue.item() < 0.01


@pytest.mark.parametrize("pattern", [[0, 1], [1, 0, 0, 0]])
def test_two_matched_studies_are_compared(pattern):
    rng = np.random.default_rng(0)
    one, other = (pd.DataFrame({"y": np.resize(pattern, 200), "a": rng.normal(size=200)}) for _ in range(2))
    assert compare(fit("y ~ a", one), fit("y ~ a", other)).pvalue.item() > 0.01
    assert compare(*(smf.logit("y ~ a", study).fit() for study in (one, other[:120]))).pvalue.item() > 0.01


def test_a_subset_of_rows_sorted_by_outcome_is_refused(data):
    data = data.sort_values("y")
    with pytest.raises(mmstats.MMStatsError, match="same rows"):
        compare(fit("y ~ a", data), fit("y ~ a + b", data.assign(b=data.b.mask(data.b > 1))))
