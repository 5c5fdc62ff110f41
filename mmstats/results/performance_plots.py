"""Plots of a result's predictions against the outcomes, on its own rows or on new ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.checks import require_whole
from mmstats.display.numbers import format_number
from mmstats.display.plots import performance
from mmstats.display.plots.actuals import banded_lines
from mmstats.display.plots.canvas import Target
from mmstats.errors import UnavailableError
from mmstats.families import Family
from mmstats.records.record import Record
from mmstats.results.bands import bands
from mmstats.results.plots import Viewed
from mmstats.scoring.rows import ScoredRows, weights_of


def _scored(result: Viewed[Record], data: Any) -> tuple[performance.Scored, ScoredRows]:
    """The rows that have both an outcome and a prediction."""
    rows = result._scored_rows(data, "A plot of predictions without data=")
    if rows.encoded.y is None:
        # Encoding it names the column that is absent.
        result._encode(data, unseen="pooled", response=True)
    encoded = rows.encoded
    assert encoded.y is not None
    predicted = result.record.family.mean(result.record.scoring.eta(encoded))
    weight = weights_of(encoded).weight
    if not (usable := np.isfinite(predicted) & np.isfinite(encoded.y) & (weight > 0)).any():
        raise UnavailableError("No row has both a response and a prediction, so there is nothing to plot.")
    return performance.Scored(encoded.y[usable], predicted[usable], weight[usable]), rows.where(usable)


def per_exposure(rows: performance.Scored, family: Family, offset: Floats) -> performance.Scored:
    """Under a log link, rates in place of counts: ranking by the count would mostly rank the exposures."""
    if not family.link.is_multiplicative or family.has_trials:
        return rows
    exposure = np.exp(offset)
    return performance.Scored(rows.observed / exposure, rows.predicted / exposure, rows.weight * exposure)


def _rates(result: Viewed[Record], data: Any) -> tuple[performance.Scored, ScoredRows]:
    scored, rows = _scored(result, data)
    return per_exposure(scored, result.record.family, rows.encoded.offset), rows


def _series(result: Viewed[Record], data: Any) -> dict[str, performance.Scored]:
    return {"model": _rates(result, data)[0]}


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
    (observed, predicted, weight), rows = _scored(result, data)
    repeats = weights_of(rows.encoded).rows
    variance = np.maximum(result.record.family.variance(predicted), 1e-300)
    pearson = (observed - predicted) * np.sqrt(weight / repeats / variance)
    return performance.residuals(predicted, pearson, repeats, f"Residuals {_where(data)}", ax)


def actual_plot(result: Viewed[Record], ax: Target, by: Any = None, data: Any = None, bins: int = 10) -> Any:
    if by is None:
        if not (variables := result.record.design.variables):
            raise UnavailableError(
                "The formula has no feature. Pass a column to band the rows by, as in by='age'."
            )
        by = variables[0]
    scored, rows = _rates(result, data)
    values = rows.column(by, "by")
    codes, names, ordered = bands(values, scored.weight, require_whole("bins", bins))
    title = f"Actual against expected {_where(data)}"
    return _banded(result, scored, {}, codes, names, (title, str(values.name or "")), ax, ordered)


def decile_plot(result: Viewed[Record], ax: Target, data: Any = None, bins: int = 10) -> Any:
    scored = _rates(result, data)[0]
    codes = performance.equal_bins(scored, require_whole("bins", bins))
    labels = f"Lift {_where(data)}", f"Bands of equal {_size_name(result.record).lower()}, by the prediction"
    return _banded(result, scored, {}, codes, range(1, codes.max() + 2), labels, ax)


def double_lift_plot(
    result: Viewed[Record], ax: Target, other: Any = None, data: Any = None, bins: int = 10
) -> Any:
    (plain, rows), family = _scored(result, data), result.record.family
    scored = per_exposure(plain, family, rows.encoded.offset)
    if other is None:
        theirs = np.average(scored.predicted, weights=scored.weight) * plain.predicted / scored.predicted
    else:
        theirs = (
            other.predict(rows.frame, unseen="pooled")
            if hasattr(other, "record")
            else rows.column(other, "other")
        ).to_numpy(float)
    if not ((theirs > 0) & (plain.predicted > 0)).all():
        raise UnavailableError(
            "A double lift sorts by the ratio of the predictions, so both must be positive in every row."
        )
    ratio = plain.predicted / theirs
    codes = performance.equal_bins(scored._replace(predicted=ratio), require_whole("bins", bins))
    names = [format_number(each, 3) for each in pd.Series(ratio).groupby(codes).median()]
    labels = f"Double lift {_where(data)}", "This model ÷ the other: the median of each band"
    return _banded(
        result,
        scored,
        {"one rate for all" if other is None else "other model": scored.predicted / ratio},
        codes,
        names,
        labels,
        ax,
    )


def _size_name(record: Record) -> str:
    has_exposure = record.family.link.is_multiplicative and (
        record.design.offsets or {"offset", "exposure"} & record.design.roles.keys()
    )
    return "Exposure" if has_exposure else "Weight" if "var_weights" in record.design.roles else "Rows"


def _banded(
    result: Viewed[Record],
    scored: performance.Scored,
    more: Mapping[str, Floats],
    codes: Ints,
    names: Sequence[Any],
    labels: tuple[str, str],
    ax: Target,
    ordered: bool = True,
) -> Any:
    sizes, record = np.bincount(codes, scored.weight).astype(float), result.record
    values = {"actual": scored.observed, "this model" if more else "expected": scored.predicted, **more}
    lines = {name: np.bincount(codes, scored.weight * each) / sizes for name, each in values.items()}
    what = (
        f"{record.design.response} per unit of exposure"
        if (size := _size_name(record)) == "Exposure"
        else f"Mean of {record.design.response}"
    )
    return banded_lines(names, sizes, lines, (*labels, what, size), ax, ordered)
