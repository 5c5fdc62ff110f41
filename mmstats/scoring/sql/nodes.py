"""The pieces of SQL that a prediction is made of, as sqlglot's nodes: operators, functions and inverse links.

Names and labels become nodes, never text, so they need no escaping. Where NumPy gives NaN or an infinity, the
functions give NULL and not an error.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from scipy import special
from sqlglot import exp

from mmstats.errors import UnavailableError

Sql = Any
# The name of the table within the query.
ALIAS = "t"
# SQLite refuses an expression that is nested a thousand deep, as a long chain is.
_LONGEST_CHAIN = 40
# PostgreSQL fails where exp() would overflow or underflow.
_MOST_EXP = 700.0
# Beyond this, the normal distribution's tail is under 1e-16.
_MOST_Z = 8.3


class UnsupportedError(UnavailableError):
    """Names a step that has no SQL."""


def column(name: str) -> Sql:
    """A column, with the table's alias, since SQLite would take an unknown quoted name for text."""
    return exp.column(name, ALIAS, quoted=True)


def number(value: Any) -> Sql:
    """A node as it is, or a float as a literal. That always has an exponent, without which some databases
    would take it for a decimal."""
    if isinstance(value, exp.Expression):
        return value
    if np.isnan(value):
        return exp.Null()
    if np.isinf(value):
        raise UnsupportedError("an infinite number")
    text = repr(abs(float(value)))
    literal = exp.Literal.number(text if "e" in text else f"{text}e0")
    return exp.Paren(this=exp.Neg(this=literal)) if value < 0 else literal


def label(value: Any) -> Sql:
    if isinstance(value, str):
        return exp.Literal.string(value)
    if isinstance(value, int | np.integer):
        return exp.Literal.number(int(value))
    if isinstance(value, float | np.floating):
        return number(value)
    raise UnsupportedError(f"the label {value!r}, which is neither text nor a number")


def _binary(kind: Any, left: Any, right: Any) -> Sql:
    """A binary operation, with the brackets that its operands need."""
    left, right = (
        exp.Paren(this=operand) if isinstance(operand, exp.Binary | exp.Not | exp.Predicate) else operand
        for operand in map(number, (left, right))
    )
    return kind(this=left, expression=right, **({"typed": True} if kind is exp.Div else {}))


def _chain(kind: Any, parts: Sequence[Sql]) -> Sql:
    """The parts joined by one associative operator."""
    if len(parts) > _LONGEST_CHAIN:
        runs = (parts[at : at + _LONGEST_CHAIN] for at in range(0, len(parts), _LONGEST_CHAIN))
        return _chain(kind, [exp.Paren(this=_chain(kind, run)) for run in runs])
    bare = (
        exp.Paren(this=operand) if isinstance(operand, exp.Connector) else operand
        for operand in map(number, parts)
    )
    return reduce(lambda left, right: kind(this=left, expression=right), bare)


def add(*parts: Any) -> Sql:
    return _chain(exp.Add, parts or [0.0])


def minus(left: Any, right: Any) -> Sql:
    return _binary(exp.Sub, left, right)


def times(left: Any, right: Any) -> Sql:
    return _binary(exp.Mul, left, right)


def over(left: Any, right: Any) -> Sql:
    return _binary(exp.Div, left, right)


