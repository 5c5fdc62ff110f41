"""A cross-validation as display blocks.

The plots of a cross-validation and of a stability analysis.

The repeats of a fit on subsamples, as tables.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from mmstats.analysis.validation.methods import TITLES, Origin
from mmstats.analysis.validation.tables import ValidationTables
from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.numbers import format_column, format_count, format_group
from mmstats.display.plots import performance
from mmstats.display.plots.canvas import MOST_LABELS, Axes, Plots, Target
from mmstats.display.plots.estimates import interval_rows, kept_bars
from mmstats.display.plots.segments import share_map
from mmstats.display.summary import Summary
from mmstats.errors import LimitError, OptionError, UnavailableError, require_choice, require_whole
from mmstats.results.plots import MOST_TERMS, per_exposure, require_binomial
from mmstats.runtime.lazy import cached_property

HEADINGS = {
    "deviance": "Deviance",
    "log_loss": "Log loss",
    "auc": "AUC",
    "gini": "Gini",
    "ks": "KS",
    "brier": "Brier",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "calibration_slope": "Cal. slope",
    "observed_expected": "Obs./exp.",
    "mean_error": "Mean error",
}
_IN_UNITS = ("deviance", "log_loss", "brier", "rmse", "mae", "mean_error")
_COMPARED = ("deviance", "log_loss", "auc", "brier", "mae")
_MOST_GROUPS_SHOWN = 20


def summarise(found: ValidationTables) -> Summary:
    """The verdict comes first."""
    scored = found.scored
    fields = [
        ("Formula", found.formula),
        ("Splits", found.scheme),
        ("Rows scored", format_count(len(np.unique(scored.positions)))),
    ]
    opening, *grounds = found.verdict.sentences
    blocks: list[Element] = [
        Paragraph(opening, strong=True),
        Paragraph(" ".join(grounds)),
        *(Paragraph(f"Alarm: {text}") for text in (found.evaluation.alarms if found.evaluation else ())),
        Fields(fields),
        _overall_table(found),
        _difference_table(found),
    ]
    if scored.groups is not None:
        blocks.append(_group_table(found))
    return Summary("Cross-validation", [*blocks, *(Paragraph(f"Note: {note}") for note in found.notes)])


def _overall_table(found: ValidationTables) -> Table:
    """A row a method."""
    table = found.overall
    columns = {"": [TITLES[method] for method in table.index]}
    columns |= {HEADINGS[name]: _cells(name, table[name].to_numpy()) for name in table if name in HEADINGS}
    if "multimodel" in table.index:
        columns["Models"] = [f"{count:.1f}" for count in table["n_models"]]
    note = "Deviance is a weighted mean over the held-out rows."
    return Table.of_columns("Held-out performance", columns, "lr", [note])


def _difference_table(found: ValidationTables) -> Table:
    """The fit's own method less each of the others."""
    own, table = found.methods[-1], found.differences
    table = table[(table["method"] == own) & table["metric"].isin(_COMPARED)]
    numbers = [format_column(row, 2) for row in table[["estimate", "conf_low", "conf_high"]].to_numpy()]
    tail = 100 * found.alpha / 2
    columns = {
        "Against": [TITLES[method] for method in table["against"]],
        "Measure": [HEADINGS[name] for name in table["metric"]],
    }
    for at, heading in enumerate(("Difference", f"{tail:g}%", f"{100 - tail:g}%")):
        columns[heading] = [row[at] for row in numbers]
    note = "Lower is better" + ", except for AUC" * ("auc" in set(table["metric"])) + "."
    if len(found.scored.splits) > len(found.methods):
        note += " The intervals allow for the splits' sharing their rows."
    return Table.of_columns(
        f"{TITLES[own].capitalize()} less each other method", columns, "llr", [note], stub=2
    )


def _group_table(found: ValidationTables) -> Table:
    """The fit's own method in each of the largest groups, beside the baseline's deviance."""
    baseline, own = found.methods[0], found.methods[-1]
    table, base = (found.by_group.xs(method, level="method") for method in (own, baseline))
    shown = np.sort(np.argsort(-table["rows"].to_numpy(), kind="stable")[:_MOST_GROUPS_SHOWN])
    notes = [f"These are the {len(shown)} largest of {len(table):,} groups."] * (len(shown) < len(table))
    table, base = table.iloc[shown], base.iloc[shown]
    columns = {
        "Group": list(map(format_group, table.index)),
        "Rows": [format_count(count) for count in table["rows"]],
        f"Deviance, {baseline}": _cells("deviance", base["deviance"].to_numpy()),
    }
    ranking = "auc" if "auc" in table else "gini"
    wanted = ("deviance", ranking, "r2", "calibration_slope", "observed_expected", "mean_error")
    columns |= {HEADINGS[name]: _cells(name, table[name].to_numpy()) for name in wanted if name in table}
    return Table.of_columns(f"{TITLES[own].capitalize()} by group", columns, "lr", notes)


def _cells(name: str, values: np.ndarray) -> list[str]:
    if name in _IN_UNITS:
        return format_column(values, 2 if name == "mean_error" else 4)
    return ["NA" if np.isnan(value) else f"{value:z.3f}" for value in values]


