"""Sets of features that look like noisy copies of one quantity, and how to combine them."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from mmstats.glm.arrays import Floats


@dataclass(frozen=True)
class CollinearSet:
    """``weights`` carry the signs, apply to the standardised ``columns``, and sum to 1 in absolute value.
    ``correlation`` is that of the set's least correlated pair."""

    columns: tuple[int, ...]
    weights: tuple[float, ...]
    correlation: float


def collinear_sets(corr: Floats, columns: list[int], count: float, threshold: float) -> list[CollinearSet]:
    """Sets, among the given columns, whose pairwise |correlations| all exceed the threshold."""
    # Few rows make large correlations by chance, so pull them towards zero.
    strength = np.minimum(np.abs(corr[np.ix_(columns, columns)]), 1) * count / (count + 3)
    np.fill_diagonal(strength, 0)
    linked = np.flatnonzero((strength > threshold).any(axis=1))
    if not len(linked):
        return []
    distance = squareform(1 - strength[np.ix_(linked, linked)], checks=False)
    labels = hierarchy.fcluster(hierarchy.linkage(distance, "complete"), 1 - threshold, "distance")
    members = (np.array(columns)[linked[labels == label]] for label in dict.fromkeys(labels))
    return [
        CollinearSet(
            tuple(chosen.tolist()), tuple(_weights(within, count).tolist()), float(np.abs(within).min())
        )
        for chosen in members
        if len(chosen) > 1
        for within in [corr[np.ix_(chosen, chosen)]]
    ]


def variance_inflation(corr: Floats) -> Floats:
    """1 / (1 − R²) of each column on the others; infinite for a column that they determine."""
    values, vectors = np.linalg.eigh(corr)
    inflation = vectors**2 @ (1 / np.maximum(values, 1e-16))
    return np.where(inflation > 1e12, np.inf, inflation)


def _weights(corr: Floats, count: float) -> Floats:
    """Inverse noise variances with aligned signs, pulled together as far as sampling explains their
    spread."""
    size = len(corr)
    log_precision = np.log(np.minimum(variance_inflation(corr), 1e12))
    deviation = log_precision - log_precision.mean()
    sampling = 2 / max(count - size, 1e-9) * (size - 1)
    kept = max(1 - sampling / max(deviation @ deviation, 1e-300), 0)
    weights = np.exp(kept * deviation)
    leading = np.linalg.eigh(corr)[1][:, -1]
    return np.where(leading * leading[0] < 0, -1, 1) * weights / weights.sum()
