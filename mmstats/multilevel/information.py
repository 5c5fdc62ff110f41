"""How much each group's rows can show of a difference between it and other groups."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by, inverse_root, trace
from mmstats.multilevel.questions import GroupTests


@dataclass(frozen=True, eq=False)
class GroupInformation:
    """A row a group, with one column for the intercept and one for a typical standardised slope.

    ``own`` is the information at unit dispersion. ``among_all`` and ``in_model`` are what is left of it for a
    difference, once coefficients common to all groups, or to those that share them with it, are fitted.
    Little is left if its features are unlike theirs. The tests take the variance for ``dispersions`` times
    the family's, on ``df`` degrees of freedom. ``slopes`` counts the slopes that may differ.
    """

    own: Floats
    among_all: Floats
    in_model: Floats
    dispersions: Floats
    df: Floats
    slopes: int


def group_information(tests: GroupTests, assignment: Ints, sets: Ints) -> GroupInformation:
    """``sets`` are those of the groups that share their slopes."""
    information, first, slopes = tests.sums.information, tests.problem.basis.has_constant, tests.slope_columns
    own = np.einsum("gjj->gj", information)

    def left(owner: Ints) -> Floats:
        root = inverse_root(add_by(owner, information, int(owner.max()) + 1)).inverse
        kept = own - ((information @ root[owner]) ** 2).sum(axis=2)
        return np.where(kept > 1e-9 * own, kept, 0)

    def typical(of_intercept: Floats, of_slopes: Floats) -> Floats:
        return np.column_stack(
            [of_intercept[:, 0] * first, of_slopes[:, slopes].sum(axis=1) / max(len(slopes), 1)]
        )

    scatters = tests.intercept_scatter() if first else tests.scatter(), tests.scatter()
    dispersions = []
    for scatter, span in zip(scatters, (slice(1), slice(int(first), None)), strict=True):
        given = trace(scatter.fits.information[:, span, span])
        ratio = trace(scatter.cautious(scatter.fits.information)[:, span, span]) / (given + 1e-300)
        dispersions.append(np.where(given > 0, ratio, scatter.pooled))
    among_all = left(0 * sets)
    return GroupInformation(
        *(typical(own, own), typical(among_all, among_all), typical(left(assignment), left(sets))),
        *(np.column_stack(dispersions), np.column_stack([scatter.df for scatter in scatters]), len(slopes)),
    )
