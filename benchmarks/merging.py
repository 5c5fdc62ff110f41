"""How often does each way of merging invent segments, and how often does it find the real ones?

python -m benchmarks.merging [--runs 200]
"""

import argparse

import numpy as np

from benchmarks.calibration import FORMULA, quiet_fit, simulate
from benchmarks.markdown import print_table

METHODS = ("tree", "pairwise", "clique")
# Added to the intercept and the three slopes.
KINDS = np.array([[0, 0, 0, 0], [0.6, 0, 0, 0], [0, -0.6, 0, 0]])
ROWS = 100
# Each case's number of groups and of kinds.
CASES = [(5, 1), (10, 1), (20, 1), (6, 2), (12, 3)]


def outcomes(groups, kinds, runs, methods=METHODS, seed=0):
    """For each method: the share of runs with more models than kinds, the share with exactly the true
    partition, and the mean number of models. All methods see the same samples."""
    rng, truth = np.random.default_rng([seed, groups, kinds]), np.arange(groups) % kinds
    totals = {method: np.zeros(3) for method in methods}
    for _ in range(runs):
        data = simulate(rng, "linear", [ROWS] * groups, KINDS[truth])[0]
        for method, total in totals.items():
            result = quiet_fit(FORMULA, data, groups="g", merge=method)
            exact = len(set(zip(result.assignment, truth, strict=True))) == kinds == result.n_models
            total += [result.n_models > kinds, exact, result.n_models]
    return {method: total / runs for method, total in totals.items()}


def _rows(runs):
    for groups, kinds in CASES:
        for method, (split, exact, models) in outcomes(groups, kinds, runs).items():
            yield groups, kinds, method, f"{split:.1%}", f"{exact:.1%}", f"{models:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    header = ["Groups", "Kinds", "Method", "Too many models", "Exact recovery", "Mean models"]
    print_table(header, _rows(parser.parse_args().runs))


if __name__ == "__main__":
    main()
