"""A logistic model of bins and levels as whole points.

The terms that raise each row's prediction most.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse import csgraph

from mmstats.arrays import Floats
from mmstats.data.histogram import cuts_reached
from mmstats.design.sample import Encoded
from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import format_number
from mmstats.display.summary import Summary
from mmstats.errors import (
    DataError,
    LimitError,
    OptionError,
    UnavailableError,
    is_between,
    require_positive,
    require_whole,
)
from mmstats.families.links import LOGIT
from mmstats.formula.lexer import spelt
from mmstats.records.record import Record
from mmstats.terms.base import Factor
from mmstats.terms.bins import MISSING

MAX_CELLS = 100_000
BASE, OTHER, POOLED = "(base)", "any other", "pooled"
# A row's part of η is that of a cell if they agree to this share of a point.
_ROUNDING = 1e-6


class _Characteristic(NamedTuple):
    """A term's ``cells``, and each one's part of each model's η (models × cells). It has the columns
    ``span``, or is the coded factor at that place."""

    name: str
    cells: list[str]
    eta: Floats
    span: slice | int


class Scorecard:
    """What ``scorecard()`` returns. A higher score is a lower risk of the event.

    Attributes
    ----------
    table
        The whole ``points`` of each ``term`` and ``bin``, and of the base; with groups, in each ``model`` and
        its ``segment``. A term's riskiest bin has 0. "any other" is for a value that the fit never saw, and
        the model "pooled" for such a group.
    max_odds_error, max_probability_error
        The most by which rounding to whole points can move a row's odds, as a share of them, and its
        probability.
    pdo, base_points, base_odds
        At ``base_points`` the odds against the event are ``base_odds``, and every ``pdo`` points double them.
    """

    def __init__(self, record: Record, pdo: float, base_points: float, base_odds: float) -> None:
        _check(record, base_points)
        self.pdo = require_positive("pdo", pdo)
        self.base_points = base_points
        self.base_odds = require_positive("base_odds", base_odds)
        self._record, self._scale, scoring = record, pdo / math.log(2), record.scoring
        coefs = scoring.all_coefs
        self._coefs, self._terms = coefs, _characteristics(record, coefs)
        base: Any = base_points - self._scale * (
            math.log(base_odds) + sum(each.eta.max(axis=1) for each in self._terms)
        )
        if "Intercept" in record.design.columns:
            base = base - self._scale * coefs[:, record.design.columns.index("Intercept")]
        # Each group's base, and last that of any other.
        self._models = (
            np.zeros(1, np.intp)
            if scoring.assignment is None
            else np.append(scoring.assignment, len(scoring.coefs))
        )
        self._base = np.broadcast_to(base, len(coefs))[self._models] - (
            0 if scoring.shifts is None else self._scale * np.append(scoring.shifts, 0)
        )
        errors = [(self._base.round() - self._base)[:, None]] + [
            (own.round() - own)[self._models] for own in map(self._exact, self._terms)
        ]
        most = (
            max(np.sum([(way * each).max(axis=1) for each in errors], axis=0).max() for way in (1, -1))
            / self._scale
        )
        self.max_odds_error, self.max_probability_error = math.expm1(most), math.tanh(most / 4)
        self.table = self._table()

    def points(self, new: Any, unseen: str = "error", groups: Any = None) -> pd.DataFrame:
        """Each row's points in the table: a column for the base and for each term. ``unseen`` is as for
        `predict`."""
        encoded = self._record.scoring.encode(new, only_needed=True, unseen=unseen, groups=groups)
        return pd.DataFrame(dict(self._points(encoded)), encoded.index)

    def score(self, new: Any, unseen: str = "error", groups: Any = None) -> pd.Series:
        """The sum of each row's points, or NaN where `predict` gives that."""
        encoded = self._record.scoring.encode(new, only_needed=True, unseen=unseen, groups=groups)
        return pd.Series(sum(points for _, points in self._points(encoded)), encoded.index, name="score")

    def probability(self, score: Any) -> Any:
        """The chance of the event at a score, or at each of several."""
        return special.expit((self.base_points - score) / self._scale - math.log(self.base_odds))

    def summary(self) -> Summary:
        """The scale, the rounding and the table, for printing."""
        text = (
            f"{self.base_points:g} points are odds of {self.base_odds:g} to 1 against "
            f"{self._record.design.event or 'the event'}, and {self.pdo:g} more double them. "
            f"Rounding moves a row's odds by at most {self.max_odds_error:.1%}, and so its probability by "
            f"at most {format_number(self.max_probability_error, 2)}."
        )
        table, notes = self.table, []
        if "model" in table:
            notes = [
                f"{model}: {segment}."
                for model, segment in table[["model", "segment"]].drop_duplicates().to_numpy()
            ]
        else:
            table = table.assign(model="Points")
        models = list(dict.fromkeys(table["model"]))
        cells: dict[tuple[str, str], dict[str, str]] = {}
        for model, term, cell, points in table[["model", "term", "bin", "points"]].to_numpy():
            cells.setdefault((term, cell), {})[model] = str(points)
        rows = [
            [*key, *(own.get(model, "") for model in models)]
            for key, own in sorted(cells.items(), key=lambda item: item[0][0] != BASE)
        ]
        return Summary(
            "Scorecard",
            [
                Paragraph(text),
                Table("", ["", "", *models], rows, "ll" + "r" * len(models), notes, 2, "points"),
            ],
        )

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _points(self, encoded: Encoded) -> Iterator[tuple[str, np.ndarray]]:
        """The base's and each term's: integers, unless some row has none."""
        scoring, complete = self._record.scoring, encoded.complete
        group = np.zeros(len(complete), np.intp) if encoded.groups is None else encoded.groups
        model = 0 if scoring.is_single else self._models[group]

        def whole(exact: Floats, at: Any) -> np.ndarray:
            points = exact.round().astype(int)[at]
            return points if complete.all() else np.where(complete, points, np.nan)

        yield BASE, whole(self._base, group)
        for term in self._terms:
            if isinstance(term.span, slice):
                eta = scoring.weighted_sum(encoded, encoded.x[:, term.span].T, term.span)
                cells = _find_cells(term, eta, model, complete, _ROUNDING / self._scale)
            else:
                assert encoded.codes is not None
                cells = encoded.codes[:, term.span]
            yield term.name, whole(self._exact(term), (model, cells))

    def _exact(self, term: _Characteristic) -> Floats:
        return self._scale * (term.eta.max(axis=1, keepdims=True) - term.eta)

    def _table(self) -> pd.DataFrame:
        record, scoring, rows = self._record, self._record.scoring, list[tuple[Any, ...]]()
        for m, label in enumerate([*scoring.labels, POOLED][: len(self._coefs)]):
            groups = np.flatnonzero(self._models == m)
            is_known = scoring.pooled is not None and label != POOLED
            whom = record.describe(groups.tolist(), len(groups)) if is_known else "any other group"
            names = record.group_names(groups.tolist()) if is_known and scoring.shifts is not None else [""]
            rows += [(label, whom, BASE, name, self._base[g]) for name, g in zip(names, groups, strict=False)]
            rows += [
                (label, whom, term.name, *cell)
                for term in self._terms
                for cell in zip(term.cells, self._exact(term)[m], strict=True)
            ]
        table = pd.DataFrame(rows, columns=["model", "segment", "term", "bin", "points"])
        table["points"] = table["points"].round().astype(int)
        return table.drop(columns=["model", "segment"]) if scoring.is_single else table


