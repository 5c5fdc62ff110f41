"""A cross-validation as display blocks."""

import numpy as np

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import format_column, format_count, format_group
from mmstats.validation.methods import TITLES
from mmstats.validation.tables import ValidationTables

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
