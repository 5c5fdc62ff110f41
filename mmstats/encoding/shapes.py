"""Learn what s() and bins() make of an expression, before the response has its say."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.binning import Binning
from mmstats.encoding.curves import Curve
from mmstats.encoding.expressions import read_vector
from mmstats.encoding.factors import Factor, settle, subject, survey
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.histogram import Histogram
from mmstats.encoding.labels import Seen, merge_seen
from mmstats.encoding.mask import rows_with_value
from mmstats.encoding.spikes import find_spikes
from mmstats.errors import FormulaError, MMStatsError
from mmstats.families import Family
from mmstats.formula.names import Feature
from mmstats.formula.shaping import Shaping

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
