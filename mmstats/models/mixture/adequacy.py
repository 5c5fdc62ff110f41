"""How many components the data support.

The s-scores only say *which* components to merge: they are fitted to the same rows, and to look different, so
no χ² applies to them. Merging and refitting gives a fit of each smaller size. Whether a merge stands is
decided by testing k components against k + 1, from k = 1 up, until a test fails to reject. A mixture with too
many components survives only if the test at the true number rejects, so the chance of that is α, however many
pairs and sizes were searched.

A test first bounds its p-value by the marginal likelihood under a fixed prior. If the data come from fewer
components, the marginal likelihood over their true likelihood has expectation 1, whatever the prior. So does
an unbiased estimate of it, and dividing by their *highest* likelihood only lowers it. By Markov's inequality,
highest likelihood / marginal likelihood is then a valid p-value, at any sample size.

Unless that bound is decisive or the rows are too many, a parametric bootstrap follows. The data and every
replicate go through the very same short search: a statistic from a wider search on the data than on the
replicates would look more extreme than it is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, combinations, product

import numpy as np
from scipy import special, stats

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import solve
from mmstats.engine.rows import MemoryRows, gather
from mmstats.inference.outcomes import HypothesisTest
from mmstats.models.mixture.climb import (
    MOST_NEWTON_PARAMETERS,
    Climb,
    Objective,
    Point,
    climb,
    decompose,
    value_at,
)
from mmstats.models.mixture.expectation import block_diagonal, log_chances, log_likelihood
from mmstats.models.mixture.modes import ModeSearch, joined, split
from mmstats.models.mixture.parameters import Mixture, MixtureProblem
from mmstats.models.multilevel.merging import largest_clique

# The bootstrap copies the rows, and makes thousands of passes that cost rows × parameters² each.
MOST_ROWS, _MOST_WORK = 20_000, 3e7
# It stops once this many replicates have matched the data (Besag and Clifford's rule).
_ENOUGH_EXCEEDANCES = 5
# The bootstrap's short climbs. That of the smaller mixture starts near its mode, so it needs less damping.
_STEPS, _TOLERANCE, _NULL_DAMPING = 10, 0.05, 0.1
# A split's gain is capped at so much for each added parameter, plus this multiple of its start's gain.
_AMPLE_PER_PARAMETER, _GROWTH = 3.0, 3.0
# The antithetic pairs of draws that estimate a marginal likelihood.
_PAIRS_OF_DRAWS = 12
# Prior standard deviations of a log dispersion, about the pooled one, and of a gate's coefficient.
_DISPERSION_SD, _GATE_SD = 3.0, 1.5
# The coefficients' prior is an equal mixture of the weak prior narrowed by these factors, for the first
# column and for the rest. One wide prior would charge many small coefficients far too much.
_NARROWINGS = tuple(product((1, 1 / 5), (1, 1 / 3, 1 / 10, 1 / 30)))
# A bound this far below α spares the bootstrap. That adds at most this share of α to the false splits.
_DECISIVE = 1 / 500


@dataclass(frozen=True)
class Merge:
    """Of ``size`` components, largest first, the ``chosen`` became one, and ``kept`` components were left
    after the refit. ``statistic`` is −2 ln s of the least similar pair of the chosen."""

    size: int
    chosen: tuple[int, ...]
    kept: int
    statistic: float


@dataclass(frozen=True)
class SizeTest:
    """``size`` components against one fewer. The statistic is twice the gain in log-likelihood, or NaN if no
    mixture of one of the sizes kept all its components.

    The p-value is from a bootstrap of ``replicates`` samples or, if there were none, is an upper bound. The
    adjusted one is the largest among this test and those of smaller sizes.
    """

    size: int
    test: HypothesisTest
    replicates: int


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
    """Test each size from 2 to ``most`` against one fewer, and stop at the first that is not significant. If
    ``complete``, all are tested, since the tests are then only reported and decide nothing.

    With ``restart``, each size is first fitted from its own starts.
    """
    tests: list[SizeTest] = []
    worst, restart_once = -np.inf, cache(search.restart)

    def prepare(size: int) -> bool:
        if restart:
            restart_once(size)
        return size in search.best

    for size in range(2, most + 1):
        settled = bool(tests) and not tests[-1].test.rejects(alpha)
        if settled and not complete:
            break
        prepare(size)
        ahead = (larger for larger in range(size + 1, most + 1) if prepare(larger))
        statistic, log_p, replicates = _test_size(
            search, size, ahead, alpha, simulate=not settled, decides=not complete
        )
        worst = max(worst, log_p)
        tests.append(SizeTest(size, HypothesisTest(statistic, log_p=log_p, log_p_adjusted=worst), replicates))
    return tests


def _test_size(
    search: ModeSearch, size: int, ahead: Iterable[int], alpha: float, simulate: bool, decides: bool
) -> tuple[float, float, int]:
    """The statistic, ln p and number of bootstrap replicates of the test of ``size`` components against one
    fewer. ``ahead`` yields the larger sizes that can be fitted. Without ``simulate``, the p-value is the
    bound from the fits at hand."""
    sample, objective = search.sample, search.objective
    if simulate and size - 1 in search.best:
        search.offer(_best_split(sample, objective, search.best[size - 1].mixture))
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
    decisive = np.log(alpha * _DECISIVE)
    log_bound = _log_bound(search, null.highest_llf, chain([size], ahead if promising else ()), decisive)
    rows = _bootstrap_rows(sample, smaller, decides) if simulate and log_bound > decisive else None
    most = min(int(np.ceil(_ENOUGH_EXCEEDANCES / alpha)) - 1, sample.problem.control.permutations)
    if rows is None or (most + 1) * alpha < 1:
        return statistic, log_bound, 0
    gain = _split_gain(sample, objective, smaller)
    pvalue, drawn = _bootstrap_pvalue(*rows, objective, smaller, gain, most, search.rng(2, size), search.tick)
    return statistic, float(np.log(pvalue)), drawn


def _separations(point: Point) -> Floats:
    """−2 ln s between the components' weighted posteriors, over coefficients and dispersion."""
    width = point.mixture.first_gate
    covs, means = (
        np.linalg.pinv(point.metric[:, :width, :width], 1e-300, True),
        point.mixture.table[:, :width],
    )
    scale = np.sqrt(np.einsum("kjj->j", covs))
    covs, gaps = covs / np.outer(scale, scale), (means[:, None] - means) / scale
    return np.vecdot(gaps, solve(covs[:, None] + covs, gaps))


