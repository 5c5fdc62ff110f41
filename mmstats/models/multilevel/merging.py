"""Binary trees of the groups, which order the tests.

The largest set of models of which no two can be told apart.

Three ways to reach an adequate multimodel: one in which every pair of models differs at level α.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, islice

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.errors import LimitError
from mmstats.inference.equality import Equality, each_alone
from mmstats.inference.outcomes import HypothesisTest
from mmstats.inference.ratio import Groups
from mmstats.models.multilevel.pooling import PooledPosterior
from mmstats.runtime.lazy import cached_property
from mmstats.runtime.resources import threaded_map

_APART = 1e100
# So many numbers stay in the cache.
_RUN_CELLS = 2**17


@dataclass(frozen=True)
class Tree:
    """Nodes 0 to K − 1 are the groups. Node K + i joins ``children[i]``, whose s-score was
    exp(−heights[i]/2)."""

    children: Ints
    heights: Floats

    @property
    def n_groups(self) -> int:
        return len(self.children) + 1

    @property
    def root(self) -> int:
        return 2 * len(self.children)

    def split(self, node: int) -> list[int]:
        """The node's two children."""
        return self.children[node - self.n_groups].tolist()

    def leaves(self, node: int) -> tuple[int, ...]:
        """The groups under the node, sorted."""
        order, starts, sizes = self._layout
        return tuple(np.sort(order[starts[node] : starts[node] + sizes[node]]).tolist())

    def ancestor(self, groups: Ints) -> int:
        """The lowest node above all these groups."""
        _, starts, sizes = self._layout
        places = starts[groups]
        return int(np.argmax((starts <= places.min()) & (starts + sizes > places.max())))

    @cached_property
    def _layout(self) -> tuple[Ints, Ints, Ints]:
        """An order of the groups in which each node's are adjacent, and each node's start and size in it."""
        sizes, starts = [1] * self.n_groups, [0] * (self.root + 1)
        for left, right in (joins := self.children.tolist()):
            sizes.append(sizes[left] + sizes[right])
        for node, (left, right) in reversed(list(enumerate(joins, self.n_groups))):
            starts[left], starts[right] = starts[node], starts[node] + sizes[left]
        return np.argsort(starts[: self.n_groups]), np.array(starts), np.array(sizes)


