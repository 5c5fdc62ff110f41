"""The test that some sets of groups share some coefficients. It reads only sums, so it needs no pass.

The likelihood ratio Q at unit dispersion is sᵀAs in the groups' scores s. If those have the variance M, then
Q has the mean D = tr AM, and Q/D is close to F with D²/tr (AM)² degrees of freedom (Rao and Scott) over those
of the estimate of D (Welch and Satterthwaite).

The test of the groups, with its null distribution from shuffling the rows.

Does a factor, or a feature cut into fine bins, have any effect? This is the test of groups, of its
cells.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, centring, solve, trace
from mmstats.engine.moments import Tally, group_totals
from mmstats.engine.problem import Problem
from mmstats.engine.rows import COPY_ENTRIES, MappedRows, RegroupedRows, Rows, gather, stack
from mmstats.engine.sums import expand
from mmstats.errors import LimitError, OptionError
from mmstats.families import Family
from mmstats.inference.groupwise import PRIOR_DF, GroupScatter, OwnFits, crossing, measure_scatter
from mmstats.inference.outcomes import UNTESTED, HypothesisTest
from mmstats.inference.ratio import Expansions, Groups, PartSums, Question
from mmstats.runtime.resources import ONE_THREAD
from mmstats.similarity.tails import f_logsf

Hypothesis = Sequence[Groups]

# A few skewed rows that missed their tail have too small a Pearson dispersion, and a deviance above it. The
# gap is added in full at this many degrees of freedom, and at most twice.
_GAP_DF = 40.0
# The most numbers in one stack of matrices.
_BATCH_CELLS = 2**20
# F quantiles are exact down to this tail, and up to so many residual degrees of freedom.
_LEAST_TAIL, _MOST_DF = 1e-100, 1e8


class _Batch(NamedTuple):
    """Several tests: part ``members[i]`` of ``parts`` is in test ``owner[i]``. ``pooled`` is each test's
    inverse information, and ``share`` each member's part of its degrees of freedom."""

    parts: PartSums
    members: Ints
    owner: Ints
    pooled: Floats
    share: Floats

    def add(self, values: Floats) -> Floats:
        return add_by(self.owner, values, len(self.pooled))

    def moments(self, scale: float) -> tuple[Floats, Floats]:
        """Each member's part of tr AM, and each test's tr (AM)², with M in units of ``scale``."""
        own, pooled = self.parts.own.pseudo_inverse[self.members], self.pooled[self.owner]
        meat = self.parts.meat[self.members] / scale
        apart, together = own @ meat, pooled @ meat
        squares = self.add(trace(apart - 2 * together, apart)) + trace(whole := self.add(together), whole)
        return np.maximum(trace(apart - together), 0), squares


class _NullShape(NamedTuple):
    """By test: Q's mean for each degree of freedom; what its uneven spectrum adds to 1/df; and the degrees of
    freedom of the first."""

    dispersion: Floats
    uneven: Floats
    df_resid: Floats


