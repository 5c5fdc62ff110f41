"""The error rates of one model's default tests, where the family's variance or Wald's test would fail.

`benchmarks.calibration` prints them.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import mmstats


class Case(NamedTuple):
    """``run`` takes a generator, and gives one run's outcome. Its mean must lie within ``limits``."""

    run: Callable
    limits: tuple[float, float] = (0, 0.08)


def significant(data, response="y", **options):
    return mmstats.fit(f"{response} ~ x", data, **options).pvalues["x"] <= 0.05


def noisy_level(family, rng):
    x = np.repeat([1.0, 0.0], [30, 300])
    if family == "gaussian":
        y = rng.normal(0, np.where(x, 3, 1))
    elif family == "gamma":
        y = rng.gamma(shape := np.where(x, 1, 5), 1 / shape)
    else:
        y = rng.poisson(np.where(x, rng.exponential(3, len(x)), 3))
    return significant({"x": x, "y": y}, family=family)


def fan(rng):
    x = rng.lognormal(size=300)
    return {"x": x, "y": rng.normal(0, x**0.5)}


def fans_differ(rng):
    return mmstats.compare(*(mmstats.fit("y ~ x", fan(rng)) for _ in range(2))).pvalue.iloc[0] <= 0.05


def trials(rng, lines, size=50):
    s = rng.binomial(size, rng.beta(5.7, 13.3, lines))
    return pd.DataFrame({"s": s, "f": size - s, "x": rng.normal(size=lines), "g": np.arange(lines) % 4})


def counts(lines, alpha, rng):
    return significant(
        {"x": rng.normal(size=lines), "y": rng.poisson(rng.gamma(1 / alpha, 5 * alpha, lines))},
        family="poisson",
    )


def survey(rng, size=300):
    return {
        "x": rng.normal(size=size),
        "y": rng.random(size) < 0.3,
        "w": rng.lognormal(4.6, 0.7, size),
        "g": np.arange(size) % 4,
    }


def clustered(treated, rng):
    c = np.arange(300) // 15
    return significant({"x": 1.0 * (c < treated), "y": rng.normal(rng.normal(0, 0.5, 20)[c])}, clusters=c)


def wide_coverage(rng):
    data = pd.DataFrame(rng.normal(size=(300, 50))).add_prefix("x")
    data["y"] = rng.random(300) < expit(data.iloc[:, :5].sum(axis=1))
    low, high = mmstats.fit("y ~ .", data).conf_int().to_numpy()[1:6].T
    return np.mean((low <= 1) & (high >= 1))


def small_cell(risk, others, rng):
    x = np.repeat([1.0, 0.0], [30, 300])
    return significant({"x": x, "y": rng.random(330) < np.where(x, risk, others)})


CASES = {
    "30 of 330 rows have 3 times the SD": Case(partial(noisy_level, "gaussian")),
    "30 of 330 gamma rows have shape 1, not 5": Case(partial(noisy_level, "gamma")),
    "30 of 330 counts are overdispersed": Case(partial(noisy_level, "poisson")),
    "The variance grows with a log-normal x": Case(lambda rng: significant(fan(rng))),
    "The same, two fits in compare()": Case(fans_differ),
    "20 counts, alpha 0.2": Case(partial(counts, 20, 0.2)),
    "100 counts, alpha 2": Case(partial(counts, 100, 2)),
    "30 overdispersed lines of 50 trials": Case(lambda rng: significant(trials(rng, 30), "s + f")),
    "40 such lines in 4 groups: more than one model": Case(
        lambda rng: mmstats.fit("s + f ~ x", trials(rng, 40), "g").n_models > 1
    ),
    "The same, with 5 to 300 trials": Case(
        lambda rng: mmstats.fit("s + f ~ x", trials(rng, 40, rng.integers(5, 300, 40)), "g").n_models > 1
    ),
    **{
        f"Survey weights as {role}": Case(lambda rng, role=role: significant(survey(rng), **{role: "w"}))
        for role in ("sampling_weights", "freq_weights", "var_weights")
    },
    "Survey weights in 4 groups: more than one model": Case(
        lambda rng: mmstats.fit("y ~ x", survey(rng), "g", sampling_weights="w").n_models > 1
    ),
    "3 treated clusters of 20": Case(partial(clustered, 3)),
    "5% events, 30 rows against 300": Case(partial(small_cell, 0.05, 0.05)),
    "Power: 0.2% events in 30 rows against 20% in 300": Case(partial(small_cell, 0.002, 0.2), (0.9, 1)),
    "Coverage: 300 rows, 50 logistic columns": Case(wide_coverage, (0.92, 0.99)),
}


def rate(case, runs, seed=0):
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
        return np.nanmean([case.run(rng) for _ in range(runs)])
