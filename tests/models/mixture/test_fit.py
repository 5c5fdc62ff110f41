"""Whole fits: what they find, what they do not depend on, and what they refuse."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

from mmstats.errors import DataError, LimitError, OptionError
from mmstats.models.mixture.climb import Objective, climb
from mmstats.models.mixture.fit import MixturePlan, fit_mixture
from mmstats.models.mixture.parameters import build_mixture_problem
from mmstats.results.adapter import statsmodels_family
from mmstats.selection.ard import Prior

APART = [[2, 1, 0], [-1, -1, 1]]


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma", "gamma(inverse)"])
def test_finds_two_components_of_three(simulate, fit, family):
    x, y, labels = simulate(0, family.split("(")[0], APART, 600)
    if "inverse" in family:
        x[:, 1:] = special.expit(x[:, 1:])
        y = np.random.default_rng(1).gamma(20, 1 / (20 * np.where(labels, 5 + x[:, 1], 1 + x[:, 2])))
    found = fit(x, y, family, 3, restarts=3)
    assert found.mixture.size == 2
    assert found.diagnostics.converged
    agree = np.mean(found.responsibilities.argmax(axis=1) == labels)
    assert max(agree, 1 - agree) > 0.8
    assert found.proportions[0] >= found.proportions[1]
    if "inverse" not in family:
        np.testing.assert_allclose(sorted(found.coefs.tolist(), reverse=True), APART, atol=0.3)


def test_estimates_and_errors_match_a_general_optimiser(simulate, fit):
    x, y, _ = simulate(1, "gaussian", [[1, 1], [-1, -1]], 300)
    found = fit(x, y, "gaussian", 2, select=False, merge=None)

    def loss(theta):
        log = stats.norm.logpdf(y, theta[:4].reshape(2, 2) @ x.T, np.exp(theta[4:6, None]))
        return -special.logsumexp(log + special.log_softmax([theta[6], 0])[:, None], axis=0).sum()

    best = optimize.minimize(loss, np.append(found.coefs.round().ravel(), np.zeros(3)))
    assert found.diagnostics.llf == pytest.approx(-best.fun, abs=1e-5)
    errors = np.sqrt(np.diag(np.linalg.inv(approx_hess(best.x, loss))))[:4].reshape(2, 2)
    for estimate, rows, expected in zip(found.estimates, found.rows, errors, strict=True):
        ours = np.sqrt(np.diag(found.problem.basis.to_user @ estimate.cov @ found.problem.basis.to_user.T))
        np.testing.assert_allclose(ours, expected * np.sqrt(rows / (rows - 2)), rtol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_one_component_is_the_glm(simulate, fit, family):
    x, y, _ = simulate(2, family, [[0.3, 0.5]])
    found = fit(x, y, family, 1, select=False)
    reference = sm.GLM(y, x, statsmodels_family(found.problem.family)).fit()
    np.testing.assert_allclose(found.coefs[0], reference.params, atol=1e-5)
    cov = found.problem.basis.to_user @ found.estimates[0].cov @ found.problem.basis.to_user.T
    np.testing.assert_allclose(cov, reference.cov_params(), rtol=1e-4, atol=1e-8)
    assert found.diagnostics.llf == pytest.approx(reference.llf)
    assert found.components[0].model.diagnostics.deviance == pytest.approx(reference.deviance)


def test_each_component_keeps_its_own_terms(simulate, fit):
    x, y, _ = simulate(0, "gaussian", [[4, 2, *[0] * 7], [-4, 0, 2, *[0] * 6]], 600)
    coefs = np.array(sorted(fit(x, y, "gaussian", 2, restarts=2).coefs.tolist(), reverse=True))
    np.testing.assert_allclose([coefs[0, 1], coefs[1, 2]], 2, atol=0.2)
    assert np.count_nonzero(coefs[:, 3:] == 0) >= 6


def test_order_units_and_blocks_change_nothing(simulate, fit):
    x, y, _ = simulate(3, "gaussian", APART, 300)
    order = np.random.default_rng(0).permutation(300)
    first = fit(x, y, "gaussian", 3, restarts=2)
    second = fit((x * [1, 1e4, 1e-3] + [0, 7, 0])[order], 1e5 * y[order], "gaussian", 3, restarts=2, cuts=4)
    assert second.diagnostics.llf + 300 * np.log(1e5) == pytest.approx(first.diagnostics.llf, abs=1e-3)
    assert [each.test.log_p for each in second.tests] == pytest.approx(
        [each.test.log_p for each in first.tests], 1e-4
    )
    assert first.tests[-1].replicates > 0
    np.testing.assert_allclose(
        second.responsibilities,
        first.responsibilities[order],
        atol=1e-4,
    )


def test_a_frequency_weight_is_a_repeated_row(simulate, fit):
    x, y, _ = simulate(4, "poisson", APART, 150)
    times = np.random.default_rng(0).integers(1, 4, 150)
    weighted = fit(x, y, "poisson", 3, restarts=2, freq_weights=times * 1.0)
    repeated = fit(np.repeat(x, times, axis=0), np.repeat(y, times), "poisson", 3, restarts=2)
    np.testing.assert_allclose(weighted.coefs, repeated.coefs, atol=1e-4)
    assert [t.test.log_p for t in weighted.tests] == pytest.approx(
        [t.test.log_p for t in repeated.tests], 1e-4
    )


def test_whole_groups_belong_together_across_blocks(simulate, fit):
    groups = np.arange(900) % 30
    x, y, labels = simulate(5, "binomial", [[0, 2], [0, -2]], 900, (groups >= 20) * 1)
    found = fit(x, y, "binomial", 2, groups=groups, cuts=7, restarts=2)
    np.testing.assert_array_equal(found.of_groups.argmax(axis=0)[groups], labels)
    assert found.proportions == pytest.approx([21 / 32, 11 / 32], abs=0.01)


def test_a_gate_learns_who_belongs_where(simulate, fit):
    rng = np.random.default_rng(0)
    z = rng.normal(50, 10, 800)
    x, y, _ = simulate(6, "gaussian", APART, 800, 1 * (rng.random(800) < special.expit((z - 55) / 5)))
    found = fit(x, y, "gaussian", 2, restarts=2, gating=np.column_stack([np.ones(800), z]))
    slope = found.gating.matrix @ (found.mixture.gate[1] - found.mixture.gate[0])[1:]
    assert slope == pytest.approx([0, 0.2], abs=0.04)


def test_two_hundred_components_empty_themselves(simulate, fit):
    x, y, _ = simulate(7, "gaussian", APART, 400)
    found = fit(x, y, "gaussian", 200, concentration=1e-6, merge=None, restarts=1)
    assert (found.mixture.size, found.emptied) == (2, 198)


def test_more_components_than_the_rows_can_fill(simulate, fit):
    x, y, _ = simulate(7, "gaussian", [[3, 1], [-3, 1]], 100)
    found = fit(x, y, "gaussian", 40, merge=None, restarts=1)
    assert 2 <= found.mixture.size == 40 - found.emptied
    assert found.rows.min() >= 6


def test_a_climb_leaves_the_pooled_saddle_point(simulate, problem):
    x, y, _ = simulate(8, "gaussian", [[0, 2], [0, -2]])
    sample = build_mixture_problem(problem(x, y, "gaussian"), False)
    objective = Objective.weak(sample)
    pooled = climb(sample, objective, sample.pooled, 1e-12, 50)
    found = climb(sample, objective, pooled.mixture.halved(0), 1e-3, 100)
    assert found.converged
    assert found.point.value > pooled.point.value + 50


def test_no_component_collapses_onto_a_few_rows(simulate, fit):
    for seed in range(5):
        x, y, _ = simulate(seed, "gaussian", [[0, 1]], 60)
        y[:5] = 3 - x[:5, 1]
        found = fit(x, y, "gaussian", 3, merge=None, select=False, restarts=4)
        assert found.rows.min() >= 6
        assert found.mixture.dispersion.min() > 1e-3


def test_no_component_collapses_onto_tied_responses(simulate, fit):
    x, y, _ = simulate(0, "gaussian", [[0, 1]], 300)
    y[:100] = 0.5
    found = fit(x, y, "gaussian", 2)
    assert found.met_collapse
    assert found.mixture.dispersion.min() > 0.01


def test_very_unequal_dispersions_are_estimated(fit):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(400), rng.normal(size=400)])
    y = np.where(np.arange(400) < 250, x[:, 1] + rng.normal(size=400), 3 + rng.normal(size=400) / 100)
    assert fit(x, y, "gaussian", 2).mixture.dispersion == pytest.approx([1, 1e-4], rel=0.3)


def test_a_component_of_zeros_is_held_finite(simulate, fit):
    x, y, _ = simulate(0, "poisson", [[3, 0.3]])
    y[:120] = 0
    found = fit(x, y, "poisson", 2, restarts=2)
    assert found.identification.held
    assert found.proportions == pytest.approx([0.7, 0.3], abs=0.02)
    assert np.abs(found.coefs).max() < 15


def test_weak_identification_is_flagged(simulate, fit):
    for family, weak in (("binomial", True), ("gaussian", False)):
        x, y, _ = simulate(0, family, [[0, 2, -2], [0, -1, 2]], 500)
        assert fit(x, y, family, 2, merge=None, restarts=2).identification.weak == weak


@settings(derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 10_000),
    family=st.sampled_from(["gaussian", "binomial"]),
    size=st.integers(2, 3),
    concentration=st.sampled_from([0.7, 1.0, 5.0]),
    grouped=st.booleans(),
)
def test_a_true_bound_never_falls(simulate, fit, seed, family, size, concentration, grouped):
    groups = np.arange(150) % 30
    x, y, _ = simulate(seed, family, APART, 150, groups % 2)
    options = {"select": "variational" if family == "binomial" else "laplace", "merge": None, "restarts": 1}
    with pytest.MonkeyPatch.context() as patch:
        # The bootstrap has no part in the bound, and would take most of the time.
        patch.setattr("mmstats.models.mixture.adequacy.MOST_ROWS", 0)
        rows = {"groups": groups} if grouped else {}
        found = fit(x, y, family, size, concentration=concentration, **options, **rows)
    values = found.trace
    assert len(values) > 2
    assert np.diff(values).min() > -1e-7


def test_the_bound_is_just_below_the_integral(simulate, problem):
    x, y, _ = simulate(0, "poisson", [[2.5], [0.5]], 120)
    posed = problem(x, y, "poisson", restarts=2)
    found, base = fit_mixture(posed, Prior(np.array([0.01])), MixturePlan(2)), posed.basis.base
    high, low = np.linspace(2, 3, 60), np.linspace(-0.3, 1.3, 60)
    share = np.linspace(0.2, 0.8, 40)[:, None, None, None]
    first, second = (stats.poisson.pmf(y, np.exp(level)[:, None]) for level in (high, low))
    log = np.log(share * first[:, None] + (1 - share) * second).sum(axis=-1)
    log += stats.norm.logpdf(high, base, 10)[:, None] + stats.norm.logpdf(low, base, 10)
    integral = special.logsumexp(log) + np.log(2 * (1 / 59) * (1.6 / 59) * (0.6 / 39))
    assert integral - 0.5 < found.diagnostics.log_evidence < integral


@pytest.mark.parametrize(
    ("family", "components", "rows", "error", "message"),
    [
        ("tweedie", 2, {}, OptionError, "cannot have the tweedie family"),
        ("poisson", 10**9, {}, LimitError, "at most 500"),
        ("poisson", 2, {"groups": np.arange(40) % 4, "gating": np.arange(40.0)[:, None]}, DataError, "vary"),
    ],
)
def test_refusals(simulate, fit, family, components, rows, error, message):
    x, y, _ = simulate(0, "poisson", APART, 40)
    with pytest.raises(error, match=message):
        fit(x, y, family, components, **rows)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("n", [4, 12])
def test_tiny_or_constant_data_give_one_model(simulate, fit, family, n):
    x, y, _ = simulate(0, family, [[0, 0.5]], n)
    for response in (y, np.ones(n), np.zeros(n)):
        found = fit(x, response, family, 5, restarts=2)
        assert found.mixture.size == 1
        assert np.isfinite(found.coefs).all()
