"""Coarse tables of some rows under a model: how it fits them, and how their features are spread. They hold no
row.

A fit keeps those of its own rows, and `evaluate` sets those of new rows beside them.

What a fit keeps of its own rows, for its rating table and for evaluating new ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.expressions import rows_with_value, spread
from mmstats.data.histogram import Histogram, cuts_reached
from mmstats.data.rows import FrameRows
from mmstats.design.design import Design
from mmstats.design.sample import Sample, encode_sample
from mmstats.errors import DataError, FormulaError
from mmstats.runtime.lazy import Lazy
from mmstats.scoring.metrics import HeldOutRows, level_measure, measure
from mmstats.scoring.model import ScoredRows, ScoringModel, weights_of
from mmstats.terms.base import Term

SCORE = "(score)"
BANDS = 10
# A figure of fewer rows than this is no guide, and would say much of each of them.
FEWEST_ROWS = 20
# Cuts are placed on at most so many values.
_MOST_VALUES = 20_000
_BY_SEGMENT = ("gini", "r2", "calibration_slope", "observed_expected", "mean_error")
_MISSING, _NEW = -2, -1


@dataclass(frozen=True, eq=False)
class Spread:
    """A feature's weight in each of the bands that ``cuts`` make, or else at each level, among the rows that
    could be scored. Of all the rows, so many were ``missing``, and so many ``new`` to the fit. ``single``
    counts the levels seen just once."""

    name: str
    cuts: Floats | None
    counts: Floats
    missing: float
    new: float
    single: float


@dataclass(frozen=True, eq=False)
class Figure:
    """A measure of fit in each set of rows, with its standard error."""

    name: str
    values: Floats
    errors: Floats


@dataclass(frozen=True, eq=False)
class Performance:
    """For each set of rows: its ``rows``, its independent ``units``, its ``weight``, and the weighted totals
    of the outcomes and of the predictions."""

    rows: Floats
    units: Floats
    weight: Floats
    observed: Floats
    expected: Floats
    figures: tuple[Figure, ...]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Of ``total`` rows, ``scored`` could be predicted, and are worth ``effective`` independent ones. The
    first of the ``spreads`` is the score's. The performance is of all the rows, of each segment, and of each
    band of the score; or none, without a response. If no row was scored, there are no spreads either."""

    total: float
    scored: float
    effective: float
    spreads: tuple[Spread, ...]
    performance: tuple[Performance, ...]

    @classmethod
    def of(cls, model: ScoringModel, rows: ScoredRows, like: "Snapshot | None" = None) -> "Snapshot":
        """``rows`` are those that can be predicted of their whole frame. The bands are those of ``like``, or
        new ones."""
        if not len(rows.kept):
            return cls(float(len(rows.whole)), 0.0, 0.0, (), ())
        design, encoded = model.design, rows.encoded
        weight = weights_of(encoded).rows
        cuts = None if like is None else {each.name: each.cuts for each in like.spreads}
        score, count = model.predictor(encoded), int(np.clip(len(weight) // FEWEST_ROWS, 1, BANDS))
        is_sampled = "sampling_weights" in design.roles or bool((weight % 1).any())
        clusters, sizes = _clusters(design, rows), _sizes(model, rows)
        mass = weight * sizes

        def tallied(name: str, x: Floats | None, codes: Ints | None, size: int = 0) -> Spread:
            own: Any = None
            if x is not None:
                own = _cuts(x[rows.kept], mass, count) if cuts is None else cuts[name]
                codes = np.where(np.isnan(x), _MISSING, cuts_reached(own, x))
                size = len(own) + 1
            assert codes is not None
            lines = np.bincount(codes + 2, minlength=size + 2)
            counts = np.bincount(codes[rows.kept] + 2, mass, size + 2)[2:].astype(float)
            return Spread(
                name,
                own,
                counts,
                float(lines[0]),
                float(lines[1]),
                float(np.count_nonzero(lines[2:] == 1) * (x is None)),
            )

        whole = np.full(len(rows.whole), np.nan)
        whole[rows.kept] = score
        spreads = [tallied(SCORE, whole, None)]
        spreads += [
            tallied(*feature) for feature in _features(design, rows) if cuts is None or feature[0] in cuts
        ]
        # Kish's effective size. The trials or the exposure of one row share its features, so they are one
        # unit.
        totals = mass if clusters is None else np.bincount(clusters, mass)
        squares = totals @ totals if is_sampled or clusters is not None else mass @ sizes
        effective = mass.sum() * (mass.sum() / squares)
        performance = _performance(
            model,
            rows,
            score,
            cuts_reached(np.asarray(spreads[0].cuts), score),
            len(spreads[0].counts),
            clusters,
            is_sampled,
        )
        return cls(float(len(rows.whole)), float(len(weight)), float(effective), tuple(spreads), performance)


def _sizes(model: ScoringModel, rows: ScoredRows) -> Floats:
    """Each line's trials and exposure, over their average. A line that lacks its trials is an average one."""
    encoded, sizes = rows.encoded, np.ones(len(rows.kept))
    if model.family.link.is_multiplicative:
        sizes = np.exp(encoded.offset - encoded.offset.max())
    if encoded.trials is not None and (encoded.trials > 0).any():
        sizes = sizes * np.nan_to_num(encoded.trials, nan=float(np.nanmean(encoded.trials)))
    return sizes / sizes.mean()


def _cuts(x: Floats, weight: Floats, count: int) -> Floats:
    picks = (
        slice(None)
        if len(x) <= _MOST_VALUES
        else np.random.default_rng(0).integers(len(x), size=_MOST_VALUES)
    )
    found = Histogram.of(np.where(np.isinf(x[picks]), np.nan, x[picks]), weight[picks])
    return np.array(found.cuts(count) if count > 1 and len(found.values) else [], dtype=float)


def _clusters(design: Design, rows: ScoredRows) -> Ints | None:
    name = design.role_columns.get("clusters")
    return pd.factorize(rows.frame[name], use_na_sentinel=False)[0] if name in rows.whole.columns else None


def _features(design: Design, rows: ScoredRows) -> Iterator[tuple[str, Floats | None, Ints | None, int]]:
    """For each feature that the whole frame has: its name, and its numbers or its levels with their
    number."""
    frame, seen = FrameRows(rows.whole, design.types), set()
    for factor in design.terms.values():
        expression = factor.expression
        numbers = [name for name in expression.columns if design.types[name].numeric]
        by_level = factor.labels is not None and (expression.column is not None or not numbers)
        for name in [expression.column or expression.name] if by_level else numbers:
            if name not in seen:
                seen.add(name)
                # The model has been applied to these rows, so only the column of a dropped term can fail.
                with suppress(DataError, FormulaError):
                    yield (
                        (name, None, _levels(factor, frame), len(factor.labels or ()))
                        if by_level
                        else (name, frame.numbers(name), None, 0)
                    )
    if (
        (grouping := design.grouping)
        and grouping.columns
        and set(grouping.columns) <= set(rows.whole.columns)
        and design.group_name not in seen
    ):
        codes = grouping.codes(frame, grouping.columns, np.zeros(len(frame), dtype=bool))
        yield (
            design.group_name or "",
            None,
            np.where(rows.whole[list(grouping.columns)].isna().any(axis=1), _MISSING, codes),
            len(grouping.values),
        )


def _levels(factor: Term, rows: FrameRows) -> Ints:
    mask = rows_with_value(factor.expression, rows)
    return spread(factor.cells(mask.remaining(), "nan"), mask.keep, _MISSING)


def _performance(
    model: ScoringModel,
    rows: ScoredRows,
    score: Floats,
    bands: Ints,
    n_bands: int,
    clusters: Ints | None,
    is_sampled: bool,
) -> tuple[Performance, ...]:
    encoded, (repeats, count, weight) = rows.encoded, weights_of(rows.encoded)
    if encoded.y is None or not (known := np.isfinite(encoded.y) & (weight > 0)).any():
        return ()
    y, offset, repeats, count, weight = (
        each[known] for each in (encoded.y, encoded.offset, repeats, count, weight)
    )
    independent = np.ones(len(y)) if is_sampled else repeats
    segments = (0 * bands, 1) if model.pooled is None else (model.model_of(encoded), len(model.coefs) + 1)
    found: list[Performance] = []
    for sets, size in ((0 * bands, 1), segments, (bands, n_bands)):
        if len(found) == size == 1:
            found.append(found[0])
            continue
        held = HeldOutRows(
            model.family, y, weight, count, repeats, offset, 0 * sets[known], sets[known], size
        )
        found.append(
            _of_sets(
                held, score[known], None if clusters is None else clusters[known], independent, len(found) < 2
            )
        )
    found[1] = replace(found[1], figures=tuple(each for each in found[1].figures if each.name in _BY_SEGMENT))
    return tuple(found)


def _of_sets(
    held: HeldOutRows, score: Floats, clusters: Ints | None, independent: Floats, in_full: bool
) -> Performance:
    """Each line is so many ``independent`` rows, unless there are clusters."""
    mean, rows = held.family.mean(score + held.offset), held.total(independent)
    scores = measure(held, score) if in_full else level_measure(held, mean)
    codes, owner, units = np.arange(len(score)), held.sets, rows
    if clusters is not None:
        codes, keys = pd.factorize(clusters * held.size + held.sets)
        owner, independent = keys % held.size, np.ones(len(keys))
        units = np.bincount(owner, minlength=held.size).astype(float)
    shown = np.where(
        held.total(held.count if held.family.has_trials else independent[codes]) >= FEWEST_ROWS, 1, np.nan
    )
    figures = []
    for name, (values, influence) in scores.items():
        with np.errstate(all="ignore"):
            variance = (
                np.bincount(owner, np.bincount(codes, influence) ** 2 / independent, held.size)
                * units
                / (units - 1)
            )
        figures.append(Figure(name, values * shown, np.sqrt(np.where(units > 1, variance, np.nan)) * shown))
    weight, observed, expected = (held.total(held.weight * each) * shown for each in (1.0, held.y, mean))
    return Performance(rows, units, weight, observed, expected, tuple(figures))


# The snapshot of more rows than this is of a random sample of about so many.
MOST_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class LevelTotals:
    """Of each level or bin of the factor with this ``name``. Events and exposure are None where they do not
    apply."""

    name: str
    rows: Floats
    events: Floats | None
    exposure: Floats | None


@dataclass(frozen=True, eq=False)
class Development:
    """What a fit keeps of its own rows. An unpruned fit has no ``snapshot``, which is of the shrunken
    model."""

    snapshot: Lazy[Snapshot | None]
    levels: Lazy[tuple[LevelTotals, ...]]

    @classmethod
    def of(cls, scoring: ScoringModel, sample: Sample) -> "Development":
        return cls(Lazy(snapshot_of, scoring, sample), Lazy(level_totals, scoring.design, sample))


def thinned(size: int, total: int, seed: int = 0) -> Bools:
    """Which of some rows, of ``total`` in all, the snapshot is of."""
    return np.random.default_rng(seed).random(size) * total < MOST_ROWS


def level_totals(design: Design, sample: Sample) -> tuple[LevelTotals, ...]:
    """With sampling weights, ``rows`` counts lines, and the others are weighted."""
    rows, ones = FrameRows(sample.frame, design.types, chosen=sample.kept), np.ones(len(sample.y))
    (_, count, weight), size = weights_of(sample), sample.exposure
    if sample.offset is not None and design.family.link.is_multiplicative:
        size = np.exp(sample.offset) * (ones if size is None else size)
    values = (
        ones if "sampling_weights" in design.roles else count,
        weight * sample.y if design.family.counts_events else None,
        None if size is None and sample.var_weights is None else weight * (ones if size is None else size),
    )
    found = []
    for code, factor in (*design.layout.terms.items(), *design.coded.items()):
        if factor.levels:
            codes = sample.features.ready[code] if code in sample.features.ready else factor.read(rows)
            totals: list[Any] = [
                None if each is None else np.bincount(codes, each, len(factor.levels)) for each in values
            ]
            found.append(LevelTotals(factor.name, *totals))
    return tuple(found)


def joined_totals(parts: Sequence[tuple[LevelTotals, ...]]) -> tuple[LevelTotals, ...]:
    """Those of several partitions together."""

    def total(values: list[Any]) -> Any:
        return None if values[0] is None else np.sum(values, axis=0)

    return tuple(
        LevelTotals(
            own[0].name,
            *(total([getattr(each, name) for each in own]) for name in ("rows", "events", "exposure")),
        )
        for own in zip(*parts, strict=True)
    )


def snapshot_of(scoring: ScoringModel, sample: Sample) -> Snapshot:
    """The snapshot of a fit's own rows. Array arguments become columns, as they are in any rows that a fit is
    repeated on."""
    chosen = thinned(len(sample.frame), len(sample.kept))
    own = np.flatnonzero(chosen[sample.kept])
    whole = sample.frame[[name for name in scoring.design.columns_read if name in sample.frame]]
    whole = whole.assign(**{name: values.array for name, values in sample.arrays.items()})[chosen]
    rows = ScoredRows(whole, (np.cumsum(chosen) - 1)[sample.kept[own]], encode_sample(sample, own))
    return Snapshot.of(scoring, rows)
