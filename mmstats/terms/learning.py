"""Learn which kind of term each expression is, and its levels or knots.

`survey_term` looks at one partition of the rows, and returns a small summary. `learn_term` joins the
summaries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.data.expressions import checked_values, read_vector, rows_with_value, subject
from mmstats.data.histogram import Histogram
from mmstats.data.labels import (
    Labels,
    Seen,
    in_order,
    merge_seen,
    plain,
    refuse_rounded,
    refuse_spoilt_numbers,
)
from mmstats.data.rows import TIME_TYPES, FrameRows
from mmstats.errors import MAX_LEVELS, DataError, FormulaError, LimitError, MMStatsError, check_columns
from mmstats.families import Family
from mmstats.formula.lexer import spelt
from mmstats.formula.names import Feature
from mmstats.terms.base import Observed, Shaping, Term
from mmstats.terms.bins import Binning, RecodedFactor, binned
from mmstats.terms.curve import Curve, CurveBasis
from mmstats.terms.factor import Factor
from mmstats.terms.line import Line

# With more levels than this, nearly one a row, a factor is taken for an identifier.
_ID_LEVELS = 100
# A number that may make the segments is cut into at most so many groups, of at least so many rows.
_MOST_GROUPS, _ROWS_A_GROUP = 12, 150


class ShapeSurvey(NamedTuple):
    """One partition. ``found`` is as `_survey_plain` gives it, or None if no row has a value."""

    found: int | Seen | None
    histogram: Histogram


def _survey_shape(feature: Feature, rows: FrameRows, weights: Floats, response: Floats | None) -> ShapeSurvey:
    """``response`` is as from `response_sums`, if spikes are to be looked for."""
    mask = rows_with_value(feature.expression, rows)
    known = mask.remaining()
    found = _survey_plain(feature, known) if len(known) else None
    if isinstance(found, int) and found > 1:
        raise FormulaError(f"{feature.expression.name} takes one column, not {found}.")
    values = read_vector(feature.expression, known) if found == 1 else np.zeros(0)
    valued = mask.keep & (found == 1 if isinstance(found, int) else False)
    sums = None if response is None else response[:, valued]
    return ShapeSurvey(found, Histogram.of(values, weights[valued], weights[~mask.keep].sum(), sums))


def survey_term(feature: Feature, rows: FrameRows, weights: Floats, response: Floats | None) -> Any:
    """What one partition shows of an expression. ``response`` is from `response_sums`, or None if the term
    may not look at the response."""
    if feature.call is None:
        return _survey_plain(feature, rows)
    return _survey_shape(feature, rows, weights, response)


def learn_term(
    feature: Feature, parts: Sequence[Any], size: float, family: Family | None = None, n_groups: int = 0
) -> Term:
    """Join the surveys of the partitions that have rows, which hold ``size`` observations in all."""
    if not isinstance(feature.call, Shaping):
        return _learn_plain(feature, parts, size)
    if (observed := _observe(feature, parts, size)) is None:
        # A column that is always missing is a constant.
        return Curve.of(feature.expression, CurveBasis((0.0,), (1.0,), (), ()))
    return feature.call.learn(observed._replace(family=family, n_groups=n_groups))


def learn_candidate(
    feature: Feature, parts: Sequence[ShapeSurvey | None], size: float, optional: bool
) -> RecodedFactor | None:
    """The groups into which a search may cut a column. An ``optional`` column gives None if it cannot be a
    factor, as an identifier or a date cannot, or if some partition could not read it."""
    if any(part is None for part in parts):
        return None
    try:
        observed = _observe(feature, list(filter(None, parts)), size)
    except MMStatsError:
        if optional:
            return None
        raise
    if observed is None:
        return None
    if observed.plain.levels is not None:
        return binned(feature.expression, Binning.of_levels(observed))
    cuts = observed.histogram.cuts(int(np.clip(size / _ROWS_A_GROUP, 2, _MOST_GROUPS)))
    return binned(feature.expression, Binning.of_numbers(observed.histogram, tuple(cuts)))


def _observe(feature: Feature, parts: Sequence[ShapeSurvey], size: float) -> Observed | None:
    """None if no row has a value."""
    if not (found := [part.found for part in parts if part.found]):
        return None
    plain, labelled = _learn_plain(feature, found, size), [part for part in found if isinstance(part, Seen)]
    ordered = feature.levels is not None or bool(labelled and merge_seen(labelled).ordered)
    return Observed(plain, Histogram.join([part.histogram for part in parts]), ordered, size)


def _survey_plain(feature: Feature, rows: FrameRows) -> int | Seen:
    """The width of a numeric feature, or the labels of a factor, in one partition."""
    expression = feature.expression
    if expression.column is not None and rows.types[expression.column].numeric and not feature.categorical:
        return 1
    values = checked_values(expression, rows, feature.categorical or None)
    if not isinstance(values, Labels):
        return values.size // len(rows)
    seen = values.seen()
    if expression.column is not None:
        refuse_rounded(seen.values, subject(expression))
    if feature.levels is not None and (outside := values.positions(feature.levels) < 0).any():
        raise DataError(
            f"{subject(expression)} has {values.describe(outside)}, which its levels= leaves out."
        )
    integers = all(rows.types[name].kind == "integer" for name in expression.columns)
    if integers and seen.values.dtype.kind == "f" and (seen.values % 1 == 0).all():
        return Seen(seen.values.astype(np.int64), None)
    return seen


def _learn_plain(feature: Feature, parts: Sequence[int | Seen], observations: float) -> Term:
    """A line or a factor, from the surveys of the partitions."""
    expression = feature.expression
    labelled = [part for part in parts if isinstance(part, Seen)]
    if len({part if isinstance(part, int) else None for part in parts}) > 1:
        raise DataError(f"{expression.name} has different types in different partitions. Give it one dtype.")
    if isinstance(parts[0], int):
        check_columns(parts[0], expression.name)
        return Line.of(expression, parts[0])
    seen = merge_seen(labelled)
    if not feature.categorical and seen.categories is None:
        _refuse_doubtful_labels(feature, seen, observations)
    count = len(seen.values if feature.levels is None else feature.levels)
    if count > MAX_LEVELS or _is_identifier(seen, observations):
        raise LimitError(
            f"{subject(expression)} has {count:,} different values, too many for a factor. "
            f"The limit is {MAX_LEVELS:,} levels, and well under one a row. If it is an identifier, "
            f"leave it out, as in y ~ . - {spelt(expression.columns[0])}, or pass it as groups= or clusters=."
        )
    if feature.levels is not None:
        return Factor.of(expression, tuple(map(plain, feature.levels)))
    levels = in_order(seen)
    flags = seen.categories is None and all(isinstance(level, bool) for level in levels)
    return Factor.of(expression, (False, True) if flags else levels)


def _is_identifier(seen: Seen, observations: float) -> bool:
    return len(seen.values) > min(MAX_LEVELS, max(_ID_LEVELS, 0.9 * observations))


def _refuse_doubtful_labels(feature: Feature, seen: Seen, observations: float) -> None:
    expression, typed = feature.expression, feature.typed
    as_levels = f", or write C({typed}) for a level a value" * (not _is_identifier(seen, observations))
    found = pd.api.types.infer_dtype(seen.values)
    if seen.values.dtype.kind in "Mm" or found in TIME_TYPES:
        duration = seen.values.dtype.kind == "m" or found.startswith("timedelta")
        if expression.column is None:
            typed = f"pd.to_datetime({typed})" if found == "date" else f"I({typed})"
        number = f"{typed}.dt.days" if duration else f"{typed}.dt.year or {typed}.dt.month"
        raise DataError(
            f"{subject(expression)} holds dates or durations. Make a number of it, as in {number}{as_levels}."
        )
    if expression.column is not None:
        refuse_spoilt_numbers(seen, expression.column, as_levels)
