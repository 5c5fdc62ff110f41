"""Standard errors of cross-validated measures.

The variance has two parts. The first is that of the test rows: each independent unit's influences are added
up over every split that held it out, so repeating the splits does not pass for more data. The second is that
of the training rows, which the splits share. A row that moves the fit and a row that is scored swap places in
another split, and for methods that nearly agree this doubles the variance. So the second part is the first
again or, if it is larger, Nadeau and Bengio's term: the variance between splits × test size / training size.
A single split has only the first part, and its interval is about the models that were fitted.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from mmstats.glm.arrays import Bools, Floats, Ints
from mmstats.validation.metrics import Held, Score


@dataclass(frozen=True, eq=False)
class Dependence:
    """``codes`` ties together the rows of one unit in one set, and ``owner`` gives each code's set.
    ``overlap`` is all the splits' test rows over one split's training rows."""

    held: Held
    codes: Ints
    owner: Ints
    overlap: float

    @classmethod
    def of(cls, held: Held, units: Ints, overlap: float) -> "Dependence":
        width = int(units.max()) + 1
        codes, keys = pd.factorize(held.sets * width + units)
        return cls(held, codes, keys // width, overlap)

    @property
    def units(self) -> Ints:
        """How many independent units each set has."""
        return np.bincount(self.owner, minlength=self.held.size)

    def interval(self, score: Score, alpha: float, enough: Bools | bool = True) -> dict[str, Floats]:
        """Columns for a table. A set without ``enough`` data gets its estimate alone."""
        cells, owner = self.held.cells
        with np.errstate(all="ignore"):
            test = self._variance(score.influence, self.codes, self.owner)
            between = self._variance(score.influence, cells, owner)
            error = np.sqrt(test + np.where(np.isnan(between), 0, np.maximum(test, between * self.overlap)))
        error = np.where(enough & np.isfinite(score.value), error, np.nan)
        reach = stats.t.isf(alpha / 2, np.maximum(self.units - 1, 1)) * error
        return {
            "estimate": score.value,
            "std_error": error,
            "conf_low": score.value - reach,
            "conf_high": score.value + reach,
        }

    def _variance(self, influence: Floats, codes: Ints, owner: Ints) -> Floats:
        """The variance of each set's total, were its codes independent. NaN if it has only one."""
        count = np.bincount(owner, minlength=self.held.size)
        squares = np.bincount(owner, np.bincount(codes, influence) ** 2, self.held.size)
        return squares * count / np.where(count > 1, count - 1, np.nan)
