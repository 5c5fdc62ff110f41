"""Tests of "these sets of groups share one model", many to a pass."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.copies import COPY_CELLS, gather, stack
from mmstats.engine.linalg import add_by, solve, with_ridge
from mmstats.engine.newton import newton, rough_tolerance
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows, Rows
from mmstats.engine.sums import Sums, expand
from mmstats.engine.weights import as_lines
from mmstats.inference.outcomes import Outcome
from mmstats.inference.robust import Contrast, robust_log_p
from mmstats.inference.shuffles import shuffles
from mmstats.similarity.tails import chi2_logsf, f_logsf

Groups = tuple[int, ...]
Hypothesis = Sequence[Groups]
_Batch = tuple[list[Hypothesis], Rows, Ints]

# The shares of alpha that are spent on shifts of the intercept alone, and on a gross shift in one unit.
INTERCEPT_SHARE = 0.2
_LONE_SHARE = 0.03
# A permutation test stops once this many shuffles have matched the data (Besag and Clifford's rule).
_ENOUGH_EXCEEDANCES = 20


class EqualityTests:
    """Runs tests on the rows and remembers them. ``sums`` holds each group's expansion near its own fit."""

    def __init__(self, problem: Problem, sums: Sums, null: str, seed: int) -> None:
        self.problem, self.sums, self.null, self.seed = problem, sums, null, seed
        self.known: dict[frozenset[Groups], Outcome] = {}
        self.fitted: dict[frozenset[int], Floats] = {}
        self._target = sums.target

    def run(self, hypotheses: Sequence[Hypothesis]) -> list[Outcome]:
        """The outcome of each hypothesis. Its parts must be sorted, and must not overlap each other."""
        new = list({frozenset(h): h for h in hypotheses if frozenset(h) not in self.known}.values())
        for batch, rows, units in self._batches(new):
            self.known.update(zip(map(frozenset, batch), self._test(batch, rows, units), strict=True))
        return [self.known[frozenset(hypothesis)] for hypothesis in hypotheses]

    def add(self, values: Floats, parts: Sequence[Groups]) -> Floats:
        """Add up one value a group into one a part."""
        return np.add.reduceat(values[np.concatenate(parts)], np.cumsum([0, *map(len, parts[:-1])]))

    def _batches(self, hypotheses: list[Hypothesis]) -> Iterator[_Batch]:
        """Hypotheses that can share their passes, with the rows and units for those."""
        problem = self.problem
        small = problem.totals.lines.sum() * problem.basis.width < COPY_CELLS / 4
        # On small data the passes' overhead is the whole cost, so overlapping tests get copies of the rows.
        if len(hypotheses) > 2 and small and problem.rows.is_local:
            return self._copied_batches(hypotheses)
        return self._disjoint_batches(hypotheses)

    def _copied_batches(self, hypotheses: list[Hypothesis]) -> Iterator[_Batch]:
        """Each part gets its own copy of its groups' rows."""
        lines, width, edges = self.problem.totals.lines, self.problem.basis.width, self._everything.edges
        cells = np.cumsum([(lines[np.concatenate(h)].sum() + len(h) * 8 * width) * width for h in hypotheses])
        for chunk in np.unique(cells // COPY_CELLS):
            batch = [hypotheses[i] for i in np.flatnonzero(cells // COPY_CELLS == chunk)]
            picks = [
                np.concatenate([np.arange(edges[g], edges[g + 1]) for g in part]) for h in batch for part in h
            ]
            yield batch, stack(self._everything, picks), np.arange(len(picks))

    def _disjoint_batches(self, hypotheses: list[Hypothesis]) -> Iterator[_Batch]:
        """Hypotheses that have no group in common are tested on the rows as they are."""
        rows = self.problem.rows
        batches: list[tuple[list[Hypothesis], set[int]]] = []
        for hypothesis in hypotheses:
            groups = {group for part in hypothesis for group in part}
            home = next((batch for batch in batches if batch[1].isdisjoint(groups)), None)
            if home is None:
                batches.append(home := ([], set()))
            home[0].append(hypothesis)
            home[1].update(groups)
        for batch, _ in batches:
            yield batch, rows, units_of(list(chain.from_iterable(batch)), rows.n_groups)

    @cached_property
    def _everything(self) -> Block:
        return gather(self.problem.rows, self.problem.rows.apart)

    def _test(self, batch: list[Hypothesis], rows: Rows, units: Ints) -> list[Outcome]:
        problem, family = self.problem, self.problem.family
        parts = [part for hypothesis in batch for part in hypothesis]
        owner = np.repeat(np.arange(len(batch)), list(map(len, batch)))
        count = self.add(problem.totals.count, parts)
        cases = self.add(problem.totals.rows, parts) if problem.is_sampled else count
        total = add_by(owner, count, len(batch))
        unions = [tuple(chain.from_iterable(hypothesis)) for hypothesis in batch]
        pooled = newton(
            rows,
            family,
            units,
            self.pooled_guess(unions),
            total,
            owner=owner,
            tolerance=rough_tolerance(problem.control.tolerance, total),
            max_iterations=problem.control.max_iterations,
        )
        self.fitted.update((frozenset(unions[i]), pooled.coefs[i]) for i in np.flatnonzero(~pooled.diverged))
        sums = pooled.sums
        contrast = Contrast.of(sums.score, sums.information, owner)
        statistic, df, df_resid = contrast.statistic, contrast.df, total - contrast.rank
        if family.has_dispersion:
            least = self.add(problem.least_pearson(problem.rows.apart), unions)
            unexplained = np.maximum(np.bincount(owner, sums.pearson) - statistic, 0) + least
            statistic = statistic / unexplained * np.maximum(df_resid, 1)
        if self.null == "chi2":
            degrees = np.maximum(df, 1)
            log_p = (
                f_logsf(statistic / degrees, degrees, np.maximum(df_resid, 1))
                if family.has_dispersion
                else chi2_logsf(statistic, degrees)
            )
            log_p = np.where(df_resid > 0, log_p, np.nan)
        else:
            quasi = (
                family.has_trials
                and problem.may_overdisperse
                and not (rows.has_clusters or problem.is_sampled)
            )
            log_p = self._robust(rows, units, sums, cases, contrast, quasi)
        # Many small groups can show that they differ, though no two of them could.
        sizes = np.bincount(owner)
        judged = (df > 0) & ((sizes > 2) | (np.bincount(owner, cases > problem.basis.width) == 2))
        # Differences at the level of rounding, as in a perfect fit, are no evidence.
        log_p = np.where(judged, np.where(statistic < 1e-6, 0, log_p), np.nan)
        if self.null == "permutation":
            for i in np.flatnonzero(~np.isnan(log_p)):
                log_p[i] = self._permute(batch[i], sums.at[owner == i][0], log_p[i])
        return [Outcome(float(q), int(d), float(p)) for q, d, p in zip(statistic, df, log_p, strict=True)]

    def pooled_guess(self, unions: list[Groups]) -> Floats:
        """Each union's pooled fit: as already found, or where its groups' expansions put it."""
        centre = self.add(self.sums.at, unions) / np.array([[len(union)] for union in unions])
        information = self.add(self.sums.information, unions)
        guess = centre + solve(information, self.add(self._target, unions) - np.matvec(information, centre))
        return np.array([self.fitted.get(frozenset(u), row) for u, row in zip(unions, guess, strict=True)])

    def _robust(
        self,
        rows: Rows,
        units: Ints,
        sums: Sums,
        count: Floats,
        contrast: Contrast,
        by_line: bool = False,
    ) -> Floats:
        """The robust tests, joined by a weighted Bonferroni rule.

        Groups most often differ in intercept, and often one alone, which a test of many coefficients can
        miss.
        """
        basis = self.problem.basis
        if self.problem.is_sampled:
            rows = MappedRows(rows, as_lines)
        found = robust_log_p(
            rows, self.problem.family, units, sums, count, contrast, basis.has_constant, by_line
        )
        narrower = []
        # Where the intercept is all that there is, its test is the whole test again.
        if found.intercept is not None and basis.width > 1:
            narrower.append((found.intercept, INTERCEPT_SHARE))
        if found.lone is not None:
            narrower.append((found.lone, _LONE_SHARE))
        tests = [(found.whole, 1 - sum(share for _, share in narrower)), *narrower]
        return np.minimum(np.fmin.reduce([log_p - np.log(share) for log_p, share in tests]), 0)

    def _permute(self, hypothesis: Hypothesis, coefs: Floats, observed: float) -> float:
        """ln p from shuffling the rows between the parts, with the robust p-value as the statistic."""
        problem, units = self.problem, units_of(hypothesis, self.problem.rows.n_groups)
        done = matched = 0
        limit = problem.control.permutations
        for rows, count in shuffles(
            gather(problem.rows, units), coefs, limit, np.random.default_rng(self.seed)
        ):
            owner = rows.apart // len(hypothesis)
            sums = expand(rows, problem.family, rows.apart, np.tile(coefs, (len(owner), 1)))
            log_p = self._robust(
                rows, rows.apart, sums, count, Contrast.of(sums.score, sums.information, owner)
            )
            running = matched + np.cumsum(~(log_p > observed + 1e-6))
            if running[-1] >= _ENOUGH_EXCEEDANCES:
                return float(
                    np.log(_ENOUGH_EXCEEDANCES / (done + np.argmax(running >= _ENOUGH_EXCEEDANCES) + 1))
                )
            done, matched = done + len(log_p), running[-1]
        return float(np.log((matched + 1) / (done + 1)))


def each_alone(groups: Iterable[int]) -> list[Groups]:
    """The hypothesis that all these groups are equal: each is a part by itself."""
    return [(group,) for group in groups]


def units_of(parts: Sequence[Groups], n_groups: int) -> Ints:
    """The position of each group's part, or -1 for a group that is in none."""
    units = np.full(n_groups, -1, dtype=np.intp)
    units[np.concatenate(parts)] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return units


def rough_statistics(tests: EqualityTests, parts: Sequence[Groups]) -> Floats:
    """The statistic of every pair of parts from the sums alone, at the larger of the two dispersions.

    It only ranks pairs and spares the tests of those that are far apart. It is never reported.
    """
    problem, sums = tests.problem, tests.sums
    information, target = tests.add(sums.information, parts), tests.add(sums.target, parts)
    dispersion = tests.add(sums.pearson, parts) / tests.add(problem.totals.count, parts)
    dispersion = np.maximum(dispersion, 1e-100 if problem.family.has_dispersion else 1)
    covs = np.linalg.inv(with_ridge(information))
    means = np.matvec(covs, target)
    statistics = np.zeros((len(parts), len(parts)))
    for i in range(1, len(parts)):
        gaps = means[:i] - means[i]
        solved = np.linalg.solve(covs[:i] + covs[i], gaps[:, :, None])[:, :, 0]
        statistics[i, :i] = np.vecdot(gaps, solved) / np.maximum(dispersion[:i], dispersion[i])
    return statistics + statistics.T
