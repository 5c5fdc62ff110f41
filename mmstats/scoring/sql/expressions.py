"""An expression's tree in SQL. R's missing values behave as NULL does; Python's comparisons take them for
false."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sqlglot import exp

from mmstats.data.rows import ColumnType
from mmstats.formula.expression import Expression
from mmstats.formula.transforms import STATISTICS
from mmstats.formula.tree import (
    Attribute,
    Builtin,
    Call,
    ColumnRef,
    Given,
    Learned,
    Method,
    Opaque,
    Operator,
    Syntax,
    walk,
)
from mmstats.formula.vocabulary import COMPARISONS, PYTHON
from mmstats.scoring.sql import nodes as sql
from mmstats.scoring.sql.nodes import NUMERIC, Sql, UnsupportedError, greatest, least, rounded

_METHOD_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"&": sql.every, "|": sql.either, "invert": sql.negated, "not": sql.negated}


class Value(NamedTuple):
    """``kind`` is "number", "truth", "text", or "constant" for a value of Python's. One that pd.cut made is
    the position of its label among ``names``."""

    node: Any
    kind: str
    names: tuple[Any, ...] | None = None

    @property
    def as_number(self) -> Sql:
        if self.kind == "truth":
            return sql.case([(self.node, 1), (sql.negated(self.node), 0)])
        if (
            self.kind == "text"
            or self.names
            or (self.kind == "constant" and not isinstance(self.node, Real | np.bool_))
        ):
            raise UnsupportedError("labels as numbers")
        is_column = isinstance(self.node, exp.Column)
        return (
            exp.Cast(this=self.node, to=exp.DataType.build("double")) if is_column else sql.number(self.node)
        )

    @property
    def as_truth(self) -> Sql:
        return self.node if self.kind == "truth" else sql.compare(self.as_number, "!=", 0)

    @property
    def is_text(self) -> bool:
        return self.kind == "text" or isinstance(self.node, str)

    @property
    def plain(self) -> Sql:
        """As text or as a number."""
        return (
            (sql.label(self.node) if self.kind == "constant" else self.node)
            if self.is_text or self.names
            else self.as_number
        )

    def among(self, labels: Sequence[Any]) -> Sql:
        """Whether it is one of these."""
        if self.names:
            return sql.among(self.node, [list(map(str, self.names)).index(str(each)) for each in labels])
        if all(isinstance(each, bool | np.bool_) for each in labels):
            truth = self.node if self.kind == "text" else self.as_truth
            return sql.either(*(truth if each else sql.negated(truth) for each in labels))
        return sql.among(self.as_number if self.kind == "truth" else self.node, labels)


@dataclass(frozen=True)
class Translator:
    """``infinite`` gathers the conditions under which a step outside any choice is infinite, which a
    prediction refuses."""

    expression: Expression
    types: Mapping[str, ColumnType]
    infinite: list[Sql] = field(default_factory=list)

    def whole(self, node: Syntax | None = None) -> Value:
        """The tree, or a part that stands for it. It is NULL wherever a required column is."""
        found = self.value(node or self.expression.tree)
        required = [
            sql.negated(sql.is_null(sql.column(name))) for name in dict.fromkeys(self.expression.required)
        ]
        # Only a choice can give a value where a column has none.
        if not required or not any(isinstance(each, exp.Case | exp.Connector) for each in found.node.walk()):
            return found
        return Value(
            sql.where(sql.every(*required), found.plain), "text" if found.is_text else "number", found.names
        )

    def value(self, node: Syntax) -> Value:
        if not any(isinstance(part, ColumnRef) for part in walk(node)):
            return Value(self.expression.evaluate(lambda _: None, node), "constant")
        match node:
            case ColumnRef(name):
                found = self.types[name]
                if found.kind == "time":
                    raise UnsupportedError("dates")
                return Value(
                    sql.column(name),
                    "number" if found.numeric else "truth" if found.kind == "bool" else "text",
                )
            case Learned(kind, [first, *args]) if kind in (*STATISTICS, "center", "standardize", "scale"):
                return self._learned(node, first, args)
            case Operator(symbol, args):
                return self._apply(symbol.removeprefix(PYTHON), args, (), symbol.startswith(PYTHON))
            case Call(Builtin(name), args, keywords):
                return self._apply(name.rpartition(".")[2], args, keywords, "." in name)
            case Method(owner, name, args, keywords):
                return self._apply(
                    _METHOD_SYMBOLS.get(name, f".{name}" if name in ("where", "mask") else name),
                    (owner, *args),
                    keywords,
                    True,
                )
            case Call(Given(name)) | Attribute(_, name) | Learned(name) | Opaque(name):
                raise UnsupportedError(name)
        raise UnsupportedError("this call")

    def constants(
        self, args: Sequence[Syntax], keywords: Sequence[tuple[str, Syntax]]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Arguments that must not depend on the row."""
        values, named = list(map(self.value, args)), {name: self.value(arg) for name, arg in keywords}
        if any(each.kind != "constant" for each in (*values, *named.values())):
            raise UnsupportedError("a column where a constant is needed")
        return [each.node for each in values], {name: each.node for name, each in named.items()}

    def _learned(self, node: Learned, first: Syntax, args: Sequence[Syntax]) -> Value:
        given, named = self.constants(args, node.keywords)
        state, apply = self.expression.states[node.index], self.expression.transform(node).apply
        if node.kind in STATISTICS:
            return Value(apply(state, None, *given, **named), "constant")
        # The others are straight lines, here through the mean, where no digits are lost.
        inner, centre = self.value(first).as_number, float(state["mean"])
        reach = max(abs(centre), 1.0)
        at, beyond = (float(apply(state, np.float64(x), *given, **named)) for x in (centre, centre + reach))
        return Value(sql.add(sql.times(sql.minus(inner, centre), (beyond - at) / reach), at), "number")

    def _apply(self, name: str, args: Sequence[Syntax], keywords: Any, is_python: bool) -> Value:
        if name in ("cut", "isin", "round", "around", "astype"):
            given, named = self.constants(args[1:], keywords)
            return _with_constants(name, self.value(args[0]), given, named, is_python)
        is_choice = name in ("ifelse", "where", ".where", ".mask")
        values = list(map((Translator(self.expression, self.types) if is_choice else self).value, args))
        if name == "clip":
            named = {key: self.value(arg) for key, arg in keywords}
            return _clip(*values, **named)
        if keywords and (name, keywords[0][0]) not in (("log", "base"), ("fillna", "value")):
            raise UnsupportedError(f"{name}({keywords[0][0]}=...)")
        values += [self.value(arg) for _, arg in keywords]
        if name in ("I", "fill"):
            return values[0]
        if name in NUMERIC:
            numbers = [each.as_number for each in values]
            if name.startswith("log"):
                self.infinite.append(sql.compare(numbers[0], "==", -1 if name == "log1p" else 0))
            elif name == "/":
                self.infinite.append(
                    sql.every(sql.compare(numbers[1], "==", 0), sql.compare(numbers[0], "!=", 0))
                )
            return Value(NUMERIC[name](*numbers), "number")
        return (
            _choice(name, values)
            if is_choice or name == "fillna"
            else Value(_condition(name, values, is_python), "truth")
        )