def _log_bound(search: ModeSearch, null_llf: float, sizes: Iterable[int], enough: float) -> float:
    """ln of the bound on the p-value of a smaller mixture, whose highest log-likelihood is ``null_llf``.

    Any larger mixture is evidence against it. Those of these ``sizes`` have the prior weights ½, ¼, …, and
    are tried while the bound falls and is above ``enough``.
    """
    best = np.inf
    for place, size in enumerate(sizes, 1):
        marginal = log_marginal(search.sample, search.unpruned(size).climb.point, search.rng(1, size))
        bound = null_llf - marginal + place * np.log(2)
        if not bound < best:
            break
        best = bound
        if best <= enough:
            break
    return min(best, 0.0)


def log_marginal(sample: MixtureProblem, point: Point, rng: np.random.Generator) -> float:
    """The log marginal likelihood, by importance sampling about the mode at ``point``. It covers one
    labelling of the components, and so errs low."""
    mixture, expectation = point.mixture, point.expectation
    size, width = mixture.size, mixture.coefs.shape[1]
    centre, sd = np.zeros_like(point.gradient), np.full_like(point.gradient, _GATE_SD)
    centre[:, width : mixture.first_gate] = sample.pooled.log_dispersion
    sd[:, :width], sd[:, width : mixture.first_gate] = sample.weak_precision**-0.5, _DISPERSION_SD
    prior = sd[:, None] ** -2.0 * np.eye(sd.shape[1])
    observed = block_diagonal(expectation.complete) if expectation.observed is None else expectation.observed
    spectrum = decompose(observed + block_diagonal(prior), expectation.complete + prior)
    root = spectrum.directions / np.sqrt(np.maximum(np.abs(spectrum.retained), 1e-9))
    # Rounding can turn the eigenvectors, and so change the draws. The triangular root is unique.
    root = np.linalg.qr(root.T).R.T
    root *= np.sign(np.diag(root))

    mixture = mixture.take(np.arange(size))
    normal = rng.standard_normal((_PAIRS_OF_DRAWS, len(root)))
    normal = np.vstack([normal, -normal])
    steps = (normal @ root.T).reshape(-1, *sd.shape)
    with np.errstate(all="ignore"):
        llf = np.array([log_likelihood(sample, mixture.moved(step)) for step in steps])
    factors = np.ones((len(_NARROWINGS), 1, 1, sd.shape[1]))
    factors[:, 0, 0, :width] = np.repeat(_NARROWINGS, [1, width - 1], axis=1)
    by_prior = stats.norm.logpdf(mixture.table + steps, centre, sd * factors).sum(axis=(2, 3))
    log_prior = special.logsumexp(by_prior, axis=0) - np.log(len(factors))
    log_proposal = stats.norm.logpdf(normal).sum(axis=1) - np.linalg.slogdet(root)[1]
    ratios = np.where(np.isfinite(llf), llf, -np.inf) + log_prior - log_proposal
    return float(special.logsumexp(ratios) - np.log(len(steps)))


