"""The questions that are asked of the groups, each as a case of the one test.

Do all the groups agree: on their intercepts, on their slopes, and on each term?

Where each group's likelihood is expanded for the tests.

Its partially pooled fit is the pooled one where the groups are alike, which gives many tiny groups the score
test, and is near its own where it clearly differs. But at a group's own fit the ratio is Wald's, which fades
as events run out. Half way there, it is the likelihood ratio to a good approximation.

Groups whose features predict their outcomes perfectly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.basis import Basis
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import quick_root, solve, stays_below
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem
from mmstats.engine.rows import only
from mmstats.engine.sums import Sums, expand_some
from mmstats.families import Family
from mmstats.inference.equality import Equality, Shuffled, each_alone
from mmstats.inference.groupwise import GroupScatter, OwnFits, family_scatter, measure_scatter, squared_scores
from mmstats.inference.outcomes import UNTESTED, HypothesisTest
from mmstats.inference.ratio import Expansions, Question
from mmstats.models.multilevel.pooling import Pooling
from mmstats.runtime.lazy import cached_property
from mmstats.similarity import holm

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

    def by_slopes(self, sets: Sequence[Ints]) -> list[HypothesisTest]:
        """For each of these sets of slope columns, the outcome of "all the groups are alike in these"."""
        return list(map(self.among_all, _narrowed(self.slopes.expansions, sets))) if self.slopes else []

    def among_all(self, test: Equality | None) -> HypothesisTest:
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


class RootTests(NamedTuple):
    """The two tests share α by Holm's rule."""

    intercepts: HypothesisTest
    slopes: HypothesisTest


def root_tests(tests: GroupTests) -> RootTests:
    """If the groups won a search, the tests allow for the candidates instead."""
    outcomes = [tests.among_all(tests.intercepts), tests.among_all(tests.slopes)]
    log_p = [outcome.log_p for outcome in outcomes]
    adjusted = np.minimum(log_p + np.log(tests.searched), 0) if tests.searched else holm(log_p)
    return RootTests(*map(HypothesisTest.adjusted, outcomes, adjusted))


def term_tests(tests: GroupTests, roots: RootTests) -> dict[int, HypothesisTest]:
    """The test of each of the formula's terms that may vary, but the intercept, while the others are free.

    Combined terms have one test. Holm's rule gives half of α to the intercept, and half to these together.
    """
    basis = tests.problem.basis
    columns: dict[int, tuple[int, ...]] = {}
    for term, sources in zip(basis.terms, basis.sources, strict=True):
        for source in sources if term.start in tests.slope_columns else ():
            columns[source] = (*columns.get(source, ()), *range(term.start, term.stop))
    sets = sorted(set(columns.values()))
    outcomes = dict(zip(sets, tests.by_slopes(list(map(np.array, sets))), strict=True))
    log_p = holm([outcome.log_p for outcome in outcomes.values()])
    if not np.isnan(first := roots.intercepts.log_p):
        log_p = np.minimum(np.minimum(log_p + np.log(2), np.maximum(log_p, first + np.log(2))), 0)
    log_p = np.minimum(log_p + np.log(max(tests.searched, 1)), 0)
    adjusted = dict(zip(outcomes, log_p.tolist(), strict=True))
    return {source: outcomes[own].adjusted(adjusted[own]) for source, own in columns.items()}


def differing_columns(tests: GroupTests, terms: dict[int, HypothesisTest], alpha: float) -> Ints:
    """The slopes in which sets of groups are to differ: those of the terms that are shown to vary, and then
    of the likeliest others, until the rest together pass as shared. Correlated terms can hide each other."""
    ranked = sorted(terms, key=lambda term: np.nan_to_num(terms[term].log_p, nan=1))
    for size in range(max(sum(test.rejects(alpha) for test in terms.values()), 1), len(ranked)):
        rest = np.setdiff1d(tests.slope_columns, working_columns(tests.problem.basis, set(ranked[:size])))
        if not (len(rest) and tests.by_slopes([rest])[0].rejects_unadjusted(alpha)):
            return np.setdiff1d(tests.slope_columns, rest)
    return tests.slope_columns


def working_columns(basis: Basis, sources: frozenset[int] | set[int] | None) -> Ints:
    """The working columns of some of the formula's terms, or of all, with the terms marginal to them and the
    intercept. Without those, the result would depend on where the features are centred."""
    chosen = {t for t, own in enumerate(basis.sources) if sources is None or not sources.isdisjoint(own)}
    chosen |= {parent for t in chosen for parent in basis.terms[t].parents} | set(range(basis.has_constant))
    spans = (
        range(basis.terms[t].start, basis.terms[t].stop) for t in sorted(chosen) if not basis.terms[t].shared
    )
    return np.array([column for span in spans for column in span], dtype=np.intp)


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
