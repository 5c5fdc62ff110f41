"""The fit that intervals and tests come from: maximum likelihood or, where events are few, Firth's.

Rows whose mean has reached the end of its range, as a risk of 1 can under the log link.

Such a row has no variance, and its endless information would make the coefficients look certain.

Firth's fit: the likelihood times Jeffreys' prior, |H|^½.

It is finite under separation, and for canonical links it has no bias of the first order.

A start for Newton's method that spares it most of its passes: the fit of a small part of the rows.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import Root, inverse_root, solve, stays_below
from mmstats.engine.moments import group_totals
from mmstats.engine.newton import NewtonFit, allowed_step, newton
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import MappedRows, only
from mmstats.engine.sums import Sums, expand
from mmstats.families import IDENTITY, Family
from mmstats.families.base import LOG, LOGIT
from mmstats.inference.clusters import Frame
from mmstats.inference.covariance import uncertainty
from mmstats.inference.estimate import Estimation

# A row with less than this share of the typical variance is at the edge.
_EDGE = 1e-4


class Interior(NamedTuple):
    """A problem and its sums without the rows at the edge, and the units that had some."""

    problem: Problem
    sums: Sums
    at_edge: Bools


def interior(problem: Problem, units: Ints, coefs: Floats, sums: Sums) -> Interior:
    """``sums`` are those of all the rows. Only a restricted link needs further passes."""
    family, weight = problem.family, by_unit(problem.totals.weight, units)
    if not (family.is_restricted and family.has_zeros):
        return Interior(problem, sums, np.zeros(len(coefs), dtype=bool))
    typical = family.variance(by_unit(problem.totals.weighted_response, units) / weight)
    rows = MappedRows(
        problem.rows, partial(_without_edge, family, coefs, _EDGE * typical + 1e-10 * family.has_trials)
    )
    at_edge = rows.total(_weight, units)[0] < (1 - 1e-12) * weight
    return Interior(replace(problem, rows=rows), expand(rows, family, units, coefs), at_edge)


def _without_edge(family: Family, coefs: Floats, least: Floats, block: Block) -> Block:
    inside = family.variance(family.mean(block.predictor(coefs))) > least[block.unit_of_row()]
    return replace(block, weight=block.weight * (inside | (family.variance(block.y) > 0)))


def _weight(block: Block) -> Parts:
    return (block.sum(block.weight),)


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


# A standard deviation of 2.5 in η for each standard deviation of a term, and of 10 for the intercept.
WEAK_PRECISION = 1 / 2.5**2
WEAK_INTERCEPT_PRECISION = 1 / 10**2


@dataclass(frozen=True, eq=False)
class UnprunedFit(Estimation):
    """One unit's unpruned fit, in working coordinates.

    ``cov`` includes the dispersion, and is NaN where the data cannot estimate that. The columns of ``null``
    are the directions that are not estimable from the unit's rows. Under separation, the likelihood keeps
    rising in the ``separating_direction``.
    """

    coefs: Floats
    cov: Floats
    null: Floats
    passes: int
    separating_direction: Floats | None = None

    @property
    def separated(self) -> bool:
        return self.separating_direction is not None

    @property
    def rank(self) -> int:
        return len(self.coefs) - self.null.shape[1]

    def is_estimable(self, directions: Floats) -> Bools:
        """Whether the unit's rows determine each of these combinations of the coefficients."""
        return estimable(directions, self.null)


def estimable(directions: Floats, null: Floats) -> Bools:
    """Whether each direction is free of the null space, or of each of a stack of them."""
    return ((directions @ null) ** 2).sum(axis=-1) <= 1e-12 * (directions**2).sum(axis=-1)


def weak_precision(problem: Problem) -> Floats:
    """The weak prior's precision for each working column."""
    is_constant = np.arange(problem.basis.width) < problem.basis.has_constant
    return np.where(is_constant, WEAK_INTERCEPT_PRECISION, WEAK_PRECISION)


