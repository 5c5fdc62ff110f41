"""Learn what s() and bins() make of an expression, before the response has its say.

Find the repeated values of a feature at which the response leaves its curve, as it may at a code or a
fixed amount.

This only nominates them, from the feature alone. The evidence then weighs them beside the other terms.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Bools, Floats
from mmstats.data.expressions import read_role, read_vector, rows_with_value
from mmstats.data.histogram import Histogram, between
from mmstats.data.labels import Seen, merge_seen
from mmstats.data.response import Response
from mmstats.data.rows import FrameRows
from mmstats.design.design import summed_offset
from mmstats.engine.linalg import inverse_root
from mmstats.errors import FormulaError, MMStatsError
from mmstats.families import Family
from mmstats.families.links import ETA_LIMIT
from mmstats.formula.expression import Expression
from mmstats.formula.names import Feature
from mmstats.formula.shaping import Shaping
from mmstats.terms.base import Factor, settle, subject, survey
from mmstats.terms.bins import Binning
from mmstats.terms.curve import Curve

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


_MOST_GROUPS, _ROWS_A_GROUP = 12, 150


class ShapeSurvey(NamedTuple):
    """One partition. ``found`` is as `survey` gives it, or None if no row has a value."""

    found: int | Seen | None
    histogram: Histogram


def survey_shape(feature: Feature, rows: FrameRows, weights: Floats, response: Floats | None) -> ShapeSurvey:
    """``response`` is as from `response_sums`, if spikes are to be looked for."""
    mask = rows_with_value(feature.expression, rows)
    known = mask.remaining()
    found = survey(feature, known) if len(known) else None
    if isinstance(found, int) and found > 1:
        raise FormulaError(f"{feature.expression.name} takes one column, not {found}.")
    values = read_vector(feature.expression, known) if found == 1 else np.zeros(0)
    valued = mask.keep & (found == 1 if isinstance(found, int) else False)
    sums = None if response is None else response[:, valued]
    return ShapeSurvey(found, Histogram.of(values, weights[valued], weights[~mask.keep].sum(), sums))


def settle_shape(
    feature: Feature,
    parts: Sequence[ShapeSurvey],
    observations: float,
    family: Family | None = None,
    n_groups: int = 0,
) -> Factor:
    """The factor, with every fine cell a bin by itself."""
    shaping, expression = feature.shaping, feature.expression
    assert shaping is not None
    found = [part.found for part in parts if part.found]
    histogram = Histogram.join([part.histogram for part in parts])
    if not found:
        # A column that is always missing is a constant.
        return Factor(expression, curve=Curve((0.0,), (1.0,)))
    plain = settle(feature, found, observations)
    if plain.levels is None and shaping.kind == "s":
        # With no more values than groups, it may be a feature of the groups, whose intercepts would pass for
        # spikes.
        spiky = histogram.response is not None and len(histogram.values) > n_groups
        finder = partial(find_spikes, histogram, family) if family and spiky else None
        curve = Curve.of(histogram, int(observations), shaping.knots, finder)
        return replace(plain, width=curve.width, curve=curve)
    if plain.levels is None:
        binning = Binning.of_numbers(histogram, shaping)
    else:
        ordered = (
            feature.levels is not None
            or merge_seen([part for part in found if isinstance(part, Seen)]).ordered
        )
        if shaping.cuts or (shaping.monotone in ("up", "down") and not ordered):
            raise FormulaError(
                f"{subject(expression)} is a factor, so {expression.name} can have no cuts, and is monotone "
                "only if it is an ordered Categorical. Give it a bins() term of its own."
            )
        binning = Binning.of_levels(plain.levels, ordered, bool(histogram.missing), shaping)
    return plain.binned(binning)


def settle_candidate(
    feature: Feature, parts: Sequence[ShapeSurvey], observations: float, optional: bool
) -> Factor | None:
    """A candidate's groups as a factor. An ``optional`` one that cannot be a factor, as an identifier or a
    date cannot, or that some partition could not read, gives None."""
    if any(part is None for part in parts):
        return None
    found = [part.found for part in parts if part.found]
    histogram = Histogram.join([part.histogram for part in parts])
    try:
        plain = settle(feature, found, observations) if found else None
    except MMStatsError:
        if optional:
            return None
        raise
    if plain is None or plain.levels is not None:
        return plain and settle_shape(feature, parts, observations)
    count = int(np.clip(observations / _ROWS_A_GROUP, 2, _MOST_GROUPS))
    return plain.binned(Binning.of_numbers(histogram, Shaping("bins", cuts=tuple(histogram.cuts(count)))))