def compare(left: Any, symbol: str, right: Any) -> Sql:
    kinds = {"<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE, "==": exp.EQ, "!=": exp.NEQ}
    return _binary(kinds[symbol], left, right)


def every(*conditions: Sql) -> Sql:
    return _chain(exp.And, conditions)


def either(*conditions: Sql) -> Sql:
    return _chain(exp.Or, conditions)


def negated(condition: Sql) -> Sql:
    return exp.Not(this=exp.Paren(this=condition))


def is_null(value: Sql) -> Sql:
    return _binary(exp.Is, value, exp.Null())


def among(value: Sql, labels: Sequence[Any]) -> Sql:
    value = exp.Paren(this=value) if isinstance(value, exp.Binary) else value
    if len(labels) > 1:
        return exp.In(this=value, expressions=list(map(label, labels)))
    return compare(value, "==", label(labels[0]))


def case(branches: Iterable[tuple[Sql, Any]], otherwise: Any = None) -> Sql:
    """The value of the first condition that holds. Without ``otherwise``, NULL if none does."""
    ifs = [exp.If(this=condition, true=number(value)) for condition, value in branches]
    default = None if otherwise is None else number(otherwise)
    return exp.Case(ifs=ifs, default=default) if ifs else default or exp.Null()


def switch(value: Sql, branches: Iterable[tuple[Sql, Any]]) -> Sql:
    """The result of the first branch whose key equals the value, or NULL."""
    return exp.Case(this=value, ifs=[exp.If(this=key, true=number(result)) for key, result in branches])


def where(condition: Sql, value: Any) -> Sql:
    """The value where the condition holds, and else NULL. It also keeps a database from failing on a row
    outside a function's domain."""
    return case([(condition, value)])


def call(kind: Any, *values: Any) -> Sql:
    """A function that sqlglot knows, or one by the name that it has in all dialects."""
    first, *rest = map(number, values)
    if isinstance(kind, str):
        return exp.Anonymous(this=kind, expressions=[first, *rest])
    return kind(this=first, expressions=rest) if rest else kind(this=first)


def _clamped(value: Sql, low: float, high: float) -> Sql:
    """The value held between two limits. It must not be NULL, which dialects treat differently here."""
    above = exp.Greatest(this=value, expressions=[number(low)], ignore_nulls=True)
    return exp.Least(this=above, expressions=[number(high)], ignore_nulls=True)


def polynomial(u: Sql, coefs: Sequence[Any]) -> Sql:
    """A polynomial in ``u`` by Horner's rule. The constant comes first, and a coefficient of None is left
    out."""
    total = number(coefs[-1])
    for coef in coefs[-2::-1]:
        total = times(total, u) if coef is None else add(times(total, u), coef)
    return total


def _divide(x: Sql, y: Sql) -> Sql:
    return over(x, exp.Nullif(this=y, expression=exp.Literal.number(0)))


def _floor(x: Sql) -> Sql:
    return call(exp.Floor, x)


def _power(x: Sql, y: Sql) -> Sql:
    raised = exp.Pow(this=x, expression=y)
    if isinstance(y, exp.Literal) and float(y.this) % 1 == 0:
        return raised
    at_zero = every(compare(x, "==", 0), compare(y, ">=", 0))
    below_zero = every(compare(x, "<", 0), compare(y, "==", _floor(y)))
    return where(either(compare(x, ">", 0), at_zero, below_zero), raised)


def _log(x: Sql, base: Sql = None) -> Sql:
    if isinstance(base, exp.Literal) and float(base.this) == 10:
        return where(compare(x, ">", 0), call("LOG10", x))
    natural = where(compare(x, ">", 0), call(exp.Ln, x))
    return natural if base is None else _divide(natural, _log(base))


def _exponential(x: Sql) -> Sql:
    return case([(compare(x, "<", -_MOST_EXP), 0), (compare(x, "<=", _MOST_EXP), call(exp.Exp, x))])


def least(*values: Sql) -> Sql:
    return reduce(lambda x, y: case([(compare(x, "<=", y), x), (compare(x, ">", y), y)]), values)


def greatest(*values: Sql) -> Sql:
    return reduce(lambda x, y: case([(compare(x, ">=", y), x), (compare(x, "<", y), y)]), values)


def _sign(x: Sql) -> Sql:
    return case([(compare(x, ">", 0), 1), (compare(x, "<", 0), -1), (compare(x, "==", 0), 0)])


def rounded(x: Sql, digits: int, as_r: bool) -> Sql:
    """Round to so many digits, and at a tie to the even neighbour, as NumPy and R do and SQL does not. R
    measures the distances to the neighbours before scaling, and NumPy after."""
    scale, size = 10.0 ** abs(digits), call(exp.Abs, x)
    out, back = (times, over) if digits >= 0 else (over, times)
    scaled = out(size, scale)
    down, up = _floor(scaled), call(exp.Ceil, scaled)
    if as_r:
        below, above = minus(size, back(down, scale)), minus(back(up, scale), size)
    else:
        below, above = minus(scaled, down), minus(up, scaled)
    is_even = compare(down, "==", times(_floor(over(down, 2)), 2))
    goes_down = either(compare(below, "<", above), every(compare(below, "==", above), is_even))
    return times(_sign(x), back(case([(goes_down, down)], up), scale))


# The functions of numbers, by the name of an operator, of R's function, or of NumPy's without its "np.".
NUMERIC: dict[str, Callable[..., Sql]] = {
    **dict.fromkeys(("plus", "as_numeric", "float64"), lambda x: x),
    **dict.fromkeys(("+", "add"), add),
    **dict.fromkeys(("-", "subtract", "sub"), minus),
    **dict.fromkeys(("*", "multiply", "mul"), times),
    **dict.fromkeys(("/", "divide", "div"), _divide),
    **dict.fromkeys(("**", "power", "pow"), _power),
    **dict.fromkeys(("%", "mod"), lambda x, y: minus(x, times(y, _floor(_divide(x, y))))),
    **dict.fromkeys(("negate", "negative"), lambda x: minus(0, x)),
    **dict.fromkeys(("abs", "absolute"), lambda x: call(exp.Abs, x)),
    **dict.fromkeys(("ceiling", "ceil"), lambda x: call(exp.Ceil, x)),
    **dict.fromkeys(("pmin", "minimum"), least),
    **dict.fromkeys(("pmax", "maximum"), greatest),
    **{name: lambda x, name=name: call(name.upper(), x) for name in ("sin", "cos", "tan")},
    "//": lambda x, y: _floor(_divide(x, y)),
    "floor": _floor,
    "sign": _sign,
    "square": lambda x: times(x, x),
    "sqrt": lambda x: where(compare(x, ">=", 0), call(exp.Sqrt, x)),
    "log": _log,
    "log2": lambda x: over(_log(x), np.log(2)),
    "log10": lambda x: _log(x, exp.Literal.number(10)),
    "log1p": lambda x: _log(add(1, x)),
    "exp": _exponential,
    "expm1": lambda x: minus(_exponential(x), 1),
    "tanh": lambda x: times(_sign(x), minus(over(2, add(1, _exponential(times(-2, call(exp.Abs, x))))), 1)),
    "arctan": lambda x: call("ATAN", x),
}


def _exp(eta: Sql, most: float = _MOST_EXP) -> Sql:
    return call(exp.Exp, _clamped(eta, -_MOST_EXP, most))


def _logistic(eta: Sql) -> Sql:
    return over(1, add(1, _exp(minus(0, eta))))


@cache
def _probit_coefs() -> list[float]:
    """Few databases have erf. logit Φ(z) ÷ z is smooth in z², and so close to a Chebyshev series."""

    def ratio(u: Any) -> Any:
        z = _MOST_Z * np.sqrt((u + 1) / 2)
        return (special.log_ndtr(z) - special.log_ndtr(-z)) / z

    return np.polynomial.chebyshev.chebinterpolate(ratio, 30).tolist()


def _probit(eta: Sql) -> Sql:
    z = _clamped(eta, -_MOST_Z, _MOST_Z)
    first, *rest = _probit_coefs()
    # The k-th Chebyshev polynomial of 2t² − 1 is cos(2k arccos t).
    angle = call("ACOS", over(z, _MOST_Z))
    series = add(first, *(times(coef, call("COS", times(2 * k, angle))) for k, coef in enumerate(rest, 1)))
    return _logistic(times(z, series))


_MEANS: dict[str, Callable[[Sql], Sql]] = {
    "logit": _logistic,
    "probit": _probit,
    "log": lambda eta: _exp(eta, 300),
    "cloglog": lambda eta: minus(1, call(exp.Exp, minus(0, _exp(eta, 6)))),
    "loglog": lambda eta: call(exp.Exp, minus(0, _exp(minus(0, eta), 6))),
    "cauchy": lambda eta: add(0.5, over(call("ATAN", eta), np.pi)),
    "sqrt": NUMERIC["square"],
    "inverse": lambda eta: _divide(exp.Literal.number(1), eta),
    "inverse_squared": lambda eta: where(compare(eta, ">", 0), over(1, call(exp.Sqrt, eta))),
}


def mean(link: str, eta: Sql) -> Sql:
    """The inverse link."""
    return eta if link == "identity" else where(negated(is_null(eta)), _MEANS[link](eta))


def softmax(scores: list[Sql]) -> list[Sql]:
    shares = []
    for score in scores:
        odds = (_exp(minus(other, score), 300) for other in scores if other is not score)
        shares.append(where(negated(is_null(score)), over(1, add(1, *odds))))
    return shares
