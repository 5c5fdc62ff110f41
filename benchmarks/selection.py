"""Held-out loss, features kept and time, beside scikit-learn's ARDRegression and cross-validated
lasso.

python -m benchmarks.selection [--runs 5] [--seed 0]

The loss is the squared error (the noise has variance 1) or the log-loss. The time is processor time.
"""

import argparse
import time
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ARDRegression, LassoCV, LogisticRegression
from sklearn.model_selection import GridSearchCV

from benchmarks.collinear import log_loss
from benchmarks.markdown import print_table
from mmstats import MMStatsWarning, fit

NEW_ROWS = 2000


@dataclass(frozen=True)
class Case:
    """Independent features, of which the first ``useful`` have weights of ±``effect``."""

    family: str
    rows: int
    columns: int
    useful: int
    effect: float

    def draw(self, rng: np.random.Generator, rows: int) -> tuple[pd.DataFrame, np.ndarray]:
        x = rng.standard_normal((rows, self.columns))
        eta = x[:, : self.useful] @ (self.effect * (-1) ** np.arange(self.useful))
        y = rng.normal(eta) if self.family == "linear" else rng.binomial(1, special.expit(eta))
        return pd.DataFrame(x).add_prefix("x"), y


CASES = [
    Case("linear", 500, 50, 10, 0.3),
    Case("linear", 200, 100, 100, 0.15),
    Case("linear", 200, 190, 10, 1),
    Case("linear", 200, 2000, 10, 1),
    Case("logistic", 1000, 50, 10, 0.5),
    Case("logistic", 200, 190, 5, 1.5),
    Case("logistic", 200, 2000, 5, 1.5),
]


def ours(x, y):
    """Like each peer, this returns the coefficients and a function that predicts."""
    result = fit("y ~ .", x.assign(y=y))
    return result.params[x.columns].to_numpy(), result.predict


def linear_peer(model):
    return lambda x, y: (model.fit(x, y).coef_, model.predict)


def logistic_lasso(x, y):
    lasso = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0)
    search = GridSearchCV(lasso, {"C": np.logspace(-2, 1, 15)}, scoring="neg_log_loss").fit(x.to_numpy(), y)
    return search.best_estimator_.coef_[0], lambda new: search.predict_proba(new.to_numpy())[:, 1]


METHODS = {
    "linear": {
        "mmstats": ours,
        "ARDRegression": linear_peer(ARDRegression()),
        "lasso": linear_peer(LassoCV()),
    },
    "logistic": {"mmstats": ours, "lasso": logistic_lasso},
}


def measure(case: Case, method: str, runs: int, seed: int = 0) -> pd.Series:
    """The mean ``loss``, ``useful`` and ``useless`` features kept, and ``seconds``."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(runs):
        (x, y), (new, truth) = case.draw(rng, case.rows), case.draw(rng, NEW_ROWS)
        start = time.process_time()
        coefs, predict = METHODS[case.family][method](x, y)
        seconds, guess = time.process_time() - start, predict(new)
        loss = np.mean((truth - guess) ** 2) if case.family == "linear" else log_loss(truth, guess)
        found.append([loss, *map(np.count_nonzero, np.split(coefs, [case.useful])), seconds])
    return pd.Series(np.mean(found, axis=0), ["loss", "useful", "useless", "seconds"])


def table_rows(runs: int, seed: int):
    for case in CASES:
        label = f"{case.family}, {case.rows:,} × {case.columns:,}, {case.useful} useful"
        for method in METHODS[case.family]:
            loss, useful, useless, seconds = measure(case, method, runs, seed)
            yield [
                label * (method == "mmstats"),
                method,
                f"{loss:.3f}",
                f"{useful:.1f}",
                f"{useless:.1f}",
                f"{seconds:.2f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for category in (MMStatsWarning, ConvergenceWarning):
        warnings.simplefilter("ignore", category)
    titles = ["case", "method", "loss", "useful kept", "useless kept", "seconds"]
    print_table(titles, table_rows(options.runs, options.seed))


if __name__ == "__main__":
    main()
