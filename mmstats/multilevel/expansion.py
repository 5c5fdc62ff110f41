"""Where each group's likelihood is expanded for the tests.

Its partially pooled fit is the pooled one where the groups are alike, which gives many tiny groups the score
test, and is near its own where it clearly differs. But at a group's own fit the ratio is Wald's, which fades
as events run out. Half way there, it is the likelihood ratio to a good approximation.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import quick_root, stays_below
from mmstats.engine.problem import Problem
from mmstats.engine.rows import only
from mmstats.engine.sums import Sums, expand_some
from mmstats.families import Family
from mmstats.multilevel.pooling import Pooling

# A group goes back by at most this many standard errors, so that it can still be compared with its like.
_MOST_ERRORS = 1.5
# A smaller move in η changes no row's information by enough to matter.
_LEAST_MOVE = 0.03
# A trial whose η its group's fit determines with a smaller variance than this needs no curbing.
_LEAST_REACH = 0.5


def tested_sums(problem: Problem, pooling: Pooling) -> Sums:
    """The sums that the tests read."""
    return curbed(problem, _half_way(problem, pooling), pooling.evidence.own)


def curbed(problem: Problem, sums: Sums, own: Ints) -> Sums:
    """The sums, with what single trials need for a test of the columns ``own``."""
    family = problem.family
    if not family.has_trials or family.has_dispersion or problem.may_overdisperse:
        return sums
    inverse = quick_root(sums.information[:, own[:, None], own]).pseudo_inverse
    if not (
        chosen := ~stays_below(inverse, problem.radius, _LEAST_REACH * (not family.link.has_units))
    ).any():
        return sums
    curbing, information = (
        partial(_curbing, family, sums.at[chosen], own, inverse[chosen]),
        sums.information.copy(),
    )
    information[chosen] += problem.rows.total(curbing, only(problem.rows.apart, chosen))[0]
    return replace(sums, information=information)


def _curbing(family: Family, coefs: Floats, own: Ints, inverse: Floats, block: Block) -> Parts:
    """The information that keeps a trial from gaining more than its whole deviance. The expansion alone
    would credit an improbable outcome in a tiny group with its Pearson χ², which has no bound."""
    eta, reach = block.predictor(coefs), block.select(own).quadratic(inverse)
    extra, far = np.zeros(len(eta)), np.flatnonzero(reach > _LEAST_REACH * (not family.link.has_units))
    for outcome, share in ((0.0, 1 - block.y[far]), (1.0, block.y[far])):
        y = np.full(len(far), outcome)
        needed = family.row_terms(eta[far], y).score ** 2 / (
            family.deviance(family.within_range(eta[far]), y) + 1e-100
        )
        extra[far] += share * np.fmax(needed - 1 / reach[far], 0)
    return (
        block.gram(block.weight * extra)
        if extra.any()
        else np.zeros((len(block.units), block.width, block.width)),
    )


def _half_way(problem: Problem, pooling: Pooling) -> Sums:
    """The pooling's sums, with no group much more than half way from the pooled fit to its own."""
    sums, point, family = pooling.evidence.sums, pooling.posterior, problem.family
    if family.is_linear:
        return sums
    away = (sums.at - np.average(sums.at, axis=0, weights=problem.totals.count)) * point.spread.any(axis=0)
    size = np.vecdot(away, np.matvec(sums.information, away)) + 1e-100
    # In multiples of that distance: where the group's own fit lies, a standard error, and where it should be.
    own, error = 1 + np.maximum(np.vecdot(away, sums.score), 0) / size, np.sqrt(point.dispersion / size)
    wanted = own / 2
    if family.has_zeros and not family.link.has_units:
        # Without events, its own fit is infinitely far, and its ratio is largest one unit of η away.
        wanted = np.minimum(wanted, 1 / (np.linalg.norm(away, axis=1) + 1e-100))
    back = away * np.clip(1 - np.maximum(wanted, own - _MOST_ERRORS * error), 0, 1)[:, None]
    moved = np.linalg.norm(back, axis=1) > _LEAST_MOVE * (not family.link.has_units)
    if not moved.any():
        return sums
    tried = sums.where(
        moved, expand_some(problem.rows, family, problem.rows.apart, sums.at - back, moved, sums)
    )
    # Under a restricted link, the way back can take a mean out of range.
    failed = ~np.isfinite(tried.loss + tried.information.sum(axis=(1, 2)))
    return tried.where(failed, sums.take(failed))
