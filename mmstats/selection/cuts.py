"""Choose the bins of several terms, each given all the others.

One pass gives the likelihood's expansion in every fine cell. On it, each term in turn takes its best merging,
and then the effects of all the bins are fitted together. Passes are repeated until the bins settle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from mmstats.arrays import Floats, Ints
from mmstats.engine.coded import CodedFactors, CodedSums
from mmstats.engine.linalg import add_by, solve
from mmstats.engine.moments import tally
from mmstats.engine.problem import Problem
from mmstats.selection.ard import overdispersion
from mmstats.selection.random_intercepts import advance_coded, first_coded_sums, squared_step

# What a cut must gain in χ².
_PRICE = 7.0
# A prior variance of 2 in η keeps a cell without events from running off.
_RIDGE = 0.5
# A factor with more levels than this is first lumped into about as many ranks, to keep the search quick.
_MOST_PLACES = 64
_MOST_PASSES = 6
# The bins are taken once a pass moves the fit by less than this in χ² for each term.
_SETTLED = 2.0


@dataclass(frozen=True)
class BinRule:
    """A term's first ``free`` cells may merge, and only with their neighbours if they are ``ordered``. A bin
    holds at least the share ``least`` of the rows. Its effects may take any one of these ``directions``.
    Unless it ``merges``, only the direction is chosen."""

    free: int
    ordered: bool
    least: float
    directions: tuple[int, ...]
    merges: bool


def choose_bins(problem: Problem, factors: CodedFactors, rules: Sequence[BinRule]) -> list[tuple[Ints, int]]:
    """For each factor with a rule, its cells' bins and their direction. Later factors are adjusted for."""
    totals = problem.totals
    sizes = tally(problem.rows, factors.sizes[: len(rules)])
    shares = sizes.cases / totals.count.sum()
    sums = first_coded_sums(problem, factors)
    binnings = [(np.zeros(size, dtype=np.intp), 0) for size in factors.sizes[: len(rules)]]
    seen = set()
    for _ in range(_MOST_PASSES):
        state = _Backfit(problem, factors, sums, sum(members.max() for members, _ in binnings))
        for _ in range(2):
            state.shrink_others(len(rules))
            # The strongest term goes first, so that the order of the formula does not matter.
            for t in sorted(range(len(rules)), key=state.strength, reverse=True):
                binnings[t] = state.merge(t, rules[t], shares[factors.spans[t]])
            state.fit_together([members for members, _ in binnings])
        key = np.concatenate([members for members, _ in binnings]).tobytes()
        if state.moved < _SETTLED * len(rules) or key in seen:
            break
        seen.add(key)
        sums = advance_coded(problem, factors, sums, state.coefs - sums.dense.at[0], state.effects - sums.at)
    return binnings


def best_bins(
    information: Floats,
    target: Floats,
    shares: Floats,
    least: float,
    price: float,
    ridge: float,
    direction: int,
) -> tuple[Ints, float]:
    """The best merging of a row of cells, by dynamic programming: each cell's bin, and the merit
    Σ h²/(H + ridge) less the ``price`` of each cut. H and h are a bin's total information and target.

    A bin holds at least ``least`` of the ``shares``, unless it is the only one. With a ``direction``, the
    effects h/(H + ridge) rise or fall from bin to bin.

    >>> best_bins(np.ones(4), np.array([-3.0, -3, 3, 4]), np.ones(4), 0, 7, 0, 0)
    (array([0, 0, 1, 1]), 35.5)
    """
    size = len(target)
    running = np.cumsum(np.pad([information, target, shares], [(0, 0), (1, 0)]), axis=1)
    # Entry [j, i] is of the bin that holds the cells from i up to, but not including, j.
    weight, total, share = running[:, :, None] - running[:, None, :]
    effect = total / (np.abs(weight) + ridge + 1e-100)
    best = np.where(share >= max(least - 1e-12, 1e-100), effect * total - price, -np.inf)
    best[size, 0], best[0, 0] = effect[size, 0] * total[size, 0] - price, price
    before, ends = np.zeros(best.shape, dtype=np.intp), np.zeros(size + 1) + price
    for stop in range(1, size + 1):
        if direction:
            allowed = direction * (effect[stop, :stop, None] - effect[:stop, :stop]) > 0
            allowed[0] = True
            options = np.where(allowed, best[:stop, :stop], -np.inf)
            before[stop, :stop], ends[:stop] = options.argmax(axis=1), options.max(axis=1)
        best[stop, :stop] += ends[:stop]
        ends[stop] = best[stop, :stop].max()
    starts, stop, start = np.zeros(size, dtype=np.intp), size, int(best[size].argmax())
    while start:
        starts[start] = 1
        stop, start = start, int(before[stop, start] if direction else best[start].argmax())
    return np.cumsum(starts), float(ends[size])


