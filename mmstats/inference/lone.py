"""A test for one unit whose intercept lies far from the others'.

The robust null takes its variance from residuals about the pooled fit, which grow with the difference itself.
So it can never be sure of a unit with a handful of rows, however far away that lies; and among a hundred
units it dilutes one. This test takes each unit's variance from its own fit instead. That estimate is fragile,
so it is padded generously, and only gross differences count.
"""

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by
from mmstats.similarity.tails import f_logsf

# Before its own rows are seen, a unit is credited with this many rows of this many times the pooled variance.
_PRIOR_ROWS = 2
_PRIOR_RATIO = 16
_PADDING = 2


def lone_log_p(
    score: Floats,
    information: Floats,
    misfit: Floats,
    df_resid: Floats,
    unevenness: Floats,
    least: float,
    owner: Ints,
) -> Floats:
    """ln p for each test, by Welch's t for each unit against the rest, and Bonferroni's rule.

    ``score`` and ``information`` are the intercept's. ``misfit`` is Pearson's χ² about the unit's own fit, on
    ``df_resid`` degrees of freedom. ``unevenness`` is how much larger the score's variance would be if each
    row's dispersion grew with its information. No dispersion is taken for less than ``least``.
    """
    size = int(owner.max()) + 1

    def total(values: Floats) -> Floats:
        return add_by(owner, values, size)[owner]

    pooled = np.maximum(total(misfit) / np.maximum(total(df_resid), 1e-9), least)
    df = np.minimum(df_resid + _PRIOR_ROWS, np.maximum(total(df_resid), 1))
    moderated = (misfit + _PRIOR_ROWS * _PRIOR_RATIO * pooled) / (df_resid + _PRIOR_ROWS)
    own = np.maximum(misfit / np.maximum(df_resid, 1), pooled)
    variance = np.maximum(moderated, _PADDING * own) * unevenness * information
    # Relative variances cannot overflow when they are squared.
    scale = total(variance) + 1e-300
    variance, share = variance / scale, information / (total(information) + 1e-300)
    both = (1 - share) ** 2 * variance + share**2 * np.maximum(1 - variance, 0) + 1e-100
    doubt = (1 - share) ** 4 * variance**2 / df + share**4 * np.maximum(
        total(variance**2 / df) - variance**2 / df, 0
    )
    with np.errstate(over="ignore"):
        statistic = np.minimum((score - share * total(score)) ** 2 / scale / both, 1e100)
    log_p = f_logsf(statistic, 1, np.clip(both**2 / (doubt + 1e-300), 1, 1e9))
    smallest = np.zeros(size)
    np.minimum.at(smallest, owner, log_p)
    return np.where(add_by(owner, df_resid, size) >= 1, smallest + np.log(np.bincount(owner)), np.nan)
