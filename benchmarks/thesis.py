"""The thesis's real-data study: does merging give fewer models with equal or better AUC?

python -m benchmarks.thesis FOLDER [--splits 50] [--raw FILE] [--only MULTIMODEL ...] [--sets DATA ...]
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import roc_auc_score

import mmstats
from benchmarks.collinear import thesis_sets
from benchmarks.markdown import print_table

ALPHA, HELD_OUT = 0.01, 0.3
POOLED, PLAIN, ORIGINAL, THESIS, DEFAULT = "pooled", "maximum likelihood", "original", "thesis", "default"
KEY = ["data", "multimodel", "split"]


def multilevel(segments: int, fit: Callable, plain: bool = False) -> dict[str, Any]:
    """Each method's fit to k-means segments. One seed gives them all the same segments."""
    default = partial(fit, groups=mmstats.KMeans(segments))
    independent = partial(default, shrink=False, combine=False, null="chi2")
    fits = {ORIGINAL: independent(merge=False), THESIS: independent(merge="pairwise"), DEFAULT: default()}
    return fits | ({PLAIN: independent(merge=False, select=False)} if plain else {})


def mixture(components: int, fit: Callable, concentration: float = 1.0) -> dict[str, Any]:
    """Each method's mixture, from one start. 99 bootstrap samples are the fewest that can reach α."""
    fit = partial(fit, concentration=concentration)
    untested, tested = (mmstats.Control(restarts=1, permutations=samples) for samples in (1, 99))
    unmerged = partial(fit, combine=False, merge=False, control=untested)
    original = merged = unmerged(components=components)
    # mmstats offers no χ² for components, since it is not valid, so the thesis's rule is applied here.
    while merged.n_models > 1 and _has_alike_pair(merged.comparisons):
        merged = unmerged(components=merged.n_models - 1)
    return {ORIGINAL: original, THESIS: merged, DEFAULT: fit(components=components, control=tested)}


def _has_alike_pair(pairs: pd.DataFrame) -> bool:
    return bool((stats.chi2.sf(pairs["statistic"], pairs["df"]) > ALPHA).any())


MULTIMODELS = {
    "k-means 3": partial(multilevel, 3),
    "k-means 10": partial(multilevel, 10, plain=True),
    "mixture 2": partial(mixture, 2),
    "mixture 3": partial(mixture, 3),
    "mixture 200": partial(mixture, 200, concentration=1e-6),
}


def score_split(frame: pd.DataFrame, multimodel: str, split: int) -> pd.DataFrame:
    """The held-out AUC and the number of models of the pooled fit and of each method."""
    held = np.random.default_rng(split).permutation(len(frame)) < HELD_OUT * len(frame)
    fit, new = partial(mmstats.fit, "y ~ .", frame[~held], alpha=ALPHA, random_state=split), frame[held]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mmstats.MMStatsWarning)
        fits = {POOLED: fit(combine=False)} | MULTIMODELS[multimodel](fit)
    rows = [
        [split, method, roc_auc_score(new["y"], result.predict(new)), getattr(result, "n_models", 1)]
        for method, result in fits.items()
    ]
    return pd.DataFrame(rows, columns=["split", "method", "auc", "models"])


def run(sets: dict[str, pd.DataFrame], multimodels: list[str], splits: int, raw: Path) -> pd.DataFrame:
    """Add to the CSV file ``raw`` whatever it lacks, split by split, and return all that it holds."""
    done = set(pd.read_csv(raw)[KEY].itertuples(index=False, name=None)) if raw.exists() else set()
    for split, data, multimodel in product(range(splits), sets, multimodels):
        if (data, multimodel, split) not in done:
            scores = score_split(sets[data], multimodel, split)
            scores = scores.assign(data=data, multimodel=multimodel)
            scores.to_csv(raw, mode="a", header=not raw.exists(), index=False)
    return pd.read_csv(raw)


def paired_t(gains: pd.Series) -> tuple[float, float]:
    """The plain statistic, and Nadeau and Bengio's, which allows for the rows that the splits share."""
    variance, share = gains.var(), 1 / len(gains)
    if not variance > 0:
        return np.nan, np.nan
    overlap = HELD_OUT / (1 - HELD_OUT)
    return gains.mean() / np.sqrt(variance * share), gains.mean() / np.sqrt(variance * (share + overlap))


def _gain(gains: pd.Series) -> str:
    plain, corrected = paired_t(gains)
    return f"{gains.mean():+.4f}" + ("" if np.isnan(plain) else f" ({plain:.1f}, {corrected:.1f})")


def _cells(scores: pd.DataFrame, kind: str) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each set and size of this kind of multimodel, with a row a split."""
    for data, multimodel in product(scores["data"].unique(), MULTIMODELS):
        cell = scores[(scores["data"] == data) & (scores["multimodel"] == multimodel)]
        if multimodel.startswith(kind) and len(cell):
            yield data, multimodel.split()[-1], cell.pivot(index="split", columns="method")


def print_study(scores: pd.DataFrame, kind: str) -> None:
    """Mean AUC (mean number of models), then the mean gain in AUC (t, corrected t)."""
    methods, pairs = (ORIGINAL, THESIS, DEFAULT), ((THESIS, ORIGINAL), (DEFAULT, ORIGINAL), (DEFAULT, POOLED))
    rows = []
    for data, size, cell in _cells(scores, kind):
        auc, models = cell["auc"], cell["models"]
        means = [f"{auc[method].mean():.3f} ({models[method].mean():.1f})" for method in methods]
        gains = [_gain(auc[ours] - auc[other]) for ours, other in pairs]
        rows.append([data, size, len(cell), f"{auc[POOLED].mean():.3f}", *means, *gains])
    print_table(["data", "K", "splits", POOLED, *methods, *map(" − ".join, pairs)], rows)


def print_separate(scores: pd.DataFrame) -> None:
    """The default's gain over both kinds of separate models, on ten segments."""
    aucs = {data: cell["auc"] for data, _, cell in _cells(scores, "k-means 10")}
    others = (ORIGINAL, PLAIN)
    rows = [[data, *(_gain(auc[DEFAULT] - auc[other]) for other in others)] for data, auc in aucs.items()]
    if rows:
        means = pd.DataFrame([auc.mean() for auc in aucs.values()]).mean()
        rows.append(["mean", *(f"{means[DEFAULT] - means[other]:+.4f}" for other in others)])
        print_table(["data", *(f"{DEFAULT} − {other}" for other in others)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder with the thesis's five data sets")
    parser.add_argument("--splits", type=int, default=50)
    parser.add_argument("--raw", type=Path, help="a CSV file that keeps each score, and resumes a run")
    parser.add_argument("--only", nargs="+", choices=MULTIMODELS, default=list(MULTIMODELS))
    parser.add_argument("--sets", nargs="+", help="the data to fit, as named in the tables")
    options = parser.parse_args()
    sets = thesis_sets(options.folder)
    if not set(chosen := options.sets or sets) <= set(sets):
        parser.error(f"--sets takes some of {list(sets)}")
    with tempfile.TemporaryDirectory() as scratch:
        raw = options.raw or Path(scratch, "scores.csv")
        scores = run({name: sets[name] for name in chosen}, options.only, options.splits, raw)
    print_study(scores, "k-means")
    print_separate(scores)
    print_study(scores, "mixture")


if __name__ == "__main__":
    main()
