"""Does combining collinear features predict better than selecting among them, and does it ever harm?

python -m benchmarks.collinear [--runs 50] [--seed 0] [--data FOLDER]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import mmstats
from benchmarks.markdown import print_table

FACTORS, COPIES = 4, 8
EFFECTS = np.array([1.0, -1.0, 0.7, 0.5])
NEW_ROWS = 4000


def log_loss(y, probability) -> float:
    probability = np.clip(probability, 1e-15, 1 - 1e-15)
    return float(-np.mean(y * np.log(probability) + (1 - y) * np.log1p(-probability)))


def noisy_copies(rng: np.random.Generator, rows: int, noise: float, difference: float = 0.0) -> pd.DataFrame:
    """Column ``f2_5`` is copy 5 of factor 2. ``difference`` is the effect of ``f0_0 − f0_1``,
    standardised."""
    factors = rng.standard_normal((rows, FACTORS))
    x = np.repeat(factors, COPIES, axis=1) + noise * rng.standard_normal((rows, FACTORS * COPIES))
    eta = factors @ EFFECTS + difference * (x[:, 0] - x[:, 1]) / (noise * np.sqrt(2))
    names = [f"f{factor}_{copy}" for factor in range(FACTORS) for copy in range(COPIES)]
    return pd.DataFrame(x, columns=names).assign(y=rng.binomial(1, special.expit(eta)))


def copies_losses(rows: int, noise: float, difference: float, runs: int, seed: int = 0) -> pd.Series:
    """The mean held-out log-loss of combining, of ARD alone, and of ARD on one copy of each factor."""
    rng, losses = np.random.default_rng(seed), []
    one_a_set = "y ~ " + " + ".join(f"f{factor}_0" for factor in range(FACTORS))
    for _ in range(runs):
        train, new = (noisy_copies(rng, size, noise, difference) for size in (rows, NEW_ROWS))
        fits = {
            "combined": mmstats.fit("y ~ .", train),
            "ARD alone": mmstats.fit("y ~ .", train, combine=False),
            "one a set": mmstats.fit(one_a_set, train),
        }
        losses.append({name: log_loss(new["y"], fit.predict(new)) for name, fit in fits.items()})
    return pd.DataFrame(losses).mean()


def note_design(rng: np.random.Generator, noise: float, rows: int = 100) -> pd.DataFrame:
    """The note's ten features with covariance 1 + 0.1·I, and ten independent ones. All weights are 1."""
    collinear = rng.standard_normal((rows, 1)) + np.sqrt(0.1) * rng.standard_normal((rows, 10))
    x = np.hstack([collinear, rng.standard_normal((rows, 10))])
    names = [f"{kind}{j}" for kind in "cx" for j in range(10)]
    return pd.DataFrame(x, columns=names).assign(y=rng.normal(x.sum(axis=1), noise))


def weight_spreads(noise: float, runs: int, seed: int = 0) -> pd.Series:
    """The standard deviation across samples of a collinear weight, averaged over the ten."""
    rng = np.random.default_rng(seed)
    samples = [note_design(rng, noise) for _ in range(runs)]
    return pd.Series(
        {
            name: pd.DataFrame([mmstats.fit("y ~ .", sample, combine=combine).params for sample in samples])
            .filter(regex="^c")
            .std()
            .mean()
            for name, combine in (("combined", True), ("ARD alone", False))
        }
    )


def thesis_sets(folder: Path) -> dict[str, pd.DataFrame]:
    """The thesis's five classification problems, each with its response as ``y``."""
    files = ("german_numeric", "saheart", "wine_white", "yeast", "boston")
    german, heart, wine, yeast, boston = (pd.read_csv(folder / f"{name}.csv") for name in files)
    yeast = yeast[yeast["site"].isin(["CYT", "NUC"])]
    return {
        "German credit": german.rename(columns={"bad": "y"}),
        "heart disease": heart.rename(columns={"chd": "y"}),
        "white wine": wine.drop(columns="quality").assign(y=1 * (wine["quality"] >= 6)),
        "yeast": yeast.select_dtypes("number").assign(y=1 * (yeast["site"] == "NUC")),
        "Boston": boston.drop(columns="medv").assign(y=1 * (boston["medv"] >= 25)),
    }


def split_losses(frame: pd.DataFrame, runs: int, seed: int = 0) -> pd.Series:
    """The mean held-out log-loss over random splits that train on 70% of the rows."""
    rng, losses = np.random.default_rng(seed), []
    for _ in range(runs):
        held = rng.permutation(len(frame)) < 0.3 * len(frame)
        fits = {
            "combined": mmstats.fit("y ~ .", frame[~held]),
            "ARD alone": mmstats.fit("y ~ .", frame[~held], combine=False),
        }
        new = frame[held]
        losses.append({name: log_loss(new["y"], fit.predict(new)) for name, fit in fits.items()})
    return pd.DataFrame(losses).mean()


def full_prior_correlation(weights: tuple[float, float], rows: int, seed: int = 0) -> float:
    """The thesis's §5.5: two independent features, a logistic response, and the best full prior."""
    rng = np.random.default_rng([seed, rows])
    x = rng.standard_normal((rows, 2))
    data = {"a": x[:, 0], "b": x[:, 1], "y": rng.binomial(1, special.expit(x @ weights))}
    return float(mmstats.full_covariance_prior(mmstats.fit("y ~ a + b", data)).correlation.loc["a", "b"])


def copies_rows(runs: int, seed: int):
    for noise in (0.1, 0.2, 0.3, 0.5, 0.7, 1.0):
        plain = copies_losses(300, noise, 0, runs, seed)
        ratios = [plain["combined"] / plain["ARD alone"], plain["combined"] / plain["one a set"]]
        for rows in (300, 1000):
            losses = copies_losses(rows, noise, 1, runs, seed)
            ratios.append(losses["combined"] / losses["ARD alone"])
        yield [f"{noise:g}", f"{1 / (1 + noise**2):.2f}", *(f"{ratio:.3f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, help="a folder with the thesis's five data sets")
    options = parser.parse_args()
    runs, seed = options.runs, options.seed
    warnings.simplefilter("ignore", mmstats.MMStatsWarning)
    titles = ["÷ ARD alone", "÷ one a set", "with a difference ÷ ARD alone", "the same, 1,000 rows"]
    print_table(["noise SD", "correlation", *titles], copies_rows(runs, seed))
    spreads = {noise: weight_spreads(noise, 4 * runs, seed) for noise in (1, 2, 4)}
    print_table(
        ["noise SD", "spread, combined", "spread, ARD alone", "fall"],
        (
            [str(noise), f"{low:.3f}", f"{high:.3f}", f"{high / low:.1f}"]
            for noise, (low, high) in spreads.items()
        ),
    )
    print_table(
        ["rows", "w = (1, 1)", "w = (1, −1)"],
        (
            [f"{rows:,}", *(f"{full_prior_correlation((1, sign), rows, seed):+.10f}" for sign in (1, -1))]
            for rows in (50, 1000, 30_000, 1_000_000)
        ),
    )
    if options.data:
        losses = {name: split_losses(frame, runs, seed) for name, frame in thesis_sets(options.data).items()}
        print_table(
            ["data", "combined", "ARD alone", "ratio"],
            (
                [name, f"{ours:.4f}", f"{alone:.4f}", f"{ours / alone:.4f}"]
                for name, (ours, alone) in losses.items()
            ),
        )


if __name__ == "__main__":
    main()
