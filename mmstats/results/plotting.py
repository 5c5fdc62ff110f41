"""``result.plot(kind)``: from a result to the tables and arrays that each plot takes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.display.numbers import count_of, format_probability, list_names
from mmstats.display.plots import intervals, mixture, scores, tree
from mmstats.display.plots.canvas import MOST_LABELS, Target
from mmstats.display.plots.choosing import Plots, choose
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results import performance_plots
from mmstats.results import terms as term_tables
from mmstats.results.comparisons import outcome_columns
from mmstats.results.context import Context, needs_rows
from mmstats.similarity import holm

MOST_TERMS = 40
_HEAT = {
    "pvalue_adjusted": "adjusted p-values",
    "pvalue": "p-values, not adjusted",
    "s_score": "s-scores",
}


def draw(result: Any, kind: str | None, **options: Any) -> Any:
    """One of the result's `plot_kinds`."""
    return choose({name: _PLOTS[name] for name in result.plot_kinds}, result, kind, **options)


def _column_scales(context: Context) -> Floats:
    """A step of each column: one for an indicator, and else its standard deviation."""
    mean, variance = context.moments.mean, np.diag(context.moments.cov)
    indicator = (variance > 0) & np.isclose(variance, mean * (1 - mean), atol=0)
    return np.where(indicator, 1.0, np.sqrt(variance))


def _coefficients(
    result: Any, ax: Target, terms: str | Sequence[str] | None = None, alpha: float = 0.05
) -> Any:
    context, table = result.context, result.tidy(alpha)
    columns = pd.Index(context.design.columns)
    scale = pd.Series(_column_scales(context), columns)
    owner = term_tables.per_column(context, term_tables.term_index(context))
    title = f"Unpruned coefficients with {100 - 100 * alpha:g}% intervals"
    if terms is None:
        shown = columns[scale > 0] if (scale > 0).any() else columns
        if len(shown) > MOST_TERMS:
            effect = table["estimate"].abs().groupby(table["term"]).max() * scale
            title += f": the {MOST_TERMS} largest of {len(shown):,}"
            shown = shown[shown.isin(effect[shown].nlargest(MOST_TERMS).index)]
    else:
        wanted = [terms] if isinstance(terms, str) else list(terms)
        if not wanted or any(name not in columns and name not in owner for name in wanted):
            raise OptionError(f"terms must name some of {list_names(dict.fromkeys(owner))}, not {terms!r}.")
        shown = columns[columns.isin(wanted) | np.isin(owner, wanted)]
    table = table[table["term"].isin(shown)]
    step = scale.replace(0, 1)[table["term"]].to_numpy() if len(shown) > 1 else 1.0
    names = {"unpruned": "centre", "conf_low": "low", "conf_high": "high", "estimate": "shrunken"}
    values = table[list(names)].rename(columns=names).mul(step, axis=0)
    # A coefficient that the rows cannot determine has an arbitrary value.
    values["centre"] = values["centre"].where(values["low"].notna())
    if np.allclose(values["centre"], values["shrunken"]):
        values = values.drop(columns="shrunken")
    values = values.assign(row=table["term"], series=table.get("model", "unpruned"))
    xlabel = "Effect of one standard deviation, or of a level"
    if len(shown) == 1:
        xlabel = f"Coefficient of {shown[0]}"
        if "model" in table:
            values = values.assign(row=table["model"].map(_model_names(result)), series="unpruned")
            values = values.sort_values("centre")
    return intervals.interval_rows(values, title, xlabel, ax)


def _model_names(result: Any) -> dict[str, str]:
    if not hasattr(result.record.fit, "partition"):
        return {label: label for label in result.models}
    groups = map(result.context.group_names, result.record.fit.partition.parts)
    return {
        label: f"{list_names(names, 2)}  {label}" for label, names in zip(result.labels, groups, strict=True)
    }


def _relevance(result: Any, ax: Target) -> Any:
    if not result.options.select:
        raise UnavailableError("select=False weighs no evidence, so there is no relevance to plot.")
    table = result.relevance.drop("Intercept", errors="ignore")
    if table.empty:
        raise UnavailableError("The formula has only an intercept, so there is no relevance to plot.")
    best, title = table[["log_bayes_factor", "kept"]].fillna(0), "Relevance of each term"
    if len(best) > MOST_TERMS:
        title += f": the top {MOST_TERMS} of {len(best):,}"
        best = best.nlargest(MOST_TERMS, "log_bayes_factor")
    values, kept = best["log_bayes_factor"].to_numpy(), best["kept"].to_numpy(bool)
    xlabel = "Log evidence lost by dropping the term"
    axes = intervals.kept_bars(best.index.tolist(), values, kept, title, xlabel, ax)
    if values.max() > 30:
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter("{x:g}")
    return axes


