"""Predictions with intervals."""

from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from mmstats.arrays import Floats
from mmstats.errors import OptionError, UnavailableError
from mmstats.families import Family, make_family
from mmstats.families.links import ETA_LIMIT
from mmstats.inference.unpruned import UnprunedFit


class Band(NamedTuple):
    """For each row: the unpruned linear predictor, its standard error, the degrees of freedom of the t
    distribution (infinite for the normal), and the dispersion."""

    centre: Floats
    se: Floats
    df: Floats
    dispersion: Floats


def band_of(estimate: UnprunedFit, z: Floats) -> Band:
    """The band of rows in working coordinates. It is infinite where the model's rows say nothing."""
    se = np.sqrt(np.maximum(np.vecdot(z @ estimate.cov, z), 0))
    se = np.where(estimate.is_estimable(z) & ~np.isnan(se), se, np.inf)
    return Band(
        z @ estimate.coefs,
        se,
        np.full(len(z), estimate.df_tests or np.inf),
        np.full(len(z), estimate.dispersion),
    )


def quantile(alpha: float, df: Floats | float) -> Floats:
    """The multiple of a standard error that gives a two-sided interval at level 1 − alpha."""
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise OptionError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    values, places = np.unique(df, return_inverse=True)
    return np.where(values > 0, stats.t.isf(alpha / 2, values), np.inf)[places]


@dataclass(frozen=True, repr=False)
class Prediction:
    """Predicted means with intervals, a row for each row given.

    An interval around shrunken coefficients would be too short. So each is the interval of the unpruned fit,
    stretched if need be to hold the prediction. ``weights`` are the rows' variance weights, or None where
    new values have no interval.
    """

    family: Family
    index: pd.Index
    eta: Floats
    band: Band
    weights: Floats | None
    generic_names: bool = field(default=False, kw_only=True)

    @property
    def predicted_mean(self) -> Floats:
        """The same numbers as ``predict``."""
        return self.family.mean(self.eta)

    @property
    def se_mean(self) -> Floats:
        """The standard error of the unpruned mean, by the delta method."""
        with np.errstate(all="ignore"):
            slope = self.family.link.slope(np.clip(self.band.centre, -ETA_LIMIT, ETA_LIMIT))
            se = np.abs(slope) * self.band.se
        # A flat or undefined slope does not make an unknown mean known.
        return np.select([self.eta == -np.inf, np.isnan(se) & ~np.isnan(self.eta)], [0, np.inf], se)

    predicted = predicted_mean
    se = se_mean

    @property
    def var_pred_mean(self) -> Floats:
        """The square of ``se_mean``."""
        return self.se_mean**2

    @property
    def linpred(self) -> "Prediction":
        """The same on the scale of the linear predictor."""
        return Prediction(make_family("gaussian", "identity"), self.index, self.eta, self.band, None)

    def conf_int(self, alpha: float = 0.05, obs: bool = False, method: str = "endpoint") -> Floats:
        """Lower and upper limits for the mean, or with ``obs=True`` for a new value of a linear model."""
        centre, se, df, dispersion = self.band
        if method != "endpoint":
            raise OptionError(
                f"Limits are found on the link's scale: method must be 'endpoint', not {method!r}."
            )
        reach = quantile(alpha, df) * (
            np.hypot(se, np.sqrt(dispersion * self.relative_variance())) if obs else se
        )
        with np.errstate(invalid="ignore"):
            ends = np.column_stack(
                [np.minimum(centre - reach, self.eta), np.maximum(centre + reach, self.eta)]
            )
        ends[self.eta == -np.inf] = -np.inf
        if self.family.link.is_positive:
            # These links have means only where the linear predictor is positive.
            ends = np.maximum(ends, 0)
        return np.sort(self.family.mean(np.column_stack([ends, self.eta])), axis=1)[:, ::2]

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The means, standard errors and limits, under statsmodels' names."""
        names = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        if self.generic_names:
            names = ["predicted", "se", "ci_lower", "ci_upper"]
        columns = dict(zip(names, (self.predicted_mean, self.se_mean, *self.conf_int(alpha).T), strict=True))
        if self.weights is not None and not self.generic_names:
            columns["obs_ci_lower"], columns["obs_ci_upper"] = self.conf_int(alpha, obs=True).T
        return pd.DataFrame(columns, index=self.index)

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def relative_variance(self) -> Floats:
        """Each new value's variance, over the dispersion."""
        if not self.family.is_linear:
            raise UnavailableError("Only a linear model has intervals for new values. Use get_distribution.")
        if self.weights is None:
            raise UnavailableError(
                "A new value's interval needs the response's scale and, if the fit had var_weights, the "
                "row's weight. Name the weights' column at the fit, and include it in the new rows."
            )
        return 1 / np.maximum(self.weights, 1e-200)
