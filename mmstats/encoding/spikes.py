"""Find the repeated values of a feature at which the response leaves its curve, as it may at a code or a
fixed amount.

This only nominates them, from the feature alone. The evidence then weighs them beside the other terms.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from mmstats.arrays import Bools, Floats
from mmstats.encoding.design import summed_offset
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.histogram import Histogram, between
from mmstats.encoding.mask import read_role
from mmstats.encoding.response import Response
from mmstats.engine.linalg import inverse_root
from mmstats.families import Family
from mmstats.families.links import ETA_LIMIT
from mmstats.formula.expression import Expression

_FEWEST_ROWS, _MOST_SPIKES = 8, 24
# The k-th spike of m values must gain 2 ln(m/k) in χ² (Foster and Stine), and this over k, so that chance
# seldom gives a first.
_MARGIN = 6.0
# The share of the response's variance that the first must explain, and each later one. Lesser spikes mostly
# stand in for other features, and make a curve hard to read.
_FIRST_SHARE, _LATER_SHARE = 5e-3, 1e-4


def response_sums(
    outcome: Response, roles: Mapping[str, str], offsets: Sequence[Expression], rows: FrameRows
) -> Floats:
    """For each line: its number of rows, and weighted 1, y and y², where y is for each unit of exposure."""
    (y, trials), one = outcome.read(rows), np.ones(len(rows))
    repeats, precision, exposure = (
        read_role(rows, roles, role) for role in ("freq_weights", "var_weights", "exposure")
    )
    size = one if exposure is None else exposure
    if outcome.family.link.is_multiplicative and (offset := summed_offset(rows, roles, offsets)) is not None:
        size = size * np.exp(np.clip(offset, -ETA_LIMIT / 4, ETA_LIMIT / 4))
    weight = np.prod([each for each in (size, repeats, precision, trials) if each is not None], axis=0)
    y = y / size
    return np.array(
        [
            repeats if repeats is not None and "freq_weights" in roles else one,
            weight,
            weight * y,
            weight * y**2,
        ]
    )


def find_spikes(found: Histogram, family: Family, knots: Floats) -> Bools:
    """Which values: the furthest from the least-squares curve through the others, then the next, while that
    is beyond chance."""
    assert found.response is not None
    spikes, (rows, weight, total, squares) = np.zeros(len(found.values), dtype=bool), found.response
    if len(spikes) <= len(knots) or not len(tried := np.flatnonzero(rows >= _FEWEST_ROWS)):
        return spikes
    below, part = between(knots, found.values)
    pattern = np.add.outer(below, [0, 1]).ravel(), np.arange(0, 2 * len(below) + 1, 2)
    columns = sparse.csr_array(
        (np.column_stack([1 - part, part]).ravel(), *pattern), (len(below), len(knots) + 1)
    )
    gram = (columns.T @ (columns * weight[:, None])).toarray()
    target = total @ columns
    x = columns[tried].toarray()
    w = weight[tried]
    mean = total[tried] / weight[tried]
    with np.errstate(all="ignore"):
        overall = total.sum(keepdims=True) / weight.sum()
        # The range of the response: at the values tried, and of the rest between each two knots.
        rare = rows < _FEWEST_ROWS
        means = np.append(mean, np.bincount(below, total * rare) / np.bincount(below, weight * rare))
        span = np.nanmin(means), np.nanmax(means)
        dispersion = (squares.sum() - overall * total.sum()) / family.variance(overall) / rows.sum()
        own_variance = np.maximum(squares[tried] / w - mean**2, 0) / rows[tried]
        for k in range(1, _MOST_SPIKES + 1):
            reach = x @ inverse_root(gram).pseudo_inverse
            left = 1 - w * np.vecdot(reach, x)
            # The curve through the others, kept clear of the ends of the response's range.
            curve = 0.98 * np.clip(mean - (mean - reach @ target) / left, *span) + 0.02 * overall
            deviance = w * family.deviance(family.predictor(curve), mean) / dispersion
            # By their own variance, a few rows do not differ for one outlier among them.
            gains = (
                np.nan_to_num(left * np.minimum(deviance, (mean - curve) ** 2 / own_variance))
                * ~spikes[tried]
            )
            share = _FIRST_SHARE if k == 1 else _LATER_SHARE
            if not gains[best := gains.argmax()] > max(
                2 * np.log(len(tried) / k) + _MARGIN / k, share * rows.sum()
            ):
                break
            spikes[tried[best]] = True
            gram = gram - w[best] * np.outer(x[best], x[best])
            target = target - w[best] * mean[best] * x[best]
    return spikes
