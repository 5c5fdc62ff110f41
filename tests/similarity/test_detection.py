import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import NormalIndPower, TTestIndPower

from mmstats.errors import OptionError
from mmstats.similarity import detectable_noncentrality, power, rows_needed

DIFFERENCE, COV = np.array([0.3, -0.1]), np.array([[0.04, 0.01], [0.01, 0.02]])


def test_one_coefficient_is_the_two_sample_test():
    assert power(0.5, 2 / 30) == pytest.approx(NormalIndPower().power(0.5, 30, 0.05))
    assert power(0.5, 2 / 10, 0.01, df_resid=18) == pytest.approx(TTestIndPower().power(0.5, 10, 0.01))
    assert rows_needed(0.2, 2 / 50, 50, power=0.9) == math.ceil(
        NormalIndPower().solve_power(0.2, None, 0.05, 0.9)
    )


def test_power_equals_simulation():
    draws = np.random.default_rng(0).multivariate_normal(DIFFERENCE, COV, 40_000)
    q = np.sum(draws @ np.linalg.inv(COV) * draws, axis=1)
    assert power(DIFFERENCE, COV) == pytest.approx(np.mean(q > stats.chi2.isf(0.05, 2)), abs=0.01)


@pytest.mark.parametrize("df_resid", [None, 12])
def test_power_runs_from_alpha_to_1(df_resid):
    assert [power(d, 1, df_resid=df_resid) for d in (0, 1e-9, 1e12)] == pytest.approx([0.05, 0.05, 1])
    assert power([0, 1], [1, 0], df_resid=df_resid) == 1


def test_rows_needed_are_the_fewest_that_suffice():
    rows = rows_needed(DIFFERENCE, COV, rows=100)
    assert power(DIFFERENCE, COV * 100 / (rows - 1)) < 0.8 <= power(DIFFERENCE, COV * 100 / rows)


@pytest.mark.parametrize("df", [0.5, 7, 2000])
def test_the_detectable_noncentrality_has_the_power_asked_for(df):
    size = detectable_noncentrality(df, power=0.99, alpha=1e-6)
    assert stats.ncx2.sf(stats.chi2.isf(1e-6, df), df, size) == pytest.approx(0.99)


def test_questions_without_an_answer_are_refused():
    with pytest.raises(OptionError, match="difference of 0"):
        rows_needed(0, 1, 100)
    with pytest.raises(OptionError, match="no test"):
        power(1, math.inf)
    with pytest.raises(OptionError, match="more than alpha"):
        detectable_noncentrality(2, power=0.01)
    with pytest.raises(OptionError, match="power must lie between 0 and 1, not 80"):
        rows_needed(1, 1, 100, power=80)
