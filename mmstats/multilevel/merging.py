"""Three ways to reach an adequate multimodel: one in which every pair of models differs at level α."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from mmstats.arrays import Bools, Ints
from mmstats.caching import cached_property
from mmstats.errors import LimitError
from mmstats.inference.equality import Equality, each_alone
from mmstats.inference.outcomes import Outcome
from mmstats.inference.ratio import Groups
from mmstats.multilevel.cliques import largest_clique
from mmstats.multilevel.tree import Tree

# Every pair of merged models is tested.
MAX_MERGED_MODELS = 5000


@dataclass(frozen=True)
class MergeStep:
    """``action`` is "split" or "keep" for the test of a tree's node, and "merge" for a merge. A clique's
    outcome is that of its least similar pair. "confirm" is the test of all the groups of two final models.
    ``tested`` is as in `Comparison`."""

    action: str
    parts: tuple[Groups, ...]
    outcome: Outcome
    log_p_adjusted: float = np.nan
    node: int | None = None
    tested: str = "coefficients"


@dataclass(frozen=True, eq=False)
class Partition:
    """Some groups in parts, and how those were found. The leaves of ``tree`` are these groups in order.
    ``exact`` is false if a clique search was cut short."""

    parts: list[Groups]
    steps: list[MergeStep] = field(default_factory=list)
    tree: Tree | None = None
    exact: bool = True

    @cached_property
    def groups(self) -> Ints:
        return np.sort(np.concatenate(self.parts))

    def licence(self, first: Groups, second: Groups) -> float:
        """ln p of the adjusted tests that let a tree part these two, which owe nothing to the merging."""
        assert self.tree is not None
        node = self.tree.ancestor(np.searchsorted(self.groups, first + second))
        return max(self._adjusted[node], self._adjusted.get(frozenset((first, second)), -np.inf))

    @cached_property
    def _adjusted(self) -> dict[int | frozenset[Groups], float]:
        return {
            frozenset(step.parts) if step.node is None else step.node: step.log_p_adjusted
            for step in self.steps
            if step.action != "merge"
        }


@dataclass(frozen=True)
class Rule:
    """Parts must differ at level ``alpha``, or only neighbours must if the groups are ``ordered``.

    A set of k groups out of all ``n_groups`` is tested at ``share``·α·k/K. Even parts that differ are merged
    while one is not ``large_enough``, or they are more than ``most``.
    """

    alpha: float
    n_groups: int
    share: float = 1.0
    ordered: bool = False
    tick: Callable[[], object] = lambda: None
    large_enough: Callable[[Groups], bool] | None = None
    most: int | None = None

    def adjusted(self, outcome: Outcome, size: int) -> float:
        return float(np.minimum(outcome.log_p + np.log(self.n_groups / size / self.share), 0))


def merge_by_tree(test: Equality, tree: Tree, groups: Ints, rule: Rule) -> Partition:
    """From the root down, split a node only if its groups differ.

    The test compares all the node's groups, not its two branches: those were built to look different.
    """

    def under(node: int) -> Groups:
        return tuple(groups[list(tree.leaves(node))].tolist())

    parts: list[Groups] = []
    steps: list[MergeStep] = []
    level = {tree.root: -np.inf}
    while level:
        parts += [under(node) for node in level if node < tree.n_groups]
        nodes = {node: under(node) for node in level if node >= tree.n_groups}
        outcomes = test.run(list(map(each_alone, nodes.values())))
        below = {}
        for (node, members), outcome in zip(nodes.items(), outcomes, strict=True):
            adjusted = float(np.maximum(rule.adjusted(outcome, len(members)), level[node]))
            action = "split" if adjusted <= np.log(rule.alpha) else "keep"
            steps.append(MergeStep(action, tuple(map(under, tree.split(node))), outcome, adjusted, node))
            if action == "split":
                below.update(dict.fromkeys(tree.split(node), adjusted))
            else:
                parts.append(members)
        level = below
        rule.tick()
    # A node may have been cut along its noise. Then two of the pieces, taken together, pass as one model.
    table = _PairTable(test, parts, rule)
    while True:
        steps += _merge_alike(table)
        checks = _confirmations(table)
        weakest = max(
            checks, key=lambda check: (round(check.log_p_adjusted, 9), check.outcome.log_p), default=None
        )
        if weakest is None or weakest.log_p_adjusted <= np.log(rule.alpha):
            return Partition(table.parts, steps + checks, tree)
        steps.append(replace(weakest, action="merge"))
        table.merge(weakest.parts)


def merge_pairwise(test: Equality, parts: list[Groups], rule: Rule) -> Partition:
    """Merge the pair with the largest p-value, and repeat until none exceeds α."""
    table = _PairTable(test, parts, rule)
    steps = _merge_alike(table)
    return Partition(table.parts, steps)


def merge_cliques(test: Equality, parts: list[Groups], rule: Rule) -> Partition:
    """Merge the largest set of models of which no two differ, and repeat. Among sets of one size, the thesis
    takes the smallest sum of p-values."""
    table, steps, exact = _PairTable(test, parts, rule), list[MergeStep](), True
    while True:
        log_p = np.nan_to_num(table.log_p, neginf=-np.inf)
        members, complete = largest_clique(np.exp(log_p), rule.alpha)
        exact &= complete
        if len(members) < 2:
            steps += _merge_alike(table)
            return Partition(table.parts, steps, exact=exact)
        clique = tuple(table.parts[i] for i in members)
        i, j = min(combinations(members, 2), key=lambda pair: log_p[pair])
        steps.append(MergeStep("merge", clique, test.run([(table.parts[i], table.parts[j])])[0]))
        table.merge(clique)


class _PairTable:
    """ln p and the statistic of every pair of parts. A pair that may not merge has −∞ and ∞."""

    def __init__(self, test: Equality, parts: list[Groups], rule: Rule) -> None:
        if len(parts) > MAX_MERGED_MODELS:
            raise LimitError(
                f"The groups differ so clearly that they need about {len(parts):,} models, and merging "
                f"takes at most {MAX_MERGED_MODELS:,}. Pass merge=False."
            )
        self.test, self.parts, self.rule = test, parts, rule
        self.log_p, self.statistic = (np.full((len(parts),) * 2, value) for value in (-np.inf, np.inf))
        self._fill(*np.triu_indices(len(parts), 1))

    def merge(self, chosen: Sequence[Groups]) -> None:
        """Replace these parts by their union, which comes last."""
        kept = [i for i, part in enumerate(self.parts) if part not in chosen]
        self.parts = [self.parts[i] for i in kept] + [tuple(sorted(sum(chosen, ())))]
        self.log_p = np.pad(self.log_p[np.ix_(kept, kept)], (0, 1), constant_values=-np.inf)
        self.statistic = np.pad(self.statistic[np.ix_(kept, kept)], (0, 1), constant_values=np.inf)
        self._fill(np.arange(len(kept)), np.full(len(kept), len(kept)))
        self.rule.tick()

    def to_merge(self) -> Bools:
        """The pairs that do not differ or, if there are none, those whose merging the rule's limits ask
        for."""
        rule, alike = self.rule, np.triu(~(self.log_p <= np.log(self.rule.alpha)), 1)
        if alike.any() or not (rule.large_enough or rule.most):
            return alike
        small = np.array([not rule.large_enough(part) for part in self.parts]) if rule.large_enough else False
        wanted = (
            np.logical_or.outer(small, small) if np.any(small) else len(self.parts) > (rule.most or np.inf)
        )
        return np.triu(np.isfinite(self.statistic) & wanted, 1)

    def _fill(self, first: Ints, second: Ints) -> None:
        if self.rule.ordered:
            place = np.argsort(np.argsort([part[0] for part in self.parts]))
            first, second = np.array([first, second])[:, np.abs(place[first] - place[second]) == 1]
        statistic, _, log_p, _ = self.test.pairs(self.parts, first, second)
        self.log_p[first, second] = self.log_p[second, first] = log_p
        self.statistic[first, second] = self.statistic[second, first] = statistic


def _merge_alike(table: _PairTable) -> list[MergeStep]:
    steps = []
    while (alike := table.to_merge()).any():
        # Once no tested pair is left to merge, a part too small to test joins the one most similar to it.
        first, second = np.nonzero(alike)
        ranks = -np.nan_to_num(table.log_p[alike], nan=-np.inf).round(9)
        best = np.lexsort((table.statistic[alike], ranks))[0]
        pair = (table.parts[first[best]], table.parts[second[best]])
        steps.append(MergeStep("merge", pair, table.test.run([pair])[0]))
        table.merge(pair)
    return steps


def _confirmations(table: _PairTable) -> list[MergeStep]:
    """Test the groups of each part and of its nearest as if they were a node of the tree."""
    nearest = {
        (min(i, j), max(i, j)) for i, j in enumerate(table.statistic.argmin(axis=1).tolist()) if i != j
    }
    pairs = [(table.parts[i], table.parts[j]) for i, j in sorted(nearest)]
    outcomes = table.test.run([each_alone(first + second) for first, second in pairs])
    return [
        MergeStep(
            "confirm", pair, outcome, float(np.fmin(table.rule.adjusted(outcome, sum(map(len, pair))), 0))
        )
        for pair, outcome in zip(pairs, outcomes, strict=True)
    ]