class _Backfit:
    """Updates one factor at a time on one expansion, keeping the cells' ``score`` up to date."""

    def __init__(self, problem: Problem, factors: CodedFactors, sums: CodedSums, cuts: int) -> None:
        self.sums, self.spans, self.diagonal = sums, factors.spans, sums.information.diagonal()
        self.coefs, self.effects, self.score = sums.dense.at[0].copy(), sums.at.copy(), sums.score.copy()
        self.dispersion, edf = 1.0, cuts + problem.basis.width
        if problem.may_overdisperse:
            self.dispersion = overdispersion(problem, problem.rows.together, sums.dense.pearson[0], edf)
        elif problem.family.has_dispersion:
            squares = sums.dense.pearson + problem.least_pearson(problem.rows.together, 1e-10)
            self.dispersion = float(squares[0] / max(problem.totals.count.sum() - edf, 1))
        self.ridge = (
            1e-9 * self.diagonal.mean() if problem.family.link.has_units else _RIDGE * self.dispersion
        )
        self._blocks = [sums.information[span].T for span in self.spans]

    @property
    def moved(self) -> float:
        """The distance from the point of expansion, squared and in standard errors."""
        coefs, effects = self.coefs - self.sums.dense.at[0], self.effects - self.sums.at
        return squared_step(self.sums, coefs, effects) / self.dispersion

    def strength(self, t: int) -> float:
        """The factor's χ² less its number of cells, rounded so that rounding error cannot break a tie."""
        information, target, _ = self._partial_sums(t)
        return float(f"{(target**2 / (information + self.ridge)).sum() / self.dispersion - len(target):.9g}")

    def merge(self, t: int, rule: BinRule, shares: Floats) -> tuple[Ints, int]:
        """Give factor ``t`` its best bins and their effects. Returns each cell's bin, and the direction."""
        information, target, mean = self._partial_sums(t)
        members, direction, free = np.zeros(rule.free, dtype=np.intp), rule.directions[0], slice(rule.free)
        if rule.free > 1:
            free_target, ranks = target[free], np.arange(rule.free)
            if not rule.ordered:
                # Sorting by noise would make cuts look real, so the levels' effects are shrunken first.
                shrunken = self._shrunken(information[free], free_target)
                ranks, free_target = _ranks(shrunken, shares[free]), shrunken * information[free]
            by_cell = np.column_stack([information[free], free_target, shares[free]])
            weights, aims, sizes = add_by(ranks, by_cell, ranks.max() + 1).T
            search = partial(
                best_bins, weights, aims, sizes, rule.least, _PRICE * self.dispersion, self.ridge
            )
            candidates = [(*search(sign), sign) for sign in rule.directions]
            bins, _, direction = max(candidates, key=lambda candidate: candidate[1])
            members = bins[ranks] if rule.merges else ranks
        members = np.append(members, members.max(initial=-1) + 1 + np.arange(len(target) - rule.free))
        effects = np.bincount(members, target) / (np.bincount(members, information) + self.ridge)
        self._set_effects(t, mean + effects[members])
        return members, direction

    def shrink_others(self, first: int) -> None:
        """Update the factors from ``first`` on, which are not binned: each level gets a shrunken effect."""
        for t in range(first, len(self.spans)):
            information, target, mean = self._partial_sums(t)
            self._set_effects(t, mean + self._shrunken(information, target))

    def fit_together(self, bins: Sequence[Ints]) -> None:
        """Fit the columns and all the bins at once, since one factor at a time converges slowly."""
        sums, starts = self.sums, np.cumsum([0, *(members.max() + 1 for members in bins)])
        places = np.concatenate([start + members for start, members in zip(starts, bins, strict=False)])
        merging = sparse.csr_array(
            (np.ones(len(places)), (places, np.arange(len(places)))), (starts[-1], len(self.score))
        )
        cross, dense = merging @ sums.cross, sums.dense
        among = (merging @ sums.information @ merging.T).toarray() + self.ridge * np.eye(starts[-1])
        column_score = dense.score[0] - dense.information[0] @ (self.coefs - dense.at[0])
        column_score -= (self.effects - sums.at) @ sums.cross
        bin_score = merging @ self.score - self.ridge * (merging @ self.effects) / merging.sum(axis=1)
        information = np.block([[dense.information[0], cross.T], [cross, among]])
        step = solve(information, np.append(column_score, bin_score))
        coefs, effects = step[: len(column_score)], step[len(column_score) :] @ merging
        self.coefs, self.effects = self.coefs + coefs, self.effects + effects
        self.score -= sums.cross @ coefs + sums.information @ effects

    def _partial_sums(self, t: int) -> tuple[Floats, Floats, float]:
        """A factor's information and target, given the others, about its mean effect; and that mean."""
        information = self.diagonal[self.spans[t]]
        target = self.score[self.spans[t]] + information * self.effects[self.spans[t]]
        mean = target.sum() / (information.sum() + 1e-100)
        return information, target - mean * information, mean

    def _shrunken(self, information: Floats, target: Floats) -> Floats:
        """Bühlmann and Straub's credibility estimates, with DerSimonian and Laird's variance."""
        total = information.sum() + 1e-100
        mean = target.sum() / total
        target = target - mean * information
        excess = (
            (target**2 / (information + 1e-100)).sum() / self.dispersion - np.count_nonzero(information) + 1
        )
        variance = max(excess, 0) / max(total - (information**2).sum() / total, 1e-100)
        return mean + variance * target / (1 + variance * information)

    def _set_effects(self, t: int, effects: Floats) -> None:
        self.score -= self._blocks[t] @ (effects - self.effects[self.spans[t]])
        self.effects[self.spans[t]] = effects


def _ranks(effects: Floats, shares: Floats) -> Ints:
    """Each level's rank by its effect. Of many levels, neighbours are lumped by their share of the rows."""
    order = np.argsort(effects, kind="stable")
    if len(order) <= _MOST_PLACES:
        return np.argsort(order)
    steps = np.cumsum(shares[order]) / shares.sum() * _MOST_PLACES // 1
    return np.unique(steps, return_inverse=True)[1][np.argsort(order)]
