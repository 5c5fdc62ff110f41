"""Transforms that learn from the rows, such as center() and bs().

Each learns in two steps, so that the rows can lie in many partitions: ``summarise`` reduces one partition,
and ``learn`` turns the summaries into a state of plain values. ``apply`` then treats each row by itself.
A row of weight 2 counts as two rows throughout.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import patsy

from mmstats.arrays import Floats
from mmstats.formula import splines
from mmstats.formula.limits import check_columns

State = dict[str, Any]


@dataclass(frozen=True)
class Transform:
    """``summarise(weights, *args)``, ``learn(summaries)`` and ``apply(state, *args)``."""

    summarise: Callable[..., Any]
    learn: Callable[[Sequence[Any]], State]
    apply: Callable[..., Any]


def _moments(weights: Floats, x: Any, *_: Any, **__: Any) -> tuple[float, Any, Any]:
    values = np.asarray(x, dtype=float)
    # Working from the first row makes a constant column's spread exactly zero.
    mean = values[0] + np.average(values - values[0], axis=0, weights=weights)
    return weights.sum(), mean, weights @ (values - mean) ** 2


def _from_moments(apply: Callable[..., Any], *needed: str) -> Transform:
    """A transform of the "count", the "mean" and the centred sum of "squares". It keeps only those needed."""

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
    """R's: either argument may be a number, and the spread is about the centre used, with n − 1."""
    if isinstance(center, bool | np.bool_):
        center = state["mean"] * center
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
    return {"value": float(splines.quantiles(x, weights, np.array([0.5]))[0])}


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


def own_transform(function: Any) -> Transform:
    """The caller's own ``patsy.stateful_transform``, whose protocol has no weights."""
    kind = inspect.unwrap(function)

    def learn(parts: Sequence[Any]) -> State:
        learner = kind()
        for args, options in parts:
            learner.memorize_chunk(*args, **options)
        learner.memorize_finish()
        return dict(vars(learner))

    def apply(state: State, *args: Any, **options: Any) -> Any:
        learner = kind()
        vars(learner).update(state)
        return learner.transform(*args, **options)

    return Transform(lambda _, *args, **options: (args, options), learn, apply)


TRANSFORMS = {
    "center": _from_moments(lambda state, x: x - state["mean"], "mean"),
    "standardize": _from_moments(_standardize, "count", "mean", "squares"),
    "scale": _from_moments(_scale, "count", "mean", "squares"),
    "bs": _from_column(splines.learn_bs, splines.bs),
    "cr": _from_column(partial(splines.learn_cubic, False), splines.cubic),
    "cc": _from_column(partial(splines.learn_cubic, True), splines.cubic),
    "poly": _from_column(splines.learn_poly, splines.poly),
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
