"""The data and the clocks. The variable SEED of the environment gives other data."""

import os
import time
import tracemalloc

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from threadpoolctl import threadpool_limits

import mmstats

SEED = int(os.environ.get("SEED", "0"))


def simulate(rows, columns, groups=1, kinds=0, conditioning="well", text=False):
    """Logistic data, and their formula. Half the features matter, and two of those differ between kinds.

    Badly conditioned columns have correlation 0.95 with their neighbours, and scales from 1e-3 to 1e3.
    """
    rng = np.random.default_rng(SEED)
    x, g = rng.normal(size=(columns, rows)), rng.integers(0, groups, rows)
    if conditioning == "badly":
        for j in range(1, columns):
            x[j] = 0.95 * x[j - 1] + np.sqrt(1 - 0.95**2) * x[j]
    slopes = np.where(np.arange(columns) % 2, 0, rng.normal(0, 0.3, columns))
    shifts = rng.normal(0, 0.5, (2, kinds or groups))[:, np.arange(groups) % (kinds or groups)] * (kinds != 0)
    eta = slopes @ x + shifts[0, g] + shifts[1, g] * x[0] - 0.5
    if conditioning == "badly":
        x = (x + 3) * np.logspace(-3, 3, columns)[:, None]
    data = pd.DataFrame({f"x{j}": x[j] for j in range(columns)})
    if text:
        data = data.assign(
            **{f"f{j}": pd.Series(rng.choice(list("abcd"), rows), dtype="str") for j in range(3)}
        )
    return data.assign(y=rng.binomial(1, expit(eta)), g=g), "y ~ " + " + ".join(data.columns)


def with_responses(data):
    """The rows with a response for each other family, and with clusters of about 20 rows."""
    rng, eta = np.random.default_rng(SEED + 1), 0.4 * data.x0 - 0.3 * data.x2 + 0.1 * data.x4
    claims = rng.poisson(np.exp(eta - 1))
    return data.assign(
        normal=rng.normal(eta),
        claims=claims,
        cost=rng.gamma(2, np.exp(eta) / 2),
        premium=rng.gamma(claims),
        visits=rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        cluster=rng.integers(0, len(data) // 20, len(data)),
    )


def seconds(work, repeats=3):
    """The best of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def in_turns(*works, repeats=15):
    """The best time of each. They take turns, since a shared machine's speed drifts."""
    return np.min([[seconds(work, 1) for work in works] for _ in range(repeats)], axis=0)


def on_one_thread(work, *arguments, **options):
    with threadpool_limits(1):
        return work(*arguments, **options)


def analyse(formula, data, groups=None, **options):
    result = mmstats.fit(formula, data, groups, **options)
    str(result.summary())
    return result


def one_glm(formula, data):
    return smf.glm(formula, data, family=sm.families.Binomial()).fit()


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
