"""Merging the components that cannot be told apart.

The s-scores only say *which* components to merge: they are fitted to the same rows, and to look different, so
no χ² applies to them. Merging and refitting gives a fit of each smaller size. Whether a merge stands is
decided by testing k components against k + 1, from k = 1 up, until a test fails to reject. A mixture with too
many components survives only if the test at the true number rejects, so the chance of that is α, however many
pairs and sizes were searched.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain, combinations

import numpy as np
from scipy import special

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import solve
from mmstats.mixture.bootstrap import ENOUGH_EXCEEDANCES, best_split, bootstrap_pvalue, split_gain, template
from mmstats.mixture.marginal import log_marginal
from mmstats.mixture.objective import Point
from mmstats.mixture.search import ModeSearch
from mmstats.mixture.starts import joined
from mmstats.multilevel.cliques import largest_clique

# A bound this far below α spares the bootstrap. That adds at most this share of α to the false splits.
_DECISIVE = 1 / 500


@dataclass(frozen=True)
class Merge:
    """Of ``size`` components, largest first, the ``chosen`` became one, and the refit kept ``kept``.
    ``statistic`` is −2 ln s of their least similar pair."""

    size: int
    chosen: tuple[int, ...]
    kept: int
    statistic: float


@dataclass(frozen=True)
class SizeTest:
    """``size`` components against one fewer. ``statistic`` is twice the gain in log-likelihood, or NaN if
    no mixture of one of the sizes kept all its components.

    ``log_p`` is from a bootstrap of ``replicates`` samples or, if there were none, is an upper bound.
    ``log_p_adjusted`` is the largest among this test and those of smaller sizes.
    """

    size: int
    statistic: float
    log_p: float
    log_p_adjusted: float
    replicates: int

    def rejects(self, alpha: float) -> bool:
        return bool(self.log_p_adjusted <= np.log(alpha))


def merge_down(search: ModeSearch, size: int, by_cliques: bool, alpha: float) -> list[Merge]:
    """Merge the most similar pair, or the largest set whose s-scores show no difference, down to one."""
    merges = []
    while size > 1:
        point = search.best[size].point
        statistic = _separations(point)
        chosen: Ints = np.array(min(combinations(range(size), 2), key=lambda pair: statistic[pair]))
        if by_cliques:
            # χ² rejects far too often here, so a pair that passes even that test is surely alike.
            clique, _ = largest_clique(special.chdtrc(point.mixture.coefs.shape[1], statistic), alpha)
            chosen = np.array(clique) if len(clique) > 1 else chosen
        kept = search.offer(joined(point, chosen)).mixture.size
        kept = max(known for known in search.best if known <= kept)
        merges.append(Merge(size, tuple(chosen.tolist()), kept, statistic[np.ix_(chosen, chosen)].max()))
        size = kept
    return merges


def count_up(search: ModeSearch, most: int, alpha: float, restart: bool, complete: bool) -> list[SizeTest]:
    """Test each size against the last until one fails or, if ``complete``, up to ``most``.

    With ``restart``, each size is first fitted from its own starts.
    """
    tests: list[SizeTest] = []
    worst, start = -np.inf, cache(search.restart)

    def prepare(size: int) -> bool:
        if restart:
            start(size)
        return size in search.best

    for size in range(2, most + 1):
        settled = bool(tests) and not tests[-1].rejects(alpha)
        if settled and not complete:
            break
        prepare(size)
        ahead = (larger for larger in range(size + 1, most + 1) if prepare(larger))
        statistic, log_p, replicates = _test(
            search, size, ahead, alpha, simulate=not settled, decides=not complete
        )
        worst = max(worst, log_p)
        tests.append(SizeTest(size, statistic, log_p, worst, replicates))
    return tests


def _test(
    search: ModeSearch, size: int, ahead: Iterable[int], alpha: float, simulate: bool, decides: bool
) -> tuple[float, float, int]:
    """``ahead`` has the larger sizes that can be fitted."""
    sample, objective = search.sample, search.objective
    if simulate and size - 1 in search.best:
        search.offer(best_split(sample, objective, search.best[size - 1].mixture))
    if size not in search.best:
        return np.nan, 0.0, 0
    if simulate and size > 2:
        # A poor fit of the smaller mixture would flatter the larger, so try each component's nearest merge.
        point = search.best[size].point
        nearest = (_separations(point) + np.diag(np.full(size, np.inf))).argmin(axis=1)
        for pair in sorted({tuple(sorted(pair)) for pair in enumerate(nearest.tolist())}):
            search.offer(joined(point, np.array(pair)))
    if size - 1 not in search.best:
        return np.nan, 0.0, 0

    null, larger = search.unpruned(size - 1), search.unpruned(size)
    statistic = max(2 * (larger.climb.point.expectation.llf - null.climb.point.expectation.llf), 0.0)
    smaller = search.best[size - 1].mixture
    # Larger mixtures are worth a look only if one more component has earned its BIC.
    promising = simulate and statistic > smaller.table.shape[1] * np.log(sample.n_members)
    log_bound = _log_bound(
        search, null.highest, chain([size], ahead if promising else ()), np.log(alpha * _DECISIVE)
    )
    rows = template(sample, smaller, decides) if simulate and log_bound > np.log(alpha * _DECISIVE) else None
    if rows is None:
        return statistic, log_bound, 0
    most = min(int(np.ceil(ENOUGH_EXCEEDANCES / alpha)) - 1, sample.problem.control.permutations)
    if (most + 1) * alpha < 1:
        return statistic, log_bound, 0
    gain = split_gain(sample, objective, smaller)
    pvalue, drawn = bootstrap_pvalue(*rows, objective, smaller, gain, most, search.rng(2, size), search.tick)
    return statistic, float(np.log(pvalue)), drawn


def _log_bound(search: ModeSearch, highest: float, sizes: Iterable[int], enough: float) -> float:
    """Any larger mixture is evidence against the smaller one, whose log-likelihood is ``highest``. They have
    the weights ½, ¼, …, and are tried while they gain."""
    best = np.inf
    for place, size in enumerate(sizes, 1):
        bound = (
            highest
            - log_marginal(search.sample, search.unpruned(size).climb.point, search.rng(1, size))
            + place * np.log(2)
        )
        if not bound < best or (best := bound) <= enough:
            break
    return min(best, 0.0)


def _separations(point: Point) -> Floats:
    """−2 ln s between the components' weighted posteriors, over coefficients and dispersion."""
    own = point.mixture.first_gate
    covs, means = np.linalg.pinv(point.metric[:, :own, :own], 1e-300, True), point.mixture.table[:, :own]
    scale = np.sqrt(np.einsum("kjj->j", covs))
    covs, gaps = covs / np.outer(scale, scale), (means[:, None] - means) / scale
    return np.vecdot(gaps, solve(covs[:, None] + covs, gaps))
