"""Transforms that learn from the rows, such as center() and bs().

Each learns in two steps, so that the rows can lie in many partitions: ``summarise`` reduces one partition,
and ``learn`` turns the summaries into a state of plain values. ``apply`` then treats each row by itself.
A row of weight 2 counts as two rows throughout.
"""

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


def _merge_moments(parts: Sequence[tuple[float, Any, Any]]) -> State:
    counts, means, squares = (np.array(values) for values in zip(*parts, strict=True))
    mean = means[0] + np.average(means - means[0], axis=0, weights=counts)
    return {
        "count": counts.sum(),
        "mean": mean,
        "squares": squares.sum(axis=0) + counts @ (means - mean) ** 2,
    }


def _variance(state: State, _: Any = None, ddof: int = 0) -> Any:
    return state["squares"] / np.float64(state["count"] - ddof)


def _standardize(state: State, x: Any, center: bool = True, rescale: bool = True, ddof: int = 0) -> Any:
    spread = np.sqrt(_variance(state, ddof=ddof))
    return (x - state["mean"] * center) / np.where(rescale & (spread > 0), spread, 1.0)


def _gather(weights: Floats, x: Any, *args: Any, **options: Any) -> tuple[Floats, Floats, Any, Any]:
    values = np.asarray(x, dtype=float)
    if values.size != len(weights):
        raise ValueError("it takes a single column")
    return values.ravel(), weights, args, options


def _on_gathered(learn: Callable[..., State], parts: Sequence[Any]) -> State:
    values, weights, args, options = zip(*parts, strict=True)
    return learn(np.concatenate(values), np.concatenate(weights), *args[0], **options[0])


def _from_column(learn: Callable[..., State], apply: Callable[[State, Floats], Any]) -> Transform:
    """A transform that needs a whole column at once to learn, and only its state afterwards."""
    return Transform(
        _gather,
        partial(_on_gathered, learn),
        lambda state, x, *_, **__: apply(state, np.asarray(x, dtype=float).ravel()),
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


def own_transform(function: Any) -> Transform:
    """The caller's own ``patsy.stateful_transform``, whose protocol has no weights."""
    kind = function.__patsy_stateful_transform__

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
    "center": Transform(_moments, _merge_moments, lambda state, x: x - state["mean"]),
    "standardize": Transform(_moments, _merge_moments, _standardize),
    "scale": Transform(_moments, _merge_moments, _standardize),
    "bs": _from_column(splines.learn_bs, splines.bs),
    "cr": _from_column(partial(splines.learn_cubic, False), splines.cubic),
    "cc": _from_column(partial(splines.learn_cubic, True), splines.cubic),
    "poly": _from_column(splines.learn_poly, splines.poly),
    "te": Transform(_tensor_mean, _tensor_constraints, lambda state, *bases, **_: patsy.te(*bases, **state)),
}
# Summaries of a column, as in I(x - x.mean()), are frozen at the fit in the same way.
STATISTICS = {
    "mean": Transform(_moments, _merge_moments, lambda state, _: state["mean"]),
    "var": Transform(_moments, _merge_moments, _variance),
    "std": Transform(_moments, _merge_moments, lambda state, _, ddof=0: np.sqrt(_variance(state, ddof=ddof))),
    "min": _extreme(min, np.min),
    "median": _from_column(_median, lambda state, _: state["value"]),
    "max": _extreme(max, np.max),
}
