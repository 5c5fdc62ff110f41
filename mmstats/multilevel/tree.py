"""Binary trees of the groups, which order the tests."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.multilevel.pooling import PooledPosterior
from mmstats.threads import threaded_map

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
