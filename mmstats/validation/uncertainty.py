"""Standard errors of cross-validated measures.

The variance has two parts. The first is that of the test rows: each independent unit's influences are added
up over every split that held it out, so repeating the splits does not pass for more data. The second is that
of the training rows, which the splits share. Two rows are fitted and scored in one split, and change roles in
another. That correlates the splits, and for methods that nearly agree it doubles the variance. So the second
part is the first again or, if it is larger, Nadeau and Bengio's term: the variance between splits × test size
/ training size.

Two methods may agree in every split of one sample and part in another, where a test happens to reject. So a
difference's training part also has a floor, about what one more coefficient would cost: the measure's own
variance over the number of independent rows or clusters.

A single split has only the first part, and its interval is about the models that were fitted.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mmstats.arrays import Bools, Floats, Ints
from mmstats.scoring.metrics import HeldOutRows, Score


@dataclass(frozen=True, eq=False)
class Dependence:
    """``codes`` ties together the rows of one unit in one set, and ``owner`` gives each code's set.

    ``overlap`` is all the splits' test rows over one split's training rows. For each set, ``times`` is how
    often a row was held out on average, and ``independent`` counts its clusters, or else its different rows.
    """

    held: HeldOutRows
    codes: Ints
    owner: Ints
    overlap: float
    times: Floats
    independent: Floats

    @classmethod
    def of(
        cls, held: HeldOutRows, positions: Ints, clusters: Ints, units: Ints, overlap: float
    ) -> "Dependence":
        def distinct(labels: Ints) -> Floats:
            return held.total(1.0 * ~pd.Index(labels * held.size + held.sets).duplicated())

        codes, keys = pd.factorize(units * held.size + held.sets)
        times = np.bincount(held.sets) / distinct(positions)
        return cls(held, codes, keys % held.size, overlap, times, distinct(clusters))

    @property
    def units(self) -> Ints:
        """How many independent units each set has."""
        return np.bincount(self.owner, minlength=self.held.size)

    def interval(
        self, score: Score, against: Score | None, alpha: float, enough: Bools | bool = True
    ) -> dict[str, Floats]:
        """Columns for a table, of a score or of its difference from another. A set without ``enough`` data
        gets its estimate alone."""
        cells, owner = self.held.cells
        with np.errstate(all="ignore"):
            floor: Any = 0
            if against is not None:
                score = Score(score.value - against.value, score.influence - against.influence)
                floor = self._variance(against.influence, self.codes, self.owner, 1) / self.independent
            test = self._variance(score.influence, self.codes, self.owner, 1)
            between = self._variance(score.influence, cells, owner, self.times)
            training = np.maximum(test, between * self.overlap) + floor
            error = np.sqrt(test + np.where(np.isnan(between), 0, training))
        error = np.where(enough & np.isfinite(score.value), error, np.nan)
        half_width = stats.t.isf(alpha / 2, np.maximum(self.units - 1, 1)) * error
        return {
            "estimate": score.value,
            "std_error": error,
            "conf_low": score.value - half_width,
            "conf_high": score.value + half_width,
        }

    def _variance(self, influence: Floats, codes: Ints, owner: Ints, lost_df: Floats | int) -> Floats:
        """The variance of each set's total, were its codes independent. Centring costs ``lost_df``
        degrees of freedom, and the answer is NaN if no residual df are left."""
        count = np.bincount(owner, minlength=self.held.size)
        squares = np.bincount(owner, np.bincount(codes, influence) ** 2, self.held.size)
        return squares * count / np.where(count > lost_df, count - lost_df, np.nan)