class Equality:
    """Tests of one question, which it remembers."""

    def __init__(self, expansions: Expansions) -> None:
        self.expansions, self.scatter, self.question = expansions, expansions.scatter, expansions.question
        self._known: dict[frozenset[Groups], HypothesisTest] = {}

    def run(self, hypotheses: Sequence[Hypothesis]) -> list[HypothesisTest]:
        """The outcome of each hypothesis. Its parts must be sorted, and must not overlap each other."""
        if new := list({frozenset(h): h for h in hypotheses if frozenset(h) not in self._known}.values()):
            places: dict[Groups, int] = {}
            members = [places.setdefault(part, len(places)) for hypothesis in new for part in hypothesis]
            table = self.table(list(places), np.array(members), np.array(list(map(len, new))))
            self._known.update(zip(map(frozenset, new), map(HypothesisTest, *table.tolist()), strict=True))
        return [self._known[frozenset(hypothesis)] for hypothesis in hypotheses]

    def pairs(self, parts: Sequence[Groups], first: Ints, second: Ints) -> Floats:
        """The `table` of these pairs of parts."""
        return self.table(parts, np.column_stack([first, second]).ravel(), np.full(len(first), 2))

    def table(self, parts: Sequence[Groups], members: Ints, sizes: Ints) -> Floats:
        """Rows for the statistic, df, log p and residual df. Each hypothesis takes the next of ``members`` by
        its size."""
        if not len(sizes):
            return np.zeros((4, 0))
        gathered, ends = self.expansions.gather(parts), np.cumsum(sizes)
        cuts = np.flatnonzero(np.diff(ends * gathered.target.shape[1] ** 2 // _BATCH_CELLS)) + 1
        return np.hstack(
            [
                self._test(parts, gathered, chosen, np.repeat(np.arange(len(own)), own))
                for chosen, own in zip(np.split(members, ends[cuts - 1]), np.split(sizes, cuts), strict=True)
            ]
        )

    def _test(self, groups: Sequence[Groups], parts: PartSums, members: Ints, owner: Ints) -> Floats:
        scatter, tested, sizes = self.scatter, self.expansions.tested, np.bincount(owner)
        ratio, df, pooled = self.expansions.ratio(parts, members, owner)
        if np.isnan(scatter.pooled):
            return np.array([0 * df, df, df * np.nan, df * np.nan])
        share = parts.own.rank[members] - trace(pooled[owner], parts.information[members, :tested, :tested])
        batch = _Batch(parts, members, owner, pooled, np.maximum(share, 0) + 1e-9)
        null = self._trusted(batch) if scatter.is_trusted else self._measured(batch)
        if scatter.spanning is not None:
            # These products are just large enough to wake BLAS's threads, which then spin for a while.
            with ONE_THREAD:
                self._allow_for_crossing(groups, batch, null)
        degrees, df_resid = np.maximum(df, 1), np.maximum(null.df_resid, 1)
        f = _restated(
            ratio / null.dispersion / degrees,
            np.maximum(degrees / (1 + degrees * null.uneven), 1),
            degrees,
            df_resid,
        )

        # Many small groups can show that they differ, though no two of them could.
        judged = (df > 0) & (
            (sizes > 2) | (np.bincount(owner, parts.cases[members] > len(scatter.fits.own)) == 2)
        )
        if scatter.kind == "borrowed" and self.question.own_intercepts:
            # These very differences are all the residuals that there are.
            judged &= sizes < len(scatter.df)
        return np.array([f * df, df, *np.where(judged, [f_logsf(f, degrees, df_resid), df_resid], np.nan)])

    def _trusted(self, batch: _Batch) -> _NullShape:
        """The family's variance, at the dispersion of the test's own groups if it has one."""
        scatter, degrees = self.scatter, batch.add(batch.share)
        df, squares = (batch.add(values[batch.members]) for values in (batch.parts.df, batch.parts.squares))
        shown, spectrum = batch.moments(scatter.pooled)
        mean = np.maximum(batch.add(shown) / degrees, 1)
        return _NullShape(
            mean * np.where(df >= 1, squares / np.maximum(df, 1), scatter.pooled),
            np.maximum(spectrum / degrees / mean**2 - 1, 0) / degrees,
            np.where(df >= 1, df, scatter.df.sum()),
        )

    def _measured(self, batch: _Batch) -> _NullShape:
        """The sandwich, moderated upwards only: a noisy group is never taken for a quiet one."""
        scatter, (parts, members, owner, _, share) = self.scatter, batch
        df, (shown, squares) = batch.add(share), batch.moments(scatter.pooled)
        weight = np.maximum(shown, share)
        weight /= batch.add(weight)[owner]
        noise, mean = batch.add(weight**2 * parts.noise[members]), batch.add(shown) / df
        pull = scatter.prior_df * noise / (1 + scatter.prior_df * noise)
        raised = np.maximum(mean + pull * np.maximum(1 - mean, 0), scatter.least / scatter.pooled) + 1e-14
        gap = np.maximum(batch.add(share * parts.gap[members]) / df, 0) / scatter.pooled
        raised += np.minimum(_GAP_DF * noise, 2) * gap
        # Noise makes a spectrum look uneven (Huynh and Feldt), and what was added has an even one.
        even = mean**2 * (1 / df + 2 * noise / self.expansions.tested)
        # A measured variance falls with the mean of a skewed group, which matters where one decides the test.
        beyond = np.maximum(shown - share * scatter.least / scatter.pooled, 0) / (raised * df)[owner]
        skew = batch.add(beyond**3 * parts.skew[members]) / self.expansions.tested
        # The pooled dispersion lends its degrees of freedom only to a variance that is not far above it.
        lent = PRIOR_DF * np.minimum(2 / raised, 1)
        df_resid = 1 / (1 / np.minimum(1 / (noise + 1e-100) + lent, scatter.df.sum()) + skew)
        uneven = np.maximum(squares / df**2 - even, 0) / raised**2
        return _NullShape(raised * scatter.pooled, uneven, df_resid)

    def _allow_for_crossing(self, groups: Sequence[Groups], batch: _Batch, null: _NullShape) -> None:
        assert self.scatter.spanning is not None and self.expansions.axes is not None
        parts, df = batch.parts, np.maximum(batch.add(batch.share), 1)
        for test, chosen in enumerate(np.split(batch.members, np.flatnonzero(np.diff(batch.owner)) + 1)):
            found = crossing(
                *(self.scatter.spanning, self.expansions.axes, [groups[part] for part in chosen]),
                *(parts.lift[chosen], parts.own.inverse[chosen], batch.pooled[test]),
            )
            null.dispersion[test] *= max(found.ratio, 1e-14)
            null.uneven[test] = max(found.squares - 1 / df[test], 0)
            null.df_resid[test] = min(null.df_resid[test], found.df_resid)


def each_alone(groups: Iterable[int]) -> list[Groups]:
    """The hypothesis that all these groups are equal: each is a part by itself."""
    return list(zip(groups))


def units_of(parts: Sequence[Groups], n_groups: int) -> Ints:
    """The position of each group's part, or -1 for a group that is in none."""
    units = np.full(n_groups, -1, dtype=np.intp)
    units[np.concatenate(parts)] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return units


def _restated(f: Floats, degrees: Floats, df: Floats, df_resid: Floats) -> Floats:
    """The F ratios on ``df`` degrees of freedom that have the same tails as these on fewer ``degrees``, so
    that df can stay the number of coefficients compared."""
    if not (fewer := (degrees < df * (1 - 1e-9)) & (f > 0)).any():
        return f
    given, degrees, df, df_resid = f[fewer], degrees[fewer], df[fewer], np.minimum(df_resid[fewer], _MOST_DF)

    def quantile(tail: Floats, df: Floats) -> Floats:
        with np.errstate(divide="ignore", over="ignore"):
            return (
                special.betainccinv(df / 2, df_resid / 2, tail)
                / special.betaincinv(df_resid / 2, df / 2, tail)
                * df_resid
                / df
            )

    tail = np.clip(np.exp(f_logsf(given, degrees, df_resid)), _LEAST_TAIL, 1 - 1e-12)
    # Beyond the least tail, the two statistics go on in step.
    beyond = np.maximum(given - quantile(tail, degrees), 0) * (tail == _LEAST_TAIL)
    f = f.copy()
    f[fewer] = quantile(tail, df) + beyond * degrees / df
    return f


MAX_PERMUTATION_ROWS = 1_000_000
# A test stops once this many shuffles have matched the data (Besag and Clifford's rule).
_ENOUGH_EXCEEDANCES = 20


class Shuffled(Equality):
    """The same statistics, with p-values from shuffling the rows between the groups."""

    def __init__(self, problem: Problem, expansions: Expansions, seed: int) -> None:
        super().__init__(expansions)
        self.problem, self.seed = problem, seed

    def table(self, parts: Sequence[Groups], members: Ints, sizes: Ints) -> Floats:
        table = super().table(parts, members, sizes)
        for test, chosen in enumerate(np.split(members, np.cumsum(sizes))[:-1]):
            if not np.isnan(table[2, test]):
                table[2:, test] = self._log_p([parts[part] for part in chosen]), np.nan
        return table

    def _log_p(self, hypothesis: Hypothesis) -> float:
        rows, question = self.problem.rows, self.question
        groups = np.concatenate(hypothesis)
        block = gather(rows, units_of(each_alone(groups), rows.n_groups))
        # A row takes its prediction under the hypothesis with it, so own intercepts do not spoil the shuffle.
        block = replace(block, offset=block.predictor(self._null_fit(groups))).select(self.scatter.fits.own)
        part = np.repeat(np.arange(len(hypothesis)), list(map(len, hypothesis)))
        if not question.own_intercepts:
            block, part = block.by_label(part[block.unit_of_row()]), np.arange(len(hypothesis))
        # A fixed order of the rows and the units keeps the answer from depending on how the data were sorted.
        single, sizes = _single_rows(block), block.sum(block.count).round().astype(np.intp)
        units = np.lexsort((sizes, np.bincount(part, sizes)[part]))
        observed = self._statistics(
            single, [np.argsort(np.argsort(units)[single.unit_of_row()])], sizes[units], part[units]
        )[0]
        order = np.lexsort((single.y, single.offset.round(9)))
        rng, limit = np.random.default_rng(self.seed), self.problem.control.permutations
        done, matched, batch = 0, 0, 25
        while done < limit:
            batch = min(2 * batch, max(COPY_ENTRIES // (len(order) * single.width), 1), limit - done)
            found = self._statistics(
                single, [rng.permutation(order) for _ in range(batch)], sizes[units], part[units]
            )
            running = matched + np.cumsum(~(found < observed * (1 - 1e-6)))
            if running[-1] >= _ENOUGH_EXCEEDANCES:
                return float(
                    np.log(_ENOUGH_EXCEEDANCES / (done + np.argmax(running >= _ENOUGH_EXCEEDANCES) + 1))
                )
            done, matched = done + batch, running[-1]
        return float(np.log((matched + 1) / (done + 1)))

    def _null_fit(self, groups: Ints) -> Floats:
        """Each group's coefficients if the hypothesis is true."""
        sums = self.scatter.fits.sums.take(groups)
        lift = np.broadcast_to(np.eye(sums.at.shape[1]), sums.information.shape)
        own = np.zeros_like(sums.at)
        if self.question.own_intercepts:
            lift, own[:, 0] = (
                centring(sums.information),
                sums.target[:, 0] / (sums.information[:, 0, 0] + 1e-300),
            )
        return own + lift @ solve(
            (sums.information @ lift).sum(axis=0), np.vecmat(sums.target, lift).sum(axis=0)
        )

    def _statistics(self, single: Block, orders: list[Ints], sizes: Ints, part: Ints) -> Floats:
        """For each order in which the rows are dealt to units of these sizes and parts: Q over the mean that
        the squared scores give it."""
        rows = stack(single, [pick for order in orders for pick in np.split(order, np.cumsum(sizes)[:-1])])
        family, scatter, question = self.problem.family, self.scatter, self.question
        sums = expand(rows, family, rows.apart, np.zeros((rows.n_groups, single.width)))
        fits = OwnFits(sums, np.arange(single.width), scatter.fits.terms, rows.together)
        (meat,), ones = rows.total(partial(_squared_scores, family), rows.apart), np.ones(rows.n_groups)
        plain = GroupScatter(
            *(fits, "measured", meat, ones, 1e12 * ones, scatter.pooled, 0.0),
            *(np.zeros((len(ones), fits.terms.max() + 1)), 0 * ones, 0 * ones),
        )
        asked = Question(question.contrasts[:, scatter.fits.own], question.own_intercepts)
        test = Equality(Expansions.of(plain, asked, ones * np.inf))
        members = [np.flatnonzero(part == each) for each in range(part.max() + 1)]
        parts = [tuple((own + copy * len(sizes)).tolist()) for copy in range(len(orders)) for own in members]
        statistic, df = test.table(parts, np.arange(len(parts)), np.full(len(orders), len(members)))[:2]
        return statistic / np.maximum(df, 1)


def _squared_scores(family: Family, block: Block) -> Parts:
    return (block.gram((block.weight * family.row_terms(block.offset, block.y).score) ** 2),)


def check_whole(rows: Rows) -> None:
    """Refuse rows that could not be written out one by one for shuffling."""
    if not all(rows.collect(_is_whole, rows.together)):
        raise OptionError("null='permutation' needs whole frequency weights and counts. Use null='robust'.")


def _is_whole(block: Block) -> bool:
    repeats = _outcome_counts(block)
    return np.allclose(repeats, repeats.round()) and not block.sampled


def _outcome_counts(block: Block) -> Floats:
    """How many events each row stands for, and then how many other rows."""
    events = block.count * block.y if block.trials is not None else block.count
    return np.append(events, block.count - events)


def _single_rows(block: Block) -> Block:
    """Frequency weights and trials written out as rows."""
    repeats = _outcome_counts(block)
    if repeats.sum() > MAX_PERMUTATION_ROWS:
        raise LimitError(
            f"null='permutation' takes at most {MAX_PERMUTATION_ROWS:,} rows. Use null='robust'."
        )
    picks = np.repeat(np.arange(len(repeats)), repeats.round().astype(np.intp))
    lines = picks % len(block.y)
    single = block.take(lines, block.units[:1], np.array([0, len(picks)]))
    y = single.y if block.trials is None else (picks < len(block.y)).astype(float)
    single = replace(single, y=y, weight=single.precision, count=np.ones(len(picks)), trials=None)
    return single.by_label(block.unit_of_row()[lines])


# Each cell has a matrix of columns × columns. Past so many numbers the other terms are held, which is
# cautious.
_MOST_NUMBERS = 2e6
# With fewer rows a cell cannot show its own variance, and with fewer expected events its score is far from
# normal.
_FEWEST_ROWS, _FEWEST_EVENTS = 10, 2


def compare_cells(
    problem: Problem, factor: int, groups: Ints, coefs: Floats, others: Bools
) -> HypothesisTest:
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
