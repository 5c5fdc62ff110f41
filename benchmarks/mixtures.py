"""Mixtures: error rates, coverage, and fit and speed beside R's flexmix.

    python -m benchmarks.mixtures counts [--runs 400]
    python -m benchmarks.mixtures coverage [--runs 400]
    python -m benchmarks.mixtures fits            # needs Rscript with flexmix, whose data it uses
    python -m benchmarks.mixtures speed --runs 1  # needs Rscript with flexmix

Times are processor seconds. Run with OMP_NUM_THREADS=1.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import mmstats
from benchmarks.markdown import print_table

ONE = [[0.3, 0.6, -0.4, 0]]
TWO = [[0, 2, -2, 1], [0, -1, 2, 2]]
APART = [[2, 1, -0.5, 0], [-1, -0.5, 0.5, 0.5]]
PLAIN = {"select": False, "merge": False}

FLEXMIX_FITS = """
data(NPreg); data(betablocker); data(bioChemists); set.seed(1)
best <- function(...) cat(logLik(stepFlexmix(..., nrep = 10, verbose = FALSE)), "")
best(yn ~ x + I(x^2), data = NPreg, k = 2)
best(cbind(Deaths, Total - Deaths) ~ Treatment | Center, data = betablocker, k = 3,
     model = FLXMRglm(family = "binomial"))
best(art ~ ., data = bioChemists, k = 2, model = FLXMRglm(family = "poisson"))
for (name in c("NPreg", "betablocker", "bioChemists")) write.csv(get(name), name, row.names = FALSE)
"""
FLEXMIX_START = """
rows <- read.csv("rows"); set.seed({seed})
took <- system.time(found <- flexmix(cbind(y, 1 - y) ~ ., data = rows, k = 3,
    model = FLXMRglm(family = "binomial"), control = list(tolerance = 1e-9, iter.max = 3000)))
