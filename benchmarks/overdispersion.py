"""The size and coverage of default Poisson fits, when the counts are overdispersed and when they are not."""

import argparse
import warnings

import numpy as np
import pandas as pd

import mmstats
from benchmarks.markdown import print_table

SLOPE = 0.5
COUNTS = {
    "Poisson": lambda rng, mean: rng.poisson(mean),
    "alpha 0.2": lambda rng, mean: rng.poisson(mean * rng.gamma(5, 0.2, len(mean))),
    "alpha 2": lambda rng, mean: rng.poisson(mean * rng.gamma(0.5, 2, len(mean))),
    "variance 4 × mean": lambda rng, mean: rng.poisson(rng.gamma(mean / 3, 3)),
}
# The counts, the rows, and the mean at x = 0.
CASES = [
    ("Poisson", 20, 5),
    ("Poisson", 500, 5),
    ("Poisson", 500, 0.05),
    ("alpha 2", 20, 5),
    ("alpha 2", 100, 5),
    ("alpha 2", 500, 5),
    ("alpha 2", 500, 0.3),
    ("alpha 0.2", 20, 5),
    ("alpha 0.2", 500, 5),
    ("variance 4 × mean", 20, 5),
    ("variance 4 × mean", 500, 5),
]


def draw(rng: np.random.Generator, counts: str, rows: int, mean: float) -> pd.DataFrame:
    """The response y depends on x, and not on z."""
    x, z = rng.normal(size=(2, rows))
    return pd.DataFrame({"x": x, "z": z, "y": COUNTS[counts](rng, mean * np.exp(SLOPE * x))})


def rates(counts: str, rows: int, mean: float, runs: int, seed: int = 0) -> list[float]:
    """How often overdispersion is allowed for, z is significant, x is covered, and two fits differ."""
    rng = np.random.default_rng(seed)
    fits = [mmstats.fit("y ~ x + z", draw(rng, counts, rows, mean), family="poisson") for _ in range(runs)]
    ends = np.array([fit.conf_int().loc["x"] for fit in fits])
    events = (
        [fit.cov_type == "overdispersed" for fit in fits],
        [fit.pvalues["z"] <= 0.05 for fit in fits],
        (ends[:, 0] <= SLOPE) & (ends[:, 1] >= SLOPE),
        [mmstats.compare(*fits[i : i + 2]).pvalue.item() <= 0.05 for i in range(0, runs - 1, 2)],
    )
    return [float(np.mean(event)) for event in events]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    warnings.simplefilter("ignore", mmstats.MMStatsWarning)
    titles = [
        "Counts",
        "Rows",
        "Mean",
        "Allowed for",
        "Useless feature",
        "95% interval covers",
        "Two fits differ",
    ]
    print_table(titles, ([*map(str, case), *(f"{x:.1%}" for x in rates(*case, runs))] for case in CASES))


if __name__ == "__main__":
    main()
