"""Whether cross-validation's intervals cover, and whether anything leaks.

python -m benchmarks.validation coverage|noise [--runs N]
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

import mmstats
from benchmarks.markdown import print_table

# The arguments of `simulate`, then those of `cross_validate`.
SETTINGS = {
    "linear, equal groups": ({"spread": 0}, {}),
    "linear, groups differ": ({}, {}),
    "logistic, groups differ": ({"binary": True, "spread": 1}, {}),
    "5 folds, twice": ({}, {"repeats": 2}),
    "10 random splits": ({}, {"cv": "random", "repeats": 10}),
    "clusters of 5 rows": ({"cluster_size": 5, "spread": 1}, {"clusters": "cluster"}),
}
NOISE = {
    "20 features, one model": ({"features": 20}, {}),
    "15 groups of 20 rows": ({}, {"groups": "g"}),
    "k-means, 4 segments": ({}, {"groups": mmstats.KMeans(4)}),
    "30 clusters of copied rows": ({"copies": 10}, {"clusters": "cluster"}),
    "each of 15 groups left out": ({}, {"cv": "groups", "split_by": "g"}),
}


def validate(formula, data, **options):
    with warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
        return mmstats.cross_validate(formula, data, progress=False, **options)


def simulate(rng, spread=0.5, binary=False, cluster_size=1, rows=300):
    """Three groups whose slopes are ``spread`` apart. A cluster shares its feature and most of its error."""
    cluster = np.arange(rows) // cluster_size
    group, x = cluster % 3, rng.normal(size=rows)[cluster]
    eta = (1 + spread * (group - 1)) * x
    noise = 0.8 * rng.normal(size=rows)[cluster] + 0.6 * rng.normal(size=rows)
    y = rng.binomial(1, special.expit(eta)) if binary else eta + noise
    return pd.DataFrame({"y": y, "x": x, "g": group, "cluster": cluster})


def coverage(runs, shape, options, seed=0):
    """For each method less the pooled model: how often our interval holds the expected difference, which is
    the mean over the runs, and how often a t interval over the splits does. Also how often segmenting
    pays."""
    rng, tables, verdicts = np.random.default_rng(seed), [], []
    for run in range(runs):
        found = validate("y ~ x", simulate(rng, **shape), groups="g", random_state=run, **options)
        table = found.differences.query("against == 'pooled' and metric in ('deviance', 'auc')")
        table = table.set_index(["metric", "method"])
        folds = found.by_fold.unstack("method")
        gaps = (folds[metric, method] - folds[metric, "pooled"] for metric, method in table.index)
        tables.append(table.assign(naive=[stats.t.isf(0.025, len(gap) - 1) * gap.sem() for gap in gaps]))
        verdicts.append(found.verdict.segment)
    table = pd.concat(tables)
    truth = table.groupby(["metric", "method"])["estimate"].transform("mean")
    hits = {
        "ours": table["conf_low"].le(truth) & table["conf_high"].ge(truth),
        "naive": (table["estimate"] - truth).abs() <= table["naive"],
    }
    return pd.DataFrame(hits).groupby(["metric", "method"]).mean(), np.mean(verdicts)


def noise_auc(runs, shape, options, seed=0, rows=300):
    """Each method's cross-validated AUC when nothing predicts the response: a row a run."""
    rng, found = np.random.default_rng(seed), []
    features, cluster = shape.get("features", 2), np.arange(rows) // shape.get("copies", 1)
    for run in range(runs):
        data = pd.DataFrame(rng.normal(size=(rows, features))[cluster]).add_prefix("x")
        formula = "y ~ " + " + ".join(data.columns)
        data = data.assign(y=rng.binomial(1, 0.4, rows)[cluster], g=cluster % 15, cluster=cluster)
        found.append(validate(formula, data, random_state=run, **options).overall["auc"])
    return pd.DataFrame(found)


def coverage_rows(runs):
    for name, setting in SETTINGS.items():
        shares, advised = coverage(runs, *setting)
        for metric in shares.index.unique("metric")[::-1]:
            own = shares.loc[metric].loc[["separate", "partial", "multimodel"]]
            cells = (f"{ours:.0%} ({naive:.0%})" for ours, naive in own.to_numpy())
            yield name, metric, *cells, f"{advised:.0%}"


def noise_rows(runs):
    for name, setting in NOISE.items():
        areas = noise_auc(runs, *setting).drop(columns="null", errors="ignore")
        yield name, ", ".join(f"{method} {auc.mean():.3f} ± {auc.sem():.3f}" for method, auc in areas.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["coverage", "noise"])
    parser.add_argument("--runs", type=int, default=100)
    given = parser.parse_args()
    if given.table == "coverage":
        header = ["Setting", "Measure", "Separate", "Partial", "Multimodel", "Advised to segment"]
        print_table(header, coverage_rows(given.runs))
    else:
        print_table(["Noise", "Mean AUC ± its standard error"], noise_rows(given.runs))
