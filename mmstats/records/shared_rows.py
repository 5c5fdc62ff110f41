"""Whether two fits have rows in common, judged by what they hold anyway: no file gets a digest of rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Ints
from mmstats.results.adapter import ModelResult
from mmstats.runtime.lazy import cached_property

# Independent samples can agree in a few cells of a table. They do not agree in this many values by chance.
_FEWEST_AGREEMENTS = 12
# Sums over the same rows differ by rounding alone.
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class FitRows:
    """The rows of one argument of `compare`: our result, statsmodels', or a `Gaussian`, which has none."""

    fit: Any

    def overlaps(self, other: "FitRows") -> bool:
        """True only on good evidence, so some shared rows go unnoticed."""
        mine, theirs = self._outcomes, other._outcomes
        if mine is None or theirs is None:
            return _same_totals(self.fit, other.fit)
        if self.fit is other.fit:
            return True
        # Two tables of counts have the same lines, and only their weights tell them apart.
        mine, theirs = mine.align(theirs, "inner", axis=1)
        if mine.index.is_unique and theirs.index.is_unique:
            at = theirs.index.get_indexer(mine.index)
            if self._agrees(other, mine, theirs, at):
                return True
        if len(mine) != len(theirs) or not np.array_equal(np.sort(mine["y"]), np.sort(theirs["y"])):
            return False
        if self._agrees(other, mine, theirs, np.arange(len(mine))):
            return True
        # They may be the same rows, shuffled and numbered afresh.
        columns = self._columns().align(other._columns(), "inner", axis=1)
        first, second = (
            np.sort(pd.util.hash_pandas_object(pd.DataFrame(np.hstack([outcomes, x])), index=False))
            for outcomes, x in zip((mine, theirs), columns, strict=True)
        )
        return np.array_equal(first, second) and len(np.unique(first)) >= _FEWEST_AGREEMENTS

    def _agrees(self, other: "FitRows", mine: pd.DataFrame, theirs: pd.DataFrame, at: Ints) -> bool:
        """Whether each row is the other's row ``at``, where that is not -1."""
        first, second = mine.to_numpy()[at >= 0], theirs.to_numpy()[at[at >= 0]]
        if len(first) < _FEWEST_AGREEMENTS or not np.array_equal(first, second):
            return False
        if len(np.unique(first[:, 0])) > _FEWEST_AGREEMENTS:
            return True
        # A few outcomes can follow one pattern by design, as in two matched studies. The features decide.
        x, z = (columns.to_numpy() for columns in self._columns().align(other._columns(), "inner", axis=1))
        return _agree(np.hstack([first, x[at >= 0]]), np.hstack([second, z[at[at >= 0]]]))

    @cached_property
    def _outcomes(self) -> pd.DataFrame | None:
        """The response and any frequency weights, by row label. None if the rows are gone."""
        fit = self.fit
        if isinstance(fit, ModelResult):
            if fit.training is None or (sample := fit.training.sample) is None:
                return None
            y, weights, labels, own = sample.y, sample.freq_weights, sample.index, fit._own_rows()
        elif hasattr(fit, "model") and fit.model.endog is not None:
            y, weights = fit.model.endog, getattr(fit.model, "freq_weights", None)
            labels, own = fit.model.data.row_labels, None
        else:
            return None
        frame = pd.DataFrame({"y": y}, labels)
        if weights is not None and np.any(weights != 1):
            frame["weight"] = weights
        return frame if own is None else frame.iloc[own]

    def _columns(self) -> pd.DataFrame:
        return pd.DataFrame(
            self.fit.model.exog, columns=self.fit.model.exog_names[: self.fit.model.exog.shape[1]]
        )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Of rows × values. Changes are counted, not rows, since sorted outcomes agree in long runs."""
    return np.array_equal(first, second) and np.diff(first, axis=0).any(axis=1).sum() >= _FEWEST_AGREEMENTS


def _same_totals(first: Any, second: Any) -> bool:
    """For our results without their rows, as after `load`."""
    if not (isinstance(first, ModelResult) and isinstance(second, ModelResult)):
        return False
    a, b = (
        pd.DataFrame(
            {"mean": fit.record.columns.mean, "sd": fit.record.columns.sd, "coef": fit.unpruned.params}
        )
        for fit in (first, second)
    )
    shared = a.index.intersection(b.index)
    # One design can serve two experiments, and then only the coefficients tell them apart.
    parts = ["mean", "sd", "coef"] if len(shared) == len(a) == len(b) else ["mean", "sd"]
    totals = (
        np.append(table.loc[shared, parts], [fit.record.model.rows, fit.null_deviance])
        for table, fit in ((a, first), (b, second))
    )
    # Counts in a few cells are often equal by chance.
    is_measured = (a["sd"] > 0) & ~first.record.columns.is_indicator
    telling = first.record.family.has_dispersion or is_measured[shared].any()
    return telling and np.allclose(next(totals), next(totals), _ROUNDING, _ROUNDING**2)


def seem_shared(result: Any, frame: pd.DataFrame) -> bool:
    """Whether a frame seems to hold rows of a fit: by their values or, if those repeat anyway, by their
    labels too. Without the fit's rows, only their number tells."""
    if result.training is None or result.training.sample is None:
        return len(frame) == result.design.counts.total
    old = result.training.sample.frame
    names = [name for name in result.design.columns_read if name in frame and name in old]
    mine, theirs = (pd.util.hash_pandas_object(each[names], index=False) for each in (old, frame))
    if (repeated := mine.duplicated().mean()) < 0.01:
        return bool(theirs.isin(mine).mean() > 0.01 + 3 * repeated)
    if np.array_equal(np.sort(mine), np.sort(theirs)):
        return True
    mine, theirs = (each[~each.index.duplicated()] for each in (mine, theirs))
    both = mine.index.intersection(theirs.index)
    return len(both) >= _FEWEST_AGREEMENTS and bool((mine[both] == theirs[both]).all())
