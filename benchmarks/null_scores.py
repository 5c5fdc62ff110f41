"""Do the s-scores of two fits of one true model follow `s_score_null`?

Each run fits two independent samples with statsmodels. With partly shared features, each sample also depends
on a feature of its own, correlated with a shared one, so only the shared marginals can be compared.

    python -m benchmarks.null_scores [--runs 2000] [--seed 0]
"""

import argparse
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special, stats
from statsmodels.discrete.discrete_model import Logit, Poisson
from statsmodels.regression.linear_model import OLS

from mmstats.similarity import Gaussian, critical_s_score, s_score, s_score_null

SHARED = {"Intercept": 0.3, "x1": 0.5, "x2": -0.4}
# The linear samples are tiny, because its F form claims to be exact. The others rest on large samples.
ROWS = {"linear": (7, 10), "logistic": (600, 1500), "poisson": (200, 500)}
CASES = list(product(ROWS, ("equal", "partly shared")))


@dataclass(frozen=True)
class NullScores:
    """Simulated scores, and the degrees of freedom of the null that they should follow."""

    scores: np.ndarray
    df: int
    df_resid: float | None

    def fit_pvalue(self) -> float:
        """The Kolmogorov–Smirnov p-value against `s_score_null`."""
        return stats.kstest(self.scores, s_score_null(self.df, self.df_resid).cdf).pvalue

    def rejected(self, alpha: float = 0.05) -> float:
        """The share of runs in which the equal models were called different."""
        return float(np.mean(self.scores <= critical_s_score(self.df, alpha, self.df_resid)))


def fit_sample(rng: np.random.Generator, family: str, rows: int, coefficients: dict[str, float]):
    """Draw a sample from the true model and fit it by maximum likelihood."""
    x = rng.standard_normal((rows, len(coefficients)))
    x[:, 2:] += 0.5 * x[:, [1]]
    x[:, 0] = 1
    eta = x @ list(coefficients.values())
    if family == "linear":
        return OLS(rng.normal(eta, 2.0), x).fit()
    if family == "logistic":
        return Logit(rng.binomial(1, special.expit(eta)), x).fit(disp=False)
    return Poisson(rng.poisson(np.exp(eta)), x).fit(disp=False)


def simulate(family: str, features: str, runs: int, seed: int = 0) -> NullScores:
    """The scores of `runs` pairs of fits."""
    rng = np.random.default_rng([seed, CASES.index((family, features))])
    truths = [SHARED, SHARED] if features == "equal" else [{**SHARED, "u": 0.3}, {**SHARED, "v": -0.2}]
    df_resid = sum(ROWS[family]) - sum(map(len, truths)) if family == "linear" else None
    scores = np.empty(runs)
    for run in range(runs):
        fits = [fit_sample(rng, family, *sample) for sample in zip(ROWS[family], truths, strict=True)]
        scale = sum(fit.ssr for fit in fits) / df_resid if df_resid else 1.0
        first, second = (
            Gaussian(fit.params, scale * fit.normalized_cov_params, names)
            for fit, names in zip(fits, truths, strict=True)
        )
        scores[run] = s_score(first, second)
    return NullScores(scores, len(SHARED), df_resid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"{'family':10}{'features':15}{'rows':>10}{'KS p-value':>12}{'rejected at 5%':>16}")
    for family, features in CASES:
        null = simulate(family, features, options.runs, options.seed)
        rows = "{} + {}".format(*ROWS[family])
        print(f"{family:10}{features:15}{rows:>10}{null.fit_pvalue():12.3f}{null.rejected():16.1%}")


if __name__ == "__main__":
    main()