def fit_unpruned(
    problem: Problem,
    units: Ints,
    start: Floats | None = None,
    cov_type: str = "nonrobust",
    fixed: Floats | None = None,
) -> tuple[list[UnprunedFit], Sums]:
    """Each unit's estimate, and its sums there. ``cov_type`` is as for `uncertainty`. Information that is
    ``fixed`` may be given."""
    family, width = problem.family, problem.basis.width
    # Jeffreys' prior grows without bound at the edge of a restricted link, and needs a known dispersion.
    takes_firth = not (family.is_restricted or family.has_dispersion)
    # The ends of curves have few events as a rule, so their fit is Firth's, and goes on from the start.
    at_once = takes_firth and problem.has_curves and not problem.trusts_variance
    fit = _solve(
        problem,
        units,
        near_start(problem, units, _tolerance(problem, units)) if start is None else start,
        steps=1 if at_once else None,
        information=fixed,
    )
    coefs, converged, sums = fit.coefs.copy(), fit.converged.copy(), fit.sums
    inner = interior(problem, units, coefs, sums)
    root, separated = _find_separation(problem, units, fit, inner.sums)
    penalised = separated | at_once
    if takes_firth and not (problem.trusts_variance or at_once):
        penalised |= is_biased(problem, units, coefs, inverse_root(sums.information).pseudo_inverse)
    information = inner.sums.information
    if penalised.any():
        chosen, precision = only(units, penalised), weak_precision(problem) * (not takes_firth)
        if family.has_dispersion:
            precision *= (sums.pearson + problem.least_pearson(units, 1e-6)).sum() / problem.count(
                units
            ).sum()
        if takes_firth:
            coefs[penalised], converged[penalised], _ = fit_firth(
                problem, chosen, root.null[penalised], coefs[penalised] * at_once
            )
        else:
            weak = _solve(problem, chosen, np.zeros_like(coefs[penalised]), precision)
            coefs[penalised], converged[penalised] = weak.coefs, weak.converged
        sums = sums.where(penalised, expand(problem.rows, family, chosen, coefs[penalised]))
        inner = interior(problem, units, coefs, sums)
        information = inner.sums.information + penalised[:, None, None] * np.diag(precision)

    frame = Frame(coefs, inverse_root(information).inverse, problem.basis.to_user)
    found = uncertainty(inner.problem, units, frame, inner.sums.pearson, root.rank, cov_type, separated)
    cov = found.cov
    if problem.offset_cov is not None:
        cov = cov + found.dispersion[:, None, None] * problem.offset_cov
    estimates = [
        UnprunedFit(
            coefs=coefs[u],
            cov=cov[u],
            null=root.null[u][:, : width - root.rank[u]],
            dispersion=float(found.dispersion[u]) if family.has_dispersion else 1.0,
            df=float(found.df[u]),
            cov_type=found.cov_type[u],
            separating_direction=fit.coefs[u] - coefs[u] if separated[u] else None,
            converged=bool(converged[u]),
            passes=fit.passes,
            is_firth=takes_firth and bool(penalised[u]),
            at_edge=bool(inner.at_edge[u]),
            column_df=None if found.column_df is None else found.column_df[u],
            noise=0.0 if found.noise is None else float(found.noise[u]),
        )
        for u in range(len(coefs))
    ]
    return estimates, sums


def _tolerance(problem: Problem, units: Ints) -> Floats | float:
    if problem.family.is_canonical:
        return problem.control.tolerance
    # The steps then shrink only by a factor each, so the last one leaves more behind, the fewer the rows are.
    return problem.control.tolerance * np.clip((by_unit(problem.totals.lines, units) / 1e5) ** 2, 1e-5, 1)


def _solve(
    problem: Problem,
    units: Ints,
    start: Floats,
    precision: Floats | None = None,
    steps: int | None = None,
    information: Floats | None = None,
) -> NewtonFit:
    return newton(
        problem.rows,
        problem.family,
        units,
        start,
        problem.count(units),
        precision=precision,
        tolerance=_tolerance(problem, units),
        max_iterations=steps or problem.control.max_iterations,
        information=information,
    )


def _find_separation(problem: Problem, units: Ints, fit: NewtonFit, sums: Sums) -> tuple[Root, Bools]:
    """A root whose rank and null space are those of each unit's rows, and which units are separated."""
    root, separated = inverse_root(sums.information), fit.diverged & (not problem.family.is_restricted)
    if (suspect := root.rank < problem.basis.width).any():
        # Separation can also show as a direction whose information has vanished on the way.
        plain = inverse_root(problem.rows.total(_plain_gram, units)[0])
        root, separated = plain, separated | (suspect & (root.rank < plain.rank))
    return root, separated & (not problem.family.is_unbounded)


def _plain_gram(block: Block) -> Parts:
    return (block.gram(block.weight),)
