"""The E step's value and derivatives, against SciPy's densities and finite differences."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from mmstats.engine.rows import MemoryRows
from mmstats.models.mixture import expectation
from mmstats.models.mixture.climb import Objective, evaluate
from mmstats.models.mixture.expectation import Request, expect, log_likelihood
from mmstats.models.mixture.parameters import build_mixture_problem

FAMILIES = ["gaussian", "binomial", "poisson", "gamma"]
COEFS = [[0.5, 0.8], [-0.3, -0.6]]


@pytest.fixture
def case(simulate, problem):
    def build(family, grouped=False, gated=False):
        rng = np.random.default_rng(1)
        x, y, _ = simulate(0, family, COEFS, 60)
        columns = {"freq_weights": rng.integers(1, 4, 60) * 1.0, "offset": rng.normal(size=60) / 5}
        if family == "binomial":
            columns["trials"] = rng.integers(1, 6, 60) * 1.0
            y = rng.binomial(columns["trials"].astype(int), 0.3 + 0.4 * y) / columns["trials"]
        elif family != "poisson":
            columns["var_weights"] = rng.uniform(0.5, 2, 60)
        member = np.arange(60) % 15 if grouped else np.arange(60)
        if gated:
            columns["gating"] = np.column_stack([np.ones(60), rng.normal(3, 2, 60)[member]])
        made = problem(x, y, family, groups=member if grouped else None, cuts=7, **columns)
        sample = build_mixture_problem(made, grouped)
        start = sample.pooled.take(np.zeros(3, dtype=int))
        return sample, start.moved(rng.normal(size=start.table.shape) / 3), x, y, member, columns

    return build


def differences(function, mixture):
    steps = 1e-5 * np.eye(mixture.table.size).reshape(-1, *mixture.table.shape)
    return np.array([(function(mixture.moved(s)) - function(mixture.moved(-s))) / 2e-5 for s in steps])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grouped", [False, True])
def test_log_likelihood_matches_scipy(case, family, grouped):
    sample, mixture, x, y, member, columns = case(family, grouped, gated=True)
    eta = sample.problem.basis.user_coefs(mixture.coefs) @ x.T + columns["offset"]
    variance = mixture.dispersion[:, None] / columns.get("var_weights", 1)
    log = {
        "gaussian": lambda: stats.norm.logpdf(y, eta, np.sqrt(variance)),
        "gamma": lambda: stats.gamma.logpdf(y, 1 / variance, scale=np.exp(eta) * variance),
        "poisson": lambda: stats.poisson.logpmf(y, np.exp(eta)),
        "binomial": lambda: stats.binom.logpmf(
            (y * columns["trials"]).round(), columns["trials"], special.expit(eta)
        ),
    }[family]()
    prior = special.log_softmax(mixture.gate @ sample.gating.columns(columns["gating"], 60), axis=0)
    if grouped:
        by_group = np.array([np.bincount(member, row * columns["freq_weights"]) for row in log])
        expected = special.logsumexp(by_group + prior[:, :15], axis=0).sum()
    else:
        expected = special.logsumexp(log + prior, axis=0) @ columns["freq_weights"]
    assert log_likelihood(sample, mixture) == pytest.approx(expected)
    assert expect(sample, mixture, Request()).llf == pytest.approx(expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("grouped", "gated"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("variational", [False, True])
def test_gradient_matches_differences(case, family, grouped, gated, variational):
    sample, mixture, *_ = case(family, grouped, gated)
    objective = Objective.weak(sample, 0.3)
    if variational:
        mixture = replace(mixture, covs=np.tile(0.05 * np.eye(2), (3, 1, 1)))
        objective = replace(objective, bounded=family == "binomial" and gated)
    numeric = differences(lambda moved: evaluate(sample, objective, moved).value, mixture)
    np.testing.assert_allclose(evaluate(sample, objective, mixture).gradient.ravel(), numeric, atol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize(("grouped", "gated"), [(False, False), (False, True), (True, False), (True, True)])
def test_observed_information_matches_differences(case, family, grouped, gated):
    sample, mixture, *_ = case(family, grouped, gated)
    objective = Objective.weak(sample)
    numeric = differences(lambda moved: evaluate(sample, objective, moved).gradient.ravel(), mixture)
    np.testing.assert_allclose(evaluate(sample, objective, mixture).observed, -numeric, atol=1e-5)


@pytest.mark.parametrize("grouped", [False, True])
def test_short_pieces_give_the_same_sums(simulate, problem, monkeypatch, grouped):
    x, y, _ = simulate(0, "gaussian", COEFS, 700)
    sample = build_mixture_problem(
        problem(x, y, "gaussian", groups=np.arange(700) % 9 if grouped else None), grouped
    )
    mixture = sample.pooled.halved(0).moved(np.array([[0.1], [-0.1]]))
    whole = expect(sample, mixture, Request())
    monkeypatch.setattr(expectation, "_PIECE_ENTRIES", 1)
    cut = expect(sample, mixture, Request())
    assert cut.llf == pytest.approx(whole.llf)
    np.testing.assert_allclose(cut.observed, whole.observed, atol=1e-8)


@pytest.mark.parametrize("grouped", [False, True])
def test_every_pass_pickles(simulate, fit, monkeypatch, grouped):
    visit, sent = MemoryRows._visit, []

    def through_pickle(self, function, units):
        sent.append(pickle.dumps(function))
        return visit(self, pickle.loads(sent[-1]), units)

    monkeypatch.setattr(MemoryRows, "_visit", through_pickle)
    groups = np.arange(200) % 20
    x, y, _ = simulate(0, "gaussian", [[3, 1], [-3, 1]], 200, groups % 2)
    rows = {"groups": groups} if grouped else {}
    assert fit(x, y, "gaussian", 2, restarts=2, cuts=3, **rows).mixture.size == 2
    assert max(map(len, sent)) < 200 * 8