def _bootstrap_rows(
    sample: MixtureProblem, null: Mixture, decides: bool
) -> tuple[MixtureProblem, Block] | None:
    """The problem and the one block to simulate on, with each line repeated as often as its weight says. None
    if that is too much work, or if the weights or trials are not whole numbers."""
    rows, parameters = sample.problem.rows, null.table.shape[1] * (null.size + 1)
    lines = max(sample.n_rows, sample.problem.totals.lines.sum())
    # A test that is only reported, and decides nothing, is worth less of the user's time.
    most_work = _MOST_WORK if decides else _MOST_WORK / 10
    if lines > MOST_ROWS or lines * parameters**2 > most_work or parameters > MOST_NEWTON_PARAMETERS:
        return None
    block = gather(rows, sample.units)
    repeats = block.rows
    whole = [repeats, block.weight / repeats] if sample.problem.family.has_trials else [repeats]
    if not all(np.allclose(values, values.round()) for values in whole):
        return None
    # Rows and groups get an order of their own, so that the draws do not depend on how they were sorted.
    eta = (block.predictors(sample.pooled.coefs[0]) / sample.scale).round(9)
    unit, size = block.unit_of_row(), len(block.units)
    keys = [np.bincount(unit, values * repeats) for values in (block.y, eta, np.ones(len(eta)))]
    ranked = np.lexsort([key.astype(np.float32) for key in keys])
    place = np.argsort(ranked)[unit]
    order = np.lexsort((block.weight / repeats, block.y, eta, place))
    picks = np.repeat(order, repeats[order].round().astype(np.intp))
    block = block.take(picks, np.arange(size), np.searchsorted(place[picks], np.arange(size + 1)))
    block = replace(block, weight=block.weight / repeats[picks], count=block.count / repeats[picks])
    gates = None if sample.group_gates is None else sample.group_gates[:, ranked]
    return replace(sample, group_gates=gates), block


def _bootstrap_pvalue(
    sample: MixtureProblem,
    block: Block,
    objective: Objective,
    null: Mixture,
    gain: float,
    most: int,
    rng: np.random.Generator,
    tick: Callable[[], object],
) -> tuple[float, int]:
    """The share of samples from ``null`` whose `_split_gain` is as large, and the number of samples drawn."""
    family, n = sample.problem.family, len(block.y)
    z = sample.gating.columns(block.gating, n) if sample.group_gates is None else sample.group_gates
    member = np.arange(n) if sample.group_gates is None else block.unit_of_row()
    thresholds = np.exp(log_chances(null, z)).cumsum(axis=0)[:-1]
    means = family.mean(block.predictors(null.coefs))
    exceeded = 0
    for drawn in range(1, most + 1):
        label = (rng.random(z.shape[1]) > thresholds).sum(axis=0)[member]
        y = family.draw(means[label, np.arange(n)], block.weight / null.dispersion[label], rng)
        rows = MemoryRows([replace(block, y=y)], len(block.units))
        replicate = replace(sample, problem=replace(sample.problem, rows=rows))
        # A replicate that fails counts against the split, as does a tie.
        exceeded += not _split_gain(replicate, objective, null, gain - 1e-6) < gain - 1e-6
        tick()
        if exceeded == _ENOUGH_EXCEEDANCES:
            return exceeded / drawn, drawn
    return (exceeded + 1) / (most + 1), most


def _best_split(sample: MixtureProblem, objective: Objective, mixture: Mixture) -> Mixture:
    """Refit the mixture, try splitting each component, and keep the best."""
    _, starts = _split_starts(sample, objective, mixture)
    tried = (_short_climb(sample, objective, start).point for start in starts)
    return max(tried, key=lambda point: point.value if point.is_finite else -np.inf).mixture


def _split_gain(
    sample: MixtureProblem, objective: Objective, mixture: Mixture, least: float = -np.inf
) -> float:
    """The bootstrap's statistic: the gain in the objective from splitting one component. It climbs only from
    the best of the starts, since the others add time and no power.

    The gain is capped far above what chance gives, at a ceiling that the start's gain sets. If even that
    ceiling is below ``least``, it is returned without a climb.
    """
    null, starts = _split_starts(sample, objective, mixture)
    values = np.nan_to_num([value_at(sample, objective, start) for start in starts], nan=-np.inf)
    ceiling = _AMPLE_PER_PARAMETER * (mixture.table.shape[1] + 1) + _GROWTH * max(values.max() - null, 0)
    if ceiling < least:
        return ceiling
    reached = _short_climb(sample, objective, starts[values.argmax()]).point.value
    return float(np.minimum(reached - null, ceiling))


def _split_starts(
    sample: MixtureProblem, objective: Objective, mixture: Mixture
) -> tuple[float, list[Mixture]]:
    """The objective of the refitted mixture, and that mixture with each component split."""
    null = _short_climb(sample, objective, mixture, _NULL_DAMPING).point
    return null.value, [split(null, k) for k in range(mixture.size)]


def _short_climb(sample: MixtureProblem, objective: Objective, start: Mixture, damping: float = 1.0) -> Climb:
    return climb(sample, objective, start, _TOLERANCE, _STEPS, drop=False, damping=damping)
