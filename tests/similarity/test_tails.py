import math

import numpy as np
import pytest
from scipy import integrate, special, stats
from statsmodels.stats.multitest import multipletests

from mmstats.errors import OptionError
from mmstats.similarity import chi2_logsf, f_logsf, holm


def log_tail_by_quadrature(log_density, x):
    """Integrate the density relative to its value at x, in units of its rate of decay there."""
    scale = 1e-4 * x / (log_density(x) - log_density(1.0001 * x))
    area, _ = integrate.quad(lambda t: np.exp(log_density(x + scale * t) - log_density(x)), 0, np.inf)
    return log_density(x) + math.log(area * scale)


@pytest.mark.parametrize("df", [0.3, 1, 4.5, 60])
def test_tails_equal_scipy_where_it_holds(df):
    x = np.array([1e-3, 1, 30, 900, 1200])
    assert chi2_logsf(x, df) == pytest.approx(stats.chi2.logsf(x, df), rel=1e-10, abs=0)
    assert f_logsf(x, df, 150.5) == pytest.approx(stats.f.logsf(x, df, 150.5), rel=1e-10, abs=0)


@pytest.mark.parametrize("x", [1500.0, 1e5, 1e9])
def test_far_tails_equal_closed_forms(x):
    assert chi2_logsf(x, 1) == pytest.approx(math.log(2) + special.log_ndtr(-math.sqrt(x)), rel=1e-14)
    assert chi2_logsf(x, 4) == pytest.approx(math.log1p(x / 2) - x / 2, rel=1e-14)
    for df_resid in (500, 1e9):
        assert f_logsf(x, 2, df_resid) == pytest.approx(
            -df_resid / 2 * math.log1p(2 * x / df_resid), rel=1e-12
        )
    assert f_logsf(x / 3, 3, math.inf) == pytest.approx(chi2_logsf(x, 3), rel=1e-12)


@pytest.mark.parametrize("df_resid", [1e16, 1e22, math.inf])
def test_f_tends_to_chi_squared(df_resid):
    x = np.array([0.5, 8, 100])
    assert f_logsf(x / 3, 3, df_resid) == pytest.approx(stats.chi2.logsf(x, 3), rel=1e-10)


@pytest.mark.parametrize(("x", "df"), [(5000.0, 7.3), (9000.0, 3000)])
def test_far_tails_equal_quadrature(x, df):
    expected = log_tail_by_quadrature(lambda q: stats.chi2.logpdf(q, df), x)
    assert chi2_logsf(x, df) == pytest.approx(expected, abs=1e-7)
    expected = log_tail_by_quadrature(lambda q: stats.f.logpdf(q, df, 2e4), x / df)
    assert f_logsf(x / df, df, 2e4) == pytest.approx(expected, abs=1e-7)


def test_arrays_broadcast_and_agree_with_scalars():
    x, df = [-1e-12, 0, 2, 1e4, math.inf, math.nan], [0, 1, 2.5]
    for tail, more in ((chi2_logsf, ()), (f_logsf, (900,))):
        table = tail(np.array(x)[:, None], df, *more)
        np.testing.assert_allclose(table, [[tail(value, k, *more) for k in df] for value in x], rtol=1e-14)
        assert (table[:2, 1:] == 0).all()
        assert (table[4] == -math.inf).all()
        assert np.isnan(table[5]).all()
        assert np.isnan(table[:4, 0]).all()


def test_holm_equals_statsmodels():
    p = np.random.default_rng(0).uniform(size=30) ** 5
    assert np.exp(holm(np.log(p))) == pytest.approx(multipletests(p, method="holm")[1])


def test_holm_keeps_tiny_values_and_skips_nan():
    np.testing.assert_allclose(holm([-9000, math.nan, -8000]), [-9000 + math.log(2), math.nan, -8000])
    assert holm([]).shape == (0,)


def test_holm_of_part_of_a_family_is_never_below_that_of_the_whole():
    rng = np.random.default_rng(1)
    log_p = np.sort(6 * np.log(rng.uniform(size=40)))
    whole = holm(log_p)
    assert holm(log_p[:9], total=40) == pytest.approx(whole[:9])
    for _ in range(20):
        part = rng.choice(40, 9, replace=False)
        assert (holm(log_p[part], total=40) >= whole[part]).all()
    with pytest.raises(OptionError, match="fewer than the 40"):
        holm(log_p, total=3)
