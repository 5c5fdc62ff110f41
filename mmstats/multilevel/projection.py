"""From the groups' partially pooled coefficients to those of merged models.

The models minimise Σ (w − w_g)ᵀH_g(w − w_g) over their groups: a refit on the merged rows would learn the
very noise that chose the partition. The result is linear in the groups' deviations δ_g, which gives its
variance.
"""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.engine.linalg import add_by, solve, trace, with_ridge
from mmstats.engine.sums import Sums
from mmstats.multilevel.pooling import Pooling

# A direction in which a set has less than this share of its average information is one that it lacks.
_LACKING = 0.01


@dataclass(frozen=True, eq=False)
class Projection:
    """Its arrays cover the own columns alone.

    A set's slopes are the sum of its groups' ``slopes``·δ. A model's prediction for its mean row is the sum
    of its groups' ``weights``·δ, which is 0 if the intercept does not vary. ``shift`` moves the slopes that
    vary between groups but that all sets share. ``targets`` are the δ.
    """

    pooling: Pooling
    sets: Ints
    assignment: Ints
    slopes: Floats
    weights: Floats
    shift: Floats
    targets: Floats

    @classmethod
    def of(
        cls,
        pooling: Pooling,
        has_constant: bool,
        sets: Ints,
        assignment: Ints,
        apart: Ints,
        by_group: bool,
        around: Sums | None = None,
    ) -> "Projection":
        """The sets differ in the working columns ``apart``. With ``by_group``, each group has its own
        intercept while the slopes are found, so that the intercepts' merging does not move them. Given sums
        ``around`` other coefficients, it projects where the groups' Newton steps from there lead."""
        own, point = pooling.evidence.own, pooling.posterior
        information = with_ridge((around or pooling.evidence.sums).information[:, own[:, None], own])
        targets, spread = point.deviations[:, own], point.spread[:, own].mean(axis=0)
        varies, weights = spread > 0, np.zeros(information.shape[:2])
        ridge = _floor(information, sets, spread * (own >= has_constant))
        information = information + ridge
        if around:
            here = (around.at - point.common.mean)[:, own]
            pull = around.score[:, own] + np.matvec(ridge, targets - here)
            targets = here + np.linalg.solve(information, pull[:, :, None])[..., 0]
        if has_constant and varies[0]:
            row = information[:, 0]
            weights = row / np.bincount(assignment, row[:, 0])[assignment, None]
            cell = row if by_group else add_by(assignment, row, int(assignment.max()) + 1)[assignment]
            information = information - cell[:, :, None] * (row / cell[:, :1])[:, None, :]
        varies[: int(has_constant)] = False
        free, size = np.flatnonzero(varies & np.isin(own, apart)), int(sets.max()) + 1
        totals, slopes = add_by(sets, information, size), np.zeros_like(information)
        slopes[:, free] = np.linalg.solve(totals[:, free[:, None], free][sets], information[:, free])
        left, shift = information - totals[sets] @ slopes, np.zeros(len(own))
        if len(tied := np.flatnonzero(varies & ~np.isin(own, apart))):
            pull = np.matvec(left, targets).sum(axis=0)
            shift[tied] = solve(left.sum(axis=0)[tied[:, None], tied], pull[tied])
        return cls(pooling, sets, assignment, slopes, weights, shift, targets)

    @property
    def differing(self) -> Ints:
        """The working columns in which the models differ."""
        marks = np.abs(self.slopes).max(axis=(0, 2)) * self.sets.any() > 0
        marks[0] |= self.weights.any() and self.assignment.any()
        return self.pooling.evidence.own[marks]

    def coefs(self) -> Floats:
        """Models × all the columns."""
        point, own = self.pooling.posterior, self.pooling.evidence.own
        coefs = np.tile(point.common.mean, (len(self._turns), 1))
        coefs[:, own] += self.shift + self.apply(self._deviations[:, :, None])[:, :, 0]
        return coefs

    def own_intercepts(self) -> Floats:
        """How far each group's intercept lies from its model's, once it has made up for its model's
        slopes."""
        if not self.weights.any():
            return np.zeros(len(self.sets))
        left = self._deviations - self.apply(self._deviations[:, :, None])[self.assignment, :, 0]
        return np.vecdot(self.weights, left) / self.weights[:, 0]

    def apply(self, values: Floats) -> Floats:
        """Each model's share of ``values`` (groups × own × any number)."""
        shares = self._turns @ self._by_set(self.slopes @ values)
        shares[:, 0] += self._by_model(np.vecmat(self.weights, values))
        return shares

    def variance(self, covs: Floats) -> Floats:
        """The variance of `apply`, for independent values with these covariances."""
        reach = np.matvec(covs, self.weights)
        total = self._turns @ self._by_set(self.slopes @ covs @ self.slopes.mT) @ self._turns.mT
        cross = np.matvec(self._turns, self._by_model(np.matvec(self.slopes, reach)))
        total[:, 0] += cross
        total[:, :, 0] += cross
        total[:, 0, 0] += self._by_model(np.vecdot(self.weights, reach))
        return total

    def hats(self) -> Floats:
        """The derivative of each model's coefficients in its own true ones."""
        point, own = self.pooling.posterior, self.pooling.evidence.own
        pulled = point.spread[:, own, None] * point.damped[:, own]
        direct = self._turns @ self._by_model(self.slopes @ pulled)
        direct[:, 0] += self._by_model(np.vecmat(self.weights, pulled))
        hats = point.common.full_cov() @ self._by_model(point.damped)
        hats[:, own] += direct - direct @ hats
        return hats

    @cached_property
    def _deviations(self) -> Floats:
        return self.targets - self.shift

    @cached_property
    def _turns(self) -> Floats:
        """For each model, what a change of slopes does to all its coefficients, with its mean row held."""
        means = self._by_model(self.weights)
        turns = np.tile(np.eye(means.shape[1]), (len(means), 1, 1))
        turns[:, 0] -= means
        return turns

    def _by_model(self, values: Floats) -> Floats:
        return add_by(self.assignment, values, int(self.assignment.max()) + 1)

    def _by_set(self, values: Floats) -> Floats:
        """The sum over each model's set."""
        member = np.unique(self.assignment, return_index=True)[1]
        return add_by(self.sets, values, int(self.sets.max()) + 1)[self.sets[member]]


def _floor(information: Floats, sets: Ints, spread: Floats) -> Floats:
    """Each group's share of what keeps its set's slopes to their prior in the directions that it lacks. Else
    the effect of an absent level could take any value, to stand in for an intercept."""
    root, sizes = np.sqrt(spread), trace(information)
    totals = add_by(sets, information, int(sets.max()) + 1) * np.outer(root, root)
    values, axes = np.linalg.eigh(totals)
    least = np.minimum(_LACKING * trace(totals) / np.maximum(np.count_nonzero(root), 1), 1)
    axes = axes * np.divide(1, root, out=0 * root, where=root > 0)[:, None]
    ridge = axes * np.maximum(least[:, None] - values, 0)[:, None, :] @ axes.mT
    return ridge[sets] * (sizes / np.bincount(sets, sizes)[sets])[:, None, None]