def _tree(result: Any, ax: Target) -> Any:
    fit = result.record.fit
    if not result.options.merge or fit.overall is None:
        raise UnavailableError("No groups could be merged, so there is no tree. Plot 'coefficients' instead.")
    names = result.context.group_names(list(range(len(fit.assignment))))
    if fit.partition.tree is None:
        title, nodes = "Merges, with the p-value of each", _merge_nodes(fit)
    else:
        tested = {step.node: step for step in fit.partition.steps if step.node is not None}
        nodes = [
            tree.Node(tuple(pair), step.log_p_adjusted, step.action == "split")
            if (step := tested.get(at))
            else tree.Node(tuple(pair))
            for at, pair in enumerate(fit.partition.tree.children.tolist(), len(names))
        ]
        title = f"Merge tree, with adjusted p-values: bold ones are below {result.options.alpha:g}"
        if rejoined := sum(step.action == "merge" for step in fit.partition.steps):
            title += f"\n{count_of(rejoined, 'pair')} of branches then merged, and so share a label"
    return tree.merge_tree(names, fit.assignment.tolist(), result.labels, nodes, title, ax)


def _merge_nodes(fit: MultilevelFit) -> list[tree.Node]:
    node_of: dict[tuple[int, ...], int] = {(group,): group for group in range(len(fit.assignment))}
    nodes = []
    for step in fit.partition.steps:
        nodes.append(tree.Node(tuple(node_of[part] for part in step.parts), step.outcome.log_p))
        node_of[tuple(sorted(sum(step.parts, ())))] = len(node_of)
    return nodes


def _heat_map(result: Any, ax: Target, value: str = "pvalue_adjusted", between: str = "models") -> Any:
    if value not in tuple(_HEAT):
        raise OptionError(f"value must be one of {', '.join(map(repr, _HEAT))}, not {value!r}.")
    if between not in ("models", "groups"):
        raise OptionError(f"between must be 'models' or 'groups', not {between!r}.")
    names, blocks = list(result.models), []
    if between == "groups":
        parts = result.record.fit.partition.parts
        order, blocks = list(sum(parts, ())), list(map(len, parts))
        names = result.context.group_names(order)
    if len(names) < 2:
        advice = " Pass between='groups'." * (between == "models")
        raise UnavailableError(f"There is only one {between[:-1]}, so there are no pairs to show.{advice}")
    if len(names) > MOST_LABELS:
        raise LimitError(
            f"A heat map takes at most {MOST_LABELS} {between}, not {len(names):,}. Plot 'tree'."
        )
    if between == "groups":
        pairs = _group_pairs(result, order)
        first, second = np.triu_indices(len(names), 1)
    else:
        pairs = result.comparisons
        first, second = (pd.Index(names).get_indexer(pairs[side]) for side in ("first", "second"))
    matrix = np.full((len(names), len(names)), np.nan)
    logs = -pairs["statistic"] / 2 if value == "s_score" else pairs[f"log_{value}"]
    matrix[first, second] = matrix[second, first] = logs
    title = f"Pairs of {between}: {_HEAT[value]}" + "; a frame is a model" * bool(blocks)
    alpha = None if value == "s_score" else result.options.alpha
    return scores.heat_map(matrix, names, title, alpha=alpha, blocks=blocks, ax=ax)


def _group_pairs(result: Any, order: list[int]) -> Any:
    if result._tests is None:
        raise needs_rows("Testing all pairs of groups")
    outcomes = result._tests.run([((i,), (j,)) for i, j in combinations(order, 2)])
    return outcome_columns(outcomes, holm([outcome.log_p for outcome in outcomes]).tolist())


def _null(result: Any, ax: Target) -> Any:
    context, outcome = result.context, result.record.fit.overall
    if outcome is None or np.isnan(outcome.log_p):
        raise UnavailableError("There are too few groups or rows to test, so there is no null to plot.")
    df_resid = context.totals.count.sum() - outcome.df - context.basis.width
    title = f"One model for all groups: p = {format_probability(outcome.log_p)}"
    if result.options.null != "chi2":
        title += f"\nThe p-value is from the {result.options.null} null, which this curve approximates"
    df_resid = max(df_resid, 1) if context.family.has_dispersion else None
    return scores.null_density(outcome.statistic, outcome.df, df_resid, result.options.alpha, title, ax)


def _responsibilities(result: Any, ax: Target) -> Any:
    if result.design.grouping is None:
        return mixture.responsibilities(result.responsibilities.to_numpy(), result.labels, None, ax)
    shares = result.group_responsibilities.to_numpy()
    return mixture.responsibilities(
        shares, result.labels, result.context.group_names(np.arange(len(shares))), ax
    )


def _convergence(result: Any, ax: Target) -> Any:
    starts = [
        start for start in result.record.fit.starts if len(start.trace) and np.isfinite(start.trace).all()
    ]
    if not starts:
        if result.trace.empty:
            raise UnavailableError("This mixture took no steps, so there is no convergence to plot.")
        return mixture.convergence([result.trace.to_numpy()], "Convergence of the fit", ax)
    size = min({start.components for start in starts}, key=lambda size: abs(size - result.n_models))
    traces = [np.asarray(start.trace) for start in starts if start.components == size]
    return mixture.convergence(
        traces, f"Convergence of {count_of(len(traces), 'start')} with {size:,} components", ax
    )


_PLOTS: Plots = {
    "tree": _tree,
    "heatmap": _heat_map,
    "null": _null,
    "responsibilities": _responsibilities,
    "convergence": _convergence,
    "coefficients": _coefficients,
    "relevance": _relevance,
    "calibration": performance_plots.calibration,
    "roc": performance_plots.roc,
    "lift": performance_plots.lift,
    "residuals": performance_plots.residuals,
}
