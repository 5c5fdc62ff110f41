"""``result.plot(kind)``: from a result to the tables and arrays that each plot takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from mmstats.design import Encoded
from mmstats.display.numbers import count_of, format_probability, list_names
from mmstats.display.plots import intervals, mixture, performance, scores, tree
from mmstats.display.plots.canvas import MOST_LABELS, Target
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.glm.arrays import Floats
from mmstats.glm.families import Family
from mmstats.multimodel.multilevel import MultilevelFit
from mmstats.results import terms as term_tables
from mmstats.results.comparisons import outcome_columns
from mmstats.results.context import Context, needs_rows
from mmstats.similarity import holm

Plots = Mapping[str, Callable[..., Any]]

MOST_TERMS = 40
_HEAT = {
    "pvalue_adjusted": "adjusted p-values",
    "pvalue": "p-values, not adjusted",
    "s_score": "s-scores",
}


def choose(plots: Plots, subject: Any, kind: str | None, **options: Any) -> Any:
    """Draw the plot of this kind, or the first if none is named."""
    kind = next(iter(plots)) if kind is None else kind
    if not isinstance(kind, str) or kind not in plots:
        raise OptionError(
            f"A {type(subject).__name__} has no plot {kind!r}. Choose from {', '.join(map(repr, plots))}."
        )
    known = list(inspect.signature(plots[kind]).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise OptionError(f"The {kind!r} plot has no option {unknown[0]!r}. It takes {list_names(known)}.")
    return plots[kind](subject, **options)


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
    # A mixture's components each weigh their own evidence.
    owners = [result] if hasattr(result, "relevance") else result.models.values()
    tables = pd.concat([owner.relevance for owner in owners]).drop("Intercept", errors="ignore")
    if tables.empty:
        raise UnavailableError("The formula has only an intercept, so there is no relevance to plot.")
    best = tables.groupby("term", sort=False)[["log_bayes_factor", "kept"]].max().fillna(0)
    title = "Relevance of each term" + ", in the model that needs it most" * (len(owners) > 1)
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
    spare = context.totals.count.sum() - outcome.df - context.basis.width
    title = f"One model for all groups: p = {format_probability(outcome.log_p)}"
    if result.options.null != "chi2":
        title += f"\nThe p-value is from the {result.options.null} null, which this curve approximates"
    df_resid = max(spare, 1) if context.family.has_dispersion else None
    return scores.null_density(outcome.statistic, outcome.df, df_resid, result.options.alpha, title, ax)


def _scored(result: Any, data: Any) -> tuple[performance.Scored, Encoded, Any]:
    """The rows that have both an outcome and a prediction; also all rows, and which those are."""
    if data is None:
        result._sample("A plot of predictions without data=")
    rows = result._encode(data, unseen="pooled", response=True)
    predicted = result.context.family.mean(result._eta(rows))
    weight = np.ones(len(predicted))
    for factor in (rows.trials, rows.freq_weights, rows.var_weights):
        weight = weight if factor is None else weight * factor
    usable = np.isfinite(predicted) & np.isfinite(rows.y) & np.isfinite(rows.offset) & (weight > 0)
    if not usable.any():
        raise UnavailableError("No row has both a response and a prediction, so there is nothing to plot.")
    return performance.Scored(rows.y[usable], predicted[usable], weight[usable]), rows, usable


def per_exposure(rows: performance.Scored, family: Family, offset: Floats) -> performance.Scored:
    """Under a log link, rates in place of counts: ranking by the count would mostly rank the exposures."""
    if family.link != "log" or family.name == "binomial":
        return rows
    exposure = np.exp(offset)
    return performance.Scored(rows.observed / exposure, rows.predicted / exposure, rows.weight * exposure)


def _series(result: Any, data: Any) -> dict[str, performance.Scored]:
    scored, rows, usable = _scored(result, data)
    return {"model": per_exposure(scored, result.context.family, rows.offset[usable])}


def _where(data: Any) -> str:
    return "on the training rows" if data is None else "on the rows given"


def check_bins(bins: Any) -> int:
    """The number of bins of a calibration plot."""
    if not isinstance(bins, Integral) or int(bins) < 1:
        raise OptionError(f"bins must be a whole number, 1 or more, not {bins!r}.")
    return int(bins)


def require_binomial(family: str) -> None:
    """Refuse a ROC curve of any other response."""
    if family != "binomial":
        raise UnavailableError(f"A ROC curve needs a binomial response, not a {family} one. Plot 'lift'.")


def _calibration(result: Any, ax: Target, data: Any = None, bins: int = 10) -> Any:
    series = _series(result, data)
    return performance.calibration(series, f"Calibration {_where(data)}", check_bins(bins), ax)


def _roc(result: Any, ax: Target, data: Any = None) -> Any:
    require_binomial(result.context.family.name)
    return performance.roc(_series(result, data), f"ROC curve {_where(data)}", ax)


def _lift(result: Any, ax: Target, data: Any = None) -> Any:
    return performance.lift(_series(result, data), f"Lift {_where(data)}", ax)


def _residuals(result: Any, ax: Target, data: Any = None) -> Any:
    (observed, predicted, weight), rows, usable = _scored(result, data)
    repeats = np.ones(len(weight)) if rows.freq_weights is None else rows.freq_weights[usable]
    variance = np.maximum(result.context.family.variance(predicted), 1e-300)
    pearson = (observed - predicted) * np.sqrt(weight / repeats / variance)
    return performance.residuals(predicted, pearson, repeats, f"Residuals {_where(data)}", ax)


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
    "calibration": _calibration,
    "roc": _roc,
    "lift": _lift,
    "residuals": _residuals,
}