cat(logLik(found), found@converged * 1, took[["user.self"]] + took[["sys.self"]])
"""


def simulate(rng: np.random.Generator, family: str, coefs: object, n: int = 1500) -> pd.DataFrame:
    """Rows from equally likely components, with independent standard normal features."""
    table = np.array(coefs, dtype=float)
    x = rng.normal(size=(n, table.shape[1] - 1))
    own = table[rng.integers(len(table), size=n)]
    eta = own[:, 0] + np.vecdot(x, own[:, 1:])
    if family == "gaussian":
        y = eta + rng.normal(size=n)
    else:
        y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def fit_rows(family: str, coefs: object, rng: np.random.Generator, seed: int, **options: object) -> object:
    return mmstats.fit("y ~ .", simulate(rng, family, coefs), family=family, random_state=seed, **options)


def fit_centres(rng: np.random.Generator, seed: int) -> object:
    """A small trial in 24 centres of three kinds, where large-sample theory has little to go on."""
    centre, treated = np.repeat(np.arange(24), 2), np.tile([0, 1], 24)
    deaths = rng.binomial(400, special.expit(rng.choice([-3, -2.2, -1.4], 24)[centre] - 0.25 * treated))
    data = {"deaths": deaths, "survivors": 400 - deaths, "treated": treated, "centre": centre}
    return mmstats.fit("deaths + survivors ~ treated", data, "centre", components="auto", random_state=seed)


def timed(work: Callable[[], object]) -> tuple[object, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def counts(runs: int) -> pd.DataFrame:
    """How many models survive, and how long a default fit takes."""
    families = ("gaussian", "binomial", "poisson")
    cases = [(f"{name}, 3 fitted", 1, runs, partial(fit_rows, name, ONE, components=3)) for name in families]
    sparse = partial(fit_rows, "gaussian", TWO, components=200, concentration=1e-6, merge=False)
    cases += [
        ("binomial, 3 fitted", 2, runs // 2, partial(fit_rows, "binomial", TWO, components=3)),
        ("gaussian, 3 fitted", 2, runs // 2, partial(fit_rows, "gaussian", TWO, components=3)),
        ("24 groups, auto", 3, runs // 4, fit_centres),
        ("gaussian, 200 left to empty", 2, runs // 10, sparse),
    ]
    rows = []
    for number, (name, true, repeats, fit) in enumerate(cases):
        outcomes = []
        for run in range(repeats):
            result, seconds = timed(partial(fit, np.random.default_rng([number, run, 1]), run))
            outcomes.append((result.n_models, seconds))
        found, seconds = np.array(outcomes).T
        shares = [np.mean(found < true), np.mean(found == true), np.mean(found > true)]
        rows.append(
            [
                name,
                true,
                repeats,
                *map("{:.1%}".format, shares),
                f"{np.median(seconds):.2f}",
                f"{seconds.max():.1f}",
            ]
        )
    return pd.DataFrame(
        rows,
        columns=["Case", "True components", "Runs", "Too few", "Right", "Too many", "Median s", "Longest s"],
    )


def coverage(runs: int) -> pd.DataFrame:
    """The share of 95% intervals that hold the true coefficient. The tests of size are not needed for
    that."""
    rows = []
    for family, coefs in (("gaussian", APART), ("poisson", APART), ("binomial", TWO)):
        truth, held = np.array(coefs), []
        for run in range(runs):
            options = {"components": 2, "merge": False, "control": mmstats.Control(permutations=1)}
            table = fit_rows(family, coefs, np.random.default_rng([run, 2]), run, **options).tidy()
            estimate, low, high = (table[name].to_numpy() for name in ("unpruned", "conf_low", "conf_high"))
            true = min((truth.ravel(), truth[::-1].ravel()), key=lambda true: np.abs(true - estimate).sum())
            held.append((low <= true) & (true <= high))
        rows.append([family, runs, np.mean(held), np.mean(held, axis=0).min()])
    return pd.DataFrame(rows, columns=["family", "runs", "covered", "worst coefficient"])


def flexmix(script: str, folder: str) -> list[float]:
    """The numbers that an R script prints."""
    command = ["Rscript", "-e", "suppressMessages(library(flexmix))", "-e", script.strip()]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return list(map(float, done.stdout.split()))


def fits(_: int) -> pd.DataFrame:
    """Log-likelihoods on flexmix's own examples, beside its best of ten starts."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = flexmix(FLEXMIX_FITS, folder)
        npreg, beta, chemists = (
            pd.read_csv(Path(folder, n)) for n in ("NPreg", "betablocker", "bioChemists")
        )
    beta["Survivors"] = beta["Total"] - beta["Deaths"]
    ours = [
        mmstats.fit("yn ~ x + I(x**2)", npreg, components=2, **PLAIN).llf,
        mmstats.fit("Deaths + Survivors ~ Treatment", beta, "Center", components=3, **PLAIN).llf,
        mmstats.fit("art ~ .", chemists, family="poisson", components=2, **PLAIN).llf,
    ]
    auto = mmstats.fit("yn ~ x + I(x**2)", npreg, components="auto")
    right = pd.crosstab(auto.augment()[".model"], npreg["class"]).max(axis=1).sum() / len(npreg)
    print(f"NPreg, auto: {auto.n_models} models, {right:.1%} of rows in their true class")
    return pd.DataFrame({"data": ["NPreg", "betablocker", "bioChemists"], "flexmix": theirs, "mmstats": ours})


def speed(runs: int) -> pd.DataFrame:
    """Three logistic components in 20,000 × 10, one start each. Our time includes the tests."""
    rng, rows = np.random.default_rng(0), []
    data = simulate(rng, "binomial", rng.normal(size=(3, 11)), 20_000)
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "rows"), index=False)
        for seed in range(runs):
            llf, converged, seconds = flexmix(FLEXMIX_START.format(seed=seed), folder)
            options = {
                "components": 3,
                "random_state": seed,
                "control": mmstats.Control(restarts=1, threads=1),
            }
            result, ours = timed(partial(mmstats.fit, "y ~ .", data, **options, **PLAIN))
            rows.append([bool(converged), llf, result.llf, seconds, ours, seconds / ours])
    return pd.DataFrame(rows, columns=["converged", "flexmix llf", "our llf", "flexmix s", "our s", "ratio"])


def main() -> None:
    parts = {part.__name__: part for part in (counts, coverage, fits, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=400)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mmstats.MMStatsWarning)
    table = parts[arguments.part](arguments.runs).round(3)
    print_table(list(table), table.itertuples(index=False))


if __name__ == "__main__":
    main()
