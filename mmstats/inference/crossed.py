"""What clusters that span groups, as patients seen in each period do, change in the test of the groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by, any_root, sorting
from mmstats.inference.cells import Cells
from mmstats.threads import threaded_map

_EMPTY_PER_FILLED = 5
# A thread takes the clusters that make so many numbers at a time, but not fewer than these.
_RUN_CELLS, _SHORTEST_RUN = 2**18, 1000


class Crossing(NamedTuple):
    """The statistic's mean over what it would be for independent groups; tr (AM)² over its mean squared; and
    the most residual degrees of freedom that so many clusters have."""

    ratio: float
    squares: float
    df_resid: float


@dataclass(frozen=True, eq=False)
class Spanning:
    """By group: the ``clusters`` that it has rows of, numbered from 0; and the ``scores`` (any number × own
    columns) of its ``members``, which are those clusters or others that give the same sums of products."""

    n_clusters: int
    clusters: list[Ints]
    members: list[Ints]
    scores: list[Floats]

    @classmethod
    def of(cls, cells: Cells, roots: Floats, threads: int) -> "Spanning | None":
        """None if no cluster spans groups. Each group's one of ``roots`` undoes its scores' whitening."""
        codes, names = pd.factorize(cells.cluster)
        if len(names) == len(codes):
            return None
        (n_groups, width, _), ends = roots.shape, np.searchsorted(cells.unit, np.arange(1, len(roots)))
        members = clusters = np.split(codes, ends)
        scores = np.split(cells.values[0], ends)
        if (size := n_groups * width) * n_groups < len(codes):
            # The tests read only the sums of products, and the rows of their root are fewer.
            run, place = np.divmod(codes, max(_RUN_CELLS * len(names) // (len(codes) * width), _SHORTEST_RUN))
            runs = np.split(sorting(run), np.cumsum(np.bincount(run))[:-1])
            gram: Any = sum(threaded_map(partial(_products, cells, place, n_groups), runs, threads))
            root = any_root(gram.toarray() if sparse.issparse(gram) else gram)
            members, scores = [np.arange(size)] * n_groups, np.hsplit(root.T, n_groups)
        return cls(
            len(names), clusters, members, [own @ root.T for own, root in zip(scores, roots, strict=True)]
        )

    def count(self, groups: Ints) -> int:
        """The clusters that have rows in any of these groups."""
        if len(groups) == len(self.clusters):
            return self.n_clusters
        return _renumbered(np.concatenate([self.clusters[group] for group in groups]))[1]


def crossing(
    spanning: Spanning,
    axes: Floats,
    parts: Sequence[tuple[int, ...]],
    lift: Floats,
    roots: Floats,
    pooled: Floats,
) -> Crossing:
    """A group's ``axes`` and then its part's ``lift`` take a cell's score to the tested directions. There,
    the inverse information has these ``roots`` in the parts, and is ``pooled`` in all together."""
    groups, place = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    df_clusters, width = spanning.count(groups) - 1, roots.shape[1]
    cluster, size = _renumbered(np.concatenate([spanning.members[group] for group in groups]))
    pieces = [spanning.scores[g] @ turn for g, turn in zip(groups, axes[groups] @ lift[place], strict=True)]
    score = np.vstack(pieces)
    own = np.vstack([piece @ root for piece, root in zip(pieces, roots[place], strict=True)])
    together = add_by(cluster, score, size)
    apart = _side_by_side(own, cluster, np.repeat(place, list(map(len, pieces))), size, len(parts))
    mean = _squares(apart) - np.vdot(pooled, together.T @ together)
    independent = np.vdot(own, own) - np.vdot(pooled, score.T @ score)
    if not min(mean, independent) > 0:
        return Crossing(1.0, 1.0, df_clusters)
    apart /= np.sqrt(mean)
    together /= np.sqrt(mean)
    cross, whole = apart.T @ together, pooled @ together.T @ together
    gram = apart.T @ apart if len(parts) * width < size else apart @ apart.T
    squares = _squares(gram) - 2 * np.vdot(cross @ pooled, cross) + np.vdot(whole, whole.T)
    if not squares > 0:
        return Crossing(1.0, 1.0, df_clusters)
    return Crossing(mean / independent, squares, df_clusters / squares)


def _renumbered(codes: Ints) -> tuple[Ints, int]:
    """The codes without gaps, and how many differ."""
    places = np.cumsum(np.bincount(codes) > 0) - 1
    return places[codes], int(places[-1]) + 1


def _products(cells: Cells, codes: Ints, n_groups: int, chosen: Ints) -> Any:
    """The sums of products of some clusters' scores, from all their cells. ``codes`` tell those clusters
    apart."""
    table = _side_by_side(
        cells.values[0].take(chosen, 0), codes[chosen], cells.unit[chosen], codes[chosen].max() + 1, n_groups
    )
    return table.T @ table


def _side_by_side(values: Floats, cluster: Ints, part: Ints, n_clusters: int, n_parts: int) -> Any:
    """A row for each cluster, with its sums in each part. It is sparse if few clusters are in many parts."""
    width = values.shape[1]
    if n_clusters * n_parts <= _EMPTY_PER_FILLED * len(values):
        return add_by(cluster * n_parts + part, values, n_clusters * n_parts).reshape(n_clusters, -1)
    columns = part[:, None] * width + np.arange(width)
    return sparse.csr_array(
        (values.ravel(), (np.repeat(cluster, width), columns.ravel())), (n_clusters, n_parts * width)
    )


def _squares(matrix: Any) -> float:
    values = matrix.data if sparse.issparse(matrix) else matrix
    return float(np.vdot(values, values))
