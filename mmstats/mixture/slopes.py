"""Do a mixture's components differ in their slopes?

Components that differ only in intercept or dispersion cannot be told from one model with skewed or
heavy-tailed errors. Such errors do not part the slopes, so Wald's test of those is close to its level.
"""

from itertools import combinations

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import inverse_root
from mmstats.inference.equality import units_of
from mmstats.inference.estimate import Estimate
from mmstats.similarity import chi2_logsf


def equal_log_p(joint: Estimate, size: int, members: list[int], rows: Floats) -> float:
    """ln p of "these of the ``size`` components agree on these combinations of their coefficients"."""
    if joint.cov is None or len(members) < 2 or not len(rows):
        return np.nan
    rows = np.pad(rows, [(0, 0), (0, len(joint.coefs) // size - rows.shape[1])])
    contrasts = np.kron(linalg.helmert(len(members)) @ np.eye(size)[members], rows)
    contrasts = contrasts[joint.is_estimable(contrasts)]
    cov = joint.cov.between(contrasts)
    sd = np.sqrt(np.maximum(np.diag(cov), 1e-300))
    root = inverse_root(cov / np.outer(sd, sd), 1e-10)
    return chi2_logsf(float(((contrasts @ joint.coefs / sd @ root.inverse) ** 2).sum()), float(root.rank))


def slope_sets(joint: Estimate, size: int, slopes: Floats, alpha: float) -> Ints:
    """Each component's set. If they differ as a whole, the two sets that are most alike merge until all
    differ. Components that cannot be tested stay apart."""
    parts = [[k] for k in range(size)]
    if not len(slopes) or equal_log_p(joint, size, list(range(size)), slopes) > np.log(alpha):
        return np.zeros(size, dtype=np.intp)
    while len(parts) > 2:
        pairs = list(combinations(parts, 2))
        log_p = np.nan_to_num([equal_log_p(joint, size, a + b, slopes) for a, b in pairs], nan=-np.inf)
        if log_p.max() <= np.log(alpha):
            break
        first, second = pairs[int(log_p.argmax())]
        first += second
        parts.remove(second)
    return units_of([tuple(part) for part in parts], size)