@dataclass(frozen=True, eq=False, repr=False)
class StabilityDraws:
    """All that a `Stability` computes. Its summary and its plots are drawn from these."""

    relevance: pd.DataFrame
    estimates: pd.Series
    kept_draws: pd.DataFrame
    precision_draws: pd.DataFrame
    weight_draws: pd.DataFrame
    n_models_draws: pd.Series
    assignment_draws: pd.DataFrame | None
    fraction: float
    quantiles: tuple[float, ...]
    failures: int
    origin: Origin

    @property
    def frequency(self) -> pd.Series:
        """The share of the subsamples that keep each term."""
        return self.kept_draws.mean().rename("frequency")

    @property
    def terms(self) -> pd.DataFrame:
        """A row a term: whether the full fit ``kept`` it, its selection ``frequency``, and the quantiles of
        its precision."""
        spread = self._quantiles(self.precision_draws).add_prefix("precision_")
        return pd.concat([self.relevance["kept"], self.frequency, spread], axis=1)

    @property
    def weights(self) -> pd.DataFrame:
        """A row a coefficient: the full fit's ``estimate``, and the draws' ``sd`` and quantiles. They
        describe the shrunken estimate, and are no confidence interval."""
        table = pd.DataFrame({"estimate": self.estimates, "sd": self.weight_draws.std()})
        return pd.concat([table, self._quantiles(self.weight_draws)], axis=1)

    @property
    def n_models(self) -> pd.Series:
        """The share of the subsamples that end with each number of models."""
        return self.n_models_draws.value_counts(normalize=True).sort_index()

    @cached_property
    def together(self) -> pd.DataFrame:
        """For each pair of groups, how often they share a model, among the subsamples that hold both."""
        if self.assignment_draws is None:
            raise UnavailableError("together is for multilevel fits. Fit with groups= and no components=.")
        draws, groups = self.assignment_draws.to_numpy(), self.assignment_draws.columns
        same, drawn = np.zeros((len(groups), len(groups))), (draws >= 0).astype(float)
        for models in draws:
            same += (models[:, None] == models) & (models >= 0)
        both = drawn.T @ drawn
        return pd.DataFrame(same / np.where(both > 0, both, np.nan), groups, groups)

    def _quantiles(self, draws: pd.DataFrame) -> pd.DataFrame:
        # Interpolating towards an infinite precision would give NaN.
        table = draws.quantile(list(self.quantiles), interpolation="nearest").T
        return table.set_axis([f"{100 * level:g}%" for level in self.quantiles], axis=1)


_ENDS = {"conf_low": "low", "conf_high": "high"}


def _gains(found: ValidationTables, ax: Target) -> Axes:
    table = 100 * found.gains.rename(columns={"gain": "centre", **_ENDS})
    title = f"Held-out gain, with {100 - 100 * found.alpha:g}% intervals"
    xlabel = f"Deviance saved against {TITLES[found.methods[0]]} (%)"
    return interval_rows(table.assign(row=table.index.map(TITLES), series=""), title, xlabel, ax)


def _groups(found: ValidationTables, ax: Target, metric: str = "deviance") -> Axes:
    baseline, own, table = found.methods[0], found.methods[-1], found.differences_by_group
    require_choice("metric", metric, table["metric"].unique().tolist())
    table = table[(table["method"] == own) & (table["against"] == baseline) & (table["metric"] == metric)]
    table = table.rename(columns={"estimate": "centre", **_ENDS}).sort_values("centre")
    title = f"Held-out difference in each group, with {100 - 100 * found.alpha:g}% intervals"
    xlabel = f"{HEADINGS[metric]}: {TITLES[own]} less {TITLES[baseline]}"
    return interval_rows(table.assign(row=table["group"].map(format_group), series=""), title, xlabel, ax)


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
    return kept_bars(table.index.tolist(), shares, kept, title, xlabel, ax)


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
        return interval_rows(rows, title, f"Coefficient of {column}", ax)
    # The columns have different units, so each is drawn against its own largest value.
    ends = ["centre", "low", "high"]
    size = rows[ends].abs().max(axis=1).groupby(rows["row"]).transform("max")
    rows[ends] = rows[ends].div(size.where(size > 0, 1), axis=0)
    shown = rows["centre"].abs().groupby(rows["row"]).max().nlargest(MOST_TERMS).index
    return interval_rows(rows[rows["row"].isin(shown)], title, "Share of the row's largest value", ax)


def _together(found: StabilityDraws, ax: Target) -> Axes:
    draws = found.assignment_draws
    if draws is not None and not 1 < draws.shape[1] <= MOST_LABELS:
        raise LimitError(f"A heat map takes 2 to {MOST_LABELS} groups, not {draws.shape[1]:,}. See together.")
    shares = found.together.to_numpy()
    apart = 1 - np.nan_to_num(shares[np.triu_indices(len(shares), 1)])
    order = hierarchy.leaves_list(hierarchy.linkage(apart, "average"))
    names = list(map(format_group, found.together.index[order]))
    return share_map(shares[np.ix_(order, order)], names, "How often two groups share a model", ax)


VALIDATION_PLOTS: Plots = {
    "gains": _gains,
    "groups": _groups,
    "calibration": _calibration,
    "roc": _roc,
    "lift": _lift,
}
STABILITY_PLOTS: Plots = {"frequency": _frequency, "weights": _weights, "together": _together}
