"""Curves, bins and large factors beside their peers: held-out loss, and processor time on one thread.

python -m benchmarks.shapes [--data FOLDER] [bins] [curves] [levels]

It needs optbinning for bins, R's mgcv for curves, and glum and R's lme4 for levels.
"""

import argparse
import json
import subprocess
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import mmstats
from benchmarks.accuracy import LOSSES
from benchmarks.markdown import print_table

ONE_THREAD = mmstats.Control(threads=1)


def timed(work, repeats=1):
    """The least processor seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def loss(test, mean):
    return LOSSES["binomial"](test.y.to_numpy(), np.clip(np.asarray(mean), 1e-12, 1 - 1e-12)).mean()


def ours(formula, train, test, repeats=1):
    seconds, result = timed(partial(mmstats.fit, formula, train, control=ONE_THREAD), repeats)
    return loss(test, result.predict(test, "pooled")), seconds, len(result.bins)


def optbinning(train, test):
    x = train.drop(columns="y")
    labels = list(x.select_dtypes(exclude="number"))
    process = import_module("optbinning").BinningProcess(list(x), categorical_variables=labels)
    seconds, model = timed(
        lambda: LogisticRegression(max_iter=1000).fit(process.fit_transform(x, train.y), train.y)
    )
    return (
        loss(test, model.predict_proba(process.transform(test[list(x)]))[:, 1]),
        seconds,
        process.summary().n_bins.sum(),
    )


def in_r(peer, train, test):
    with tempfile.TemporaryDirectory() as folder:
        data = pd.concat([train.assign(test=0), test.assign(test=1)])
        data.fillna(dict.fromkeys(data.select_dtypes(exclude="number"), "missing")).to_csv(
            f"{folder}/in", index=False
        )
        script = Path(__file__).with_name("shapes_peers.R")
        subprocess.run(["Rscript", script, peer, f"{folder}/in", f"{folder}/out"], check=True)
        seconds, *mean = np.loadtxt(f"{folder}/out")
    return loss(test, mean), seconds, 0


def raw_sets(folder):
    """Each set's name, and its training and test rows in each fold. The response is y."""
    for spec in json.loads((folder / "raw.json").read_text()):
        folds = pd.read_csv(folder / spec["folds"], index_col="row")["fold"]
        data = pd.read_csv(folder / spec["file"]).loc[folds.index].drop(columns=spec["leave_out"])
        data = data.rename(columns={spec["response"]: "y"})
        yield spec["name"], [(data[folds != fold], data[folds == fold]) for fold in np.unique(folds)]


def side_by_side(folder, formula, peer, takes_gaps):
    for name, splits in raw_sets(folder):
        if takes_gaps or splits[0][0].select_dtypes("number").notna().all(axis=None):
            mine, theirs = np.mean([(ours(formula, *split), peer(*split)) for split in splits], axis=0)
            row = [
                name,
                f"{mine[0]:.4f}",
                f"{100 * (mine[0] / theirs[0] - 1):+.2f}%",
                f"{mine[1] / theirs[1]:.2f}",
            ]
            yield row + [f"{mine[2]:.0f} v. {theirs[2]:.0f}"] * takes_gaps


def with_levels(rows, levels, seed=0):
    """Five numbers and a factor f whose levels have very unequal sizes; and 20 groups of two kinds."""
    rng = np.random.default_rng(seed)
    sizes, x, g = rng.lognormal(size=levels), rng.normal(size=(rows, 5)), rng.integers(0, 20, rows)
    f = rng.choice(levels, rows, p=sizes / sizes.sum())
    eta = x @ np.linspace(-0.5, 0.5, 5) + rng.normal(0, 0.5, levels)[f] + 0.3 * (g % 2) * x[:, 0] - 1
    data = pd.DataFrame(x).add_prefix("x").assign(f=pd.Categorical(f).rename_categories("z{}".format))
    return data.assign(y=rng.binomial(1, expit(eta))), g


def levels():
    data = with_levels(200_000, 1000)[0]
    train, test = data[:100_000], data[100_000:]
    ridge = import_module("glum").GeneralizedLinearRegressor(family="binomial", alpha=4e-5, l1_ratio=0)
    mine, seconds, _ = ours("y ~ .", train, test, 3)
    yield (
        "100,000 rows, 1,000 levels: time ÷ one glum ridge fit",
        f"{seconds / timed(lambda: ridge.fit(train.drop(columns='y'), train.y), 3)[0]:.2f}",
    )
    yield "The same: held-out loss v. lme4", f"{100 * (mine / in_r('lme4', train, test)[0] - 1):+.3f}%"
    data, g = with_levels(100_000, 300)
    alone, grouped = (
        timed(lambda groups=groups: mmstats.fit("y ~ .", data, groups, control=ONE_THREAD), 3)[0]
        for groups in (None, g)
    )
    yield "20 groups beside 300 levels: time ÷ that without groups", f"{grouped / alone:.1f}"
    data = with_levels(1_000_000, 20_000)[0]
    tracemalloc.start()
    result = mmstats.fit("y ~ .", data)
    yield (
        "1,000,000 rows, 20,000 levels: peak memory beyond the input",
        f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB",
    )
    tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "model.json"))
        yield "The same: the saved file", f"{path.stat().st_size / 1e6:.1f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["bins", "curves", "levels"])
    parser.add_argument("--data", type=Path, help="the folder with raw.json, for bins and curves")
    arguments = parser.parse_args()
    if "bins" in arguments.parts and arguments.data:
        rows = side_by_side(arguments.data, "y ~ bins(.)", optbinning, True)
        print_table(["Data", "`bins(.)`", "v. optbinning", "Time ÷ its", "Bins"], rows)
    if "curves" in arguments.parts and arguments.data:
        rows = side_by_side(arguments.data, "y ~ s(.)", lambda *split: in_r("bam", *split), False)
        print_table(["Data", "`s(.)`", "v. bam", "Time ÷ its"], rows)
    if "levels" in arguments.parts:
        print_table(["Large factors", "Result"], levels())


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
        main()
