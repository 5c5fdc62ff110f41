"""Trouble in new rows, in sentences. An alarm needs a change that is both beyond chance and large enough to
matter."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mmstats.display.numbers import format_number, list_names
from mmstats.results.deployment.drift import LEVELS, RANKINGS
from mmstats.scoring.snapshot import SCORE

# The chance of a false alarm is 5%, shared evenly among: the level, discrimination, the parts' levels, the
# spreads, and gaps and new levels.
_SHARE = 0.01
# What matters: a ratio of observed to expected; a mean error in standard deviations; a share of the
# discrimination;
_LEAST_RATIO, _LEAST_ERROR, _LEAST_FALL = 1.1, 0.1, 0.1
# a stability index beyond chance's; and a share of the rows.
_LEAST_PSI, _LEAST_ROWS = 0.02, 0.01
_MOST_NAMED = 3


def of_performance(overall: pd.DataFrame, parts: pd.DataFrame) -> Iterator[str]:
    """``overall`` has a row a measure. ``parts`` has the measures of segments, bands and periods, each with
    its ``where``."""
    scale = overall["development"].get("rmse", np.nan)
    level = overall[overall.index.isin(LEVELS)].iloc[0]
    is_off = level["pvalue"] <= _SHARE and _matters(
        level.name, level["estimate"], level["development"], scale
    )
    if is_off:
        way = "underpredicts" if level["estimate"] > level["development"] else "overpredicts"
        yield f"The model {way}: {_level(level.name, level)}."
    for name, row in overall[overall.index.isin(RANKINGS)].iterrows():
        # A constant score has a Gini of 0 but for rounding.
        if row["pvalue"] <= _SHARE and row["estimate"] < (1 - _LEAST_FALL) * row["expected"] - 1e-9:
            yield (
                f"Discrimination has fallen: the {'Gini' if name == 'gini' else 'R²'} is "
                f"{_interval(row)}, against {row['development']:.2f} in development."
            )
    parts = parts[parts["measure"].isin(LEVELS) & parts["pvalue"].notna()]
    if not is_off:
        found = parts[parts["pvalue"] * len(parts) <= _SHARE].sort_values("pvalue")
        rows = (
            row
            for _, row in found.iterrows()
            if _matters(row["measure"], row["estimate"], row["development"], scale)
        )
        for row in list(rows)[:_MOST_NAMED]:
            yield f"The calibration is off {row['where']}: {_level(row['measure'], row)}."


def of_stability(table: pd.DataFrame) -> Iterator[str]:
    """``table`` is as `stability_table` gives it."""
    moved = table[
        (table["pvalue"] * table["pvalue"].count() <= _SHARE) & (table["psi"] - table["chance"] >= _LEAST_PSI)
    ]
    features = moved.drop(SCORE, errors="ignore").sort_values("psi", ascending=False)
    for name, row in pd.concat([moved[moved.index == SCORE], features.head(_MOST_NAMED)]).iterrows():
        what = "the score" if name == SCORE else name
        yield (
            f"The distribution of {what} has shifted: its stability index (PSI) is {row['psi']:.2f}, "
            f"where chance gives up to {format_number(row['chance'], 2)}."
        )
    if len(features) > _MOST_NAMED:
        yield f"These have shifted too: {list_names(features.index[_MOST_NAMED:], 20)}."
    level = _SHARE / (2 * len(table))
    for name, row in table.iterrows():
        if row["missing_pvalue"] <= level and row["missing"] - row["missing_development"] >= _LEAST_ROWS:
            what = "There is no prediction for" if name == SCORE else f"{name} is missing in"
            yield (
                f"{what} {row['missing']:.1%} of the rows, against {row['missing_development']:.1%} in "
                "development."
            )
        if row["new_levels_pvalue"] <= level and row["new_levels"] >= _LEAST_ROWS:
            yield f"{name} has new levels, which the fit never saw, in {row['new_levels']:.1%} of the rows."


def _matters(measure: str, now: float, then: float, scale: float) -> bool:
    """It must be far both from what it was and from what it should be."""
    if measure == "mean_error":
        return min(abs(now - then), abs(now)) >= _LEAST_ERROR * scale
    return all(max(now / each, each / (now + 1e-300)) >= _LEAST_RATIO for each in (then + 1e-300, 1.0))


def _level(measure: str, row: pd.Series) -> str:
    if measure == "mean_error":
        now, then = (format_number(round(row[name], 9), 3) for name in ("estimate", "development"))
        return f"outcome less prediction is {now} on average, against {then} in development"
    return f"observed/expected is {_interval(row)}, against {row['development']:.2f} in development"


def _interval(row: pd.Series) -> str:
    return f"{row['estimate']:.2f}" + f" ({row['conf_low']:.2f} to {row['conf_high']:.2f})" * bool(
        np.isfinite(row["conf_low"])
    )
