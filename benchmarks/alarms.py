"""How often evaluate() raises an alarm: on rows like the fit's own, and on rows that have changed.

python -m benchmarks.alarms [--runs N]
"""

import argparse
import warnings

import numpy as np
from joblib import Parallel, delayed

import mmstats
from benchmarks.markdown import print_table
from tests.deployment.loans import MODELS, loans

# Each column's new rows, and the words that an alarm must have.
CHECKS = {
    "500 like it": ({"rows": 500}, ""),
    "100,000 like it": ({"rows": 100_000}, ""),
    "500, odds doubled": ({"rows": 500, "odds": 2}, "underpredicts"),
    "500, moved by half an SD": ({"rows": 500, "shift": 0.5}, "income has shifted"),
}


def run(name, seed):
    rng, (formula, options, rows) = np.random.default_rng(seed), MODELS[name]
    with warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
        result = mmstats.fit(formula, loans(rng, rows), **options)
    return [
        any(words in alarm for alarm in result.evaluate(loans(rng, **new)).alarms)
        for new, words in CHECKS.values()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = range(parser.parse_args().runs)
    shares = (
        (name, np.mean(Parallel(-1)(delayed(run)(name, seed) for seed in runs), axis=0)) for name in MODELS
    )
    print_table(["Model", *CHECKS], ([name, *map("{:.1%}".format, own)] for name, own in shares))


if __name__ == "__main__":
    main()
