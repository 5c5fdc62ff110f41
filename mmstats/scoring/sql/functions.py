"""Arithmetic, functions and links in SQL. Where NumPy gives NaN or an infinity they give NULL, and never an
error."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
from scipy import special
from sqlglot import exp

from mmstats.scoring.sql.nodes import (
    Sql,
    add,
    call,
    case,
    clamped,
    compare,
    either,
    every,
    is_null,
    minus,
    negated,
    over,
    times,
    where,
)

# PostgreSQL fails where exp() would overflow or underflow.
_MOST_EXP = 700.0
# Beyond this, the normal distribution's tail is under 1e-16.
_MOST_Z = 8.3


def divide(x: Sql, y: Sql) -> Sql:
    return over(x, exp.Nullif(this=y, expression=exp.Literal.number(0)))


def floor(x: Sql) -> Sql:
    return call(exp.Floor, x)


def power(x: Sql, y: Sql) -> Sql:
    found = exp.Pow(this=x, expression=y)
    if isinstance(y, exp.Literal) and float(y.this) % 1 == 0:
        return found
    return where(
        either(
            compare(x, ">", 0),
            every(compare(x, "==", 0), compare(y, ">=", 0)),
            every(compare(x, "<", 0), compare(y, "==", floor(y))),
        ),
        found,
    )


def log(x: Sql, base: Sql = None) -> Sql:
    if isinstance(base, exp.Literal) and float(base.this) == 10:
        return where(compare(x, ">", 0), call("LOG10", x))
    found = where(compare(x, ">", 0), call(exp.Ln, x))
    return found if base is None else divide(found, log(base))


def exponential(x: Sql) -> Sql:
    return case([(compare(x, "<", -_MOST_EXP), 0), (compare(x, "<=", _MOST_EXP), call(exp.Exp, x))])


def least(*values: Sql) -> Sql:
    return reduce(lambda x, y: case([(compare(x, "<=", y), x), (compare(x, ">", y), y)]), values)


def greatest(*values: Sql) -> Sql:
    return reduce(lambda x, y: case([(compare(x, ">=", y), x), (compare(x, "<", y), y)]), values)


def sign(x: Sql) -> Sql:
    return case([(compare(x, ">", 0), 1), (compare(x, "<", 0), -1), (compare(x, "==", 0), 0)])


def rounded(x: Sql, digits: int, as_r: bool) -> Sql:
    """To the even neighbour at a tie, as NumPy and R round and SQL does not. R measures the distances before
    scaling."""
    scale, size = 10.0 ** abs(digits), call(exp.Abs, x)
    out, back = (times, over) if digits >= 0 else (over, times)
    down, up = floor(scaled := out(size, scale)), call(exp.Ceil, scaled)
    below, above = (
        (minus(size, back(down, scale)), minus(back(up, scale), size))
        if as_r
        else (minus(scaled, down), minus(up, scaled))
    )
    is_even = compare(down, "==", times(floor(over(down, 2)), 2))
    nearer = case(
        [(either(compare(below, "<", above), every(compare(below, "==", above), is_even)), down)], up
    )
    return times(sign(x), back(nearer, scale))


# Of numbers, by the name of an operator, of R's function, or of NumPy's without its "np.".
NUMERIC: dict[str, Callable[..., Sql]] = {
    **dict.fromkeys(("plus", "as_numeric", "float64"), lambda x: x),
    **dict.fromkeys(("+", "add"), add),
    **dict.fromkeys(("-", "subtract", "sub"), minus),
    **dict.fromkeys(("*", "multiply", "mul"), times),
    **dict.fromkeys(("/", "divide", "div"), divide),
    **dict.fromkeys(("**", "power", "pow"), power),
    **dict.fromkeys(("%", "mod"), lambda x, y: minus(x, times(y, floor(divide(x, y))))),
    **dict.fromkeys(("negate", "negative"), lambda x: minus(0, x)),
    **dict.fromkeys(("abs", "absolute"), lambda x: call(exp.Abs, x)),
    **dict.fromkeys(("ceiling", "ceil"), lambda x: call(exp.Ceil, x)),
    **dict.fromkeys(("pmin", "minimum"), least),
    **dict.fromkeys(("pmax", "maximum"), greatest),
    **{name: lambda x, name=name: call(name.upper(), x) for name in ("sin", "cos", "tan")},
    "//": lambda x, y: floor(divide(x, y)),
    "floor": floor,
    "sign": sign,
    "square": lambda x: times(x, x),
    "sqrt": lambda x: where(compare(x, ">=", 0), call(exp.Sqrt, x)),
    "log": log,
    "log2": lambda x: over(log(x), np.log(2)),
    "log10": lambda x: log(x, exp.Literal.number(10)),
    "log1p": lambda x: log(add(1, x)),
    "exp": exponential,
    "expm1": lambda x: minus(exponential(x), 1),
    "tanh": lambda x: times(sign(x), minus(over(2, add(1, exponential(times(-2, call(exp.Abs, x))))), 1)),
    "arctan": lambda x: call("ATAN", x),
}


def _exp(eta: Sql, most: float = _MOST_EXP) -> Sql:
    return call(exp.Exp, clamped(eta, -_MOST_EXP, most))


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
    z, (first, *rest) = clamped(eta, -_MOST_Z, _MOST_Z), _probit_coefs()
    angle = call("ACOS", over(z, _MOST_Z))
    return _logistic(
        times(
            z, add(first, *(times(coef, call("COS", times(2 * k, angle))) for k, coef in enumerate(rest, 1)))
        )
    )


_MEANS: dict[str, Callable[[Sql], Sql]] = {
    "logit": _logistic,
    "probit": _probit,
    "log": lambda eta: _exp(eta, 300),
    "cloglog": lambda eta: minus(1, call(exp.Exp, minus(0, _exp(eta, 6)))),
    "loglog": lambda eta: call(exp.Exp, minus(0, _exp(minus(0, eta), 6))),
    "cauchy": lambda eta: add(0.5, over(call("ATAN", eta), np.pi)),
    "sqrt": NUMERIC["square"],
    "inverse": lambda eta: divide(exp.Literal.number(1), eta),
    "inverse_squared": lambda eta: where(compare(eta, ">", 0), over(1, call(exp.Sqrt, eta))),
}


def mean(link: str, eta: Sql) -> Sql:
    """The inverse link."""
    return eta if link == "identity" else where(negated(is_null(eta)), _MEANS[link](eta))


def softmax(scores: list[Sql]) -> list[Sql]:
    return [
        where(
            negated(is_null(own)),
            over(1, add(1, *(_exp(minus(other, own), 300) for other in scores if other is not own))),
        )
        for own in scores
    ]
