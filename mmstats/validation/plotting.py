"""The plots of a cross-validation and of a stability analysis."""

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from mmstats.checks import require_choice, require_whole
from mmstats.display.numbers import format_group
from mmstats.display.plots import intervals, performance, scores
from mmstats.display.plots.canvas import MOST_LABELS, Axes, Target
from mmstats.display.plots.choosing import Plots
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.results.performance_plots import per_exposure, require_binomial
from mmstats.results.plots import MOST_TERMS
from mmstats.validation.draws import StabilityDraws
from mmstats.validation.methods import TITLES
from mmstats.validation.summary import HEADINGS
from mmstats.validation.tables import ValidationTables

_ENDS = {"conf_low": "low", "conf_high": "high"}


def _gains(found: ValidationTables, ax: Target) -> Axes:
    table = 100 * found.gains.rename(columns={"gain": "centre", **_ENDS})
    title = f"Held-out gain, with {100 - 100 * found.alpha:g}% intervals"
    xlabel = f"Deviance saved against {TITLES[found.methods[0]]} (%)"
    return intervals.interval_rows(table.assign(row=table.index.map(TITLES), series=""), title, xlabel, ax)


def _groups(found: ValidationTables, ax: Target, metric: str = "deviance") -> Axes:
    baseline, own, table = found.methods[0], found.methods[-1], found.differences_by_group
    require_choice("metric", metric, table["metric"].unique().tolist())
    table = table[(table["method"] == own) & (table["against"] == baseline) & (table["metric"] == metric)]
    table = table.rename(columns={"estimate": "centre", **_ENDS}).sort_values("centre")
    title = f"Held-out difference in each group, with {100 - 100 * found.alpha:g}% intervals"
    xlabel = f"{HEADINGS[metric]}: {TITLES[own]} less {TITLES[baseline]}"
    return intervals.interval_rows(
        table.assign(row=table["group"].map(format_group), series=""), title, xlabel, ax
    )


def _series(found: ValidationTables) -> dict[str, performance.Scored]:
    held, family = found.scored.held, found.family
    return {
        TITLES[method]: per_exposure(
            performance.Scored(held.y, family.mean(eta + held.offset), held.weight), family, held.offset
        )
        for method, eta in reversed(found.scored.predictors.items())
        if method != "null"
    }


def _calibration(found: ValidationTables, ax: Target, bins: int = 10) -> Axes:
    return performance.calibration(
        _series(found), "Calibration on held-out rows", require_whole("bins", bins), ax
    )


def _roc(found: ValidationTables, ax: Target) -> Axes:
    require_binomial(found.family)
    # One curve of all splits ranks rows of different fits against each other. The table's AUC does not.
    areas = found.overall["auc"].rename(TITLES)
    return performance.roc(_series(found), "ROC curves on held-out rows", ax, areas.to_dict())


def _lift(found: ValidationTables, ax: Target) -> Axes:
    return performance.lift(_series(found), "Lift on held-out rows", ax)


def _frequency(found: StabilityDraws, ax: Target) -> Axes:
    table = found.terms.nlargest(MOST_TERMS, "frequency")
    if table.empty:
        raise UnavailableError("The formula has no terms but the intercept, so none could be dropped.")
    title = "How often each term is kept" + f": the top {MOST_TERMS}" * (len(found.terms) > MOST_TERMS)
    shares, kept = table["frequency"].to_numpy(), table["kept"].to_numpy(bool)
    xlabel = "Share of the subsamples; hollow terms were dropped by the full fit"
    return intervals.kept_bars(table.index.tolist(), shares, kept, title, xlabel, ax)


def _weights(found: StabilityDraws, ax: Target, column: str | None = None) -> Axes:
    table, by_unit = found.weights, found.estimates.index.nlevels > 1
    low, high = (f"{100 * level:g}%" for level in (min(found.quantiles), max(found.quantiles)))
    columns = table.index.get_level_values(-1)
    units = table.index.droplevel(-1).map(format_group) if by_unit else ""
    rows = pd.DataFrame({"centre": table["estimate"], "low": table[low], "high": table[high]})
    rows = rows.assign(row=columns, series=units).reset_index(drop=True)
    title = f"The full fit's weights, and their {low} to {high} range over subsamples"
    if column is not None:
        if column not in columns.tolist():
            raise OptionError(
                f"column must be a column of the design, such as {columns[-1]!r}, not {column!r}."
            )
        rows = rows[columns == column].sort_values("centre")
        rows = rows.assign(row=rows["series"], series="") if by_unit else rows
        return intervals.interval_rows(rows, title, f"Coefficient of {column}", ax)
    # The columns have different units, so each is drawn against its own largest value.
    ends = ["centre", "low", "high"]
    size = rows[ends].abs().max(axis=1).groupby(rows["row"]).transform("max")
    rows[ends] = rows[ends].div(size.where(size > 0, 1), axis=0)
    shown = rows["centre"].abs().groupby(rows["row"]).max().nlargest(MOST_TERMS).index
    return intervals.interval_rows(
        rows[rows["row"].isin(shown)], title, "Share of the row's largest value", ax
    )


def _together(found: StabilityDraws, ax: Target) -> Axes:
    draws = found.assignment_draws
    if draws is not None and not 1 < draws.shape[1] <= MOST_LABELS:
        raise LimitError(f"A heat map takes 2 to {MOST_LABELS} groups, not {draws.shape[1]:,}. See together.")
    shares = found.together.to_numpy()
    apart = 1 - np.nan_to_num(shares[np.triu_indices(len(shares), 1)])
    order = hierarchy.leaves_list(hierarchy.linkage(apart, "average"))
    names = list(map(format_group, found.together.index[order]))
    return scores.share_map(shares[np.ix_(order, order)], names, "How often two groups share a model", ax)


VALIDATION_PLOTS: Plots = {
    "gains": _gains,
    "groups": _groups,
    "calibration": _calibration,
    "roc": _roc,
    "lift": _lift,
}
STABILITY_PLOTS: Plots = {"frequency": _frequency, "weights": _weights, "together": _together}
