import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats

import mmstats
from mmstats.engine.basis import Span
from mmstats.engine.sums import Sums
from mmstats.models.multilevel import pooling
from mmstats.models.multilevel.pooling import PooledEvidence
from mmstats.selection.evidence import Noise, Variances


def simulate(seed=0, groups=8, size=25):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), size)
    data = pd.DataFrame(rng.normal(size=(len(g), 2)), columns=["x", "z"])
    data = (data - data.mean()) / data.std(ddof=0)
    shifts = rng.normal(size=(groups, 2)) * [1, 0.6]
    return data.assign(
        g=g, y=2 + shifts[g, 0] + (1 + shifts[g, 1]) * data.x + 0.5 * data.z + rng.normal(size=len(g))
    )


@pytest.mark.parametrize("n_groups", [2, 7])
@pytest.mark.parametrize("noise", [Noise(1.5), Noise(count=60.0)])
def test_slopes_are_the_derivatives_of_the_evidence(n_groups, noise):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n_groups, 9, 4))
    y = rng.normal(size=(n_groups, 9)) + x[:, :, 1]
    sums = Sums(np.zeros((n_groups, 4)), np.zeros(n_groups), np.vecmat(y, x), x.mT @ x, (y**2).sum(axis=1))
    evidence = PooledEvidence(
        sums,
        (Span("a", 0, 1), Span("b", 1, 3), Span("c", 3, 4)),
        noise,
        np.zeros((n_groups, 4)),
        np.arange(4),
        np.zeros(3, bool),
    )

    def posterior(vector):
        return evidence.at(Variances.from_vector(vector, 3))

    at = rng.uniform(0.1, 0.5, 6)
    slopes = evidence.slopes(posterior(at))
    assert slopes.gradient == pytest.approx(
        optimize.approx_fprime(at, lambda v: posterior(v).value), abs=1e-4
    )
    curvature = optimize.approx_fprime(at, lambda v: evidence.slopes(posterior(v)).gradient)
    assert slopes.observed == pytest.approx(-curvature, abs=1e-3)


def test_the_evidence_is_the_maximum_of_the_dense_gaussian_likelihood():
    data = simulate()
    result = mmstats.fit("y ~ x + z", data, "g", merge=False)
    columns = np.column_stack([np.ones(len(data)), data.x, data.z])
    same, flat = data.g.to_numpy()[:, None] == data.g.to_numpy(), 1e6

    def log_evidence(sd):
        cov = sd[0] ** 2 * np.eye(len(data)) + (columns * [flat, *sd[1:3] ** 2]) @ columns.T
        cov += same * ((columns * sd[3:] ** 2) @ columns.T)
        law = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(np.linalg.cholesky(cov)))
        return law.logpdf(data.y - data.y.mean()) + np.log(2 * np.pi * flat) / 2

    best = optimize.minimize(
        lambda sd: -log_evidence(sd), np.full(6, 0.5), method="BFGS", options={"eps": 1e-5, "gtol": 1e-2}
    )
    assert result.log_evidence == pytest.approx(-best.fun, abs=1e-3)
    assert result.heterogeneity["sd"].to_numpy() == pytest.approx(np.abs(best.x[3:]), abs=0.02)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_without_selection_it_is_restricted_maximum_likelihood():
    data = simulate(seed=2, groups=12)
    ours = mmstats.fit("y ~ x", data, "g", merge=False, select=False)
    theirs = smf.mixedlm("y ~ x", data, groups="g", re_formula="1", vc_formula={"x": "0 + x"}).fit(
        method="bfgs", gtol=1e-9
    )
    assert ours.predict().to_numpy() == pytest.approx(theirs.fittedvalues.to_numpy(), abs=1e-3)
    assert ours.pooled_params.to_numpy() == pytest.approx(theirs.fe_params.to_numpy(), abs=1e-3)


def test_a_merged_model_is_the_projection_of_its_groups():
    data = simulate(seed=3)
    merged, apart = (mmstats.fit("y ~ x + z", data, "g", merge=merge) for merge in ("pairwise", False))
    varies = (merged.heterogeneity["sd"] > 0).to_numpy()
    assert 1 < merged.n_models < 8
    columns = np.column_stack([np.ones(len(data)), data.x, data.z])
    own = apart.predict() - columns[:, ~varies] @ apart.pooled_params[~varies]
    for label, coefs in merged.params.items():
        rows = (merged.assignment[data.g] == label).to_numpy()
        assert coefs[varies].to_numpy() == pytest.approx(
            np.linalg.lstsq(columns[rows][:, varies], own[rows])[0], rel=1e-6
        )
        assert coefs[~varies].to_numpy() == pytest.approx(apart.pooled_params[~varies].to_numpy())


@pytest.mark.filterwarnings("ignore", category=mmstats.MMStatsWarning)
def test_a_group_with_no_information_on_a_term_does_not_break_the_search_for_outliers():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.repeat(range(8), 40), "x": rng.normal(size=320)})
    data["w"] = np.repeat([-3, -2, -1, 0, 0, 1, 2, 3], 40)
    data["y"] = data.x + rng.normal(size=8)[data.g] + rng.normal(size=320)
    assert mmstats.fit("y ~ x + w", data, "g").n_models > 1


@pytest.mark.parametrize("shape", [(2, 5, 20), (9, 4, 7), (9, 4, 1), (3, 4, 0)])
def test_the_products_of_all_pairs_of_groups_come_out_alike_in_either_order(shape, monkeypatch):
    monkeypatch.setattr(pooling, "_RUN_ENTRIES", 60)
    half = np.random.default_rng(0).normal(size=shape)
    expected = (np.einsum("gia,kja->gkij", half, half) ** 2).sum(axis=(0, 1))
    np.testing.assert_allclose(pooling._cross_products(half), expected)
