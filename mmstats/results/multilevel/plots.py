"""The plots of the merging and of the tests."""

from itertools import combinations
from typing import Any, Protocol

import numpy as np
import pandas as pd

from mmstats.caching import cached_property
from mmstats.checks import require_choice
from mmstats.display.numbers import count_of, format_probability
from mmstats.display.plots import scores, tree
from mmstats.display.plots.canvas import MOST_LABELS, Target
from mmstats.errors import LimitError, UnavailableError
from mmstats.records.group_training import MultilevelTraining
from mmstats.records.multilevel import MultilevelRecord
from mmstats.records.training import needs_rows
from mmstats.results.plots import Viewed
from mmstats.results.tables import outcome_columns
from mmstats.similarity import holm


class ComparedModels(Viewed[MultilevelRecord], Protocol):
    training: MultilevelTraining | None

    @cached_property
    def comparisons(self) -> pd.DataFrame: ...


_HEAT = {
    "pvalue_adjusted": "adjusted p-values",
    "pvalue": "p-values, not adjusted",
    "s_score": "s-scores",
}


def tree_plot(result: Viewed[MultilevelRecord], ax: Target) -> Any:
    record = result.record
    if record.overall is None or not (record.tree or record.options.merge in ("pairwise", "clique")):
        raise UnavailableError("No groups could be merged, so there is no tree. Plot 'coefficients' instead.")
    names = result.record.group_names(range(len(record.assignment)))
    if record.tree is None:
        title, nodes = "Merges, with the p-value of each", _merge_nodes(record)
    else:
        tested = {step.node: step for step in record.steps if step.node is not None}
        nodes = [
            tree.Node(tuple(pair), step.log_p_adjusted, step.action == "split")
            if (step := tested.get(at))
            else tree.Node(tuple(pair))
            for at, pair in enumerate(record.tree.children.tolist(), len(names))
        ]
        title = f"Merge tree, with adjusted p-values: bold ones are below {result.record.options.alpha:g}"
        if rejoined := sum(step.action == "merge" for step in record.steps):
            title += f"\n{count_of(rejoined, 'pair')} of branches then merged, and so share a label"
    return tree.merge_tree(names, record.assignment.tolist(), record.scoring.labels, nodes, title, ax)


def _merge_nodes(record: MultilevelRecord) -> list[tree.Node]:
    node_of: dict[tuple[int, ...], int] = {(group,): group for group in range(len(record.assignment))}
    nodes = []
    for step in record.steps:
        nodes.append(tree.Node(tuple(node_of[part] for part in step.parts), step.outcome.log_p))
        node_of[tuple(sorted(sum(step.parts, ())))] = len(node_of)
    return nodes


def heat_map_plot(
    result: ComparedModels, ax: Target, value: str = "pvalue_adjusted", between: str = "models"
) -> Any:
    require_choice("value", value, _HEAT)
    require_choice("between", between, ("models", "groups"))
    names, blocks = result.record.scoring.labels, []
    if between == "groups":
        parts = result.record.parts
        order, blocks = list(sum(parts, ())), list(map(len, parts))
        names = result.record.group_names(order)
    if len(names) < 2:
        advice = " Pass between='groups'." * (between == "models")
        raise UnavailableError(f"There is only one {between[:-1]}, so there are no pairs to show.{advice}")
    if len(names) > MOST_LABELS:
        raise LimitError(
            f"A heat map takes at most {MOST_LABELS} {between}, not {len(names):,}. Plot 'tree'."
        )
    if between == "groups":
        pairs = _group_pairs(result.training, order)
        first, second = np.triu_indices(len(names), 1)
    else:
        pairs = result.comparisons
        first, second = (pd.Index(names).get_indexer(pairs[side]) for side in ("first", "second"))
    matrix = np.full((len(names), len(names)), np.nan)
    logs = -pairs["statistic"] / 2 if value == "s_score" else pairs[f"log_{value}"]
    matrix[first, second] = matrix[second, first] = logs
    title = f"Pairs of {between}: {_HEAT[value]}" + "; a frame is a model" * bool(blocks)
    alpha = None if value == "s_score" else result.record.options.alpha
    return scores.heat_map(matrix, names, title, alpha=alpha, blocks=blocks, ax=ax)


def _group_pairs(training: MultilevelTraining | None, order: list[int]) -> dict[str, np.ndarray]:
    if training is None:
        raise needs_rows("Testing all pairs of groups")
    outcomes = training.tests.whole.run([((i,), (j,)) for i, j in combinations(order, 2)])
    return outcome_columns(outcomes, holm([outcome.log_p for outcome in outcomes]).tolist())


def null_plot(result: Viewed[MultilevelRecord], ax: Target) -> Any:
    record, outcome = result.record, result.record.deciding_test.outcome
    if np.isnan(outcome.log_p):
        raise UnavailableError("There are too few groups or rows to test, so there is no null to plot.")
    subject = "One model"
    if record.slopes_first:
        subject = "One intercept" if outcome is record.roots[0].outcome else "One set of slopes"
    title = f"{subject} for all groups: p = {format_probability(outcome.log_p)}"
    if np.isnan(outcome.df_resid):
        title += f"\nThe p-value is from the {record.options.null} null, which this curve approximates"
    df_resid = outcome.df_resid if np.isfinite(outcome.df_resid) else None
    return scores.null_density(outcome.statistic, outcome.df, df_resid, record.options.alpha, title, ax)
