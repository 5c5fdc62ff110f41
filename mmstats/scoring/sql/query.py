"""Each factor of a design as cases, in each of which its columns are polynomials. Levels, bins, curves and
splines all are.

The SELECT that gives a table's columns and its predictions.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sqlglot import Dialect, exp

from mmstats.arrays import Floats
from mmstats.data.frames import is_array
from mmstats.data.rows import ColumnType
from mmstats.design.groupings import Grouping, KMeansGroups, SearchedGroups
from mmstats.design.layout import Layout
from mmstats.errors import OptionError, UnavailableError, require_choice
from mmstats.formula.contrasts import LevelCoding
from mmstats.formula.expression import Expression
from mmstats.formula.tree import Learned
from mmstats.runtime.lazy import cached_property
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.sql import nodes as sql
from mmstats.scoring.sql.expressions import Translator, Value
from mmstats.scoring.sql.nodes import NUMERIC, Sql, UnsupportedError, mean, softmax
from mmstats.terms.base import SqlPiece, Term
from mmstats.terms.factor import Factor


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
            value = translator.whole()
        if expression.keeps_gaps:
            self.refused.extend(translator.infinite)
        return value

    def levels(self, factor: Factor) -> list[tuple[Sql, int]]:
        """Conditions, to be tried in order, each with its level. The position after the last stands for their
        average."""
        with naming(factor.name):
            return factor.sql_levels(_TermValue(self, factor.expression))

    def _pieces(self, term: Term, contrast: LevelCoding | None) -> list[SqlPiece]:
        with naming(term.name):
            return term.sql_pieces(_TermValue(self, term.expression), contrast.matrix() if contrast else None)

    def linear(self, layout: Layout, coefs: Floats, needed: Any) -> list[Sql]:
        """The parts of x·coefs: one for each product that has a ``needed`` column."""
        found, start = [], 0
        for product in layout.products:
            widths = layout.widths(product)
            span = slice(start, start := start + int(np.prod(widths)))
            if needed[span].any():
                pieces = [self._pieces(layout.terms[code], contrast) for code, contrast in product.items()]
                found.append(_contracted(pieces, coefs[span].reshape(widths, order="F")))
        return found


@dataclass(frozen=True)
class _TermValue:
    """The `SqlValue` through which a term writes its columns."""

    writer: Writer
    expression: Expression

    @cached_property
    def _value(self) -> Value:
        return self.writer.value(self.expression)

    @property
    def pools_unseen(self) -> bool:
        return self.writer.pooled

    def is_missing(self, as_number: bool = False) -> Sql:
        return sql.is_null(self._value.as_number if as_number else self._value.node)

    def is_known(self) -> Sql:
        return sql.negated(self.is_missing())

    def is_among(self, labels: Sequence[Any]) -> Sql:
        return self._value.among(list(labels))

    def equals(self, number: float) -> Sql:
        return sql.compare(self._value.as_number, "==", number)

    def is_below(self, number: float) -> Sql:
        return sql.compare(self._value.as_number, "<", number)

    def minus(self, number: float) -> Sql:
        return sql.minus(self._value.as_number, number)

    def as_columns(self, width: int) -> list[SqlPiece]:
        expression, tree = self.expression, self.expression.tree
        if not (isinstance(tree, Learned) and tree.kind in ("bs", "cr", "cc", "poly")):
            value = self._value.as_number
            if width > 1:
                raise UnsupportedError("several columns")
            return [SqlPiece(None, np.array([[0.0], [1]]), value)]
        x = Translator(expression, self.writer.types).whole(tree.args[0]).as_number
        state = expression.states[tree.index]
        basis = partial(expression.transform(tree).apply, state)
        if tree.kind == "poly":
            if "norms" not in state:
                return [SqlPiece(None, np.eye(width + 1)[:, 1:], x)]
            return [_piece(None, basis, x, state["centres"][0], state["norms"][1], width)]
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
) -> SqlPiece:
    """A basis that is a polynomial of this degree from ``start`` on, found from its values at Chebyshev's
    points."""
    u = (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) / 2
    return SqlPiece(
        condition,
        np.linalg.solve(np.vander(u, increasing=True), np.asarray(basis(start + width * u))).astype(float),
        sql.over(sql.minus(x, start), width),
    )


def _contracted(factors: Sequence[list[SqlPiece]], coefs: Floats) -> Sql:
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


_SPELLINGS = {"postgresql": "postgres", "mssql": "tsql", "sqlserver": "tsql"}
# This stands for the logarithm of no exposure: every link takes it to a mean of 0.
_LOG_OF_ZERO = -1e6


def to_sql(model: ScoringModel, table: str | Sequence[str], dialect: str, name: str, unseen: str) -> str:
    """`Result.to_sql`."""
    require_choice("unseen", unseen, ("nan", "error", "pooled"))
    parts = table.split(".") if isinstance(table, str) else list(table)
    if not (0 < len(parts) <= 3 and all(isinstance(each, str) and each for each in (*parts, name))):
        raise OptionError(
            "table must be a name such as 'loans' or 'risk.loans', or a list of its parts, and column a "
            f"name; not {table!r} and {name!r}."
        )
    try:
        target = Dialect.get_or_raise(_SPELLINGS.get(str(dialect).lower(), str(dialect).lower()))
    except ValueError as error:
        raise OptionError(
            f"{error} Some are 'postgres', 'sqlite', 'duckdb', 'snowflake', 'bigquery', 'redshift' and "
            "'spark'."
        ) from None
    if name in model.design.columns_read:
        raise OptionError(f"The table already has a column {name!r}. Choose another name for the prediction.")
    query = _Query(model, Writer(model.design.types, unseen == "pooled"))
    value = query.prediction()
    if query.writer.refused:
        value = sql.case([(sql.either(*query.writer.refused), exp.Null())], value)
    names: dict[str, Any] = dict(zip(("table", "db", "catalog"), reversed(parts), strict=False))
    source = exp.table_(**names, quoted=True, alias=exp.to_identifier(sql.ALIAS, quoted=True))
    columns = exp.Column(this=exp.Star(), table=exp.to_identifier(sql.ALIAS, quoted=True))
    select = exp.Select(
        expressions=[columns, exp.Alias(this=value, alias=exp.to_identifier(name, quoted=True))]
    )
    return select.from_(source, copy=False).sql(target)


@dataclass(frozen=True)
class _Query:
    model: ScoringModel
    writer: Writer

    def prediction(self) -> Sql:
        model, layout, link = self.model, self.model.design.layout, self.model.family.link.name
        needed, of_gate = model.needed()
        coefs = model.all_coefs
        # A product is written once if all the models share it.
        differs = (coefs != coefs[0]).any(axis=0)
        varies = np.repeat(
            np.logical_or.reduceat(differs, [term.start for term in layout.spans]),
            [term.width for term in layout.spans],
        )
        shared = self.writer.linear(layout, coefs[0], needed & ~varies) + self._levels() + self._offsets()
        own = [self.writer.linear(layout, each, needed & varies) for each in coefs]
        if model.gate is not None:
            means = [mean(link, sql.add(*parts, *shared)) for parts in own]
            return sql.add(*map(sql.times, self._chances(model.gate, of_gate), means))
        if model.assignment is not None:
            members = [np.flatnonzero(model.assignment == m).tolist() for m in range(len(model.coefs))]
            shared.append(self._by_group(members, [sql.add(*parts) for parts in own]))
        if model.shifts is not None:
            shared.append(self._by_group([[g] for g in range(len(model.shifts))], [*model.shifts, 0.0]))
        return mean(link, sql.add(*shared))

    def _levels(self) -> list[Sql]:
        pairs = zip(
            self.model.design.coded.values(), (np.append(each, 0) for each in self.model.effects), strict=True
        )
        return [
            sql.case((condition, own[level]) for condition, level in self.writer.levels(factor))
            for factor, own in pairs
            if own.any()
        ]

    def _offsets(self) -> list[Sql]:
        design = self.model.design
        found = [self.writer.value(each).as_number for each in design.offsets]
        for role in ("offset", "exposure"):
            if role in design.role_columns:
                x = Value(_named(design.role_columns[role], role), "number").as_number
                found.append(
                    x
                    if role == "offset"
                    else sql.case(
                        [
                            (sql.compare(x, ">", 0), sql.call(exp.Ln, x)),
                            (sql.compare(x, "==", 0), _LOG_OF_ZERO),
                        ]
                    )
                )
        return found

    def _chances(self, gate: Floats, needed: Any) -> list[Sql]:
        layout, membership = self.model.design.gating_layout, self.model.membership
        shares = softmax(
            [
                sql.add(row[0], *(self.writer.linear(layout, row[1:], needed) if layout else ()))
                for row in gate
            ]
        )
        if membership is None:
            return shares
        # A known group's membership does not read the gate, but a row that lacks the gate's columns has no
        # prediction.
        groups = [[g] for g in range(len(membership))]
        return [
            sql.add(self._by_group(groups, [*known, share]), sql.times(0, share))
            for known, share in zip(membership.T, shares, strict=True)
        ]

    def _by_group(self, members: Sequence[list[int]], values: Sequence[Any]) -> Sql:
        """The value of each set of groups. The last of the ``values`` is for any other group."""
        grouping, other = self.model.design.grouping, values[-1] if self.writer.pooled else None
        assert grouping is not None
        if isinstance(grouping, SearchedGroups):
            place = {group: at for at, own in enumerate(members) for group in own}
            levels = self.writer.levels(grouping.rule) if grouping.rule else []
            if not levels:
                return sql.number(values[0])
            # Each set's value is written once, however many conditions lead to it.
            number = sql.case(
                (condition, exp.Literal.number(place.get(level, len(members)))) for condition, level in levels
            )
            return _switch(number, dict(enumerate(values)))
        if isinstance(grouping, KMeansGroups):
            nearest = self._nearest(grouping)
            return sql.case(
                ((sql.among(nearest, own), value) for own, value in zip(members, values, strict=False)), other
            )
        with naming("The groups' column"):
            return sql.case(
                ((_holds(grouping, own), value) for own, value in zip(members, values, strict=False)), other
            )

    def _nearest(self, grouping: KMeansGroups) -> Sql:
        """The number of the k-means segment. A squared distance is linear, but for a part that all share."""
        segments, layout = grouping.segments, grouping.layout
        coefs = np.zeros((len(segments.centres), len(layout.columns)))
        writer = replace(self.writer, pooled=False)
        coefs[:, segments.columns] = -2 * segments.centres / segments.spread
        constants = (segments.centres**2).sum(axis=1) - coefs[:, segments.columns] @ segments.mean
        distances = [
            sql.add(constant, *writer.linear(layout, row, np.ones(len(row), dtype=bool)))
            for constant, row in zip(constants, coefs, strict=True)
        ]
        least = exp.Least(this=distances[0], expressions=distances[1:] or distances, ignore_nulls=True)
        return exp.Case(
            this=least,
            ifs=[exp.If(this=each, true=exp.Literal.number(at)) for at, each in enumerate(distances)],
        )


def _switch(number: Sql, values: dict[int, Any]) -> Sql:
    return exp.Case(
        this=number,
        ifs=[exp.If(this=exp.Literal.number(at), true=sql.number(value)) for at, value in values.items()],
    )


def _holds(grouping: Grouping, groups: list[int]) -> Sql:
    """Whether a row is in one of these known groups."""
    columns = [Value(_named(name, "groups"), "text") for name in grouping.columns]
    values = [grouping.values[g] for g in groups]
    if len(columns) == 1:
        return columns[0].among(values)
    return sql.either(
        *(
            sql.every(*(column.among([part]) for column, part in zip(columns, value, strict=True)))
            for value in values
        )
    )


def _named(name: str, role: str) -> Sql:
    if is_array(name, role):
        raise UnavailableError(
            f"The fit had {role} as an array, which SQL cannot read. Make it a column, and fit again."
        )
    return sql.column(name)
