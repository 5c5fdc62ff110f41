"""Merging groups until every pair of models differs at level α: an *adequate* multimodel.

- By a tree: build a binary tree of the groups, and from the root down split each node whose groups differ.
- Pairwise: merge the most similar pair, and repeat.
- By cliques: merge the largest set of models of which no two can be told apart, and repeat.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.errors import LimitError
from mmstats.inference.equality import Equality, each_alone
from mmstats.inference.outcomes import HypothesisTest
from mmstats.inference.ratio import Groups
from mmstats.models.multilevel.pooling import PooledPosterior
from mmstats.runtime.lazy import cached_property
from mmstats.runtime.resources import threaded_map

# Added to the distance between an outlying cluster and an ordinary one, so that they are joined last.
_APART = 1e100
# The distances are computed in runs of so many numbers, which stay in the cache.
_RUN_ENTRIES = 2**17
# The number of cliques grows exponentially when most pairs are alike, so the search has a budget.
_MOST_CLIQUES = 5000
# Every pair of merged models is tested.
_MAX_MERGED_MODELS = 5000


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
        joins = self.children.tolist()
        for left, right in joins:
            sizes.append(sizes[left] + sizes[right])
        for node, (left, right) in reversed(list(enumerate(joins, self.n_groups))):
            starts[left], starts[right] = starts[node], starts[node] + sizes[left]
        return np.argsort(starts[: self.n_groups]), np.array(starts), np.array(sizes)


@dataclass(frozen=True)
class MergeStep:
    """One decision about some ``parts``, which are sets of groups.

    ``action`` is "split" or "keep" for the test of a tree's ``node``, "merge" for a merge, and "confirm" for
    the test of all the groups of two final models. A clique's test is that of its least similar pair.
    ``tested`` is "coefficients", "slopes" or "intercepts".
    """

    action: str
    parts: tuple[Groups, ...]
    test: HypothesisTest
    node: int | None = None
    tested: str = "coefficients"


@dataclass(frozen=True, eq=False)
class Partition:
    """Some groups divided into ``parts``, with the ``steps`` that found them. Leaf i of ``tree`` is
    ``groups[i]``. ``exact`` is false if a clique search was cut short."""

    parts: list[Groups]
    steps: list[MergeStep] = field(default_factory=list)
    tree: Tree | None = None
    exact: bool = True

    @cached_property
    def groups(self) -> Ints:
        return np.sort(np.concatenate(self.parts))

    def parting_log_p(self, first: Groups, second: Groups) -> float:
        """The adjusted ln p with which these two parts were kept apart: that of their lowest common node, or
        of their confirmation if it is larger. Unlike the test of the pair, it is not biased by the
        merging."""
        assert self.tree is not None
        node = self.tree.ancestor(np.searchsorted(self.groups, first + second))
        return max(self._adjusted[node], self._adjusted.get(frozenset((first, second)), -np.inf))

    @cached_property
    def _adjusted(self) -> dict[int | frozenset[Groups], float]:
        """The adjusted ln p of each tested node, and of each confirmed pair of parts."""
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

    def adjusted(self, test: HypothesisTest, size: int) -> float:
        """ln p of the test of ``size`` groups, scaled so that it is to be compared with α."""
        return float(np.minimum(test.log_p + np.log(self.n_groups / size / self.share), 0))


def merge_by_tree(equality: Equality, tree: Tree, groups: Ints, rule: Rule) -> Partition:
    """From the root down, split a node only if its groups differ.

    The test compares all the node's groups, not its two branches: those were built to look different.
    """

    def under(node: int) -> Groups:
        return tuple(groups[list(tree.leaves(node))].tolist())

    parts: list[Groups] = []
    steps: list[MergeStep] = []
    # The nodes at one depth, each with its parent's adjusted ln p, below which its own may not fall.
    level = {tree.root: -np.inf}
    while level:
        parts += [under(node) for node in level if node < tree.n_groups]
        nodes = {node: under(node) for node in level if node >= tree.n_groups}
        tests = equality.run(list(map(each_alone, nodes.values())))
        below = {}
        for (node, members), test in zip(nodes.items(), tests, strict=True):
            adjusted = float(np.maximum(rule.adjusted(test, len(members)), level[node]))
            action = "split" if adjusted <= np.log(rule.alpha) else "keep"
            steps.append(
                MergeStep(action, tuple(map(under, tree.split(node))), test.adjusted(adjusted), node)
            )
            if action == "split":
                below.update(dict.fromkeys(tree.split(node), adjusted))
            else:
                parts.append(members)
        level = below
        rule.tick()
    # A node may have been cut along its noise. Then two of the pieces, taken together, pass as one model.
    table = _PairTable(equality, parts, rule)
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


def merge_pairwise(equality: Equality, parts: list[Groups], rule: Rule) -> Partition:
    """Merge the pair with the largest p-value, and repeat until none exceeds α."""
    table = _PairTable(equality, parts, rule)
    steps = _merge_alike(table)
    return Partition(table.parts, steps)


def merge_cliques(equality: Equality, parts: list[Groups], rule: Rule) -> Partition:
    """Merge the largest set of models of which no two differ, and repeat."""
    table, steps, exact = _PairTable(equality, parts, rule), list[MergeStep](), True
    while True:
        log_p = np.nan_to_num(table.log_p, neginf=-np.inf)
        members, complete = largest_clique(np.exp(log_p), rule.alpha)
        exact &= complete
        if len(members) < 2:
            steps += _merge_alike(table)
            return Partition(table.parts, steps, exact=exact)
        clique = tuple(table.parts[i] for i in members)
        i, j = min(combinations(members, 2), key=lambda pair: log_p[pair])
        steps.append(MergeStep("merge", clique, equality.run([(table.parts[i], table.parts[j])])[0]))
        table.merge(clique)


class _PairTable:
    """ln p and the statistic of every pair of parts. A pair that may not merge has −∞ and ∞."""

    def __init__(self, equality: Equality, parts: list[Groups], rule: Rule) -> None:
        if len(parts) > _MAX_MERGED_MODELS:
            raise LimitError(
                f"The groups differ so clearly that they need about {len(parts):,} models, and merging "
                f"takes at most {_MAX_MERGED_MODELS:,}. Pass merge=False."
            )
        self.equality, self.parts, self.rule = equality, parts, rule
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
        """The pairs that do not differ or, if there are none, those whose merging the rule's limits ask for.
        Only the upper triangle is marked."""
        rule, alike = self.rule, np.triu(~(self.log_p <= np.log(self.rule.alpha)), 1)
        if alike.any() or not (rule.large_enough or rule.most):
            return alike
        allowed = np.triu(np.isfinite(self.statistic), 1)
        small = [not rule.large_enough(part) for part in self.parts] if rule.large_enough else []
        if any(small):
            return allowed & np.logical_or.outer(small, small)
        return allowed if rule.most and len(self.parts) > rule.most else alike

    def _fill(self, first: Ints, second: Ints) -> None:
        """Test these pairs of parts, or only the neighbours among them if the groups are ordered."""
        if self.rule.ordered:
            place = np.argsort(np.argsort([part[0] for part in self.parts]))
            first, second = np.array([first, second])[:, np.abs(place[first] - place[second]) == 1]
        statistic, _, log_p, _ = self.equality.pairs(self.parts, first, second)
        self.log_p[first, second] = self.log_p[second, first] = log_p
        self.statistic[first, second] = self.statistic[second, first] = statistic


def _merge_alike(table: _PairTable) -> list[MergeStep]:
    """Merge the pair with the largest p-value among those that the table wants merged, until there is
    none."""
    steps = []
    while (alike := table.to_merge()).any():
        # Once no tested pair is left to merge, a part too small to test joins the one most similar to it.
        first, second = np.nonzero(alike)
        ranks = -np.nan_to_num(table.log_p[alike], nan=-np.inf).round(9)
        best = np.lexsort((table.statistic[alike], ranks))[0]
        pair = (table.parts[first[best]], table.parts[second[best]])
        steps.append(MergeStep("merge", pair, table.equality.run([pair])[0]))
        table.merge(pair)
    return steps


def _confirmations(table: _PairTable) -> list[MergeStep]:
    """Test the groups of each part and of its nearest as if they were a node of the tree."""
    nearest = {
        (min(i, j), max(i, j)) for i, j in enumerate(table.statistic.argmin(axis=1).tolist()) if i != j
    }
    pairs = [(table.parts[i], table.parts[j]) for i, j in sorted(nearest)]
    tests = table.equality.run([each_alone(first + second) for first, second in pairs])
    return [
        MergeStep("confirm", pair, test.adjusted(np.fmin(table.rule.adjusted(test, sum(map(len, pair))), 0)))
        for pair, test in zip(pairs, tests, strict=True)
    ]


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
    precision, target = _diagonal_sums(point, information, columns)
    n_groups = precision.shape[1]
    variance = 1 / (1 + precision)
    # ``apart`` is what is added to the distances from an ordinary cluster (row 0) and an outlying one (row 1)
    # to each cluster. It is infinite for those that have been joined to another.
    mean, apart = target * variance, _APART * np.array([outlying, ~outlying])

    def distances(i: int) -> Floats:
        row = _distances(mean, variance, mean[:, i, None], variance[:, i, None]) + apart[int(outlying[i])]
        row[i] = np.inf
        if ordered:
            left = np.flatnonzero(apart[0] < np.inf)
            row[left[np.abs(np.arange(len(left)) - np.searchsorted(left, i)) > 1]] = np.inf
        return row

    def nearest_of(run: Ints) -> tuple[Ints, Floats]:
        table = _distances(mean[:, None], variance[:, None], mean[:, run, None], variance[:, run, None])
        table += apart[outlying[run].astype(np.intp)]
        table[np.arange(len(run)), run] = np.inf
        return table.argmin(axis=1), table.min(axis=1)

    def note_nearest(i: int, row: Floats) -> None:
        nearest[i] = row.argmin()
        gap[i], stale[i] = row[nearest[i]], False

    runs = np.array_split(np.arange(n_groups), min(n_groups * mean.size // _RUN_ENTRIES + 1, n_groups))
    nearest, gap = map(np.concatenate, zip(*threaded_map(nearest_of, runs, threads), strict=True))
    # A stale gap is only a lower bound. Among ordered groups all begin so, since not all may be joined.
    stale = np.full(n_groups, ordered)
    node, heights = np.arange(n_groups), []
    children: list[tuple[int, int]] = []
    while (n_left := n_groups - len(children)) > 1:
        if n_left < 0.9 * len(node):
            # Drop the clusters that have been joined, which would take half of the time.
            left = apart[0] < np.inf
            nearest = np.maximum(np.cumsum(left) - 1, 0)[nearest]
            precision, target, mean, variance, apart, outlying, nearest, gap, stale, node = (
                array.compress(left, axis=-1)
                for array in (precision, target, mean, variance, apart, outlying, nearest, gap, stale, node)
            )
        i = int(gap.argmin())
        if stale[i]:
            # Losing its nearest neighbour can only push a cluster further away, so the search can wait.
            note_nearest(i, distances(i))
            continue
        j = int(nearest[i])
        children.append((node[i], node[j]))
        heights.append(
            gap[i] if gap[i] < _APART else _distances(mean[:, i], variance[:, i], mean[:, j], variance[:, j])
        )
        precision[:, i] += precision[:, j]
        target[:, i] += target[:, j]
        variance[:, i] = 1 / (1 + precision[:, i])
        mean[:, i] = target[:, i] * variance[:, i]
        node[i], apart[:, j], gap[j] = n_groups + len(children) - 1, np.inf, np.inf
        row = distances(i)
        closer = row < gap
        stale = (stale | (nearest == i) | (nearest == j)) & ~closer
        nearest[closer], gap[closer] = i, row[closer]
        note_nearest(i, row)
    return Tree(np.array(children, dtype=np.intp).reshape(-1, 2), np.array(heights))


def cut_tree(values: Floats, weights: Floats, ordered: bool) -> Tree:
    """Sort the groups by value, unless they are ``ordered``; cut where the weighted sum of squares falls
    most; and repeat on each side."""
    size = len(values)
    order = np.arange(size) if ordered else np.argsort(values, kind="stable")
    weights = weights[order] + 1e-12 * weights.max() + 1e-300
    running = np.cumsum([weights, weights * (values[order] - values.mean())], axis=1)
    sizes, sums = np.pad(running, [(0, 0), (1, 0)])
    children, heights = np.zeros((size - 1, 2), dtype=np.intp), np.zeros(size - 1)
    changes = np.cumsum(np.diff(values[order], prepend=0) != 0).tolist()
    # The runs of ``order`` still to be cut, each with its row of ``children``. The root's row is the last.
    pending = [(0, size, size - 2)] if size > 1 else []
    free = size - 3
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
    """The diagonal of each group's information for δ, and its posterior mean times its posterior precision.
    Both are axes × groups, on axes where δ's prior is N(0, I)."""
    varies = columns[point.spread[:, columns].any(axis=0)]
    root = np.sqrt(point.spread.mean(axis=0)[varies])
    scaled = information[:, varies[:, None], varies] * np.outer(root, root)
    axes = np.linalg.eigh(scaled.sum(axis=0))[1]
    precision = np.maximum(np.einsum("gjk,jk->kg", scaled @ axes, axes), 0)
    mean = (point.deviations[:, varies] / root @ axes).T / np.sqrt(point.dispersion)
    return np.ascontiguousarray(precision), np.ascontiguousarray(mean * (1 + precision))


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
    cliques = [_greedy_clique(alike), *islice(search, _MOST_CLIQUES)]
    size = max(map(len, cliques))
    best = min((c for c in cliques if len(c) == size), key=lambda c: weights[np.ix_(c, c)].sum())
    return sorted(order[best].tolist()), next(search, None) is None


def _greedy_clique(alike: Bools) -> list[int]:
    """Take the model that rules out the fewest others, and repeat."""
    chosen, left = [], np.arange(len(alike))
    while len(left):
        chosen.append(int(left[np.argmax(alike[np.ix_(left, left)].sum(axis=1))]))
        left = left[alike[chosen[-1], left]]
    return chosen
