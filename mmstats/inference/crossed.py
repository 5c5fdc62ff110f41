"""What clusters that span groups, as patients seen in each period do, change in the test of the groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Floats
from mmstats.engine.linalg import add_by
from mmstats.inference.cells import Cells


class Crossing(NamedTuple):
    """The statistic's mean over what it would be for independent groups; tr (AM)² over its mean squared; and
    the most residual degrees of freedom that so many clusters have."""

    ratio: float
    squares: float
    df_resid: float


def crossing(
    cells: Cells, axes: Floats, parts: Sequence[tuple[int, ...]], lift: Floats, roots: Floats, pooled: Floats
) -> Crossing:
    """A group's ``axes`` and then its part's ``lift`` take a cell's score to the tested directions. There,
    the inverse information has these ``roots`` in the parts, and is ``pooled`` in all together."""
    place = np.full(len(axes), -1)
    place[np.concatenate(parts)] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    mine = cells.take(place[cells.unit] >= 0)
    names, cluster = np.unique(mine.cluster, return_inverse=True)
    groups, starts = np.unique(mine.unit, return_index=True)
    pieces = [
        own @ axes[g] @ lift[place[g]]
        for g, own in zip(groups, np.split(mine.values, starts[1:]), strict=True)
    ]
    score, width = np.vstack(pieces), roots.shape[1]
    own = np.vstack([piece @ roots[place[g]] for g, piece in zip(groups, pieces, strict=True)])
    columns = place[mine.unit, None] * width + np.arange(width)
    apart = sparse.csr_array((own.ravel(), (np.repeat(cluster, width), columns.ravel())))
    together = add_by(cluster, score, len(names))
    mean = (apart.data**2).sum() - np.vdot(together @ pooled, together)
    independent = np.vdot(own, own) - np.vdot(score @ pooled, score)
    if not min(mean, independent) > 0:
        return Crossing(1.0, 1.0, len(names) - 1)
    apart, together = apart / np.sqrt(mean), together / np.sqrt(mean)
    cross, whole = apart.T @ together, pooled @ together.T @ together
    squares = (
        ((apart.T @ apart).data ** 2).sum() - 2 * np.vdot(cross @ pooled, cross) + np.vdot(whole, whole.T)
    )
    if not squares > 0:
        return Crossing(1.0, 1.0, len(names) - 1)
    return Crossing(mean / independent, squares, (len(names) - 1) / squares)
