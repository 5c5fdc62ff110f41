import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, special, stats

from benchmarks.null_scores import CASES, simulate
from mmstats.errors import OptionError
from mmstats.similarity import critical_s_score, critical_statistic, s_score_null

SHAPES = [(1, None), (4.5, None), (3, 8), (10, 1e7)]


def law_of_q(df, df_resid):
    return stats.chi2(df) if df_resid is None else stats.f(df, df_resid, scale=df)


@pytest.mark.parametrize(("df", "df_resid"), SHAPES)
def test_the_null_is_the_law_of_q_transformed(df, df_resid):
    null, q = pickle.loads(pickle.dumps(s_score_null(df, df_resid))), law_of_q(df, df_resid)
    s = np.array([1e-30, 0.01, 0.5, 1 - 1e-9])
    assert null.cdf(s) == pytest.approx(q.sf(-2 * np.log(s)), rel=1e-7, abs=0)
    assert null.sf(s) == pytest.approx(q.cdf(-2 * np.log(s)), rel=1e-7, abs=0)
    assert null.pdf(s) == pytest.approx(2 / s * q.pdf(-2 * np.log(s)), rel=1e-6, abs=0)
    assert null.ppf(null.cdf(s[:3])) == pytest.approx(s[:3], rel=1e-7, abs=0)
    assert null.isf(null.sf(s[1:])) == pytest.approx(s[1:], rel=1e-7, abs=0)
    assert null.cdf([-1, 0, 1, 2]).tolist() == [0, 0, 1, 1]
    assert critical_s_score(df, 0.01, df_resid) == pytest.approx(math.exp(-q.isf(0.01) / 2))


@pytest.mark.parametrize(("df", "df_resid"), SHAPES)
def test_moments_and_draws(df, df_resid):
    null, q = s_score_null(df, df_resid), law_of_q(df, df_resid)
    first, second = (
        integrate.tanhsinh(lambda x, n=n: np.exp(-n * x / 2) * q.pdf(x), 0, 200).integral for n in (1, 2)
    )
    assert (null.mean(), null.var()) == pytest.approx((first, second - first**2), rel=1e-6)
    assert stats.kstest(-2 * np.log(null.rvs(2000, random_state=0)), q.cdf).pvalue > 0.01


def test_the_far_tail():
    q = -2 * math.log(1e-320)
    assert s_score_null(1).logcdf(1e-320) == pytest.approx(math.log(2) + special.log_ndtr(-math.sqrt(q)))
    assert s_score_null(2).ppf(1e-300) == pytest.approx(1e-300, rel=1e-9, abs=0)
    assert critical_statistic(5000) == pytest.approx(stats.chi2.isf(0.05, 5000))
    assert (s_score_null(5000).rvs(5, random_state=0) > 0).all()


@pytest.mark.parametrize("arguments", [(0,), (math.nan,), ("3",), (2, 1.0), (2, 0.05, 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(OptionError, match=r"must (be a finite number above 0|lie between 0 and 1), not"):
        critical_s_score(*arguments)


@pytest.mark.parametrize(("family", "features"), CASES)
def test_scores_of_statsmodels_fits_follow_the_null(family, features):
    simulated = simulate(family, features, runs=120)
    assert simulated.fit_pvalue() > 0.01
    # The check has teeth: it sees degrees of freedom that are wrong.
    assert replace(simulated, df=simulated.df + 2).fit_pvalue() < 0.01
