"""Pairs of models: which to test, and how to adjust their p-values for their number and for the merging."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from mmstats.arrays import Floats
from mmstats.inference.equality import EqualityTests, rough_statistics
from mmstats.inference.outcomes import Comparison
from mmstats.multilevel.fit import MultilevelFit
from mmstats.similarity import holm

# A summary shows every pair up to this many, and else a choice of them.
MOST_PAIRS_SHOWN = 21
# Up to this many pairs, all are tested together, so that Holm's adjustment can replace Bonferroni's.
MOST_PAIRS_FOR_HOLM = 66
_MOST_MODELS_RANKED = 200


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
