"""Simulated mixtures, and the engine's inputs from arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from mmstats.engine.basis import Span
from mmstats.engine.blocks import make_blocks
from mmstats.engine.problem import prepare
from mmstats.engine.rows import MemoryRows
from mmstats.families import resolve_family
from mmstats.models.mixture.expectation import row_membership
from mmstats.models.mixture.fit import MixturePlan, fit_mixture
from mmstats.options import Control
from mmstats.selection.ard import Prior


def _simulate(seed, family, coefs, n=400, labels=None):
    rng, coefs = np.random.default_rng(seed), np.array(coefs, dtype=float)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, coefs.shape[1] - 1))])
    labels = rng.integers(len(coefs), size=n) if labels is None else labels
    eta = np.vecdot(x, coefs[labels])
    if family == "binomial":
        return x, 1.0 * (rng.random(n) < special.expit(eta)), labels
    if family == "poisson":
        return x, 1.0 * rng.poisson(np.exp(eta)), labels
    if family == "gamma":
        return x, rng.gamma(5, np.exp(eta) / 5), labels
    return x, eta + rng.normal(size=n), labels


def _problem(x, y, family, *, groups=None, restarts=None, cuts=1, **columns):
    """``cuts`` cuts the rows into blocks without regard to the groups."""
    order = np.arange(len(y)) if groups is None else np.argsort(groups, kind="stable")
    blocks = [
        block
        for part in np.array_split(order, cuts)
        for block in make_blocks(
            np.asfortranarray(x[part]),
            y[part],
            groups=None if groups is None else groups[part],
            position=part,
            **{name: values[part] for name, values in columns.items()},
        )
    ]
    terms = [Span(f"x{j}" if j else "Intercept", j, j + 1, variables=(f"x{j}",)) for j in range(x.shape[1])]
    rows = MemoryRows(blocks, 1 if groups is None else groups.max() + 1)
    return prepare(rows, resolve_family(family), terms, Control(restarts=restarts))


def _fit(x, y, family, components, *, select="laplace", merge="pairwise", concentration=1.0, seed=0, **rows):
    problem = _problem(x, y, family, **rows)
    n_terms = len(problem.basis.terms)
    prior = Prior(np.where(np.arange(n_terms), np.nan, 0), select) if select else Prior(np.zeros(n_terms))
    plan = MixturePlan(components, merge, 0.05, concentration, "groups" in rows, seed)
    found = fit_mixture(problem, prior, plan)
    blocks = problem.rows.blocks
    shares = np.hstack([row_membership(problem.family, found.gating, found.mixture, b)[0] for b in blocks])
    return SimpleNamespace(
        **vars(found),
        coefs=problem.basis.user_coefs(found.mixture.coefs),
        estimates=[component.estimate for component in found.components],
        proportions=[component.proportion for component in found.components],
        rows=np.array([component.rows for component in found.components]),
        responsibilities=shares.T[np.argsort(np.concatenate([block.position for block in blocks]))],
    )


@pytest.fixture
def simulate():
    return _simulate


@pytest.fixture
def problem():
    return _problem


@pytest.fixture
def fit():
    return _fit
