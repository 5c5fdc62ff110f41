"""Held-out loss on real grouped data, beside lme4's and a pooled GLM's on the same folds.

python -m benchmarks.accuracy FOLDER
"""

import argparse
import warnings

import numpy as np
import pandas as pd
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
    """The default's mean number of models and of slope sets; and its and its rivals' excess losses in per
    cent."""
    lme4, intercept, pooled = peers.loc[real.name, ["lme4_slopes", "lme4_intercept", "pooled"]]
    (merged, models), (own, sets) = held_out(real), held_out(real, intercepts="own")
    ratios = {
        "`merge=False` v. lme4": held_out(real, merge=False)[0] / lme4,
        "Default v. lme4": merged / lme4,
        "Own intercepts v. lme4": own / lme4,
        "Own intercepts v. lme4's": own / intercept,
        "Default v. pooled": merged / pooled,
    }
    return models, sets, 100 * (pd.Series(ratios) - 1)


def main(folder):
    peers, rows, found = peer_losses(folder), [], []
    for real in real_sets(folder):
        if real.name not in TINY:
            models, sets, excess = compare_with_peers(real, peers)
            with warnings.catch_warnings(action="ignore", category=mmstats.MMStatsWarning):
                advice = mmstats.cross_validate(real.formula, real.data, **real.options).verdict.advice
            found.append(excess)
            sizes = f"{len(real.data):,}", real.data[real.groups].nunique(), f"{models:.1f}", f"{sets:.1f}"
            rows.append([real.name, *sizes, *excess.map("{:+.2f}%".format), advice])
    for name, summary in (("median", np.median), ("worst", np.max)):
        rows.append([f"**{name}**", *[""] * 4, *map("{:+.2f}%".format, summary(found, axis=0)), ""])
    print_table(["Data", "Rows", "Groups", "Models", "Slope sets", *found[0].index, "Advice"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    main(parser.parse_args().folder)
