"""Integrate the effects of coded factors out of the sums, under independent normal priors.

With their information G, prior precisions Λ and cross information C, the columns keep H − Cᵀ(G + Λ)⁻¹C. One
factor's G is diagonal. Several are solved by conjugate gradients, and eliminated, the largest first, on their
diagonals alone: that is exact for one nested in another, and close for crossed ones.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from mmstats.arrays import Floats
from mmstats.caching import cached_property
from mmstats.engine.coded import CodedFactors, CodedSums
from mmstats.engine.sums import Sums

# The share of a squared residual that a solution may leave, and the most steps towards that.
_LEFT, _MOST_STEPS = 1e-16, 500


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The cells' best effects are ``best`` at the sums' coefficients, and fall by ``pull`` (cells × columns)
    times a rise in those. ``sums`` follow them, and include their prior's penalty.

    Given the coefficients, the effects have ``variances``. ``log_det`` is ln|I + GΛ⁻¹|.
    """

    sums: Sums
    precision: Floats
    best: Floats
    pull: Floats
    variances: Floats
    log_det: float

    def effects(self, coefs: Floats) -> Floats:
        return self.best - self.pull @ (coefs - self.sums.at[0])

    def whole_variances(self, cov: Floats) -> Floats:
        """Those of the effects, if the coefficients have this covariance."""
        return self.variances + np.vecdot(self.pull @ cov, self.pull)


@dataclass(frozen=True, eq=False)
class Absorber:
    """Absorbs the cells of these sums, under any variances."""

    factors: CodedFactors
    sums: CodedSums

    def at(self, variances: Floats, start: Absorbed | None = None) -> Absorbed:
        """``variances`` has one for each factor, over the dispersion. ``start`` is a solution nearby."""
        sums, dense, precision = self.sums, self.sums.dense, np.repeat(1 / variances, self.factors.sizes)
        pivots, own = self._eliminated(precision)
        wanted = np.column_stack([sums.cross, sums.score - precision * sums.at])
        guess = None if start is None else np.column_stack([start.pull, start.best - sums.at])
        solved = self._solve(precision, wanted, guess)
        pull, step = solved[:, :-1], solved[:, -1]
        change = precision @ sums.at**2 - step @ wanted[:, -1]
        information = dense.information - sums.cross.T @ pull
        reduced = Sums(
            *(dense.at, dense.loss + change / 2, dense.score - step @ sums.cross),
            *((information + information.mT) / 2, dense.pearson + change),
        )
        return Absorbed(
            reduced, precision, sums.at + step, pull, own, float(np.log(pivots / precision).sum())
        )

    @cached_property
    def diagonal(self) -> Floats:
        return self.sums.information.diagonal()

    @cached_property
    def _links(self) -> list[tuple[slice, slice, Any]]:
        """For each pair of factors, the larger first, their squared information."""
        spans = sorted(self.factors.spans, key=lambda span: span.start - span.stop)
        return [
            (one, other, self.sums.information[one, other].power(2)) for one, other in combinations(spans, 2)
        ]

    def _eliminated(self, precision: Floats) -> tuple[Floats, Floats]:
        """The pivots of G + Λ, and the diagonal of its inverse."""
        pivots = self.diagonal + precision
        for one, other, squares in self._links:
            # Two earlier factors can claim the same information.
            pivots[other] = np.maximum(pivots[other] - 1 / pivots[one] @ squares, precision[other])
        variances = 1 / pivots
        for one, other, squares in reversed(self._links):
            variances[one] += squares @ variances[other] / pivots[one] ** 2
        return pivots, np.minimum(variances, 1 / precision)

    def _solve(self, precision: Floats, wanted: Floats, guess: Floats | None) -> Floats:
        """SciPy's conjugate gradients take one column at a time, which reads G once for each."""
        scale = 1 / (self.diagonal + precision)[:, None]
        if len(self.factors.sizes) == 1:
            return scale * wanted

        def times(values: Floats) -> Floats:
            return self.sums.information @ values + precision[:, None] * values

        found = scale * wanted if guess is None else guess
        left, enough = wanted - times(found), _LEFT * (scale * wanted**2).sum(axis=0)
        direction, size = scale * left, (scale * left**2).sum(axis=0)
        for _ in range(_MOST_STEPS):
            if (size <= enough + 1e-280).all():
                break
            pushed = times(direction)
            length = size / ((direction * pushed).sum(axis=0) + 1e-300)
            found, left = found + length * direction, left - length * pushed
            last, size = size, (scale * left**2).sum(axis=0)
            direction = scale * left + size / (last + 1e-300) * direction
        return found
