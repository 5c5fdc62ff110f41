"""Pairs of models: which of a multilevel fit's to test, how to adjust p-values, and their table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.inference.equality import EqualityTests, Outcome, rough_statistics
from mmstats.multilevel.fit import MultilevelFit
from mmstats.similarity import holm

# A summary shows every pair up to this many, and else a choice of them.
MOST_PAIRS_SHOWN = 21
# Up to this many pairs, all are tested together, so that Holm's adjustment can replace Bonferroni's.
MOST_PAIRS_FOR_HOLM = 66
_MOST_MODELS_RANKED = 200


@dataclass(frozen=True)
class Comparison:
    """The test of two models, by their positions."""

    first: int
    second: int
    outcome: Outcome
    log_p_adjusted: float


def all_pairs(fit: MultilevelFit) -> list[tuple[int, int]]:
    return list(combinations(range(len(fit.models)), 2))


def pairs_to_show(fit: MultilevelFit, tests: EqualityTests, merged: bool) -> list[tuple[int, int]]:
    """All pairs if they are few. Else the closest of merged models, or the furthest of unmerged groups."""
    size = len(fit.models)
    if size * (size - 1) // 2 <= MOST_PAIRS_SHOWN:
        return all_pairs(fit)
    if size > _MOST_MODELS_RANKED:
        return []
    first, second = np.triu_indices(size, 1)
    rough = rough_statistics(tests, fit.partition.parts)[first, second]
    chosen = np.argsort(rough if merged else -rough, kind="stable")[:MOST_PAIRS_SHOWN]
    return list(zip(first[chosen].tolist(), second[chosen].tolist(), strict=True))


def compare_pairs(
    fit: MultilevelFit, tests: EqualityTests, pairs: Sequence[tuple[int, int]], merged: bool
) -> list[Comparison]:
    """Test the pairs. A pair's adjusted p-value does not depend on which others are asked for."""
    parts, size = fit.partition.parts, len(fit.models)
    total = size * (size - 1) // 2
    together = fit.partition.tree is None and total <= MOST_PAIRS_FOR_HOLM
    tested = all_pairs(fit) if together else pairs
    outcomes = tests.run([(parts[i], parts[j]) for i, j in tested])
    log_p = np.array([outcome.log_p for outcome in outcomes])
    if fit.partition.tree is None:
        log_p = holm(log_p) if together else np.minimum(log_p + np.log(total), 0)
    if merged:
        log_p = np.maximum(log_p, selection_log_p(fit, tested))
    found = {
        pair: Comparison(*pair, outcome, float(p))
        for pair, outcome, p in zip(tested, outcomes, log_p, strict=True)
    }
    return [found[pair] for pair in pairs]


def selection_log_p(fit: MultilevelFit, pairs: Iterable[tuple[int, int]]) -> Floats:
    """For each pair, ln p of the test that licensed parting its groups, which owes nothing to the merging:
    the adjusted tests of the tree's node and of the pair's own groups, or else the test of all groups."""
    tree, parts = fit.partition.tree, fit.partition.parts
    if tree is None:
        return np.array([fit.overall.log_p if fit.overall else np.nan for _ in pairs])
    by_node = {step.node: step.log_p_adjusted for step in fit.partition.steps}
    confirmed = {frozenset(s.parts): s.log_p_adjusted for s in fit.partition.steps if s.action == "confirm"}
    both = [(parts[i], parts[j]) for i, j in pairs]
    return np.array(
        [max(by_node[tree.ancestor(a + b)], confirmed.get(frozenset((a, b)), -np.inf)) for a, b in both]
    )


def outcome_columns(outcomes: Sequence[Outcome], log_p_adjusted: Sequence[float]) -> dict[str, np.ndarray]:
    """The columns that every table of tests has. The logarithms survive where the values underflow."""
    statistic = np.array([outcome.statistic for outcome in outcomes], dtype=float)
    log_p = np.array([outcome.log_p for outcome in outcomes], dtype=float)
    return {
        "s_score": np.exp(-statistic / 2),
        "statistic": statistic,
        "df": np.array([outcome.df for outcome in outcomes], dtype=int),
        "pvalue": np.exp(log_p),
        "pvalue_adjusted": np.exp(log_p_adjusted),
        "log_pvalue": log_p,
        "log_pvalue_adjusted": np.array(log_p_adjusted, dtype=float),
    }


def comparison_table(comparisons: Sequence[Comparison], labels: Sequence[str]) -> pd.DataFrame:
    """A row a pair."""
    names = {
        "first": [labels[c.first] for c in comparisons],
        "second": [labels[c.second] for c in comparisons],
    }
    return pd.DataFrame(
        names | outcome_columns([c.outcome for c in comparisons], [c.log_p_adjusted for c in comparisons])
    )
