"""Groups whose features predict their outcomes perfectly."""

import numpy as np

from mmstats.arrays import Bools
from mmstats.engine.linalg import solve
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem
from mmstats.engine.rows import only
from mmstats.engine.sums import Sums

# One Newton step takes a quarter or more off a separated group's loss, so only groups near that are fitted.
_SUSPECT_SHARE = 0.15


def separated_groups(problem: Problem, sums: Sums) -> Bools:
    """Which groups, with both outcomes and more rows than columns, are completely separated by themselves."""
    totals, separated = problem.totals, np.zeros(problem.rows.n_groups, dtype=bool)
    if not problem.family.has_trials:
        return separated
    suspect = np.vecdot(sums.score, solve(sums.information, sums.score)) / 2 >= _SUSPECT_SHARE * sums.loss
    suspect &= (totals.response > 0) & (totals.response < totals.count) & (totals.count > problem.basis.width)
    if suspect.any():
        units, count = only(problem.rows.apart, suspect), totals.count[suspect]
        fit = newton(
            problem.rows, problem.family, units, sums.at[suspect], count, tolerance=1e-2, max_iterations=12
        )
        # A single row on the wrong side of the line would cost ln 2.
        separated[suspect] = fit.sums.loss < np.log(2) * np.minimum(totals.weight / totals.lines, 1)[suspect]
    return separated
