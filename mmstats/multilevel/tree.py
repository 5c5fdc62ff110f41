"""A binary tree of the groups, from the s-scores of their posteriors under the pooled prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.multilevel.pooling import Pooling

_APART = 1e100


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

    def ancestor(self, groups: tuple[int, ...]) -> int:
        """The lowest node above all these groups."""
        _, starts, sizes = self._layout
        places = starts[list(groups)]
        return int(np.argmax((starts <= places.min()) & (starts + sizes > places.max())))

    @cached_property
    def _layout(self) -> tuple[Ints, Ints, Ints]:
        """An order of the groups in which each node's are adjacent, and each node's start and size in it."""
        sizes, starts = [1] * self.n_groups, [0] * (self.root + 1)
        for left, right in self.children.tolist():
            sizes.append(sizes[left] + sizes[right])
        for node in range(self.root, self.n_groups - 1, -1):
            left, right = self.split(node)
            starts[left], starts[right] = starts[node], starts[node] + sizes[left]
        return np.argsort(starts[: self.n_groups]), np.array(starts), np.array(sizes)


def grow_tree(pooling: Pooling) -> Tree:
    """Join the two most similar posteriors, add up their sums, and repeat.

    The posteriors are taken on axes where the prior and the average information are both diagonal, and each
    keeps only its diagonal there. That makes a comparison cost O(p), so thousands of groups are quick.

    Outlying groups join the others last: among many groups, two halves of mere noise lie further apart.
    """
    outlying = pooling.posterior.outlying
    apart = _APART * np.array([outlying, ~outlying])
    data, target = _diagonal_sums(pooling)
    n_groups = data.shape[1]
    variance = 1 / (1 + data)
    mean, gone = target * variance, np.zeros(n_groups)

    def distances(i: int) -> Floats:
        gaps = mean - mean[:, i, None]
        gaps *= gaps
        gaps /= variance + variance[:, i, None]
        found = gaps.sum(axis=0) + gone + apart[int(outlying[i])]
        found[i] = np.inf
        return found

    nearest, gap = np.zeros(n_groups, dtype=np.intp), np.zeros(n_groups)
    stale = np.ones(n_groups, dtype=bool)
    node, heights = np.arange(n_groups), []
    children: list[tuple[int, int]] = []
    while len(children) < n_groups - 1:
        i = int(gap.argmin())
        if stale[i]:
            # Losing its nearest neighbour can only push a cluster further away, so the search can wait.
            found = distances(i)
            nearest[i], gap[i], stale[i] = (best := found.argmin()), found[best], False
            continue
        j = int(nearest[i])
        children.append((node[i], node[j]))
        heights.append(((mean[:, i] - mean[:, j]) ** 2 / (variance[:, i] + variance[:, j])).sum())
        data[:, i] += data[:, j]
        target[:, i] += target[:, j]
        variance[:, i] = 1 / (1 + data[:, i])
        mean[:, i] = target[:, i] * variance[:, i]
        node[i], gone[j], gap[j] = n_groups + len(children) - 1, np.inf, np.inf
        found = distances(i)
        closer = (found < gap) & (gone == 0)
        stale = (stale | (nearest == i) | (nearest == j)) & ~closer
        nearest[closer], gap[closer] = i, found[closer]
        nearest[i], gap[i], stale[i] = (best := found.argmin()), found[best], False
    return Tree(np.array(children, dtype=np.intp).reshape(-1, 2), np.array(heights))


def _diagonal_sums(pooling: Pooling) -> tuple[Floats, Floats]:
    """Each group's information and target (a column a group) for δ, on axes where δ's prior is N(0, I)."""
    point, evidence = pooling.posterior, pooling.evidence
    if not point.variances.varying.any():
        # The evidence sees no spread, yet a test may. Then every term gets an equal say.
        between = evidence.generous_variances(point.dispersion).between
        point = evidence.at(replace(point.variances, between=between))
    varies = np.flatnonzero(point.spread.any(axis=0))
    root = np.sqrt(point.spread.mean(axis=0)[varies])
    scaled = evidence.sums.information[:, varies][:, :, varies] * np.outer(root, root)
    axes = np.linalg.eigh(scaled.sum(axis=0))[1]
    data = np.maximum(np.einsum("gjk,jk->kg", scaled @ axes, axes), 0)
    mean = ((point.spread * point.residual)[:, varies] / root @ axes).T / np.sqrt(point.dispersion)
    return np.ascontiguousarray(data), np.ascontiguousarray(mean * (1 + data))
