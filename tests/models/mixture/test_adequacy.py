"""The tests that decide how many components stay. benchmarks/mixtures.py runs the long simulations."""

import numpy as np
import pytest
from scipy import special, stats

from mmstats.models.mixture import adequacy as bootstrap


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_one_true_component_is_rarely_split(simulate, fit, family):
    fits = [fit(*simulate(s, family, [[0.3, 0.6]], 200)[:2], family, 3, restarts=1) for s in range(12)]
    assert sum(found.mixture.size > 1 for found in fits) <= 2
    assert 0.3 < np.mean([np.exp(found.tests[0].test.log_p) for found in fits]) < 0.85


def test_two_logistic_components_are_found(simulate, fit):
    x, y, _ = simulate(0, "binomial", [[0, 2, -2, 1], [0, -1, 2, 2]], 1500)
    found = fit(x, y, "binomial", 3, restarts=3)
    assert found.mixture.size == 2
    assert [each.test.rejects(0.05) for each in found.tests] == [True, False]


def test_intervals_cover(simulate, fit):
    truth, covered = np.array([[2, 1], [-1, -1]]), []
    for seed in range(40):
        x, y, _ = simulate(seed, "gaussian", truth, 300)
        found = fit(x, y, "gaussian", 2, select=False, restarts=1)
        basis = found.problem.basis
        for estimate in found.estimates:
            coefs, errors = (
                basis.user_coefs(estimate.coefs),
                np.sqrt(np.diag(basis.to_user @ estimate.cov @ basis.to_user.T)),
            )
            covered += list(np.abs(coefs - truth[int(coefs[0] < 0.5)]) < 1.96 * errors)
    assert 0.9 <= np.mean(covered) < 1


@pytest.mark.parametrize("merge", ["pairwise", "clique"])
def test_surplus_components_are_merged(simulate, fit, merge):
    groups = np.arange(600) % 60
    x, y, _ = simulate(1, "poisson", [[2, 0.3], [0, 0.3]], 600, groups % 2)
    found = fit(x, y, "poisson", 6, merge=merge, groups=groups, restarts=1)
    assert found.mixture.size == 2
    assert found.merges[0].size + found.emptied == 6
    assert (max(len(step.chosen) for step in found.merges) > 2) == (merge == "clique")


def test_unmerged_components_stay_with_large_pvalues(simulate, fit):
    x, y, _ = simulate(1, "poisson", [[1, 0.3]])
    found = fit(x, y, "poisson", 3, merge=None, select=False, restarts=2)
    assert (found.mixture.size, found.merges) == (3, [])
    assert [test.size for test in found.tests] == [2, 3]
    assert found.tests[-1].test.log_p_adjusted == max(each.test.log_p for each in found.tests) > np.log(0.05)


def test_auto_counts_three(simulate, fit):
    x, y, _ = simulate(0, "gaussian", [[5, 1], [0, -1], [-5, 1]], 450)
    found = fit(x, y, "gaussian", None, restarts=2)
    assert found.mixture.size == 3
    assert {start.components for start in found.starts} == {2, 3, 4}


def test_large_data_use_the_bound_alone(simulate, fit, monkeypatch):
    monkeypatch.setattr(bootstrap, "MOST_ROWS", 100)
    x, y, _ = simulate(0, "gaussian", [[2, 1], [-2, 1]])
    found = fit(x, y, "gaussian", 3, restarts=2)
    assert found.mixture.size == 2
    assert [test.replicates for test in found.tests] == [0, 0]


def test_marginal_likelihood_matches_quadrature(simulate, fit):
    x, y, _ = simulate(0, "poisson", [[2.5], [0.5]], 120)
    found = fit(x, y, "poisson", 2, select=False)
    base = found.problem.basis.base
    high, low, odds = np.linspace(2, 3, 60), np.linspace(-0.3, 1.3, 60), np.linspace(-1.5, 1.5, 40)
    share = special.expit(odds)[:, None, None, None]
    first, second = (stats.poisson.pmf(y, np.exp(level)[:, None]) for level in (high, low))
    log = np.log(share * first[:, None] + (1 - share) * second).sum(axis=-1)
    log += np.log(sum(np.outer(*(stats.norm.pdf(w, base, sd) for w in (high, low))) / 2 for sd in (10, 2)))
    log += stats.norm.logpdf(odds, 0, 1.5 * np.sqrt(2))[:, None, None]
    integral = special.logsumexp(log) + np.log((1 / 59) * (1.6 / 59) * (3 / 39))
    assert found.diagnostics.log_evidence - np.log(2) == pytest.approx(integral, abs=0.1)
