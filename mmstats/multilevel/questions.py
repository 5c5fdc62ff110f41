"""The questions that are asked of the groups, each as a case of the one test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.engine.problem import Problem
from mmstats.engine.sums import Sums
from mmstats.inference.equality import Equality, each_alone
from mmstats.inference.groupwise import GroupScatter, family_scatter, measure_scatter, squared_scores
from mmstats.inference.outcomes import UNTESTED, Outcome
from mmstats.inference.own_fits import OwnFits
from mmstats.inference.ratio import Expansions, Question
from mmstats.inference.shuffles import Shuffled

# The parts into which `_narrowed` cuts the sets at each level.
_BRANCHES = 4


@dataclass(frozen=True, eq=False)
class GroupTests:
    """``sums`` has each group's expansion.

    The groups may differ in the working columns ``own``. ``spread`` is the variance of their intercepts, over
    the dispersion. ``searched`` is as in `MultilevelPlan`.
    """

    problem: Problem
    sums: Sums
    own: Ints
    spread: float
    null: str
    seed: int
    searched: int = 0
    _scatters: dict[tuple[bytes, bytes, bool], GroupScatter] = field(default_factory=dict)

    @property
    def slope_columns(self) -> Ints:
        return self.own[int(self.problem.basis.has_constant) :]

    @cached_property
    def whole(self) -> Equality:
        """All the coefficients that may differ."""
        return self._test(self.scatter(), Question(self._rows(self.own)))

    @cached_property
    def slopes(self) -> Equality | None:
        """The slopes, while each group has its own intercept."""
        question = self._question(self._rows(self.slope_columns))
        return self._test(self.scatter(), question) if len(self.slope_columns) else None

    @cached_property
    def intercepts(self) -> Equality | None:
        """The intercepts, while all groups share their slopes."""
        return self.intercepts_within(self.problem.rows.together)

    def intercepts_within(self, sets: Ints) -> Equality | None:
        """The intercepts within sets of groups that share their slopes."""
        if not self.problem.basis.has_constant:
            return None
        # The slope of a feature of the groups can only be learned from the other groups' intercepts.
        ties = 1 / (1 + self.spread * self.sums.information[:, 0, 0])
        question = Question(self._rows(self.own[:1]), sets=sets, ties=ties)
        return self._test(self._scatter(self.own[:1], sets, self.null == "chi2"), question)

    def of(self, contrasts: Floats) -> Equality:
        """Some orthonormal contrasts of the own columns, while the others are free. Shuffling would mix
        those, so it is not used."""
        return Equality(Expansions.of(self.scatter(), self._question(contrasts), self.problem.totals.count))

    def by_slopes(self, sets: Sequence[Ints]) -> list[Outcome]:
        """For each of these sets of slope columns, the outcome of "all the groups are alike in these"."""
        return list(map(self.among_all, _narrowed(self.slopes.expansions, sets))) if self.slopes else []

    def among_all(self, test: Equality | None) -> Outcome:
        """The outcome of "all the groups are alike"."""
        size = len(self.sums.at)
        return UNTESTED if test is None or size == 1 else test.run([each_alone(range(size))])[0]

    def scatter(self, trusting: bool | None = None) -> GroupScatter:
        """The variance about the groups' own fits: the family's if ``trusting``, by default as the tests."""
        trusting = self.null == "chi2" if trusting is None else trusting
        found = self._scatter(self.own, self.problem.rows.together, trusting)
        if np.isnan(found.pooled) and self.problem.basis.has_constant:
            return self._scatter(self.own[:1], self.problem.rows.together, trusting).widened(found.fits)
        return found

    def intercept_scatter(self) -> GroupScatter:
        """The variance about own intercepts and common slopes, as the tests have it."""
        return self._scatter(self.own[:1], self.problem.rows.together, self.null == "chi2")

    def _question(self, contrasts: Floats) -> Question:
        """Unless the intercept is tested, each group has its own.

        Given its number of events, a group's information on the slopes follows that number, and not what its
        shrunken intercept expects. So a group without events says nothing of them.
        """
        family, totals = self.problem.family, self.problem.totals
        if not self.problem.basis.has_constant or contrasts[:, 0].any():
            return Question(contrasts, of_intercept=self.problem.basis.has_constant)
        if not (family.counts_events and family.is_canonical):
            return Question(contrasts, True)
        observed = totals.weighted_response / totals.weight
        expected = observed - self.sums.score[:, 0] / totals.weight
        kept = family.variance(observed) / np.maximum(family.variance(expected), 1e-100)
        return Question(contrasts, True, kept * (1 + family.has_trials / np.maximum(totals.count - 1, 1)))

    def _scatter(self, own: Ints, sets: Ints, trusting: bool) -> GroupScatter:
        if (key := (own.tobytes(), sets.tobytes(), trusting)) not in self._scatters:
            stops = [term.stop for term in self.problem.basis.terms]
            terms = np.unique(np.searchsorted(stops, own, side="right"), return_inverse=True)[1]
            fits = OwnFits(self.sums, own, terms, sets)
            self._scatters[key] = (
                family_scatter(self.problem, fits)
                if trusting
                else measure_scatter(self.problem, fits, lambda: self._squares)
            )
        return self._scatters[key]

    @cached_property
    def _squares(self) -> Floats:
        return squared_scores(self.problem, self.sums.at, self.own)

    def _test(self, scatter: GroupScatter, question: Question) -> Equality:
        expansions = Expansions.of(scatter, question, self.problem.totals.count)
        return (
            Shuffled(self.problem, expansions, self.seed)
            if self.null == "permutation"
            else Equality(expansions)
        )

    def _rows(self, columns: Ints) -> Floats:
        return np.eye(self.problem.basis.width)[columns]


def _narrowed(whole: Expansions, sets: Sequence[Ints]) -> Iterator[Equality]:
    """The test of each set. Neighbours share the work of freeing all the other columns, so the time grows
    with the cube of the columns and not with their fourth power."""
    size = -(-len(sets) // _BRANCHES)
    for start in range(0, len(sets), max(size, 1)):
        part = whole.narrowed(np.unique(np.concatenate(some := sets[start : start + size])))
        yield from _narrowed(part, some) if len(some) > 1 else [Equality(part)]
