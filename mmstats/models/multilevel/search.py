"""Try each candidate column: do its groups share their slopes, and how much would parting them gain?"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import add_by, centring
from mmstats.engine.moments import by_cells, group_totals
from mmstats.engine.problem import Problem
from mmstats.engine.rows import RegroupedRows
from mmstats.engine.sums import expand
from mmstats.families import Family
from mmstats.inference.groupwise import inverse_sqrt
from mmstats.inference.outcomes import UNTESTED, HypothesisTest
from mmstats.models.multilevel.questions import GroupTests, curbed, working_columns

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
    test: HypothesisTest = UNTESTED
    gain: float = np.nan


def count_tried(candidates: Iterable[Candidate]) -> int:
    """How many could be tested."""
    return sum(not np.isnan(each.test.log_p) for each in candidates)


def ranked(candidates: Collection[Candidate], alpha: float) -> list[Candidate]:
    """With their p-values adjusted for their number. Those that pass come first, by their gain."""
    price = np.log(max(count_tried(candidates), 1))

    def rank(each: Candidate) -> tuple[bool, float, str]:
        passes = each.test.rejects(alpha)
        return (
            not passes,
            round(-each.gain if passes else np.nan_to_num(each.test.log_p, nan=1), 6),
            each.name,
        )

    return sorted(
        (
            replace(each, test=each.test.adjusted(np.minimum(each.test.log_p + price, 0)))
            for each in candidates
        ),
        key=rank,
    )


def survey_cells(problem: Problem, factors: CodedFactors, coefs: Floats) -> Floats:
    """One pass for all the candidates: each cell's rows, and its intercept's score and information at
    ``coefs``."""
    return by_cells(problem.rows, factors, partial(_at_fit, problem.family, coefs))


def _at_fit(family: Family, coefs: Floats, block: Block) -> Sequence[Floats]:
    terms = family.row_terms(block.predictors(coefs[None])[0], block.y)
    return (
        block.rows if block.sampled else block.count,
        block.weight * terms.score,
        block.weight * terms.weight,
    )


def with_own_intercepts(problem: Problem, coefs: Floats, cells: Floats, groups: Ints) -> Floats:
    """``coefs`` for each of these groups of ``cells``. Where a group's own intercept is far off, the
    expansion would say little of its slopes."""
    _, score, information = add_by(groups, cells, groups.max() + 1).T
    step = np.clip(score / (information + _RIDGE), -_LONGEST, _LONGEST)
    moves = (
        problem.basis.has_constant and not problem.family.link.has_units and np.abs(step).max() > _LEAST_STEP
    )
    return coefs + np.outer(step * moves, np.arange(len(coefs)) == 0)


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
    rows = RegroupedRows(problem.rows, factor, groups).materialised()
    bare = problem.bare_rows and RegroupedRows(problem.bare_rows, factor, groups)
    return replace(problem, rows=rows, bare_rows=bare, totals=group_totals(rows))


def try_candidate(
    problem: Problem, coefs: Floats, vary: frozenset[int] | None, null: str
) -> tuple[HypothesisTest, float]:
    """The test of the slopes of the terms that may ``vary``, and the gain, from each group's ``coefs``."""
    rows, own = problem.rows, working_columns(problem.basis, vary)
    if len(own) <= problem.basis.has_constant:
        return UNTESTED, np.nan
    tests = GroupTests(
        problem, curbed(problem, expand(rows, problem.family, rows.apart, coefs), own), own, 0.0, null, 0
    )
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
        level = sums.score[:, 0] + sums.information[:, 0, 0] * (sums.at[:, 0] - sums.at[:, 0].mean())
        weight = sums.information[:, 0, 0]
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
