"""Try each candidate column: do its groups share their slopes, and how much would parting them gain?"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.moments import group_totals
from mmstats.engine.problem import Problem
from mmstats.engine.rows import RegroupedRows
from mmstats.engine.sums import expand
from mmstats.inference.outcomes import UNTESTED, Outcome
from mmstats.inference.own_fits import inverse_sqrt
from mmstats.inference.ratio import centring
from mmstats.multilevel.expansion import curbed
from mmstats.multilevel.heterogeneity import working_columns
from mmstats.multilevel.questions import GroupTests

# A factor's other levels make one group, as do those with too few rows to show their own slopes.
_MOST_GROUPS, _FEWEST_ROWS = 50, 20
# A step in an intercept has a prior variance of 1. It is taken only if it matters, and as far as it holds.
_RIDGE, _LEAST_STEP, _LONGEST = 1.0, 0.3, 2.0
# Prior variances to try, in units of an average group's sampling variance.
_VARIANCES = np.geomspace(0.01, 1e4, 31)


@dataclass(frozen=True)
class Candidate:
    """A column with the test of its groups' slopes. ``gain`` is in log evidence."""

    name: str
    n_groups: int
    outcome: Outcome = UNTESTED
    log_p_adjusted: float = np.nan
    gain: float = np.nan


def candidate_groups(sizes: Floats, free: int, ordered: bool) -> Ints:
    """Each cell's group, given its rows. Of the first ``free``, small ones go together: with a neighbour if
    they are ``ordered``."""
    own = sizes[:free]
    large = (own >= _FEWEST_ROWS) & (own > np.sort(np.pad(own, (_MOST_GROUPS + 1, 0)))[-_MOST_GROUPS - 1])
    places = np.maximum(np.cumsum(large), 1) if ordered else np.where(large, np.arange(free), free)
    places = np.append(places, free + 1 + np.arange(len(sizes) - free))
    # Rows of no weight can leave a group empty. It joins the one before it.
    return np.maximum(np.cumsum(np.bincount(places, sizes) > 0) - 1, 0)[places]


def by_candidate(problem: Problem, factor: int, groups: Ints) -> Problem:
    """The problem whose groups are these of the cells of one of the blocks' factors."""
    rows = RegroupedRows(problem.rows, factor, groups).held()
    bare = problem.bare_rows and RegroupedRows(problem.bare_rows, factor, groups)
    return replace(problem, rows=rows, bare_rows=bare, totals=group_totals(rows))


def try_candidate(
    problem: Problem, coefs: Floats, vary: frozenset[int] | None, null: str
) -> tuple[Outcome, float]:
    """The test of the slopes of the terms that may ``vary``, and the gain, from one model's ``coefs``."""
    rows, family, own = problem.rows, problem.family, working_columns(problem.basis, vary)
    if len(own) <= problem.basis.has_constant:
        return UNTESTED, np.nan
    sums = expand(rows, family, rows.apart, np.tile(coefs, (rows.n_groups, 1)))
    if problem.basis.has_constant and not family.link.has_units:
        # Where a group's own intercept is far off, the expansion says little of its slopes.
        step = np.clip(sums.score[:, 0] / (sums.information[:, 0, 0] + _RIDGE), -_LONGEST, _LONGEST)
        if np.abs(step).max() > _LEAST_STEP:
            sums = expand(rows, family, rows.apart, sums.at + np.outer(step, np.arange(len(coefs)) == 0))
    tests = GroupTests(problem, curbed(problem, sums, own), own, 0.0, null, 0)
    return tests.among_all(tests.slopes), _gain(tests)


def _gain(tests: GroupTests) -> float:
    """The log evidence that variation between the groups gains, on axes that are uncorrelated in all the
    rows. Each axis has its own variance, and pays 1 for it."""
    sums, own, slopes = tests.sums, tests.own, tests.slope_columns
    lift = (
        centring(sums.information)
        if tests.problem.basis.has_constant
        else np.broadcast_to(np.eye(sums.at.shape[1]), sums.information.shape)
    )
    within = (sums.information @ lift)[:, slopes[:, None], slopes]
    total = within.sum(axis=0)
    # A column that is constant within the groups has only rounding left, so the scale is that before
    # centring.
    sizes = np.sqrt(np.einsum("gjj->j", sums.information)[slopes]) + 1e-100
    axes = inverse_sqrt(total / np.outer(sizes, sizes), 1e-9) / sizes[:, None]
    information = np.einsum("gjk,jk->gk", within @ axes, axes)
    score = np.vecmat(sums.target, lift)[:, slopes]
    score = (score - within @ (axes @ (score.sum(axis=0) @ axes))) @ axes
    if len(own) > len(slopes):
        level, weight = (
            sums.score[:, 0] + sums.information[:, 0, 0] * (sums.at[:, 0] - sums.at[:, 0].mean()),
            sums.information[:, 0, 0],
        )
        score = np.column_stack(
            [score, (level - weight * level.sum() / weight.sum()) / np.sqrt(weight.sum())]
        )
        information = np.column_stack([information, weight / weight.sum()])
    variances = _VARIANCES[:, None, None] * len(score)
    left = np.maximum(information * (1 - information), 0)
    gains = score**2 / tests.scatter().pooled * variances / (1 + variances * information) - np.log1p(
        variances * left
    )
    return float(np.maximum(gains.sum(axis=1).max(axis=0) / 2 - 1, 0).sum())
