"""Firth's fit: the likelihood times Jeffreys' prior, |H|^½.

It is finite under separation, and for canonical links it has no bias of the first order.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import solve, stays_below
from mmstats.engine.problem import Problem
from mmstats.engine.rows import only
from mmstats.engine.sums import expand
from mmstats.families import Family
from mmstats.families.links import LOG, LOGIT

# Maximum likelihood gives way where its bias passes this many standard errors: in a cell, below three events.
_MOST_BIAS = 0.3
_STEP = 1e-3
# The longest step, as the root mean square change in η along a standardised column.
_LONGEST = 3.0


class WeightSlopes(NamedTuple):
    """The first derivative in η of a row's log information, and the second's negative, or 0."""

    slope: Floats
    bend: Floats


def weight_slopes(family: Family, eta: Floats, weight: Floats) -> WeightSlopes:
    """``weight`` is the information at ``eta``."""
    if family.is_logistic:
        return WeightSlopes(-np.tanh(eta / 2), 2 * weight)
    if (power := family.log_link_power) is not None:
        return WeightSlopes(np.full_like(eta, 2 - power), np.zeros_like(eta))
    low, high = (
        np.log((family.row_terms(eta + step, 0 * eta).weight + 1e-300) / (weight + 1e-300))
        for step in (-_STEP, _STEP)
    )
    return WeightSlopes((high - low) / (2 * _STEP), np.maximum(-(high + low) / _STEP**2, 0))


def is_biased(problem: Problem, units: Ints, coefs: Floats, inverse: Floats) -> Bools:
    """Whether each unit has so few events that Firth's fit would move some row's η by a visible share of its
    standard error. Unlike the coefficients, that does not depend on reference levels."""
    # Under these links the bias is at most ½√(p·var η), so with many events no pass is needed.
    if (
        problem.family.link in (LOGIT, LOG)
        and stays_below(inverse, problem.radius, (2 * _MOST_BIAS) ** 2 / problem.basis.width).all()
    ):
        return np.zeros(len(coefs), dtype=bool)
    (pull,) = problem.rows.total(partial(_prior_terms, problem.family, coefs, inverse, False), units)
    bias = np.matvec(inverse, pull)
    # No combination of the coefficients is more biased than this, so the second pass is seldom needed.
    if np.vecdot(bias, pull).max() <= _MOST_BIAS**2:
        return np.zeros(len(coefs), dtype=bool)
    excess = bias[:, :, None] * bias[:, None, :] - _MOST_BIAS**2 * inverse
    return problem.rows.total(partial(_count_positive, excess), units)[0] > 0


def _count_positive(matrices: Floats, block: Block) -> Parts:
    return (block.sum((block.quadratic(matrices) > 0).astype(float)),)


def fit_firth(
    problem: Problem, units: Ints, null: Floats, start: Floats, within: Floats | None = None
) -> tuple[Floats, Bools, Floats]:
    """Each unit's coefficients, whether they converged, and their penalised loss. They move only ``within``
    the span of these columns, if any are given. ``null`` has the directions that are not estimable. From a
    ``start`` that is nearly separated, the first steps would overshoot wildly."""
    sizes = np.sqrt(np.maximum(np.diag(problem.working_cov), 0))
    sizes[: problem.basis.has_constant] = 1
    rows, family, size = problem.rows, problem.family, len(null)
    blind, free = null @ null.mT, np.eye(null.shape[1]) if within is None else within
    coefs, step, loss = start.copy(), np.zeros(null.shape[:2]), np.full(size, np.inf)
    active = np.ones(size, dtype=bool)
    # The last digits come slowly, and a curve's many columns make each step dear.
    tolerance = problem.control.tolerance ** (1 / 3 if problem.has_curves else 1)
    for _ in range(3 * problem.control.max_iterations):
        mine, trial = only(units, active), (coefs + step)[active]
        sums = expand(rows, family, mine, trial)
        values, axes = np.linalg.eigh(np.nan_to_num(sums.information, posinf=0, neginf=0) + blind[active])
        least = 1e-15 * values[:, -1:] + 1e-100
        values, lost = np.maximum(values, least), (values < least).any(axis=1) & np.isfinite(loss[active])
        reached = sums.loss - np.log(values).sum(axis=1) / 2
        inverse = axes / values[:, None, :] @ axes.mT
        pull, bend = rows.total(partial(_prior_terms, family, trial, inverse, True), mine)
        better = (reached <= loss[active] + 1e-13 * np.abs(reached)) & np.isfinite(
            bend.sum(axis=(1, 2)) + pull.sum(axis=1)
        )
        better &= ~lost
        gradient = (sums.score + pull)[better]
        onward = solve(free.T @ (sums.information + bend)[better] @ free, gradient @ free) @ free.T
        moved, failed = np.flatnonzero(active)[better], np.flatnonzero(active)[~better]
        coefs[moved], loss[moved] = trial[better], reached[better]
        step[moved] = onward / np.maximum(np.abs(onward * sizes).max(axis=1, keepdims=True) / _LONGEST, 1)
        step[failed] /= 3
        active[moved] = np.vecdot(onward, gradient) > tolerance
        active[failed] = np.abs(step[failed]).max(axis=1) > 1e-9
        if not active.any():
            break
    return coefs, ~active, loss


def _prior_terms(family: Family, coefs: Floats, inverse: Floats, curved: bool, block: Block) -> Parts:
    """The gradient of ½ ln|H| and, if ``curved``, the main part of its curvature."""
    eta = block.predictor(coefs)
    weight = family.row_terms(eta, block.y).weight
    half, slopes = block.weight * weight * block.quadratic(inverse) / 2, weight_slopes(family, eta, weight)
    pull = block.moment(half * slopes.slope)
    return (pull, block.gram(np.maximum(half, 0) * slopes.bend)) if curved else (pull,)
