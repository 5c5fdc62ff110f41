"""Each factor of a design as cases, in each of which its columns are polynomials. Levels, bins, curves and
splines all are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.curves import Curve
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import ColumnType
from mmstats.encoding.layout import Layout
from mmstats.errors import UnavailableError
from mmstats.formula.contrasts import Product
from mmstats.formula.expression import Expression
from mmstats.formula.tree import Learned
from mmstats.scoring.sql import nodes as sql
from mmstats.scoring.sql.expressions import Translator, Value
from mmstats.scoring.sql.functions import NUMERIC
from mmstats.scoring.sql.nodes import Sql, UnsupportedError


class Case(NamedTuple):
    """Where the ``condition`` holds, or anywhere if it is None, the columns are ``powers`` (degree + 1 ×
    columns) of ``u``."""

    condition: Sql
    powers: Floats
    u: Sql = None


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Refuse a step that has no SQL by the name of its expression."""
    try:
        yield
    except UnsupportedError as error:
        raise UnavailableError(
            f"{name} cannot be written in SQL, for its use of {error}. Compute it as a column, in the "
            "table and before the fit."
        ) from None


@dataclass(frozen=True)
class Writer:
    """With ``pooled``, a new level has the average effect. ``refused`` gathers the conditions under which a
    prediction refuses a row that NULL alone would let pass."""

    types: Mapping[str, ColumnType]
    pooled: bool
    refused: list[Sql] = field(default_factory=list)

    def value(self, expression: Expression) -> Value:
        translator = Translator(expression, self.types)
        with naming(expression.name):
            found = translator.whole()
        self.refused.extend(translator.infinite * expression.keeps_gaps)
        return found

    def levels(self, factor: Factor) -> list[tuple[Sql, int]]:
        """Conditions, to be tried in order, each with its level. The position after the last stands for their
        average."""
        value, size, binning = self.value(factor.expression), len(factor.levels or ()), factor.binning
        gap = sql.is_null(value.node)
        if binning is None or binning.cuts is None:
            members: dict[int, list[Any]] = {}
            for at, each in enumerate(factor.labels or ()):
                members.setdefault(binning.members[at] if binning else at, []).append(each)
            with naming(factor.expression.name):
                found = [(value.among(labels), level) for level, labels in members.items()] + [
                    (sql.negated(gap), size)
                ] * self.pooled
        else:
            x, bins = value.as_number, binning.members
            found = [
                (sql.compare(x, "==", code), bins[cell])
                for cell, code in enumerate(binning.values, binning.free)
            ]
            found += [
                (sql.compare(x, "<", cut), bins[cell])
                for cell, cut in enumerate(binning.cuts)
                if bins[cell] != bins[cell + 1]
            ]
            found.append((sql.negated(gap), bins[binning.free - 1]))
        return found if binning is None else [*found, (gap, (*binning.members, size)[binning.missing_cell])]

    def linear(self, layout: Layout, coefs: Floats, needed: Any) -> list[Sql]:
        """The parts of x·coefs: one for each product that has a ``needed`` column."""
        found, start = [], 0
        for product in layout.products:
            widths = layout.widths(product)
            span = slice(start, start := start + int(np.prod(widths)))
            if needed[span].any():
                found.append(
                    _contracted(self._cases(layout, product), coefs[span].reshape(widths, order="F"))
                )
        return found

    def _cases(self, layout: Layout, product: Product) -> list[list[Case]]:
        found = []
        for code, contrast in product.items():
            factor = layout.factors[code]
            if contrast:
                rows = np.vstack([matrix := contrast.matrix(), matrix.mean(axis=0)])
                found.append([Case(condition, rows[None, level]) for condition, level in self.levels(factor)])
            elif factor.curve:
                found.append(_curve(factor.curve, self.value(factor.expression).as_number))
            else:
                with naming(factor.expression.name):
                    found.append(self._numeric(factor))
        return found

    def _numeric(self, factor: Factor) -> list[Case]:
        expression, tree = factor.expression, factor.expression.tree
        if not (isinstance(tree, Learned) and tree.kind in ("bs", "cr", "cc", "poly")):
            value = self.value(expression).as_number
            if factor.width > 1:
                raise UnsupportedError("several columns")
            return [Case(None, np.array([[0.0], [1]]), value)]
        x = Translator(expression, self.types).whole(tree.args[0]).as_number
        state = expression.states[tree.index]
        basis = partial(expression.transform(tree).apply, state)
        if tree.kind == "poly":
            if "norms" not in state:
                return [Case(None, np.eye(factor.width + 1)[:, 1:], x)]
            return [_piece(None, basis, x, state["centres"][0], state["norms"][1], factor.width)]
        knots = np.unique(
            np.append(state["knots"], [state[end] for end in ("lower_bound", "upper_bound") if end in state])
        )
        if tree.kind == "cc":
            x = sql.add(knots[0], NUMERIC["%"](sql.minus(x, knots[0]), sql.number(np.ptp(knots))))
        pieces = [
            _piece(sql.compare(x, "<", high), basis, x, low, high - low, state.get("degree", 3))
            for low, high in pairwise(knots)
        ]
        # Beyond the knots a spline goes on straight. A cyclic one is only ever there by rounding.
        reach = np.ptp(knots) * (1e-6 if tree.kind == "cc" else 1)
        below, above = (
            _piece(sql.compare(x, symbol, end), basis, x, end, way * reach, 1)
            for symbol, end, way in (("<", knots[0], -1), (">=", knots[-1], 1))
        )
        return [below, *pieces, above]


def _piece(
    condition: Sql, basis: Callable[[Floats], Floats], x: Sql, start: float, width: float, degree: int
) -> Case:
    """A basis that is a polynomial of this degree from ``start`` on, found from its values at Chebyshev's
    points."""
    u = (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) / 2
    return Case(
        condition,
        np.linalg.solve(np.vander(u, increasing=True), np.asarray(basis(start + width * u))).astype(float),
        sql.over(sql.minus(x, start), width),
    )


def _curve(curve: Curve, x: Sql) -> list[Case]:
    rows, knots = curve.coding, curve.knots
    found = [Case(sql.is_null(x), curve.columns(np.array([np.nan])))]
    found += [
        Case(sql.compare(x, "==", spike), rows[None, at]) for at, spike in enumerate(curve.spikes, len(knots))
    ]
    found.append(Case(sql.compare(x, "<", knots[0]), rows[:1]))
    for at, (low, high) in enumerate(pairwise(knots)):
        found.append(
            Case(
                sql.compare(x, "<", high),
                np.array([rows[at], (rows[at + 1] - rows[at]) / (high - low)]),
                sql.minus(x, low),
            )
        )
    return [*found, Case(None, rows[None, len(knots) - 1])]


def _contracted(factors: Sequence[list[Case]], coefs: Floats) -> Sql:
    """A product of factors' columns with its coefficients, which have an axis for each. No zero is left out
    that would let a missing value pass."""
    if not factors:
        return sql.number(coefs)
    branches = []
    for condition, powers, u in factors[0]:
        parts = [
            _contracted(factors[1:], np.tensordot(row, coefs, 1))
            if row.any() or at == len(powers) - 1
            else None
            for at, row in enumerate(powers)
        ]
        branches.append((condition, sql.polynomial(u, parts)))
    return sql.case(branches) if branches[-1][0] is not None else sql.case(branches[:-1], branches[-1][1])
