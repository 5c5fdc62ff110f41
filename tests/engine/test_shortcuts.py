"""What is done for speed gives the answers of the plain way."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

import mmstats
from mmstats.engine.linalg import add_by, quick_root
from mmstats.families.wright import log_wright

SEEDS = st.integers(0, 2**32 - 1)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(SEEDS, st.integers(1, 6), st.sampled_from([3, 20]))
def test_a_stack_is_factored_as_each_matrix_alone(seed, width, size):
    rng = np.random.default_rng(seed)
    ranks = rng.integers(0, width + 3, size)
    x = rng.normal(size=(size, width + 2, width)) * (np.arange(width + 2) < ranks[:, None])[:, :, None]
    root = quick_root(matrices := x.mT @ x, least=1e-10)
    assert root.rank.tolist() == np.minimum(ranks, width).tolist()
    np.testing.assert_allclose(
        root.pseudo_inverse, np.linalg.pinv(matrices, 1e-12, True), rtol=1e-5, atol=1e-9
    )
    np.testing.assert_allclose(matrices @ root.null, 0, atol=1e-10)


def test_many_rows_are_added_by_their_owner():
    rng = np.random.default_rng(0)
    owner, values = rng.integers(0, 50, 3000), rng.normal(size=(3000, 2, 3))
    np.testing.assert_allclose(
        add_by(owner, values, 52), [values[owner == at].sum(axis=0) for at in range(52)]
    )


@pytest.fixture(scope="module")
def large():
    """A sample of every few rows misses the rare level, or finds it separated."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": np.sort(rng.normal(size=110_000)), "z": rng.lognormal(size=110_000)})
    data["rare"] = (rng.random(110_000) < 3e-4) * 1.0
    eta = 0.5 * data.x - 0.1 * data.z + data.rare - 0.5
    claims = rng.poisson(np.exp(eta))
    return data.assign(
        y=rng.binomial(1, special.expit(eta)), cost=rng.gamma(2, np.exp(eta)), premium=rng.gamma(claims)
    )


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("y", sm.families.Binomial()),
        ("y", sm.families.Binomial(sm.families.links.Probit())),
        ("cost", sm.families.Gamma(sm.families.links.Log())),
        ("premium", sm.families.Tweedie(var_power=1.5)),
    ],
)
def test_a_start_from_a_sample_ends_where_statsmodels_does(large, response, family):
    formula = f"{response} ~ x + z + rare"
    expected = smf.glm(formula, large, family=family).fit(tol=1e-12, tol_criterion="params")
    for data in (large, dd.from_pandas(large, npartitions=2)):
        result = mmstats.fit(formula, data, family=family, select=False)
        np.testing.assert_allclose(result.params, expected.params, rtol=1e-6)
        np.testing.assert_allclose(result.bse, expected.bse, rtol=1e-5)


@pytest.mark.parametrize(("mean", "alpha"), [(0.1, 20), (3, 0.5), (5000, 0.001), (3, 1e-9)])
def test_the_negative_binomials_alpha_is_the_likeliest(mean, alpha):
    rng = np.random.default_rng(2)
    y = rng.poisson(mean * rng.gamma(1 / alpha, alpha, 400))

    def loss(log_alpha):
        size = np.exp(-log_alpha)
        return -stats.nbinom.logpmf(y, size, size / (size + y.mean())).sum()

    best = optimize.minimize_scalar(loss, bounds=np.log([1e-6, 1e4]), options={"xatol": 1e-9})
    found = mmstats.fit("y ~ 1", {"y": y}, family="negative_binomial").family.alpha
    assert loss(np.log(found)) == pytest.approx(best.fun, abs=1e-5)


def test_the_series_for_light_clusters_is_cr2():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=900), "id": rng.integers(0, 150, 900)})
    data["y"] = data.x * rng.normal(size=150)[data.id] + rng.normal(size=900)
    x = sm.add_constant(data.x.to_numpy())
    bread, residuals = np.linalg.inv(x.T @ x), sm.OLS(data.y.to_numpy(), x).fit().resid
    scores = np.array(
        [
            x[at].T @ np.linalg.solve(linalg.sqrtm(np.eye(len(at)) - x[at] @ bread @ x[at].T), residuals[at])
            for at in data.groupby("id").indices.values()
        ]
    )
    np.testing.assert_allclose(
        mmstats.fit("y ~ x", data, clusters="id").cov_params(), bread @ scores.T @ scores @ bread, rtol=1e-9
    )


@pytest.mark.parametrize("power", [1.02, 1.1, 1.3, 1.5, 1.7, 1.9, 1.98])
def test_the_tweedie_series_is_read_from_its_polynomials(power):
    order, counts = (2 - power) / (power - 1), np.arange(1, 20_000)[:, None]
    # These put the series' largest term anywhere from the first to the thousandth.
    logs = (order + 1) * np.linspace(-5, np.log(1000), 200) + order * np.log(order)
    logs = logs[np.abs(logs) < 600]
    terms = counts * logs - special.gammaln(counts + 1) - special.gammaln(counts * order)
    exact = special.logsumexp(terms, axis=0)
    errors = (
        found - exact
        for found in (log_wright(order, np.exp(logs)), special.log_wright_bessel(order, 0, np.exp(logs)))
    )
    ours, scipys = (np.abs(each / (1 + np.abs(exact))).max() for each in errors)
    assert ours < max(1e-9, 2 * scipys) < 1e-7
