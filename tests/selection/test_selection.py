"""The evidence and its maximum, against closed forms, quadrature and a general optimiser."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import mmstats
from mmstats.errors import OptionError
from mmstats.inference.unpruned import fit_unpruned
from mmstats.selection.ard import Prior, fit_ard
from mmstats.selection.evidence import Noise, SingleEvidence

NAMES = list("abcde")


def sample(seed, rows=120, logistic=False, weights=(1, -0.5, 0.15, 0, 0)):
    """Standardised, mildly correlated features, so that the precisions apply to the columns as they are."""
    rng = np.random.default_rng(seed)
    x = stats.zscore(rng.standard_normal((rows, 5)) + 0.5 * rng.standard_normal((rows, 1)))
    eta = 0.3 + x @ weights
    y = rng.binomial(1, special.expit(eta)) if logistic else rng.normal(eta, 1.3)
    return pd.DataFrame(x, columns=NAMES).assign(y=y, g=rng.choice(list("pqr"), rows))


def gaussian_evidence(y, x, variances, dispersion):
    """The density of y, with a flat prior on the intercept."""
    cov, ones = dispersion * np.eye(len(y)) + x * variances @ x.T, np.ones(len(y))
    pull = np.linalg.solve(cov, ones)
    density = stats.multivariate_normal(
        ones * (pull @ y / pull.sum()), stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
    )
    return density.logpdf(y) + np.log(2 * np.pi / pull.sum()) / 2


def quadrature_evidence(data, precision):
    """A logistic model of a and b, integrated over a grid that covers the posterior."""
    x = np.column_stack([np.ones(len(data)), data[["a", "b"]]])
    axis = np.linspace(-3, 3, 37)
    grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    likelihood = special.log_expit(grid @ x.T * (2 * data["y"].to_numpy() - 1)).sum(axis=1)
    prior = stats.norm.logpdf(grid[:, 1:], scale=np.asarray(precision) ** -0.5).sum(axis=1)
    return special.logsumexp(likelihood + prior) + 3 * np.log(axis[1] - axis[0])


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_evidence_is_the_closed_form_at_its_maximum(seed):
    data = sample(seed, rows=60)
    result = mmstats.fit("y ~ a + b + c + d + e", data)
    y, x = data["y"].to_numpy(), data[NAMES].to_numpy()
    variances = 1 / result.relevance["precision"][NAMES].to_numpy()
    assert result.log_evidence == pytest.approx(gaussian_evidence(y, x, variances, result.scale), abs=1e-7)
    best = optimize.minimize(
        lambda v: -gaussian_evidence(y, x, v[:5], v[5]),
        np.ones(6),
        bounds=[(0, None)] * 5 + [(0.1, None)],
        options={"ftol": 1e-14, "gtol": 1e-7},
    )
    np.testing.assert_allclose([*variances, result.scale], best.x, rtol=1e-3, atol=1e-5)


def test_a_log_bayes_factor_is_the_evidence_lost_without_the_term():
    data = sample(0, rows=60)
    result = mmstats.fit("y ~ a + b + c + d + e", data)
    y, x = data["y"].to_numpy(), data[NAMES].to_numpy()
    relative = 1 / result.relevance["precision"][NAMES].to_numpy() / result.scale
    for j, name in enumerate(NAMES):
        rest = relative * (np.arange(5) != j)
        best = optimize.minimize_scalar(
            lambda s, v=rest: -gaussian_evidence(y, x, s * v, s), bounds=(0.1, 20)
        )
        lost = result.relevance.loc[name, "log_bayes_factor"]
        assert lost == pytest.approx(result.log_evidence + best.fun, abs=1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_logistic_evidence_against_quadrature(seed):
    data = sample(seed, logistic=True, weights=(1, -1, 0, 0, 0))
    laplace, bound = (mmstats.fit("y ~ a + b", data, select=name) for name in ("laplace", "variational"))
    exact = [quadrature_evidence(data, fit.relevance["precision"][1:]) for fit in (laplace, bound)]
    assert laplace.log_evidence == pytest.approx(exact[0], abs=0.05)
    assert exact[1] - 1 < bound.log_evidence < exact[1]


def test_logistic_precisions_are_close_to_a_direct_maximum():
    data = sample(1, rows=600, logistic=True, weights=(1, -0.5, 0.4, 0, 0))
    result = mmstats.fit("y ~ a + b + c", data)
    x, y = np.column_stack([np.ones(600), data[NAMES[:3]]]), data["y"].to_numpy()

    def laplace(log_precision):
        prior, w = np.diag([0, *np.exp(log_precision)]), np.zeros(4)
        for _ in range(8):
            mean = special.expit(x @ w)
            curvature = x.T * mean * (1 - mean) @ x + prior
            w = w + np.linalg.solve(curvature, x.T @ (y - mean) - prior @ w)
        fit = special.log_expit(x @ w * (2 * y - 1)).sum() - w @ prior @ w / 2
        return fit + (log_precision.sum() - np.linalg.slogdet(curvature)[1] + np.log(2 * np.pi)) / 2

    best = optimize.minimize(lambda v: -laplace(v), np.zeros(3))
    np.testing.assert_allclose(result.relevance["precision"][1:], np.exp(best.x), rtol=0.05)
    assert result.log_evidence == pytest.approx(-best.fun, abs=0.005)


@pytest.mark.parametrize("formula", ["y ~ a + b + c + d + e", "y ~ a * g + d * e"])
@pytest.mark.parametrize("seed", range(6))
def test_the_variational_bound_never_falls(seed, formula):
    problem = mmstats.fit(formula, sample(seed, logistic=True)).training.problem
    units = problem.rows.together
    prior = Prior(np.where(np.arange(len(problem.basis.terms)), np.nan, 0), "variational")
    fit = fit_ard(
        problem, units, SingleEvidence(fit_unpruned(problem, units)[1], problem.basis.terms, Noise()), prior
    )
    assert fit.converged and len(fit.bounds) > 2
    assert np.diff(fit.bounds).min() > -1e-9


def test_the_diagonal_update_is_exact_for_orthogonal_columns_only():
    data = sample(2)
    orthogonal = data.assign(**dict(zip(NAMES, np.linalg.qr(data[NAMES])[0].T, strict=True)))
    for frame, exact in ((orthogonal, True), (data, False)):
        fits = [mmstats.fit("y ~ . - g", frame, select=name) for name in ("laplace", "diagonal")]
        assert np.allclose(fits[0].params, fits[1].params, rtol=1e-4) == exact
        assert fits[0].log_evidence - 1 < fits[1].log_evidence < fits[0].log_evidence + 1e-7


@pytest.mark.parametrize("select", ["laplace", "variational", "diagonal"])
def test_an_interaction_keeps_its_main_effects(select):
    data = sample(3, rows=400)
    data["y"] = np.random.default_rng(0).binomial(1, special.expit(2 * data["d"] * data["e"]))
    result = mmstats.fit("y ~ d * e + a * b", data, select=select, min_log_bayes_factor=3)
    assert result.selected == ["d", "e", "d:e"]


@pytest.mark.parametrize("select", ["laplace", "variational", "diagonal"])
def test_units_and_reference_levels_change_nothing(select):
    data = sample(4, rows=300, logistic=True).assign(copy=lambda d: d["a"] + 0.3 * d["e"])
    first = mmstats.fit("y ~ a + copy + b * C(g) + d", data, select=select)
    changed = data.assign(a=5 - 1e6 * data["a"], b=data["b"] / 1e5 + 1, g=data["g"].replace("p", "z"))
    second = mmstats.fit("y ~ a + copy + b * C(g) + d", changed, select=select)
    assert len(first.combinations) == 2
    pd.testing.assert_frame_equal(first.relevance, second.relevance, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(first.predict(), second.predict(), atol=1e-5)


@pytest.mark.parametrize("groups", [None, "g"])
def test_steering_the_selection(groups):
    data = sample(5, rows=300, weights=(1, -1, 0.15, 0, 0))
    fit = lambda **options: mmstats.fit("y ~ a + b + c + d + e", data, groups, **options)  # noqa: E731
    sparse = fit(min_log_bayes_factor=15)
    assert sparse.selected == ["a", "b"] and len(fit().selected) > 2
    assert (sparse.relevance["log_bayes_factor"][["a", "b"]] >= 15).all()
    forced = fit(min_log_bayes_factor=15, keep="e")
    assert forced.selected == ["a", "b", "e"] and forced.relevance.loc["e", "precision"] == 0
    assert forced.relevance.loc["e", "edf"] == pytest.approx(1)
    with pytest.raises(OptionError, match="no term 'f'"):
        fit(keep="f")


def test_a_fixed_precision_gives_the_ridge_estimate():
    data = sample(6)
    result = mmstats.fit("y ~ a", data, precision={"a": 50})
    assert result.relevance.loc["a", "precision"] == pytest.approx(50)
    assert result.params["a"] == pytest.approx(
        data["a"] @ data["y"] / (len(data) + 50 * result.scale), rel=1e-4
    )


@pytest.mark.parametrize("shrink", [True, False])
def test_a_term_whose_effects_cancel_over_groups_is_relevant(shrink):
    data = sample(7, rows=450)
    data["y"] += data["e"] * data["g"].map({"p": 1, "q": -1, "r": 0})
    result = mmstats.fit("y ~ a + b + d + e", data, "g", shrink=shrink, min_log_bayes_factor=4)
    assert result.selected == ["a", "b", "e"]
    assert result.relevance.loc["e", "log_bayes_factor"] > 30
    assert result.relevance["edf"].sum() == pytest.approx(result.glance()["edf"][0])