def _check(record: Record, base_points: Any) -> None:
    design, family = record.design, record.family
    if not (family.has_trials and family.link is LOGIT):
        raise UnavailableError(
            f"A scorecard is for a logistic model, not a {family.name} one with the {family.link} link. "
            "See relativities() or effects()."
        )
    if record.scoring.gate is not None:
        raise UnavailableError(
            "A mixture averages its models' probabilities, so its score is no sum of points. Use groups "
            "or a Search."
        )
    if design.offsets or "offset" in design.roles:
        raise UnavailableError(
            "An offset differs from row to row, so no table has its points. Fit without it."
        )
    if not is_between(base_points, -1e9, 1e9):
        raise OptionError(f"base_points must be a number, not {base_points!r}.")


def _characteristics(record: Record, coefs: Floats) -> list[_Characteristic]:
    design, found = record.design, []
    for t, term in enumerate(design.spans):
        span, layout = slice(term.start, term.stop), design.layout.subset([t])
        if not (layout.factors and coefs[:, span].any()):
            continue
        labels = [_cells(record, factor) for factor in layout.factors.values()]
        if math.prod(map(len, labels)) > MAX_CELLS:
            raise LimitError(f"{term.name} has more than {MAX_CELLS:,} cells, too many for a scorecard.")
        grid = np.array(list(product(*map(range, map(len, labels)))))
        x = layout.at_points(dict(zip(layout.factors, grid.T, strict=True)))
        found.append(
            _Characteristic(term.name, list(map(" and ".join, product(*labels))), coefs[:, span] @ x.T, span)
        )
    for place, (factor, effects) in enumerate(
        zip(design.coded.values(), record.scoring.effects, strict=True)
    ):
        if effects.any():
            found.append(
                _Characteristic(
                    factor.expression.name,
                    _cells(record, factor),
                    np.tile(np.append(effects, 0), (len(coefs), 1)),
                    place,
                )
            )
    return found


