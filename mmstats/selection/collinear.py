"""Sets of features that look like noisy copies of one quantity, and how to combine them."""

from dataclasses import replace

import numpy as np
from scipy import linalg, special
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from mmstats.arrays import Floats
from mmstats.engine.basis import CollinearSet
from mmstats.engine.linalg import inverse_root
from mmstats.engine.moments import Moments, Totals, response_correlations
from mmstats.engine.rows import Rows

_DEFAULT_THRESHOLD = 0.7
# A loose set's least and mean correlation, and the share of its average's variance that is not noise.
_LOOSEST_PAIR = 0.2
_LOOSEST_MEAN = 0.35
_LEAST_RELIABILITY = 0.8


def screened_sets(
    threshold: float | bool, rows: Rows, moments: Moments, totals: Totals, corr: Floats, columns: list[int]
) -> list[CollinearSet]:
    """The collinear sets of a fit, each marked with whether the response lets it be combined."""
    count = totals.count.sum()
    sets = collinear_sets(corr, columns, count, threshold)
    return _screen(sets, corr, response_correlations(rows, moments, totals), count) if sets else []


def collinear_sets(
    corr: Floats, columns: list[int], count: float, threshold: float | bool
) -> list[CollinearSet]:
    """Sets, among the given columns, whose pairwise |correlations| all exceed the threshold.

    A threshold of True means 0.7, and also admits looser sets that behave as copies of one quantity: the
    noisier the copies, the more their average gains.
    """
    tight = _DEFAULT_THRESHOLD if threshold is True else threshold
    loosest = _LOOSEST_PAIR if threshold is True else threshold
    # Few rows make large correlations by chance, so pull them towards zero.
    strength = np.minimum(np.abs(corr[np.ix_(columns, columns)]), 1) * count / (count + 3)
    np.fill_diagonal(strength, 0)
    linked = np.flatnonzero((strength > max(loosest, min(tight, _LOOSEST_MEAN))).any(axis=1))
    if not len(linked):
        return []
    tree = hierarchy.linkage(squareform(1 - strength[np.ix_(linked, linked)], checks=False), "complete")
    sets, pending = [], [hierarchy.to_tree(tree)]
    while pending:
        node = pending.pop()
        if node.is_leaf():
            continue
        if 1 - node.dist > loosest:
            chosen = np.sort(np.array(columns)[linked[node.pre_order()]])
            within = corr[np.ix_(chosen, chosen)]
            if 1 - node.dist > tight or _are_copies(within, count):
                weights = tuple(_weights(within, count).tolist())
                sets.append(CollinearSet(tuple(chosen.tolist()), weights, float(np.abs(within).min())))
                continue
        pending += [node.left, node.right]
    return sorted(sets, key=lambda collinear: collinear.columns)


def variance_inflation(corr: Floats) -> Floats:
    """1 / (1 − R²) of each column on the others; infinite for a column that they determine."""
    values, vectors = np.linalg.eigh(corr)
    inflation = vectors**2 @ (1 / np.maximum(values, 1e-16))
    return np.where(inflation > 1e12, np.inf, inflation)


def _screen(sets: list[CollinearSet], corr: Floats, response: Floats, count: float) -> list[CollinearSet]:
    """The sets, with those whose members clearly have effects of their own marked as not combined.

    Where one member matters and its neighbours do not, only selecting them one by one can say so. The check
    is an F test of the remainder in a linear fit; ``response`` is each column's correlation with the
    response. It allows for the other columns if there are rows enough. Fainter differences are left to the
    evidence.
    """
    full_root = inverse_root(corr).inverse if len(corr) <= count / 2 else None
    screened = []
    for collinear in sets:
        columns = list(collinear.columns)
        if len(columns) > count / 2:
            # So few rows could neither make this test nor estimate the remainder.
            screened.append(replace(collinear, combined=False))
            continue
        if full_root is None:
            root = set_root = inverse_root(corr[np.ix_(columns, columns)]).inverse
            effects = response[columns] @ root
        else:
            root, set_root, effects = full_root, full_root[columns], response @ full_root
        # These contrasts of the coefficients are zero when the coefficients follow the weights.
        contrasts = linalg.null_space([collinear.weights]).T @ set_root
        differences = effects @ linalg.orth(contrasts.T)
        df, df_resid = len(differences), count - np.count_nonzero(root.any(axis=0)) - 1
        # The larger the set, the more is lost by parting it wrongly.
        critical = special.fdtri(df, df_resid, 1 - 0.1 / df**2) if df and df_resid >= 1 else np.inf
        noise = max(1 - float(effects @ effects), 1e-12)
        differ = differences @ differences * df_resid / max(df, 1) > critical * noise
        screened.append(replace(collinear, combined=not differ))
    return screened


def _weights(corr: Floats, count: float) -> Floats:
    """Signed inverse noise variances, pulled together as far as sampling explains their spread."""
    size = len(corr)
    log_precision = np.log(np.minimum(variance_inflation(corr), 1e12))
    deviation = log_precision - log_precision.mean()
    sampling = 2 / max(count - size, 1e-9) * (size - 1)
    shrinkage = max(1 - sampling / max(deviation @ deviation, 1e-300), 0)
    weights = np.exp(shrinkage * deviation)
    leading = np.linalg.eigh(corr)[1][:, -1]
    return np.where(leading * leading[0] < 0, -1, 1) * weights / weights.sum()


def _are_copies(corr: Floats, count: float) -> bool:
    """Whether one common factor explains the correlations, and the set's average measures it well."""
    size = len(corr)
    mean = (np.abs(corr).sum() - size) / (size * (size - 1))
    # One factor fits any three features, and too often four.
    if not 5 <= size <= count / 2 or mean < _LOOSEST_MEAN:
        return False
    if size * mean / (1 + (size - 1) * mean) < _LEAST_RELIABILITY:
        return False
    between, loadings = corr - np.eye(size), np.sign(corr[0]) * np.sqrt(mean)
    for _ in range(30):
        loadings = (loadings + between @ loadings / (loadings @ loadings - loadings**2)) / 2
    noise = np.sqrt(np.maximum(1 - loadings**2, 0.01))
    misfit = ((corr - np.outer(loadings, loadings)) / np.outer(noise, noise))[np.triu_indices(size, 1)]
    # Sampling alone gives these partial correlations a spread of less than 1/√rows.
    return bool(np.sqrt(np.mean(misfit**2)) <= 1.5 / np.sqrt(count) + 0.03)
