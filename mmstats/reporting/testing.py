"""The section on the tests, and the appendix on the merge history."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import format_count, format_df, format_number, format_probability, list_names
from mmstats.reporting.parts import Part, Picture, Section, table_of
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult

_APPENDIX = "Appendix: merge history"


def multilevel_tests(
    result: MultilevelResult, tests: list[Table], differences: pd.DataFrame | str
) -> Section:
    """``tests`` are the summary's tables. ``differences`` is a table, or the reason why there is none."""
    parts: list[Part] = [*tests]
    if not tests:
        parts.append(Paragraph("There is only one group, so nothing was tested."))
    if isinstance(differences, str):
        parts.append(Paragraph(f"Left out: the tests of single terms. {differences}"))
    elif not differences.empty:
        parts.append(_differences(differences, result.options.alpha))
    if result.n_models > 2:
        parts.append(Picture("Darker pairs differ more clearly.", partial(result.plot, "heatmap")))
    return Section("Tests", parts)


def multilevel_appendix(result: MultilevelResult) -> Section:
    parts: list[Part] = [
        _history(result) if result.record.steps else Paragraph("No groups were merged or parted by a test.")
    ]
    parts.append(Picture("How the groups came to share models.", partial(result.plot, "tree")))
    parts.append(Picture("The observed s-score against chance.", partial(result.plot, "null")))
    return Section(_APPENDIX, parts)


def _differences(table: pd.DataFrame, alpha: float) -> Table:
    least = table.groupby("term", sort=False)["log_pvalue_adjusted"].min()
    clear = table[table["pvalue_adjusted"] <= alpha].sort_values("log_pvalue_adjusted", kind="stable")
    pairs = (
        (clear["first"] + " - " + clear["second"])
        .groupby(clear["term"])
        .agg(lambda names: list_names(names, 4))
    )
    columns = {
        "Term": least.rename({"Intercept": "Intercept (at the average row)"}).index,
        "Least adjusted p-value": least.map(format_probability),
        "Pairs that differ": pairs.reindex(least.index, fill_value="none"),
    }
    note = "The adjustment allows for every pair and term, and for any merging."
    return table_of("Terms in which the models differ", columns, "lrl", [note])


def _history(result: MultilevelResult) -> Table:
    steps = result.record.steps
    columns = {
        "Step": [str(number) for number in range(1, len(steps) + 1)],
        "Decision": [step.action + f" {step.tested}" * result.record.slopes_first for step in steps],
        "Groups": [" | ".join(result.record.describe(p, 5) for p in step.parts) for step in steps],
        "Statistic": [format_number(step.outcome.statistic) for step in steps],
        "df": [format_df(step.outcome.df) for step in steps],
        "Resid. df": [format_df(step.outcome.df_resid) for step in steps],
        "p-value": [format_probability(step.outcome.log_p) for step in steps],
        "Adjusted": [format_probability(step.log_p_adjusted).replace("NA", "") for step in steps],
    }
    note = "A merge unites models that cannot be told apart."
    if result.record.tree is not None:
        note = (
            (
                "The groups are first joined into a tree by s-score. From its root down, each set is tested, "
                f"and is split at the bar if its groups differ, or else kept whole. {note} To confirm two "
                "models is to test all their groups together."
            )
            + " This is done for the slopes, and then for the intercepts within each slope set."
            * result.record.slopes_first
        )
    return table_of("Merge history", columns, "lllr", [note])


def mixture_tests(tests: list[Table]) -> Section:
    return Section("Tests", tests or [Paragraph("There is only one component, so nothing was tested.")])


def mixture_appendix(result: MixtureResult) -> Section:
    parts: list[Part] = []
    if not (history := result.history).empty:
        columns = {
            "Step": history.index.map(str),
            "Decision": history["action"],
            "Models before": history["before"].map(format_count),
            "After": history["after"].map(format_count),
            "Statistic": _cells(history["statistic"], format_number),
            "Adjusted p-value": _cells(history["pvalue_adjusted"], partial(format_number, digits=3)).replace(
                "0", "< 1e-308"
            ),
        }
        note = "Components first empty, or merge by s-score. Tests then count up from one model."
        parts.append(table_of("History", columns, "llr", [note]))
    if not parts:
        parts.append(Paragraph("No components were merged."))
    parts.append(
        Picture("The search for the mixture: each line is a start.", partial(result.plot, "convergence"))
    )
    return Section(_APPENDIX, parts)


def _cells(values: pd.Series, write: Callable[[float], str]) -> pd.Series:
    return values.astype(float).map(write).replace("NA", "")
