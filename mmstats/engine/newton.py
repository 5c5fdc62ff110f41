"""Newton's method with a line search, for many sets of rows in the same passes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.linalg import solve
from mmstats.engine.rows import Rows
from mmstats.engine.sums import Sums, expand, expand_some
from mmstats.errors import DataError
from mmstats.families import Family


@dataclass(frozen=True)
class NewtonFit:
    """``coefs`` and the flags have a row for each set. ``sums`` has one for each unit, and was taken one
    negligible step before ``coefs``. ``diverged`` marks sets whose likelihood has no finite maximum."""

    coefs: Floats
    sums: Sums
    converged: Bools
    diverged: Bools
    passes: int


def rough_tolerance(tolerance: float, count: Floats | float) -> Floats:
    """The tolerance for the evidence and the tests, which change little with the point of expansion.

    What matters to them is the error in η, and a standard error of η shrinks as the rows grow.
    """
    return np.sqrt(tolerance) * np.clip(np.divide(count, 1000), 1, 300)


def allowed_step(family: Family, sums: Sums, count: Floats, tolerance: Floats | float) -> Floats:
    """The squared step, at unit dispersion, that counts as negligible."""
    return tolerance * np.maximum(count / 1000, 1) * (sums.pearson / count if family.has_dispersion else 1.0)


def newton(
    rows: Rows,
    family: Family,
    units: Ints,
    start: Floats,
    count: Floats,
    *,
    owner: Ints | None = None,
    precision: Floats | None = None,
    tolerance: float | Floats = 1e-12,
    max_iterations: int = 100,
    suffices: Callable[[Floats], bool] = lambda _: False,
    information: Floats | None = None,
) -> NewtonFit:
    """Minimise each set's loss + ½ Σ precision·w², from its row of ``start``.

    Unit ``u`` belongs to set ``owner[u]`` (to its own, by default), and a set has ``count`` rows. The
    curvature is the expected information. A set stops once its next step, squared and in standard errors,
    is below ``tolerance`` for each thousand rows, and all stop once ``suffices(steps)``. Directions that
    its rows cannot estimate keep their starting values. ``information``, if known, is that at ``start``.
    """
    n_sets, width = start.shape
    owner = np.arange(n_sets) if owner is None else owner
    penalty = np.zeros(width) if precision is None else precision
    coefs, sums = _first_sums(rows, family, units, owner, start, information)
    sets = sums.combine(owner, coefs)
    first_information = sets.information
    step = np.zeros_like(coefs)
    length, reach = np.ones(n_sets), np.full(n_sets, np.inf)
    moved = np.ones(n_sets, dtype=bool)
    converged, diverged = np.zeros(n_sets, dtype=bool), np.zeros(n_sets, dtype=bool)
    decrement = np.zeros(n_sets)

    for passes in range(1, max_iterations + 1):
        gradient = (sets.score - penalty * coefs)[moved]
        step[moved] = solve(sets.information[moved] + np.diag(penalty), gradient)
        decrement[moved] = np.vecdot(step[moved], gradient)
        rounding = 1e-26 * np.vecdot(coefs, np.matvec(sets.information, coefs))
        negligible = moved & (decrement <= allowed_step(family, sets, count, tolerance) + rounding)
        # Near a maximum the steps shrink fast. Towards infinity they keep their length and only gain less.
        previous, reach = reach, np.where(moved, np.vecdot(step, np.matvec(first_information, step)), reach)
        diverged |= negligible & (reach > 1e4 * decrement) & (reach > previous / 2) & (reach > 1e-8)
        converged |= negligible | suffices(step)
        working = ~converged & (length > 1e-10)
        if not working.any() or passes == max_iterations:
            break

        trial = coefs + length[:, None] * step
        chosen = working[owner]
        trial_sums = sums.where(chosen, expand_some(rows, family, units, trial[owner], chosen, sums))
        with np.errstate(all="ignore"):
            trial_sets = trial_sums.combine(owner, trial)
            gain = sets.loss - trial_sets.loss + (coefs**2 - trial**2) @ penalty / 2
            improved = gain >= 1e-4 * length * decrement - 1e-13 * np.abs(sets.loss)
            # The slope at the trial point shows an overshoot long after the loss is lost in rounding.
            slope = np.vecdot(trial_sets.score - penalty * trial, step) / decrement
            secant = np.clip(1 / (1 - slope), 0.1, 1)
        moved = working & improved & _finite(trial_sets)
        length_if_moved = np.where(slope < -0.5, length * secant, np.minimum(2 * length, 1))
        length = np.where(moved, length_if_moved, length / 3)
        coefs = np.where(moved[:, None], trial, coefs)
        sums = sums.where(moved[owner], trial_sums.take(moved[owner]))
        sets = sets.where(moved, trial_sets.take(moved))

    # A line search that rounding has stalled at the maximum has converged all the same.
    converged |= decrement <= 1e-8 * (sets.pearson / count if family.has_dispersion else 1)
    final = coefs + step * converged[:, None]
    if family.is_restricted:
        # At the edge of the valid means, even a negligible step can cross it.
        outside = owner[~_finite(expand(rows, family, units, final[owner]))]
        final[outside] = coefs[outside]
    return NewtonFit(final, sums, converged, diverged, passes)


def _first_sums(
    rows: Rows, family: Family, units: Ints, owner: Ints, start: Floats, information: Floats | None
) -> tuple[Floats, Sums]:
    """The sums at ``start``, or at the null model for a set whose start puts a mean out of range."""
    sums = expand(rows, family, units, start[owner], information)
    if not _finite(sums).all():
        start = np.where(np.isin(np.arange(len(start)), owner[~_finite(sums)])[:, None], 0.0, start)
        sums = expand(rows, family, units, start[owner])
    require_valid_start(family, sums)
    return start, sums


def require_valid_start(family: Family, sums: Sums) -> None:
    if not _finite(sums).all():
        raise DataError(
            f"The {family.name} family with the {family.link} link has no valid mean to start from. "
            "Check the size of the response and the offset, keep the intercept, or use the default link."
        )


def _finite(sums: Sums) -> Bools:
    return np.isfinite(sums.loss) & np.isfinite(sums.information).all(axis=(1, 2))
