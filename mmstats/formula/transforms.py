"""Transforms that learn from the rows: center(), scale(), splines, polynomials and summaries of a column.

Each learns in two steps, so that the rows can lie in many partitions: ``summarise`` reduces one partition,
and ``learn`` turns the summaries into a state of plain values. ``apply`` then treats each row by itself. A
row of weight 2 counts as two rows throughout. The bases have patsy's arguments and columns; poly() has R's.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import patsy
from scipy.interpolate import BSpline

from mmstats.arrays import Floats
from mmstats.errors import MAX_DEGREE, LimitError, check_columns

State = dict[str, Any]


@dataclass(frozen=True)
class Transform:
    """``summarise(weights, *args)``, ``learn(summaries)`` and ``apply(state, *args)``."""

    summarise: Callable[..., Any]
    learn: Callable[[Sequence[Any]], State]
    apply: Callable[..., Any]


def quantiles(x: Floats, weights: Floats, shares: Floats) -> Floats:
    """What ``np.quantile`` would give if each row were repeated as often as its weight says.

    >>> quantiles(np.array([1.0, 2.0, 9.0]), np.array([1.0, 1.0, 2.0]), np.array([0.5]))
    array([5.5])
    """
    if (weights == 1).all():
        return np.quantile(x, shares)
    order = np.argsort(x)
    # Weights below one are not counts; scaled up, every row still fills a place.
    ends = np.cumsum(weights[order] / min(1.0, weights.min()))
    places = shares * (ends[-1] - 1)
    below, above = (
        x[order[np.minimum(np.searchsorted(ends, place, side="right"), len(x) - 1)]]
        for place in (np.floor(places), np.ceil(places))
    )
    return below + (above - below) * (places % 1)


def _checked_whole(value: Any, name: str, least: int) -> int:
    if value != int(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
    return int(value)


def _checked_degree(value: Any, least: int) -> int:
    if value > MAX_DEGREE:
        raise LimitError(
            f"A degree of {value} is past the limit of {MAX_DEGREE}. Use a spline with more knots."
        )
    return _checked_whole(value, "degree", least)


def _count_inner_knots(df: Any, knots: Any, without_knots: int) -> int:
    """How many inner knots give ``df`` columns, if there are ``without_knots`` columns with none."""
    if df is None and knots is None:
        raise ValueError("give df or knots, as in df=4")
    check_columns(np.size(knots) if df is None else df, "A spline")
    count = np.size(knots) if df is None else _checked_whole(df, "df", max(1, without_knots)) - without_knots
    if knots is not None and np.size(knots) != count:
        raise ValueError(f"df={df} needs {count} knots, not {np.size(knots)}")
    return count


def _bounds(x: Floats, lower: Any, upper: Any) -> tuple[float, float]:
    lower, upper = float(x.min() if lower is None else lower), float(x.max() if upper is None else upper)
    if not -np.inf < lower < upper < np.inf:
        raise ValueError(f"a spline needs a range of values, not {lower:g} to {upper:g}")
    return lower, upper


def _sorted_knots(knots: Any, lower: float, upper: float) -> Floats:
    inner = np.sort(np.asarray(knots, dtype=float).ravel())
    if not ((lower <= inner) & (inner <= upper)).all():
        raise ValueError(f"the knots must lie between {lower:g} and {upper:g}")
    return inner


def learn_bs(
    x: Floats,
    weights: Floats,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> State:
    """Place the knots of a B-spline."""
    degree = _checked_degree(degree, 0)
    count = _count_inner_knots(df, knots, degree + bool(include_intercept))
    lower, upper = _bounds(x, lower_bound, upper_bound)
    if knots is None:
        knots = quantiles(x, weights, np.linspace(0, 1, count + 2)[1:-1])
    inner = _sorted_knots(knots, lower, upper)
    padded = np.concatenate([[lower] * (degree + 1), inner, [upper] * (degree + 1)])
    return {"knots": padded, "degree": degree, "intercept": bool(include_intercept)}


def bs(state: State, x: Floats) -> Floats:
    """The B-spline basis, continued as a straight line beyond the outer knots."""
    knots, degree = state["knots"], state["degree"]
    spline = BSpline(knots, np.eye(len(knots) - degree - 1)[:, 0 if state["intercept"] else 1 :], degree)
    # Just short of the last knot, where tied knots would make every function zero.
    inside = np.clip(x, knots[0], np.nextafter(knots[-1], -np.inf))
    basis = spline(inside)
    beyond = (x < knots[0]) | (x > knots[-1])
    if degree and beyond.any():
        basis[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], nu=1)
    return basis


def learn_cubic(
    cyclic: bool,
    x: Floats,
    weights: Floats,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> State:
    """Place the knots of a natural or a cyclic cubic spline, and find its centring constraint."""
    centred = isinstance(constraints, str) and constraints == "center"
    n_constraints = 1 if centred else 0
    if constraints is not None and not centred:
        constraints = np.atleast_2d(np.asarray(constraints, dtype=float))
        n_constraints = len(constraints)
    count = _count_inner_knots(df, knots, (1 if cyclic else 2) - n_constraints)
    lower, upper = _bounds(x, lower_bound, upper_bound)
    if knots is None:
        knots = np.quantile(np.unique(x[(lower <= x) & (x <= upper)]), np.linspace(0, 1, count + 2)[1:-1])
    inner = _sorted_knots(knots, lower, upper)
    state = {"cyclic": cyclic, "knots": inner, "lower_bound": lower, "upper_bound": upper}
    if centred:
        constraints = np.average(cubic(state, x), axis=0, weights=weights)[None, :]
    return {**state, "constraints": constraints}


def cubic(state: State, x: Floats) -> Floats:
    """The basis of cr(), which is straight beyond its knots, or of cc(), which wraps round."""
    options = dict(state)
    return (patsy.cc if options.pop("cyclic") else patsy.cr)(x, **options)


def learn_poly(x: Floats, weights: Floats, degree: Any = 1, raw: bool = False) -> State:
    """Find the three-term recurrence of the polynomials that are orthonormal over the rows."""
    degree = _checked_degree(degree, 1)
    if raw:
        return {"degree": degree}
    if len(np.unique(x)) <= degree:
        raise ValueError(f"a polynomial of degree {degree} needs more than {degree} distinct values")
    norms, centres = [np.sqrt(weights.sum())], []
    previous, current = np.zeros_like(x), np.full_like(x, 1 / norms[0])
    for _ in range(degree):
        centres.append(weights @ (x * current**2))
        following = (x - centres[-1]) * current - norms[-1] * previous
        norms.append(np.sqrt(weights @ following**2))
        previous, current = current, following / norms[-1]
    return {"degree": degree, "centres": np.array(centres), "norms": np.array(norms)}


def poly(state: State, x: Floats) -> Floats:
    """Orthogonal polynomials, or plain powers."""
    if "norms" not in state:
        return x[:, None] ** np.arange(1, _checked_degree(state["degree"], 1) + 1)
    norms = state["norms"]
    basis = [np.zeros_like(x), np.full_like(x, 1 / norms[0])]
    for at, centre in enumerate(state["centres"]):
        basis.append(((x - centre) * basis[-1] - norms[at] * basis[-2]) / norms[at + 1])
    return np.column_stack(basis[2:])


def _moments(weights: Floats, x: Any, *_: Any, **__: Any) -> tuple[float, Any, Any]:
    values = np.asarray(x, dtype=float)
    # Working from the first row makes a constant column's spread exactly zero.
    mean = values[0] + np.average(values - values[0], axis=0, weights=weights)
    return weights.sum(), mean, weights @ (values - mean) ** 2


def _from_moments(apply: Callable[..., Any], *needed: str) -> Transform:
    """A transform whose state is the ``needed`` ones of "count", "mean" and the centred sum of "squares"."""

    def learn(parts: Sequence[tuple[float, Any, Any]]) -> State:
        counts, means, squares = (np.array(values) for values in zip(*parts, strict=True))
        mean = means[0] + np.average(means - means[0], axis=0, weights=counts)
        total = squares.sum(axis=0) + counts @ (means - mean) ** 2
        moments = {"count": counts.sum(), "mean": mean, "squares": total}
        return {name: moments[name] for name in needed}

    return Transform(_moments, learn, apply)


def _variance(state: State, _: Any = None, ddof: int = 0) -> Any:
    return state["squares"] / np.float64(state["count"] - ddof)


def _standardize(state: State, x: Any, center: bool = True, rescale: bool = True, ddof: int = 0) -> Any:
    spread = np.sqrt(_variance(state, ddof=ddof))
    return (x - state["mean"] * center) / np.where(rescale & (spread > 0), spread, 1.0)


def _scale(state: State, x: Any, center: Any = True, scale: Any = True) -> Any:
    """R's scale(): either argument may be a number, and the spread is about the centre used, over n − 1."""
    if isinstance(center, bool | np.bool_):
        center = state["mean"] if center else np.float64(0)
    if isinstance(scale, bool | np.bool_):
        squares = state["squares"] + state["count"] * (state["mean"] - center) ** 2
        scale = np.where(scale & (squares > 0), np.sqrt(squares / max(state["count"] - 1, 1)), 1.0)
    return (x - center) / scale


