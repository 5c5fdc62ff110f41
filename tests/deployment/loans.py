"""Simulated loans, for the tests and for benchmarks/alarms.py."""

import numpy as np
import pandas as pd
from scipy.special import expit


def loans(rng, rows, shift=0.0, odds=1.0):
    """``shift`` moves income by so many standard deviations, and ``odds`` multiplies the odds of default."""
    data = pd.DataFrame(
        {
            "income": rng.normal(shift, 1, rows),
            "age": rng.integers(18, 75, rows),
            "noise": rng.exponential(size=rows),
        }
    )
    data = data.assign(
        region=rng.choice(list("abcd"), rows, p=[0.5, 0.3, 0.15, 0.05]),
        channel=rng.choice(["web", "branch"], rows),
        town=rng.zipf(1.5, rows) % 150,
    )
    eta = (
        -2.3
        - data.income * np.where(data.channel == "web", 1.1, 0.3)
        + (data.age < 30) * 0.8
        + (data.region == "c") * 0.5
        + np.sin(data.town) / 3
        + np.log(odds)
    )
    data = data.assign(bad=rng.binomial(1, expit(eta)), years=rng.uniform(0.1, 1, rows), y=rng.normal(eta))
    data["claims"] = rng.negative_binomial(2, 2 / (2 + data.years * np.exp(eta + 1)))
    data["amount"] = data.claims * rng.lognormal(6, 1.2, rows)
    return data.assign(age=data.age.mask(rng.random(rows) < 0.05))


# By name: the formula, the other arguments, and the rows of the fit.
MODELS = {
    "logistic": ("bad ~ income + age + noise + region", {}, 3000),
    "bins, 1,000 rows": ("bad ~ bins(income) + bins(age) + bins(noise) + bins(region)", {}, 1000),
    "curves and 150 levels": ("bad ~ s(income) + s(age) + s(noise) + C(town)", {}, 5000),
    "segments": ("bad ~ income + s(age) + region", {"groups": "channel"}, 5000),
    "overdispersed counts": (
        "claims ~ income + s(age) + region",
        {"family": "poisson", "exposure": "years"},
        3000,
    ),
    "skewed amounts": ("amount ~ income + region", {"family": "tweedie", "exposure": "years"}, 3000),
    "linear": ("y ~ income + s(age) + region", {}, 500),
}
