"""A start for Newton's method that spares it most of its passes: the fit of a small part of the rows."""

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import solve
from mmstats.engine.moments import group_totals
from mmstats.engine.newton import allowed_step, newton
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.sums import expand
from mmstats.families import IDENTITY

# The part needs about a hundred lines for each coefficient, and small data gain nothing.
_LINES_PER_COEFFICIENT, _FEWEST_LINES = 2000, 100_000
# A weak prior, since the part may be separated although the whole is not.
_PRECISION = 0.1
_MOST_REFINEMENTS = 8


def near_start(problem: Problem, units: Ints, tolerance: Floats | float) -> Floats:
    """Each unit's coefficients, or 0 for the null model. ``tolerance`` is the one that `newton` will get."""
    coefs, information = sample_start(problem, units)
    return coefs if information is None else refined(problem, units, coefs, information, tolerance)


def sample_start(problem: Problem, units: Ints) -> tuple[Floats, Floats | None]:
    """The coefficients that the part gives and, if it gives them all, about the information of the whole."""
    count, family = problem.count(units), problem.family
    zeros = np.zeros((len(count), problem.basis.width))
    if not _are_many(problem, zeros) or family.link is IDENTITY or (part := problem.rows.thinned()) is None:
        return zeros, None
    if not (weight := by_unit(group_totals(part).weight, units)).all():
        return zeros, None
    precision = np.full(problem.basis.width, _PRECISION)
    fit = newton(part, family, units, zeros, count, precision=precision, tolerance=1e-2, max_iterations=8)
    if not fit.converged.all():
        return fit.coefs * fit.converged[:, None], None
    share = weight / by_unit(problem.totals.weight, units)
    return fit.coefs, fit.sums.information / share[:, None, None]


def refined(
    problem: Problem, units: Ints, coefs: Floats, information: Floats, tolerance: Floats | float
) -> Floats:
    """In memory the information is most of a pass's cost. So step with this one, while the steps shrink fast.
    A fixed information costs Newton's method only one pass."""
    if problem.family.has_fixed_information or not (problem.rows.is_local and _are_many(problem, coefs)):
        return coefs
    trial, last, count = coefs, np.inf, problem.count(units)
    for _ in range(_MOST_REFINEMENTS):
        sums = expand(problem.rows, problem.family, units, trial, information)
        with np.errstate(all="ignore"):
            step = solve(information, sums.score)
            size = (np.vecdot(step, sums.score) / allowed_step(problem.family, sums, count, tolerance)).max()
        if not (size < last / 4 and np.isfinite(sums.loss).all()):
            break
        coefs, trial = trial, trial + step
        if size <= 1 or size * size <= last < np.inf:
            return trial
        last = size
    return coefs


def _are_many(problem: Problem, coefs: Floats) -> bool:
    return problem.totals.lines.sum() >= max(_LINES_PER_COEFFICIENT * coefs.size, _FEWEST_LINES)
