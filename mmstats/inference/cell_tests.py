"""Does a factor, or a feature cut into fine bins, have any effect? This is the test of groups, of its
cells."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.moments import group_totals
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows, RegroupedRows
from mmstats.engine.sums import expand
from mmstats.engine.tallies import Tally
from mmstats.inference.equality import Equality, each_alone
from mmstats.inference.groupwise import measure_scatter
from mmstats.inference.outcomes import UNTESTED, Outcome
from mmstats.inference.own_fits import OwnFits
from mmstats.inference.ratio import Expansions, Question

# Each cell has a matrix of columns × columns. Past so many numbers the other terms are held, which is
# cautious.
_MOST_NUMBERS = 2e6
# With fewer rows a cell cannot show its own variance, and with fewer expected events its score is far from
# normal.
_FEWEST_ROWS, _FEWEST_EVENTS = 10, 2


def compare_cells(problem: Problem, factor: int, groups: Ints, coefs: Floats, others: Bools) -> Outcome:
    """The score test that these ``groups`` of the cells of one of the blocks' factors share their intercept.

    ``coefs`` are those of a fit without the factor, whose columns are the ``others``.
    """
    if not groups.any() or not problem.basis.has_constant:
        return UNTESTED
    columns = np.flatnonzero(others)[: None if groups.max() * others.sum() ** 2 <= _MOST_NUMBERS else 1]
    rows = RegroupedRows(MappedRows(problem.rows, partial(_at_fit, coefs, columns)), factor, groups)
    problem, first = replace(problem, rows=rows, totals=group_totals(rows)), np.zeros(1, dtype=np.intp)
    sums = expand(rows, problem.family, rows.apart, np.zeros((rows.n_groups, len(columns))))
    if not np.isfinite(sums.loss + sums.information.sum(axis=(1, 2))).all():
        # Under a restricted link, leaving the term out can take a mean out of range.
        return UNTESTED
    scatter = measure_scatter(problem, OwnFits(sums, first, first, rows.together))
    test = Equality(Expansions.of(scatter, Question(np.eye(1, len(columns))), problem.totals.count))
    return test.run([each_alone(range(rows.n_groups))])[0]


def lumped(problem: Problem, sizes: Tally, ordered: bool) -> Ints:
    """Each cell's group. Small cells go together: with their neighbours if they are ``ordered``, and else
    with others of their size. The response has no say but through its total."""
    family, totals = problem.family, problem.totals
    events = totals.response.sum()
    events = min(events, totals.count.sum() - events) if family.has_trials else events
    enough = sizes.rows / _FEWEST_ROWS
    if family.counts_events and not family.has_dispersion:
        enough = np.minimum(enough, sizes.cases / sizes.cases.sum() * events / _FEWEST_EVENTS)
    # Each step is at most a whole group, and there are always a few of those.
    steps = np.minimum(np.maximum(enough, 4 * sizes.cases / sizes.cases.sum()), 1)
    order = np.arange(len(steps)) if ordered else np.argsort(steps, kind="stable")
    ends = np.cumsum(steps[order])
    places = np.maximum(np.floor(ends[-1] - ends + 1e-9), 0).clip(max=np.floor(ends[-1] + 1e-9) - 1)
    return np.unique(places, return_inverse=True)[1][np.argsort(order)]


def _at_fit(coefs: Floats, columns: Ints, block: Block) -> Block:
    return replace(block, offset=block.predictors(coefs[None])[0]).select(columns)
