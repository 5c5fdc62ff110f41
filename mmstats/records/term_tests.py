"""The one test of each curve, each term with bins, each factor with many levels, and each combination."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.caching import cached_property
from mmstats.encoding.factors import Factor
from mmstats.engine.coded import CodedFactors
from mmstats.engine.linalg import solve
from mmstats.engine.problem import Problem
from mmstats.engine.sums import expand
from mmstats.engine.tallies import Tally, tally
from mmstats.inference.cell_tests import compare_cells, lumped
from mmstats.inference.estimate import Estimate
from mmstats.records.record import Record, TermTest
from mmstats.selection.credibility import Credibility
from mmstats.similarity import holm


def whole_term_tests(
    record: Record, problem: Problem, estimate: Estimate, coefs: Floats, levels: Credibility | None
) -> tuple[TermTest, ...]:
    """``estimate`` is the unpruned fit of ``problem``, with the working ``coefs``. No test reads anything
    that the response has chosen for its term."""
    design, wald, cov = record.design, record.wald(estimate), problem.moments.cov
    found = {(name,): [log_p] for name, log_p in _CellTests(record, problem, coefs, levels).run().items()}

    def add(columns: Ints, *contrasts: Floats) -> None:
        names = tuple(dict.fromkeys(record.per_column(record.term_names)[columns].tolist()))
        found.setdefault(names, []).extend(wald.log_p_of(columns, each) for each in contrasts)

    # Many cells or columns would dilute a line or a combination, where an effect is likeliest.
    for t, (factor, _) in design.layout.main_effects().items():
        if factor.curve and (parts := factor.curve.prior_roots()):
            columns = np.arange(design.terms[t].start, design.terms[t].stop)
            add(columns, parts[0].T @ cov[columns[:, None], columns])
    for each in (each for each in record.columns.sets if each.combined):
        columns = np.array(each.columns)
        combination = each.weights / record.columns.sd[columns] @ cov[columns[:, None], columns]
        add(columns, np.eye(len(columns)), combination[None])
    return tuple(TermTest(names, float(np.fmin.reduce(holm(log_p)))) for names, log_p in found.items())


@dataclass(frozen=True, eq=False)
class _CellTests:
    record: Record
    problem: Problem
    coefs: Floats
    levels: Credibility | None

    def run(self) -> dict[str, float]:
        design, found = self.record.design, {}
        if not design.tallied:
            return {}
        factors = CodedFactors(tuple(factor.n_cells for factor in design.tallied))
        sizes = np.array(tally(self.problem.rows, factors.sizes))
        for place, (factor, span) in enumerate(zip(design.tallied, factors.spans, strict=True)):
            ordered = bool(factor.curve or (factor.binning and factor.binning.ordered))
            given, null, others = self._without(place, factor)
            groups = lumped(self.problem, Tally(*sizes[:, span]), ordered)
            found[factor.expression.name] = compare_cells(given, place, groups, null, others).log_p
        return found

    def _without(self, place: int, factor: Factor) -> tuple[Problem, Floats, Bools]:
        """One step to the fit without a factor: its problem, its coefficients, and the columns to fit
        again."""
        design, problem, basis, levels = self.record.design, self.problem, self.problem.basis, self.levels
        if levels and place < len(design.coded):
            null, effects = levels.unpruned(without=place)
            return levels.given(effects), null, ~levels.problem.basis.shared_columns
        codes = {code for code, each in design.layout.factors.items() if each is factor}
        others = np.ones(basis.width, dtype=bool)
        for source in set(
            self.record.per_column(range(len(design.terms)))[list(design.layout.columns_of(codes))]
        ):
            others[basis.columns_of(source)] = False
        null, information = np.zeros(basis.width), self._information
        null[others] = solve(information[np.ix_(others, others)], (information @ self.coefs)[others])
        if levels:
            # The levels take up what they can of the term, as those of a factor nested in it do.
            whole = levels.with_columns or levels
            start = whole.ard.posterior.coefs[0] if levels is whole else self.coefs
            problem = replace(
                problem, rows=whole.factors.in_offset(problem.rows, whole.absorbed.pull @ (start - null))
            )
        return problem, null, others & ~basis.shared_columns

    @cached_property
    def _information(self) -> Floats:
        if self.levels:
            return (self.levels.with_columns or self.levels).absorbed.sums.information[0]
        rows = self.problem.rows
        return expand(rows, self.problem.family, rows.together, self.coefs[None]).information[0]