def grow_tree(
    point: PooledPosterior, information: Floats, columns: Ints, ordered: bool, threads: int = 1
) -> Tree:
    """Join the two most similar posteriors, add up their sums, and repeat. They are compared in these
    ``columns``. If the groups are ``ordered``, only neighbours are joined.

    The posteriors are taken on axes where the prior and the average information are both diagonal, and each
    keeps only its diagonal there. That makes a comparison cost O(p), so thousands of groups are quick.

    Outlying groups join the others last: among many groups, two halves of mere noise lie further apart.
    """
    outlying = (point.spread > point.spread.min(axis=0))[:, columns].any(axis=1)
    data, target = _diagonal_sums(point, information, columns)
    n_groups = data.shape[1]
    variance = 1 / (1 + data)
    # By the kind of a cluster, what is added to its distance from each: infinity for those that are gone.
    mean, apart = target * variance, _APART * np.array([outlying, ~outlying])

    def distances(i: int) -> Floats:
        found = _distances(mean, variance, mean[:, i, None], variance[:, i, None]) + apart[int(outlying[i])]
        found[i] = np.inf
        if ordered:
            left = np.flatnonzero(apart[0] < np.inf)
            found[left[np.abs(np.arange(len(left)) - np.searchsorted(left, i)) > 1]] = np.inf
        return found

    def search(run: Ints) -> tuple[Ints, Floats]:
        found = _distances(mean[:, None], variance[:, None], mean[:, run, None], variance[:, run, None])
        found += apart[outlying[run].astype(np.intp)]
        found[np.arange(len(run)), run] = np.inf
        return found.argmin(axis=1), found.min(axis=1)

    runs = np.array_split(np.arange(n_groups), min(n_groups * mean.size // _RUN_CELLS + 1, n_groups))
    nearest, gap = map(np.concatenate, zip(*threaded_map(search, runs, threads), strict=True))
    # The gaps are only lower bounds where not all may be joined.
    stale = np.full(n_groups, ordered)
    node, heights = np.arange(n_groups), []
    children: list[tuple[int, int]] = []
    while (n_left := n_groups - len(children)) > 1:
        if n_left < 0.9 * len(node):
            # Those that are gone would take half of the time.
            left = apart[0] < np.inf
            nearest = np.maximum(np.cumsum(left) - 1, 0)[nearest]
            data, target, mean, variance, apart, outlying, nearest, gap, stale, node = (
                each.compress(left, axis=-1)
                for each in (data, target, mean, variance, apart, outlying, nearest, gap, stale, node)
            )
        i = int(gap.argmin())
        if stale[i]:
            # Losing its nearest neighbour can only push a cluster further away, so the search can wait.
            found = distances(i)
            nearest[i], gap[i], stale[i] = (best := found.argmin()), found[best], False
            continue
        j = int(nearest[i])
        children.append((node[i], node[j]))
        heights.append(
            gap[i] if gap[i] < _APART else _distances(mean[:, i], variance[:, i], mean[:, j], variance[:, j])
        )
        data[:, i] += data[:, j]
        target[:, i] += target[:, j]
        variance[:, i] = 1 / (1 + data[:, i])
        mean[:, i] = target[:, i] * variance[:, i]
        node[i], apart[:, j], gap[j] = n_groups + len(children) - 1, np.inf, np.inf
        found = distances(i)
        closer = found < gap
        stale = (stale | (nearest == i) | (nearest == j)) & ~closer
        nearest[closer], gap[closer] = i, found[closer]
        nearest[i], gap[i], stale[i] = (best := found.argmin()), found[best], False
    return Tree(np.array(children, dtype=np.intp).reshape(-1, 2), np.array(heights))


def cut_tree(values: Floats, weights: Floats, ordered: bool) -> Tree:
    """Sort the groups by value, unless they are ``ordered``; cut where the weighted sum of squares falls
    most; and repeat on each side."""
    size = len(values)
    order = np.arange(size) if ordered else np.argsort(values, kind="stable")
    weights = weights[order] + 1e-12 * weights.max() + 1e-300
    sizes, sums = np.pad(
        np.cumsum([weights, weights * (values[order] - values.mean())], axis=1), [(0, 0), (1, 0)]
    )
    children, heights = np.zeros((size - 1, 2), dtype=np.intp), np.zeros(size - 1)
    changes = np.cumsum(np.diff(values[order], prepend=0) != 0).tolist()
    pending, free = [(0, size, size - 2)] * (size > 1), size - 3
    while pending:
        start, stop, join = pending.pop()
        left, right = sizes[start + 1 : stop] - sizes[start], sizes[stop] - sizes[start + 1 : stop]
        inner = sums[start + 1 : stop]
        falls = ((inner - sums[start]) / left - (sums[stop] - inner) / right) ** 2 / (1 / left + 1 / right)
        # Equal values are cut in the middle, which keeps the tree shallow.
        cut = start + 1 + int(falls.argmax()) if changes[stop - 1] > changes[start] else (start + stop) // 2
        heights[join] = falls[cut - start - 1]
        for side, (low, high) in enumerate([(start, cut), (cut, stop)]):
            children[join, side] = order[low] if high - low == 1 else size + free
            if high - low > 1:
                pending.append((low, high, free))
                free -= 1
    return Tree(children, heights)


def _distances(mean: Floats, variance: Floats, other_mean: Floats, other_variance: Floats) -> Floats:
    """−2 ln s between posteriors whose axes come first."""
    gaps = mean - other_mean
    gaps *= gaps
    gaps /= variance + other_variance
    return gaps.sum(axis=0)


def _diagonal_sums(point: PooledPosterior, information: Floats, columns: Ints) -> tuple[Floats, Floats]:
    """Each group's information and target (a column a group) for δ, on axes where δ's prior is N(0, I)."""
    varies = columns[point.spread[:, columns].any(axis=0)]
    root = np.sqrt(point.spread.mean(axis=0)[varies])
    scaled = information[:, varies[:, None], varies] * np.outer(root, root)
    axes = np.linalg.eigh(scaled.sum(axis=0))[1]
    data = np.maximum(np.einsum("gjk,jk->kg", scaled @ axes, axes), 0)
    mean = (point.deviations[:, varies] / root @ axes).T / np.sqrt(point.dispersion)
    return np.ascontiguousarray(data), np.ascontiguousarray(mean * (1 + data))


# The number of cliques grows exponentially when most pairs are alike, so the search has a budget.
MOST_CLIQUES = 5000


def largest_clique(pvalues: Floats, alpha: float) -> tuple[list[int], bool]:
    """The largest set whose pairs all have p > α, with the smallest sum of p-values among its equals, and
    whether the search was complete. If not, it is the best of those seen and of a greedy choice."""
    import networkx as nx  # noqa: PLC0415 (slow to import, and seldom needed)

    alike = (pvalues > alpha) & ~np.eye(len(pvalues), dtype=bool)
    weights = pvalues * alike
    # Ordering the models by their p-values keeps a search that is cut short independent of their names.
    order = np.argsort(-weights.sum(axis=1), kind="stable")
    alike, weights = alike[np.ix_(order, order)], weights[np.ix_(order, order)]
    search = nx.find_cliques(nx.from_numpy_array(alike))
    cliques = list(chain([_greedy(alike)], islice(search, MOST_CLIQUES)))
    size = max(map(len, cliques))
    best = min((c for c in cliques if len(c) == size), key=lambda c: weights[np.ix_(c, c)].sum())
    return sorted(order[best].tolist()), next(search, None) is None


def _greedy(alike: Bools) -> list[int]:
    """Take the model that rules out the fewest others, and repeat."""
    chosen, left = [], np.arange(len(alike))
    while len(left):
        chosen.append(int(left[np.argmax(alike[np.ix_(left, left)].sum(axis=1))]))
        left = left[alike[chosen[-1], left]]
    return chosen


# Every pair of merged models is tested.
MAX_MERGED_MODELS = 5000


@dataclass(frozen=True)
class MergeStep:
    """``action`` is "split" or "keep" for the test of a tree's node, and "merge" for a merge. A clique's
    test is that of its least similar pair. "confirm" is the test of all the groups of two final models.
    ``tested`` is as in `Comparison`."""

    action: str
    parts: tuple[Groups, ...]
    test: HypothesisTest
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
            frozenset(step.parts) if step.node is None else step.node: step.test.log_p_adjusted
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

    def adjusted(self, outcome: HypothesisTest, size: int) -> float:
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
            steps.append(
                MergeStep(action, tuple(map(under, tree.split(node))), outcome.adjusted(adjusted), node)
            )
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
            checks, key=lambda check: (round(check.test.log_p_adjusted, 9), check.test.log_p), default=None
        )
        if weakest is None or weakest.test.rejects(rule.alpha):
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
            "confirm", pair, outcome.adjusted(np.fmin(table.rule.adjusted(outcome, sum(map(len, pair))), 0))
        )
        for pair, outcome in zip(pairs, outcomes, strict=True)
    ]
