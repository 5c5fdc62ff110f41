"""What clusters that span groups, as patients seen in each period do, change in the test of the groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by
from mmstats.inference.cells import Cells

_EMPTY_PER_FILLED = 5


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
    groups, place = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    starts, stops = (np.searchsorted(cells.unit, groups, side) for side in ("left", "right"))
    spans, width = list(map(slice, starts, stops)), roots.shape[1]
    cluster, names = pd.factorize(np.concatenate([cells.cluster[span] for span in spans]))
    pieces = [cells.values[span] @ turn for span, turn in zip(spans, axes[groups] @ lift[place], strict=True)]
    score = np.vstack(pieces)
    own = np.vstack([piece @ root for piece, root in zip(pieces, roots[place], strict=True)])
    together = add_by(cluster, score, len(names))
    apart = _side_by_side(own, cluster, np.repeat(place, stops - starts), len(names), len(parts))
    mean = _squares(apart) - np.vdot(pooled, together.T @ together)
    independent = np.vdot(own, own) - np.vdot(pooled, score.T @ score)
    if not min(mean, independent) > 0:
        return Crossing(1.0, 1.0, len(names) - 1)
    apart /= np.sqrt(mean)
    together /= np.sqrt(mean)
    cross, whole = apart.T @ together, pooled @ together.T @ together
    gram = apart.T @ apart if len(parts) * width < len(names) else apart @ apart.T
    squares = _squares(gram) - 2 * np.vdot(cross @ pooled, cross) + np.vdot(whole, whole.T)
    if not squares > 0:
        return Crossing(1.0, 1.0, len(names) - 1)
    return Crossing(mean / independent, squares, (len(names) - 1) / squares)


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
