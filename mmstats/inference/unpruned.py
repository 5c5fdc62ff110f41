"""The fit that intervals and tests come from: maximum likelihood or, where events are few, Firth's."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import Root, inverse_root
from mmstats.engine.newton import NewtonFit, newton
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import only
from mmstats.engine.starts import near_start
from mmstats.engine.sums import Sums, expand
from mmstats.inference.boundary import interior
from mmstats.inference.covariance import resolved, uncertainty
from mmstats.inference.firth import fit_firth, is_biased
from mmstats.inference.scatter import Frame

# A standard deviation of 2.5 in η for each standard deviation of a term, and of 10 for the intercept.
WEAK_PRECISION = 1 / 2.5**2
WEAK_INTERCEPT_PRECISION = 1 / 10**2


@dataclass(frozen=True)
class UnprunedFit:
    """One unit's unpruned fit, in working coordinates.

    ``cov`` includes the dispersion, and is NaN where the data cannot estimate that. The columns of ``null``
    are the directions that are not estimable from the unit's rows. ``df``, ``column_df`` and ``noise`` are as
    in `Uncertainty`. Under separation, ``separating_direction`` is the direction in which the likelihood
    keeps rising. One that ``is_pooled`` comes from the partial pooling of groups. One that is ``pending``
    only stands in, with its kind of covariance, for a fit that has yet to be made.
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
    is_pooled: bool = False
    pending: bool = False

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
            rank=int(root.rank[u]),
            dispersion=float(found.dispersion[u]) if family.has_dispersion else 1.0,
            df=float(found.df[u]),
            cov_type=found.cov_type[u],
            separated=bool(separated[u]),
            separating_direction=fit.coefs[u] - coefs[u],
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


def pending_fit(problem: Problem, coefs: Floats, cov_type: str) -> UnprunedFit:
    """The stand-in for an unpruned fit that will start from these coefficients."""
    width, kind = len(coefs), resolved(problem, cov_type)
    df = problem.totals.rows.sum() if kind in ("HC2", "cluster") or problem.family.has_dispersion else np.inf
    unknown, none = np.full((width, width), np.nan), np.zeros((width, 0))
    return UnprunedFit(coefs, unknown, none, width, 1.0, df, kind, False, 0 * coefs, True, 0, pending=True)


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
