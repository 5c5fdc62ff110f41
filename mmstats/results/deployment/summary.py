"""The summary of an evaluation."""

from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of, format_count, format_number
from mmstats.results.deployment.drift import LEVELS, RANKINGS

TITLES = {
    "gini": "Gini",
    "auc": "AUC",
    "ks": "KS",
    "r2": "R²",
    "observed_expected": "Observed/expected",
    "mean_error": "Mean error",
    "calibration_slope": "Calibration slope",
    "brier": "Brier score",
    "deviance": "Mean deviance",
    "rmse": "RMSE",
    "mae": "MAE",
}
_MOST_ROWS = 60


def summarise_evaluation(found: Any) -> Summary:
    """``found`` is an `Evaluation`."""
    rows = (
        f"{format_count(found.n_rows)}"
        + f", of which {found.n_rows - found.n_scored:,} could not be scored"
        * (found.n_scored < found.n_rows)
    )
    blocks: list[Element] = [
        Fields([("Model", found.record.design.formula), ("New rows", rows)]),
        *alarm_blocks(found),
    ]
    if not found.overall.empty:
        blocks += (
            [_overall(found), _segments(found)]
            if found.by_segment.index.get_level_values(0).nunique() > 1
            else [_overall(found)]
        )
    blocks += [_bands(found), _stability(found.stability)]
    return Summary("Evaluation on new rows", blocks if found.by is None else [*blocks, _trend(found)])


def alarm_blocks(found: Any) -> list[Paragraph]:
    """The headline, and then each alarm."""
    headline = (
        f"There {'is' if len(found.alarms) == 1 else 'are'} {count_of(len(found.alarms), 'alarm')}."
        if found.alarms
        else "There are no alarms."
    )
    unchecked = " The rows have no response, so only their stability was checked." * found.overall.empty
    return [Paragraph(headline + unchecked, strong=True), *map(Paragraph, found.alarms)]


def _number(value: float) -> str:
    return "" if np.isnan(value) else format_number(round(value, 9), 3)


def _share(value: float) -> str:
    return f"{value:.1%}"


def _with_interval(estimate: float, low: float, high: float) -> str:
    return _number(estimate) + f" ({_number(low)} to {_number(high)})" * bool(np.isfinite(low))


def _estimates(table: pd.DataFrame) -> list[str]:
    return list(map(_with_interval, table["estimate"], table["conf_low"], table["conf_high"]))


def _overall(found: Any) -> Table:
    table = found.overall.loc[[name for name in TITLES if name in found.overall.index]]
    columns = {
        "": table.index.map(TITLES),
        "Development": table["development"].map(_number),
        f"New rows ({100 - 100 * found.alpha:g}% interval)": _estimates(table),
    }
    return Table.of_columns(
        "Performance",
        columns,
        "lr",
        ["Development is the fit's own rows, which flatter it."],
        name="performance",
    )


def _segments(found: Any) -> Table:
    table, record = found.by_segment, found.record
    every = table.index.get_level_values("segment").unique()
    segments = every[:_MOST_ROWS]
    columns = {"": segments, "Rows": [format_count(table.loc[name, "rows"].iloc[0]) for name in segments]}
    for name in (name for name in (*RANKINGS, *LEVELS) if name in table.index.get_level_values("measure")):
        own = table.xs(name, level="measure").loc[segments]
        columns |= {
            f"{TITLES[name]} then": own["development"].map(_number),
            f"{TITLES[name]} now": _estimates(own),
        }
    notes = [
        f"{label}: {record.describe(part)}."
        for label, part in zip(record.scoring.labels, record.parts, strict=True)
        if label in segments
    ]
    notes += [f"by_segment has all {len(every):,}."] * (len(every) > _MOST_ROWS)
    return Table.of_columns("Segments", columns, "lr", [" ".join(notes)], name="segments")


def _bands(found: Any) -> Table:
    table = found.by_band
    columns = {
        "Prediction": table.index,
        "Share then": table["share_development"].map(_share),
        "Share now": table["share"].map(_share),
    }
    if "observed" in table:
        level = TITLES[next(name for name in LEVELS if name in found.overall.index)]
        columns |= {
            "Expected": table["expected"].map(_number),
            "Observed": table["observed"].map(_number),
            level: _estimates(table),
        }
    return Table.of_columns("Score bands", columns, "lr", name="bands")


def _stability(whole: pd.DataFrame) -> Table:
    table = pd.concat([whole.head(1), whole.iloc[1:].sort_values("pvalue", kind="stable")]).head(_MOST_ROWS)
    columns = {
        "": table.index,
        "PSI": table["psi"].round(4).map(_number),
        "Chance": table["chance"].round(4).map(_number),
    }
    for title, name in (
        ("Missing then", "missing_development"),
        ("Missing now", "missing"),
        ("New levels", "new_levels"),
    ):
        columns |= {title: table[name].map(_share)} if table[name].any() else {}
    notes = [
        "PSI is the population stability index. At these sizes, it exceeds Chance one time in twenty "
        "when nothing has changed."
    ]
    notes += [f"These are the {_MOST_ROWS} least stable of {len(whole):,}."] * (len(whole) > _MOST_ROWS)
    return Table.of_columns("Stability", columns, "lr", notes, name="stability")


def _trend(found: Any) -> Table:
    table = found.trend
    columns = {str(found.by): table.index, "Rows": table["rows"].map(format_count)}
    if (table["scored"] < table["rows"]).any():
        columns["Scored"] = table["scored"].map(format_count)
    columns["Score's PSI"] = table["psi"].round(4).map(_number)
    for name in (name for name in (*RANKINGS, *LEVELS) if name in table):
        columns[TITLES[name]] = list(
            map(_with_interval, table[name], table[f"{name}_low"], table[f"{name}_high"])
        )
    return Table.of_columns("Trend", columns, "lr", name="trend")
