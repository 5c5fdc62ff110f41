"""The fit that intervals and tests come from: maximum likelihood or, where events are few, Firth's."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import inverse_root
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import MappedRows, MemoryRows, only
from mmstats.engine.sums import Sums, expand
from mmstats.families import IDENTITY, Family
from mmstats.inference.covariance import uncertainty
from mmstats.inference.firth import fit_firth, is_biased
from mmstats.inference.scatter import Frame

# A standard deviation of 2.5 in η for each standard deviation of a term, and of 10 for the intercept.
WEAK_PRECISION = 1 / 2.5**2
WEAK_INTERCEPT_PRECISION = 1 / 10**2
# A row with less than this share of the typical variance is at the edge of the valid means.
_EDGE = 1e-4


@dataclass(frozen=True)
class UnprunedFit:
    """One unit's unpruned fit, in working coordinates.

    ``cov`` includes the dispersion, and is NaN where the data cannot estimate that. The columns of ``null``
    are the directions that are not estimable from the unit's rows. ``df``, ``column_df`` and ``noise`` are as
    in `Uncertainty`. Under separation, ``separating_direction`` is the direction in which the likelihood
    keeps rising.
    """

    coefs: Floats
    cov: Floats
    null: Floats
    rank: int
    dispersion: float
    df: float
    cov_type: str
    separated: bool
    separating_direction: Floats
    converged: bool
    passes: int
    column_df: Floats | None = None
    noise: float = 0.0
    is_firth: bool = False
    at_edge: bool = False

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
    problem: Problem, units: Ints, start: Floats | None = None, cov_type: str = "nonrobust"
) -> tuple[list[UnprunedFit], Sums]:
    """Each unit's estimate, and its sums there. ``cov_type`` is as for `uncertainty`."""
    count, control, width = problem.count(units), problem.control, problem.basis.width
    family, to_user, zeros = problem.family, problem.basis.to_user, np.zeros((len(count), width))
    # Under other links the steps shrink only by a factor each, so the last one leaves more behind.
    tolerance = control.tolerance * (1 if problem.family.is_canonical else 1e-5)
    solver = partial(
        newton,
        problem.rows,
        problem.family,
        tolerance=tolerance,
        max_iterations=control.max_iterations,
    )
    fit = solver(units, _start(problem, units) if start is None else start, count)
    coefs, converged = fit.coefs.copy(), fit.converged.copy()
    inner, sums = _off_the_edge(problem, units, coefs, fit.sums)
    root = inverse_root(sums.information)
    separated = fit.diverged & (not family.is_restricted)
    if (suspect := root.rank < width).any():
        # Separation can also show as a direction whose information has vanished on the way.
        root = inverse_root(problem.rows.total(_plain_gram, units)[0])
        separated |= suspect & (inverse_root(sums.information).rank < root.rank)
    separated &= not family.is_unbounded
    penalised = separated.copy()
    if not (problem.trusts_variance or family.has_dispersion or family.is_restricted):
        penalised |= is_biased(problem, units, coefs, inverse_root(sums.information).pseudo_inverse)
    # Jeffreys' prior grows without bound at the edge of a restricted link, and needs a known dispersion.
    is_firth = penalised & (not family.is_restricted and not family.has_dispersion)
    penalty = np.where((penalised & ~is_firth)[:, None, None], np.diag(weak_precision(problem)), 0.0)
    if penalised.any():
        chosen = only(units, penalised)
        weak = solver(chosen, zeros[penalised], count[penalised], precision=weak_precision(problem))
        coefs[penalised], converged[penalised] = weak.coefs, weak.converged
        if is_firth.any():
            coefs[penalised], converged[penalised] = fit_firth(
                problem, chosen, weak.coefs, root.null[penalised]
            )
        moved = expand(problem.rows, family, chosen, coefs[penalised])
        fit = replace(fit, sums=fit.sums.where(penalised, moved))
        inner, sums = _off_the_edge(problem, units, coefs, fit.sums)

    rows = by_unit(problem.totals.rows, units)
    df_resid = count - root.rank * (count / rows if problem.is_sampled else 1)
    dispersion = np.ones(len(count))
    if family.has_dispersion:
        dispersion = np.where(df_resid > 1e-9, sums.pearson / np.maximum(df_resid, 1e-9), np.nan)
    frame = Frame(coefs, inverse_root(sums.information + penalty).inverse, to_user)
    found = uncertainty(inner, units, frame, sums.pearson, root.rank, cov_type, separated)
    whole = by_unit(problem.totals.weight, units)
    at_edge = (whole if inner is problem else inner.rows.total(_weight, units)[0]) < (1 - 1e-12) * whole
    estimates = [
        UnprunedFit(
            coefs=coefs[u],
            cov=found.cov[u],
            null=root.null[u][:, : width - root.rank[u]],
            rank=int(root.rank[u]),
            dispersion=float(dispersion[u]),
            df=float(found.df[u]),
            cov_type=found.cov_type[u],
            separated=bool(separated[u]),
            separating_direction=fit.coefs[u] - coefs[u],
            converged=bool(converged[u]),
            passes=fit.passes,
            is_firth=bool(is_firth[u]),
            at_edge=bool(at_edge[u]),
            column_df=None if found.column_df is None else found.column_df[u],
            noise=0.0 if found.noise is None else float(found.noise[u]),
        )
        for u in range(len(count))
    ]
    return estimates, fit.sums


def _off_the_edge(problem: Problem, units: Ints, coefs: Floats, sums: Sums) -> tuple[Problem, Sums]:
    """The problem and its sums without the rows whose mean has reached the end of its range.

    Such a row has no variance, and its endless information would make the coefficients look certain.
    """
    if not (problem.family.is_restricted and problem.family.has_zeros):
        return problem, sums
    typical = problem.family.variance(
        by_unit(problem.totals.weighted_response, units) / by_unit(problem.totals.weight, units)
    )
    rows = MappedRows(problem.rows, partial(_without_edge, problem.family, coefs, _EDGE * typical))
    return replace(problem, rows=rows), expand(rows, problem.family, units, coefs)


def _without_edge(family: Family, coefs: Floats, least: Floats, block: Block) -> Block:
    inside = (
        family.variance(family.mean(block.predictor(coefs)))
        > least[block.unit_of_row()] + 1e-10 * family.has_trials
    )
    return replace(block, weight=block.weight * (inside | (family.variance(block.y) > 0)))


def _start(problem: Problem, units: Ints) -> Floats:
    """The null model; or, where that saves passes, a fit of every few rows."""
    count, family = problem.count(units), problem.family
    zeros = np.zeros((len(count), problem.basis.width))
    many = problem.totals.lines.sum() >= 2000 * max(zeros.size, 50)
    if not (many and problem.rows.is_local) or family.link is IDENTITY:
        return zeros
    thin = MemoryRows(problem.rows.collect(_thin, units), len(count))
    fit = newton(
        thin,
        family,
        thin.apart,
        zeros,
        count,
        precision=weak_precision(problem),
        tolerance=1e-2,
        max_iterations=8,
    )
    return fit.coefs * fit.converged[:, None]


def _thin(block: Block) -> Block:
    picks = [np.arange(span.start, span.stop, 12) for _, span in block.spans()]
    return block.take(np.concatenate(picks), block.units, np.cumsum([0, *map(len, picks)]))


def _plain_gram(block: Block) -> Parts:
    return (block.gram(block.weight),)


def _weight(block: Block) -> Parts:
    return (block.sum(block.weight),)