def _condition(name: str, values: list[Value], is_python: bool) -> Sql:
    if name in _LOGIC:
        return _LOGIC[name](*(each.as_truth for each in values))
    if name in ("isna", "isnull", "isnan", "notna", "notnull"):
        gap = sql.is_null(values[0].node)
        return gap if name.startswith("is") else sql.negated(gap)
    if name == "between":
        found = sql.every(
            *(
                sql.compare(values[0].as_number, symbol, end.as_number)
                for symbol, end in zip((">=", "<="), values[1:], strict=True)
            )
        )
    elif name in COMPARISONS and (name in ("==", "!=") or not any(each.is_text for each in values)):
        first, second = (
            sorted(values, key=lambda each: each.kind == "constant") if name in ("==", "!=") else values
        )
        if first.kind == "text" and second.kind == "constant":
            found = first.among([second.node]) if name == "==" else sql.negated(first.among([second.node]))
        else:
            found = sql.compare(first.plain, name, second.plain)
    else:
        raise UnsupportedError(f"{name} of text" if name in COMPARISONS else name)
    return _never_null(found, name == "!=") if is_python else found


def _never_null(condition: Sql, if_missing: bool) -> Sql:
    return sql.compare(
        sql.case([(sql.negated(condition) if if_missing else condition, not if_missing)], if_missing), "==", 1
    )


def _choice(name: str, values: list[Value]) -> Value:
    if name == "fillna":
        sides, found = values, sql.call(exp.Coalesce, *(each.plain for each in values))
    else:
        if name.startswith("."):
            own, test, other = [*values, Value(np.nan, "constant")][:3]
            values = [test, own, other] if name == ".where" else [test, other, own]
        condition, sides = values[0].as_truth, values[1:]
        yes, no = (each.plain for each in sides)
        found = (
            sql.case([(condition, yes), (sql.negated(condition), no)])
            if name == "ifelse"
            else sql.case([(condition, yes)], no)
        )
    if len({each.is_text for each in sides}) > 1:
        raise UnsupportedError("a choice between text and a number")
    return Value(found, "text" if sides[0].is_text else "number")


def _clip(x: Value, lower: Value | None = None, upper: Value | None = None, **numpy: Value) -> Value:
    found = x.as_number
    for bound, keep in (
        (lower or numpy.get("a_min") or numpy.get("min"), greatest),
        (upper or numpy.get("a_max") or numpy.get("max"), least),
    ):
        found = found if bound is None or bound.node is None else keep(found, bound.as_number)
    return Value(found, "number")


def _with_constants(name: str, x: Value, given: list[Any], named: dict[str, Any], is_python: bool) -> Value:
    first: Any = next(iter([*given, *named.values()]), 0)
    if name == "isin":
        return Value(_never_null(x.among(list(first)), False), "truth")
    if name == "astype":
        if first not in (float, "float", np.float64) and not (x.kind == "truth" and first in (int, "int")):
            raise UnsupportedError(f"astype({getattr(first, '__name__', first)})")
        return Value(x.as_number, "number")
    if name != "cut":
        return Value(rounded(x.as_number, int(first), not is_python and first > 0), "number")
    options = dict(zip(("bins", "right", "labels"), given, strict=False)) | named
    edges, closed, value = list(map(float, options["bins"])), options.get("right", True), x.as_number
    ends = [
        (
            low,
            ">=" if not closed or (options.get("include_lowest") and not at) else ">",
            high,
            "<=" if closed else "<",
        )
        for at, (low, high) in enumerate(pairwise(edges))
    ]
    within = (
        sql.every(
            *(
                sql.compare(value, symbol, end)
                for end, symbol in ((low, above), (high, below))
                if np.isfinite(end)
            )
        )
        for low, above, high, below in ends
    )
    found = sql.case((condition, exp.Literal.number(at)) for at, condition in enumerate(within))
    if options.get("labels") is False:
        return Value(found, "number")
    return Value(found, "number", tuple(pd.cut(pd.Series([], dtype=float), **options).cat.categories))
