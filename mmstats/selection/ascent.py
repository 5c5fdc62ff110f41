"""Maximising the evidence over variances that may be exactly zero."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from scipy.linalg import lapack

from mmstats.arrays import Bools, Floats, Ints

_MOST_STEPS = 200
# In log evidence: a gain that rounding could hide, and one after which Newton's next would be such a gain.
_NEGLIGIBLE_GAIN, _LAST_NEWTON_GAIN = 1e-11, 1e-7


class Slopes(NamedTuple):
    """The gradient in the variances, and the expected and the observed curvature (positive at a maximum)."""

    gradient: Floats
    expected: Floats
    observed: Floats


class Evaluated(Protocol):
    @property
    def value(self) -> float: ...


E = TypeVar("E", bound=Evaluated)


def ascend(
    evaluate: Callable[[Floats], E], slopes: Callable[[E], Slopes], start: Floats, floor: Floats, free: Bools
) -> E:
    """Maximise over the free variances, each at or above its floor.

    Far from the maximum this is Fisher scoring, which for uncorrelated terms lands on it in one step; near
    it, Newton's method. A variance stays on its floor only if the gradient there points down, so pruning
    needs no cut-off. All variances move at once, so the order of the terms does not matter.
    """
    variances = np.where(free, np.maximum(start, floor), start)
    point, near = evaluate(variances), False
    for _ in range(_MOST_STEPS):
        gradient, expected, observed = slopes(point)
        room = np.where(free, variances - floor, 0)
        scale = np.sqrt(np.maximum(np.diag(expected), 0))
        moving = np.flatnonzero(free & (scale > 0) & ((room > 0) | (gradient > 0)))
        scale, room = scale[moving], room[moving]
        slope, block, units = gradient[moving] / scale, np.ix_(moving, moving), np.outer(scale, scale)
        # Each curvature is tried if the one before gives no rise. None stands for a plain gradient step.
        for curvature in (observed, expected, None) if near else (expected, None):
            matrix = np.eye(len(moving)) if curvature is None else curvature[block] / units
            step = _bounded_step(matrix, slope, room * scale)
            if step is None or (promise := float(slope @ step)) < 0:
                continue
            if promise < _NEGLIGIBLE_GAIN:
                return point
            # Where the step ends on the floor, rounding must not leave a speck of variance.
            change = np.where(step <= -room * scale, -room, step / scale)
            if better := _line_search(evaluate, point, variances, moving, floor[moving], change, promise):
                break
        else:
            return point
        (variances, point), near = better, promise < 1
        if curvature is observed and promise < _LAST_NEWTON_GAIN:
            break
    return point


def _bounded_step(curvature: Floats, slope: Floats, room: Floats) -> Floats | None:
    """The best step of the quadratic model that falls by no more than ``room``; None if it has no maximum."""
    step = np.zeros_like(slope)
    held = np.zeros(len(slope), dtype=bool)
    for _ in range(12):
        step = np.where(held, -room, 0)
        if not held.all():
            matrix = curvature[~held][:, ~held]
            # Terms that the data cannot tell apart make the curvature singular.
            matrix.flat[:: len(matrix) + 1] += 1e-9
            _, step[~held], failed = lapack.dposv(matrix, (slope - curvature @ step)[~held])
            if failed:
                return None
        previous, held = held, np.where(held, slope - curvature @ step <= 0, step < -room)
        if (held == previous).all():
            break
    return np.maximum(step, -room)


def _line_search(
    evaluate: Callable[[Floats], E],
    point: E,
    start: Floats,
    moving: Ints,
    floor: Floats,
    change: Floats,
    promise: float,
) -> tuple[Floats, E] | None:
    rounding = 1e-13 * abs(point.value)
    for length in (1, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-4):
        variances = start.copy()
        variances[moving] = floor + (start[moving] - floor + length * change)
        trial = evaluate(variances)
        if trial.value - point.value >= 0.1 * min(length * promise, 1) - rounding:
            return variances, trial
    return None