def _cells(record: Record, factor: Factor) -> list[str]:
    """Their labels. The last of a factor's is for what the fit never saw."""
    if binning := factor.binning:
        unseen = [MISSING] * (binning.missing_cell == len(binning.members)) + [OTHER] * (binning.cuts is None)
        return [*map(str, factor.points), *[", or ".join(unseen)] * bool(unseen)]
    if factor.levels:
        return [*map(str, factor.levels), OTHER]
    name, names = factor.expression.name, record.design.columns
    if factor.curve and len(factor.curve.knots) <= 2:
        return [f"{each:g}" if isinstance(each, float) else each for each in factor.points]
    if name in names and record.columns.is_indicator[names.index(name)]:
        return ["0", "1"]
    raise UnavailableError(
        f"{name} has no bins to give points to. Write bins({spelt(factor.expression.columns[0])}) in its "
        "place, or y ~ bins(.) for all the columns."
    )


def _find_cells(term: _Characteristic, eta: Floats, model: Any, complete: Any, tolerance: float) -> Any:
    """For each row, a cell with its part of η. Cells with the same part have the same points."""
    cells = np.zeros(len(eta), np.intp)
    for m, own in enumerate(term.eta):
        order, rows = np.argsort(own), slice(None) if len(term.eta) == 1 else model == m
        cells[rows] = order[cuts_reached(own[order][:-1] + np.diff(own[order]) / 2, eta[rows])]
    if ((np.abs(term.eta[model, cells] - eta) > tolerance) & complete).any():
        raise DataError(
            f"{term.name} has a value that the scorecard has no points for. It knows "
            f"{', '.join(term.cells[:6])}."
        )
    return cells


SEGMENT = "segment"


def reasons_table(record: Record, encoded: Encoded, n: int) -> pd.DataFrame:
    costs = _costs(record, encoded)
    rows = np.arange(len(encoded.x))
    # The first column stands for no reason, so only a cost above 0 beats it.
    values = np.ascontiguousarray(np.array([np.zeros(len(rows)), *costs.values()]).T)
    # What rounding leaves of a term that is at its average is no reason.
    least, names = 1e-12 * values.max(initial=0), np.array([None, *costs], dtype=object)
    reasons, amounts = {}, {}
    for place in range(1, n + 1):
        largest = values.argmax(axis=1)
        cost, values[rows, largest] = values[rows, largest], 0
        counts = (cost > least) & encoded.complete
        reasons[f"reason_{place}"] = pd.Series(names[largest * counts], dtype=object, copy=False)
        amounts[f"cost_{place}"] = np.where(counts, cost, np.nan)
    return pd.DataFrame(reasons | amounts, copy=False).set_axis(encoded.index)


def _costs(record: Record, encoded: Encoded) -> dict[str, Floats]:
    """Each term's part of each row's η, from that of the fit's average row, signed so that more raises the
    mean."""
    scoring, design, mean = record.scoring, record.design, record.columns.mean
    if scoring.gate is not None:
        raise UnavailableError(
            "A mixture's prediction is no sum of terms, so it has no reasons. Use groups or a Search."
        )
    # A term is read together with those that it contains, or its cost would depend on their coding.
    linked = np.array(
        [
            [
                t in own.parents or set(own.variables) == set(other.variables)
                for t, other in enumerate(design.spans)
            ]
            for own in design.spans
        ]
    )
    sets, found = csgraph.connected_components(linked)[1], {}
    for number in np.unique(sets):
        terms = [design.spans[t] for t in np.flatnonzero(sets == number)]
        columns = np.flatnonzero(record.per_column(sets == number))
        if terms[0].variables and scoring.all_coefs[:, columns].any():
            name = (
                terms[0].name
                if len(terms) == 1
                else " and ".join(dict.fromkeys(name for term in terms for name in term.variables))
            )
            found[name] = scoring.weighted_sum(encoded, (encoded.x[:, j] - mean[j] for j in columns), columns)
    for place, (factor, effects) in enumerate(zip(design.coded.values(), scoring.effects, strict=True)):
        assert encoded.codes is not None
        found[factor.expression.name] = np.append(effects, 0)[encoded.codes[:, place]]
    if scoring.pooled is not None:
        own = np.append(scoring.group_coefs @ mean, scoring.pooled @ mean)
        found[f"{SEGMENT} ({design.group_name})"] = own[encoded.groups] - np.average(
            own[:-1], weights=record.totals.count
        )
    rises = np.sign(record.family.link.slope(np.ones(1)))
    return {name: rises * cost for name, cost in found.items()}


MAX_REASONS = 100


def check_reasons(n: int) -> None:
    if require_whole("n", n) > MAX_REASONS:
        raise OptionError(f"n may be at most {MAX_REASONS}, not {n}.")
