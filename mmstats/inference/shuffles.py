"""The test of the groups, with its null distribution from shuffling the rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.copies import COPY_CELLS, gather, stack
from mmstats.engine.linalg import centring, solve
from mmstats.engine.problem import Problem
from mmstats.engine.rows import Rows
from mmstats.engine.sums import expand
from mmstats.errors import LimitError, OptionError
from mmstats.families import Family
from mmstats.inference.equality import Equality, Hypothesis, each_alone, units_of
from mmstats.inference.groupwise import GroupScatter
from mmstats.inference.own_fits import OwnFits
from mmstats.inference.ratio import Expansions, Groups, Question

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
            batch = min(2 * batch, max(COPY_CELLS // (len(order) * single.width), 1), limit - done)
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
