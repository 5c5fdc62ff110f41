"""The few pieces of SQL that a prediction is made of, as sqlglot's nodes. Names and labels become nodes,
never text."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from sqlglot import exp

from mmstats.errors import UnavailableError

Sql = Any
ALIAS = "t"
# SQLite refuses an expression that is nested a thousand deep, as a long chain is.
_LONGEST_CHAIN = 40


class UnsupportedError(UnavailableError):
    """Names a step that has no SQL."""


def column(name: str) -> Sql:
    """Qualified, since SQLite would take an unknown quoted name for text."""
    return exp.column(name, ALIAS, quoted=True)


def number(value: Any) -> Sql:
    """A node as it is, or a float. Without an exponent, some databases would take it for a decimal."""
    if isinstance(value, exp.Expression):
        return value
    if np.isnan(value):
        return exp.Null()
    if np.isinf(value):
        raise UnsupportedError("an infinite number")
    text = repr(abs(float(value)))
    found = exp.Literal.number(text if "e" in text else f"{text}e0")
    return exp.Paren(this=exp.Neg(this=found)) if value < 0 else found


def label(value: Any) -> Sql:
    if isinstance(value, str):
        return exp.Literal.string(value)
    if isinstance(value, int | np.integer):
        return exp.Literal.number(int(value))
    if isinstance(value, float | np.floating):
        return number(value)
    raise UnsupportedError(f"the label {value!r}, which is neither text nor a number")


def binary(kind: Any, left: Any, right: Any) -> Sql:
    """With the brackets that its operands need."""
    left, right = (
        exp.Paren(this=each) if isinstance(each, exp.Binary | exp.Not | exp.Predicate) else each
        for each in map(number, (left, right))
    )
    return kind(this=left, expression=right, **({"typed": True} if kind is exp.Div else {}))


def chain(kind: Any, parts: Sequence[Sql]) -> Sql:
    """The parts joined by one associative operator."""
    if len(parts) > _LONGEST_CHAIN:
        return chain(
            kind,
            [
                exp.Paren(this=chain(kind, parts[at : at + _LONGEST_CHAIN]))
                for at in range(0, len(parts), _LONGEST_CHAIN)
            ],
        )
    bare = (exp.Paren(this=each) if isinstance(each, exp.Connector) else each for each in map(number, parts))
    return reduce(lambda left, right: kind(this=left, expression=right), bare)


def add(*parts: Any) -> Sql:
    return chain(exp.Add, parts or [0.0])


def minus(left: Any, right: Any) -> Sql:
    return binary(exp.Sub, left, right)


def times(left: Any, right: Any) -> Sql:
    return binary(exp.Mul, left, right)


def over(left: Any, right: Any) -> Sql:
    return binary(exp.Div, left, right)


def compare(left: Any, symbol: str, right: Any) -> Sql:
    kinds = {"<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE, "==": exp.EQ, "!=": exp.NEQ}
    return binary(kinds[symbol], left, right)


def every(*conditions: Sql) -> Sql:
    return chain(exp.And, conditions)


def either(*conditions: Sql) -> Sql:
    return chain(exp.Or, conditions)


def negated(condition: Sql) -> Sql:
    return exp.Not(this=exp.Paren(this=condition))


def is_null(value: Sql) -> Sql:
    return binary(exp.Is, value, exp.Null())


def among(value: Sql, labels: Sequence[Any]) -> Sql:
    value = exp.Paren(this=value) if isinstance(value, exp.Binary) else value
    return (
        exp.In(this=value, expressions=list(map(label, labels)))
        if labels[1:]
        else compare(value, "==", label(labels[0]))
    )


def case(branches: Iterable[tuple[Sql, Any]], otherwise: Any = None) -> Sql:
    """The value of the first condition that holds. Without ``otherwise``, NULL if none does."""
    ifs = [exp.If(this=condition, true=number(value)) for condition, value in branches]
    default = None if otherwise is None else number(otherwise)
    return exp.Case(ifs=ifs, default=default) if ifs else default or exp.Null()


def where(condition: Sql, value: Any) -> Sql:
    """Also what keeps a database from failing on a row outside a function's domain."""
    return case([(condition, value)])


def call(kind: Any, *values: Any) -> Sql:
    """A function that sqlglot knows, or one by the name that it has in all dialects."""
    first, *rest = map(number, values)
    return (
        exp.Anonymous(this=kind, expressions=[first, *rest])
        if isinstance(kind, str)
        else kind(this=first, **({"expressions": rest} if rest else {}))
    )


def clamped(value: Sql, low: float, high: float) -> Sql:
    """For a value that is known not to be NULL, on which dialects differ."""
    above = exp.Greatest(this=value, expressions=[number(low)], ignore_nulls=True)
    return exp.Least(this=above, expressions=[number(high)], ignore_nulls=True)


def polynomial(u: Sql, coefs: Sequence[Any]) -> Sql:
    """By Horner's rule. The constant comes first, and one that is None is left out."""
    found = number(coefs[-1])
    for coef in coefs[-2::-1]:
        found = times(found, u) if coef is None else add(times(found, u), coef)
    return found
