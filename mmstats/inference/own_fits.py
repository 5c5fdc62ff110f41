"""The fits in which each group has its own coefficients: the alternative of the test of groups."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.engine.linalg import add_by, inverse_root, trace
from mmstats.engine.sums import Sums
from mmstats.inference.scatter import Frame

# With less than this share of a group's information, a direction is not estimable from its rows.
NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class OwnFits:
    """Each group has its own coefficients in the columns ``own``, and shares the others within its one of
    ``sets``. ``terms`` numbers the term of each own column.

    All is read from the expansions, so a separated group needs no special care.
    """

    sums: Sums
    own: Ints
    terms: Ints
    sets: Ints

    @cached_property
    def information(self) -> Floats:
        """Groups × own × own."""
        return self.sums.information[:, self.own[:, None], self.own]

    @cached_property
    def roots(self) -> tuple[Floats, Floats]:
        """Roots of that information and of its inverse, on axes that are alike in all groups."""
        total = self.information.sum(axis=0)
        whole = inverse_root(total).inverse
        part = whole.T @ self.information @ whole
        inverse = whole @ inverse_sqrt(part, NEGLIGIBLE * trace(part))
        return self.information @ inverse, inverse

    @cached_property
    def frame(self) -> Frame:
        sums, size = self.sums, int(self.sets.max()) + 1
        columns = np.eye(sums.at.shape[1])
        own, shared = columns[:, self.own] @ self.roots[1], np.delete(columns, self.own, axis=1)
        lift = shared - own @ (own.mT @ sums.information @ shared)
        rest = add_by(self.sets, lift.mT @ sums.information @ lift, size)
        least = 1e-13 * add_by(self.sets, trace(sums.information), size)
        common = lift @ inverse_root(rest, least=least).inverse[self.sets]
        coefs = np.matvec(own, np.vecmat(sums.target, own))
        coefs += np.matvec(common, add_by(self.sets, np.vecmat(sums.target, common), size)[self.sets])
        root = np.concatenate([own, common], axis=2)
        return Frame(sums.at, root, columns[self.own], coefs - sums.at, len(self.own))

    @property
    def leverage(self) -> Floats:
        """The degrees of freedom that each group's rows give to the fits."""
        return trace(self.frame.root.mT @ self.sums.information, self.frame.root)

    @property
    def squares(self) -> Floats:
        """Each group's Pearson χ², without what rounding leaves of none."""
        assert self.frame.step is not None
        squares = self.sums.pearson + 2 * self.sums.rise(self.sums.at + self.frame.step)
        return np.where(squares > 1e-12 * self.sums.pearson, squares, 0)


def inverse_sqrt(matrices: Floats, least: Floats | float) -> Floats:
    """The symmetric root of each pseudo-inverse."""
    root = inverse_root(matrices, least=least + 1e-280).inverse
    return root / (np.linalg.norm(root, axis=-2, keepdims=True) + 1e-300) @ root.mT


def without_rounding(df: Floats) -> Floats:
    """Degrees of freedom, made whole where only rounding hinders it, since some rules turn on 0, 1 or 2."""
    return np.maximum(np.where(np.abs(df - np.rint(df)) > 1e-6, df, np.rint(df)), 0)
