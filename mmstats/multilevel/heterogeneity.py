"""Do all the groups agree: on their intercepts, on their slopes, and on each term?"""

from typing import NamedTuple

import numpy as np

from mmstats.arrays import Ints
from mmstats.engine.basis import Basis
from mmstats.inference.outcomes import UNTESTED, Adjusted
from mmstats.multilevel.questions import GroupTests
from mmstats.similarity import holm


class RootTests(NamedTuple):
    """The two tests share α by Holm's rule."""

    intercepts: Adjusted
    slopes: Adjusted


def root_tests(tests: GroupTests) -> RootTests:
    """If the groups won a search, the tests allow for the candidates instead."""
    outcomes = [tests.among_all(tests.intercepts), tests.among_all(tests.slopes)]
    log_p = [outcome.log_p for outcome in outcomes]
    adjusted = np.minimum(log_p + np.log(tests.searched), 0) if tests.searched else holm(log_p)
    return RootTests(*map(Adjusted, outcomes, adjusted.tolist()))


def term_tests(tests: GroupTests, roots: RootTests) -> dict[int, Adjusted]:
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
    if not np.isnan(first := roots.intercepts.outcome.log_p):
        log_p = np.minimum(np.minimum(log_p + np.log(2), np.maximum(log_p, first + np.log(2))), 0)
    log_p = np.minimum(log_p + np.log(max(tests.searched, 1)), 0)
    adjusted = dict(zip(outcomes, log_p.tolist(), strict=True))
    return {source: Adjusted(outcomes.get(own, UNTESTED), adjusted[own]) for source, own in columns.items()}


def differing_columns(tests: GroupTests, terms: dict[int, Adjusted], alpha: float) -> Ints:
    """The slopes in which sets of groups are to differ: those of the terms that are shown to vary, and then
    of the likeliest others, until the rest together pass as shared. Correlated terms can hide each other."""
    ranked = sorted(terms, key=lambda term: np.nan_to_num(terms[term].outcome.log_p, nan=1))
    for size in range(max(sum(test.rejects(alpha) for test in terms.values()), 1), len(ranked)):
        rest = np.setdiff1d(tests.slope_columns, working_columns(tests.problem.basis, set(ranked[:size])))
        if not (len(rest) and tests.by_slopes([rest])[0].rejects(alpha)):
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
