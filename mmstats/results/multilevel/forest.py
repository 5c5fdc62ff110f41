"""The forest plot of one coefficient over the groups."""

from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.numbers import format_count, format_probability, list_names
from mmstats.display.plots.canvas import MOST_LABELS, Target
from mmstats.display.plots.forest import forest
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.inference.wald import quantile
from mmstats.multilevel.alone import fit_term_alone
from mmstats.records.multilevel import MultilevelRecord
from mmstats.records.training import needs_rows
from mmstats.results.multilevel.tables import common_inference


def forest_plot(result: Any, ax: Target, term: str | None = None, alpha: float = 0.05) -> Any:
    record: MultilevelRecord = result._tested
    if (training := result.training) is None:
        raise needs_rows("A forest plot")
    if (size := len(record.assignment)) > MOST_LABELS:
        raise LimitError(
            f"A forest plot takes at most {MOST_LABELS} groups, not {size:,}. Plot 'coefficients'."
        )
    column, totals, family = _column(record, term), record.totals, record.family
    t = int(record.per_column(range(len(record.term_names)))[column])
    coefs = np.array([model.coefs for model in training.fit.models])[record.assignment]
    fits, to_user, held = fit_term_alone(training.problem, coefs, t, training.cov_type)
    row, rows = to_user[column], list[tuple[Any, ...]]()
    for fit, rest, name, events, count in zip(
        fits, held[:, column], record.group_names(range(size)), totals.events, totals.count, strict=True
    ):
        df = fit.df if fit.column_df is None else fit.column_df[column]
        # Without events on either side, Firth's estimate only compares the sides' sizes.
        known = fit.is_estimable(row[None])[0] and events != 0 and not (family.has_trials and events == count)
        centre = rest + row @ fit.coefs if known else np.nan
        reach = quantile(alpha, df) * np.sqrt(abs(row @ fit.cov @ row))
        rows.append((name, centre, centre - reach, centre + reach))
    wald = common_inference(record)
    rows.append(("Common effect", wald.params[column], *wald.conf_int(alpha)[column]))
    table = pd.DataFrame(rows, columns=["name", "centre", "low", "high"])
    sizes = totals.rows if totals.sampled else totals.count
    counted = family.counts_events and not totals.sampled
    table["counts"] = [
        f"{format_count(round(events, 1))} / {format_count(count)}" if counted else format_count(count)
        for events, count in zip([*totals.events, totals.events.sum()], [*sizes, sizes.sum()], strict=True)
    ]
    log_p, ratio = record.terms[t].outcome.log_p, family.ratio_names.get(family.link)
    title = f"{record.design.columns[column]} in each group alone"
    title += (
        ""
        if np.isnan(log_p)
        else f"\nHeterogeneity of {record.term_names[t]}: p = {format_probability(log_p)}"
    )
    labels = (
        title,
        f"{ratio or 'Coefficient'} ({100 - 100 * alpha:g}% CI)",
        "Events / rows" if counted else "Rows",
    )
    return forest(table, labels, bool(ratio), ax)


def _column(record: MultilevelRecord, name: str | None) -> int:
    """By default, the first of the term that is likeliest to vary."""
    design = record.design
    owners = record.per_column(record.term_names).tolist()
    shaped = set(
        design.layout.columns_of(
            {code for code, each in design.layout.factors.items() if each.is_shaped and each.n_cells > 2}
        )
    )
    slopes = [j for j, owner in enumerate(owners) if owner != "Intercept" and j not in shaped]
    if name is None:
        if not slopes:
            raise UnavailableError("A forest plot shows a plain coefficient, and the formula has none.")
        log_p = record.per_column([np.nan_to_num(test.outcome.log_p, nan=1) for test in record.terms])
        found = [min(slopes, key=log_p.__getitem__)]
    else:
        found = [j for j in slopes if design.columns[j] == name] or [j for j in slopes if owners[j] == name]
    if len(found) != 1:
        raise OptionError(
            "A forest plot shows one coefficient. Pass term= as one of "
            f"{list_names(design.columns[j] for j in found or slopes)}."
        )
    return found[0]
