"""The full prior covariance that maximises the evidence."""

import numpy as np
import pytest
from scipy import optimize, stats

import mmstats
from benchmarks.collinear import full_prior_correlation
from mmstats.analysis.features import maximise_full_prior
from mmstats.errors import OptionError, UnavailableError


@pytest.mark.parametrize("sign", [1, -1])
def test_the_correlation_tends_to_minus_the_sign_of_the_weights(sign):
    gaps = [abs(full_prior_correlation((1, sign), rows) + sign) for rows in (50, 1000, 30_000)]
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < 1e-6


@pytest.mark.parametrize("size", [0.1, 3, 1000])
def test_the_search_ends_at_the_theorems_answer(size):
    rng = np.random.default_rng(0)
    root, coefs = rng.standard_normal((4, 4)) + 2 * np.eye(4), size * rng.standard_normal(4)
    cov = root @ root.T
    found = maximise_full_prior(coefs, cov)
    share = max(1 - 1 / (coefs @ np.linalg.solve(cov, coefs)), 0)
    assert found.converged and (np.diff(found.trace) > 0).all()
    np.testing.assert_allclose(
        found.covariance, share * np.outer(coefs, coefs), rtol=1e-3, atol=2e-4 * cov.max()
    )
    np.testing.assert_allclose(found.covariance @ found.precision, np.eye(4), atol=1e-4)


def test_a_general_optimiser_does_no_better():
    result = mmstats.fit("strength_mpa ~ cement + water + slag", mmstats.datasets.load("slump"))
    coefs, cov = result.unpruned.params.to_numpy()[1:], result.cov_params().to_numpy()[1:, 1:]

    def evidence(root):
        root = root.reshape(3, 3) * np.abs(coefs)[:, None]
        return stats.multivariate_normal(cov=cov + root @ root.T).logpdf(coefs)

    best = optimize.minimize(lambda root: -evidence(root), np.eye(3).ravel())
    prior = mmstats.full_covariance_prior(result)
    assert prior.log_bayes_factor == pytest.approx(-best.fun - evidence(np.zeros(9)), abs=1e-3)
    assert prior.rank == 1 and prior.covariance.index.tolist() == ["cement", "water", "slag"]


@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_refusals():
    x = np.arange(20.0)
    data = {"x": x, "y": np.sin(x), "event": x > 9, "twice": 2 * x}
    with pytest.raises(OptionError, match="one of its models"):
        mmstats.full_covariance_prior(mmstats.fit("y ~ x", data, x % 2))
    for formula, message in (("y ~ 1", "no feature"), ("event ~ x", "separated"), ("twice ~ x", "perfect")):
        with pytest.raises(UnavailableError, match=message):
            mmstats.full_covariance_prior(mmstats.fit(formula, data))
