"""Held-out loss on real grouped data, beside lme4's and a pooled GLM's on the same folds.

python -m benchmarks.accuracy FOLDER
"""

import argparse
import warnings

import numpy as np
from scipy.special import xlogy

import mmstats
from benchmarks.markdown import print_table
from benchmarks.real_sets import TINY, peer_losses, real_sets

LOSSES = {
    "binomial": lambda y, mean: -xlogy(y, mean) - xlogy(1 - y, 1 - mean),
    "gaussian": lambda y, mean: (y - mean) ** 2,
    "poisson": lambda y, mean: 2 * (xlogy(y, y / mean) - y + mean),
    "gamma": lambda y, mean: 2 * (y / mean - 1 - np.log(y / mean)),
}


def held_out(real, **options):
    """The mean loss over all held-out rows, and the mean number of models."""
    total, models = 0.0, []
    for fold in np.unique(real.folds):
        train, test = real.data[real.folds != fold], real.data[real.folds == fold]
        with warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
            result = mmstats.fit(real.formula, train, **real.options, **options)
        mean = result.predict(test, unseen="pooled").to_numpy()
        total += LOSSES[real.family](test[real.response].to_numpy(), mean).sum()
        models.append(result.n_models)
    return total / len(real.data), np.mean(models)


def compare_with_peers(real, peers):
    """In per cent: unmerged against lme4, the default against lme4 and against pooled; then its models."""
    lme4, pooled = peers.loc[real.name, ["lme4_slopes", "pooled"]]
    unmerged, (merged, models) = held_out(real, merge=False)[0], held_out(real)
    return 100 * (unmerged / lme4 - 1), 100 * (merged / lme4 - 1), 100 * (merged / pooled - 1), models


def rows(folder):
    peers, found = peer_losses(folder), []
    for real in real_sets(folder):
        if real.name not in TINY:
            *excess, models = compare_with_peers(real, peers)
            found.append(excess)
            sizes = f"{len(real.data):,}", real.data[real.groups].nunique(), f"{models:.1f}"
            yield real.name, *sizes, *(f"{value:+.2f}%" for value in excess)
    for name, summary in (("median", np.median), ("worst", np.max)):
        yield f"**{name}**", "", "", "", *(f"{value:+.2f}%" for value in summary(found, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    header = [
        "Data",
        "Rows",
        "Groups",
        "Models",
        "`merge=False` v. lme4",
        "Default v. lme4",
        "Default v. pooled",
    ]
    print_table(header, rows(parser.parse_args().folder))
