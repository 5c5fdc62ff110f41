"""The SELECT that gives a table's columns and its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sqlglot import Dialect, exp

from mmstats.arrays import Floats
from mmstats.checks import require_choice
from mmstats.encoding.arguments import is_array
from mmstats.encoding.grouping import Grouping
from mmstats.errors import OptionError, UnavailableError
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.sql import nodes as sql
from mmstats.scoring.sql.expressions import Value
from mmstats.scoring.sql.factors import Writer, naming
from mmstats.scoring.sql.functions import mean, softmax
from mmstats.scoring.sql.nodes import Sql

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
            np.logical_or.reduceat(differs, [term.start for term in layout.terms]),
            [term.width for term in layout.terms],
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
        if grouping.searched:
            place = {group: at for at, own in enumerate(members) for group in own}
            levels = self.writer.levels(grouping.rule) if grouping.rule else []
            if not levels:
                return sql.number(values[0])
            # Each set's value is written once, however many conditions lead to it.
            number = sql.case(
                (condition, exp.Literal.number(place.get(level, len(members)))) for condition, level in levels
            )
            return _switch(number, dict(enumerate(values)))
        if grouping.segments is not None:
            nearest = self._nearest(grouping)
            return sql.case(
                ((sql.among(nearest, own), value) for own, value in zip(members, values, strict=False)), other
            )
        with naming("The groups' column"):
            return sql.case(
                ((_holds(grouping, own), value) for own, value in zip(members, values, strict=False)), other
            )

    def _nearest(self, grouping: Grouping) -> Sql:
        """The number of the k-means segment. A squared distance is linear, but for a part that all share."""
        segments, layout = grouping.segments, grouping.layout
        assert segments is not None and layout is not None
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
