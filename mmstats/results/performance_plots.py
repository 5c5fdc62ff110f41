"""Plots of a result's predictions against the outcomes, on its own rows or on new ones."""

from typing import Any

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.checks import require_whole
from mmstats.display.plots import performance
from mmstats.display.plots.canvas import Target
from mmstats.encoding import Encoded
from mmstats.errors import UnavailableError
from mmstats.families import Family
from mmstats.records.record import Record
from mmstats.results.plots import Viewed


def _scored(result: Viewed[Record], data: Any) -> tuple[performance.Scored, Encoded, Bools]:
    """The rows that have both an outcome and a prediction; also all rows, and which those are."""
    if data is None:
        result._sample("A plot of predictions without data=")
    rows = result._encode(data, unseen="pooled", response=True)
    assert rows.y is not None
    predicted = result.record.family.mean(result.record.scoring.eta(rows))
    weight = np.ones(len(predicted))
    for factor in (rows.trials, rows.freq_weights, rows.var_weights):
        weight = weight if factor is None else weight * factor
    usable = np.isfinite(predicted) & np.isfinite(rows.y) & np.isfinite(rows.offset) & (weight > 0)
    if not usable.any():
        raise UnavailableError("No row has both a response and a prediction, so there is nothing to plot.")
    return performance.Scored(rows.y[usable], predicted[usable], weight[usable]), rows, usable


def per_exposure(rows: performance.Scored, family: Family, offset: Floats) -> performance.Scored:
    """Under a log link, rates in place of counts: ranking by the count would mostly rank the exposures."""
    if not family.link.is_multiplicative or family.has_trials:
        return rows
    exposure = np.exp(offset)
    return performance.Scored(rows.observed / exposure, rows.predicted / exposure, rows.weight * exposure)


def _series(result: Viewed[Record], data: Any) -> dict[str, performance.Scored]:
    scored, rows, usable = _scored(result, data)
    return {"model": per_exposure(scored, result.record.family, rows.offset[usable])}


def _where(data: Any) -> str:
    return "on the training rows" if data is None else "on the rows given"


def require_binomial(family: Family) -> None:
    """Refuse a ROC curve of any other response."""
    if not family.has_trials:
        raise UnavailableError(
            f"A ROC curve needs a binomial response, not a {family.name} one. Plot 'lift'."
        )


def calibration_plot(result: Viewed[Record], ax: Target, data: Any = None, bins: int = 10) -> Any:
    series = _series(result, data)
    return performance.calibration(series, f"Calibration {_where(data)}", require_whole("bins", bins), ax)


def roc_plot(result: Viewed[Record], ax: Target, data: Any = None) -> Any:
    require_binomial(result.record.family)
    return performance.roc(_series(result, data), f"ROC curve {_where(data)}", ax)


def lift_plot(result: Viewed[Record], ax: Target, data: Any = None) -> Any:
    return performance.lift(_series(result, data), f"Lift {_where(data)}", ax)


def residual_plot(result: Viewed[Record], ax: Target, data: Any = None) -> Any:
    (observed, predicted, weight), rows, usable = _scored(result, data)
    repeats = np.ones(len(weight)) if rows.freq_weights is None else rows.freq_weights[usable]
    variance = np.maximum(result.record.family.variance(predicted), 1e-300)
    pearson = (observed - predicted) * np.sqrt(weight / repeats / variance)
    return performance.residuals(predicted, pearson, repeats, f"Residuals {_where(data)}", ax)