def _gather(weights: Floats, x: Any, *args: Any, **options: Any) -> tuple[Floats, Floats, Any, Any]:
    values = np.asarray(x, dtype=float)
    if values.size != len(weights):
        raise ValueError("it takes a single column")
    return values.ravel(), weights, args, options


def _from_column(learn: Callable[..., State], apply: Callable[[State, Floats], Any]) -> Transform:
    """A transform that needs a whole column at once to learn, and only its state afterwards."""

    def learn_gathered(parts: Sequence[Any]) -> State:
        values, weights, args, options = zip(*parts, strict=True)
        return learn(np.concatenate(values), np.concatenate(weights), *args[0], **options[0])

    return Transform(
        _gather, learn_gathered, lambda state, x, *_, **__: apply(state, np.asarray(x, dtype=float).ravel())
    )


def _median(x: Floats, weights: Floats) -> State:
    return {"value": float(quantiles(x, weights, np.array([0.5]))[0])}


def _extreme(of_parts: Callable[..., Any], of_rows: Callable[..., Any]) -> Transform:
    """The least or the greatest value, which may be a date."""
    return Transform(
        lambda _, x: of_rows(x), lambda parts: {"value": of_parts(parts)}, lambda state, _: state["value"]
    )


def _tensor_mean(weights: Floats, *bases: Any, constraints: Any = None) -> tuple[float, Any]:
    check_columns(math.prod(np.size(basis) // len(weights) for basis in bases), "te()")
    if isinstance(constraints, str) and constraints == "center":
        return weights.sum(), np.average(patsy.te(*bases), axis=0, weights=weights)
    return weights.sum(), constraints


def _tensor_constraints(parts: Sequence[tuple[float, Any]]) -> State:
    counts, means = zip(*parts, strict=True)
    return {"constraints": None if means[0] is None else np.average(means, axis=0, weights=counts)}


def is_stateful(function: Any) -> bool:
    """Whether this wraps a class that has patsy's protocol, as ``patsy.stateful_transform`` does."""
    return hasattr(inspect.unwrap(function), "memorize_chunk") and inspect.isfunction(function)


def user_transform(function: Any) -> Transform:
    """A transform of the caller's, made by ``patsy.stateful_transform``, whose protocol has no weights."""
    learner_class = inspect.unwrap(function)

    def learn(parts: Sequence[Any]) -> State:
        learner = learner_class()
        for args, options in parts:
            learner.memorize_chunk(*args, **options)
        learner.memorize_finish()
        return dict(vars(learner))

    def apply(state: State, *args: Any, **options: Any) -> Any:
        learner = learner_class()
        vars(learner).update(state)
        return learner.transform(*args, **options)

    return Transform(lambda _, *args, **options: (args, options), learn, apply)


TRANSFORMS = {
    "center": _from_moments(lambda state, x: x - state["mean"], "mean"),
    "standardize": _from_moments(_standardize, "count", "mean", "squares"),
    "scale": _from_moments(_scale, "count", "mean", "squares"),
    "bs": _from_column(learn_bs, bs),
    "cr": _from_column(partial(learn_cubic, False), cubic),
    "cc": _from_column(partial(learn_cubic, True), cubic),
    "poly": _from_column(learn_poly, poly),
    "te": Transform(_tensor_mean, _tensor_constraints, lambda state, *bases, **_: patsy.te(*bases, **state)),
}
# Summaries of a column, as in I(x - x.mean()), are frozen at the fit in the same way.
STATISTICS = {
    "mean": _from_moments(lambda state, _: state["mean"], "mean"),
    "var": _from_moments(_variance, "count", "squares"),
    "std": _from_moments(lambda state, _, ddof=0: np.sqrt(_variance(state, ddof=ddof)), "count", "squares"),
    "min": _extreme(min, np.min),
    "median": _from_column(_median, lambda state, _: state["value"]),
    "max": _extreme(max, np.max),
}
LEARNERS = TRANSFORMS | STATISTICS
