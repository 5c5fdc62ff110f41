"""Wright's generalised Bessel function, the series in the Tweedie density.

SciPy takes microseconds for each value. Its logarithm is smooth in that of the argument, so it is read from
polynomials through SciPy's values, which keep about ten digits.
"""

from functools import lru_cache

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from mmstats.arrays import Floats

# The polynomials for each unit of the argument's logarithm, their degree, and how many are worked out at
# once.
_PER_UNIT, _DEGREE, _BATCH = 4, 6, 16
# No float has a logarithm larger than this in size.
_REACH = 745.0


def log_wright(order: float, log_argument: Floats) -> Floats:
    """ln Σ argumentᵏ / (k! Γ(k·order)), over k from 1."""
    with np.errstate(all="ignore"):
        place = log_argument * _PER_UNIT
        if not (place.size and max(-(low := place.min()), high := place.max()) < _REACH * _PER_UNIT):
            return special.log_wright_bessel(order, 0, np.exp(log_argument))
        batches = range(int(low // _BATCH), int(high // _BATCH) + 1)
        table = np.hstack([_polynomials(order, batch) for batch in batches])
        piece = np.floor(place)
        coefs = table.take(piece.astype(np.intp) - batches[0] * _BATCH, axis=1)
        within, value = place - piece - 0.5, coefs[0]
        for own in coefs[1:]:
            value *= within
            value += own
        # A polynomial is lost if one of its values overflows.
        if (lost := ~np.isfinite(value)).any():
            value[lost] = special.log_wright_bessel(order, 0, np.exp(log_argument[lost]))
    return value


@lru_cache(1024)
def _polynomials(order: float, batch: int) -> Floats:
    """Coefficients (the highest first × pieces), about the middle of each piece."""
    nodes = chebyshev.chebpts1(_DEGREE + 1) / 2
    places = np.add.outer(nodes + 0.5, batch * _BATCH + np.arange(_BATCH))
    return np.linalg.inv(np.vander(nodes)) @ special.log_wright_bessel(order, 0, np.exp(places / _PER_UNIT))
