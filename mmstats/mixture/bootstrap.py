"""The parametric bootstrap of "one more component would fit no better".

The data and every replicate go through the very same short search. A statistic from a wider search on the
data than on the replicates would look more extreme than it is.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mmstats.engine.blocks import Block
from mmstats.engine.copies import gather
from mmstats.engine.rows import MemoryRows
from mmstats.mixture.climb import Climb, climb
from mmstats.mixture.expectation import log_chances
from mmstats.mixture.objective import MOST_NEWTON_PARAMETERS, Objective, value_at
from mmstats.mixture.parameters import Mixture
from mmstats.mixture.sample import MixtureProblem
from mmstats.mixture.starts import split

# The bootstrap copies the rows, and makes thousands of passes that cost rows × parameters² each.
MOST_ROWS, _MOST_WORK = 20_000, 3e7
# It stops once this many replicates have matched the data (Besag and Clifford's rule).
ENOUGH_EXCEEDANCES = 5
_STEPS, _TOLERANCE, _NULL_DAMPING = 10, 0.05, 0.1
_AMPLE_PER_PARAMETER, _GROWTH = 3.0, 3.0


def best_split(sample: MixtureProblem, objective: Objective, mixture: Mixture) -> Mixture:
    """Refit the mixture, try splitting each component, and keep the best."""
    tried = (_short_climb(sample, objective, start).point for start in _starts(sample, objective, mixture)[1])
    return max(tried, key=lambda point: point.value if point.is_finite else -np.inf).mixture


def split_gain(
    sample: MixtureProblem, objective: Objective, mixture: Mixture, least: float = -np.inf
) -> float:
    """The test's statistic: what the split with the best start gains. To climb from the others adds time, and
    no power.

    Beyond what chance ever gives, a gain counts only up to a multiple of the start's. So if that ceiling is
    below the ``least`` that matters, it stands in for the gain.
    """
    null, starts = _starts(sample, objective, mixture)
    values = np.nan_to_num([value_at(sample, objective, start) for start in starts], nan=-np.inf)
    ceiling = _AMPLE_PER_PARAMETER * (mixture.table.shape[1] + 1) + _GROWTH * max(values.max() - null, 0)
    if ceiling < least:
        return ceiling
    reached = _short_climb(sample, objective, starts[values.argmax()]).point.value
    return float(np.minimum(reached - null, ceiling))


def _starts(sample: MixtureProblem, objective: Objective, mixture: Mixture) -> tuple[float, list[Mixture]]:
    """The objective of the refitted mixture, and that mixture with each component split."""
    null = _short_climb(sample, objective, mixture, _NULL_DAMPING).point
    return null.value, [split(null, k) for k in range(mixture.size)]


def _short_climb(sample: MixtureProblem, objective: Objective, start: Mixture, damping: float = 1.0) -> Climb:
    return climb(sample, objective, start, _TOLERANCE, _STEPS, drop=False, damping=damping)


def template(sample: MixtureProblem, null: Mixture, decides: bool) -> tuple[MixtureProblem, Block] | None:
    """The rows to simulate on, one for each repeat, or None if they are too many or not whole."""
    rows, parameters = sample.problem.rows, null.table.shape[1] * (null.size + 1)
    lines = max(sample.n_rows, sample.problem.totals.lines.sum())
    # A test that is only reported, and decides nothing, is worth less of the user's time.
    most_work = _MOST_WORK if decides else _MOST_WORK / 10
    if lines > MOST_ROWS or lines * parameters**2 > most_work or parameters > MOST_NEWTON_PARAMETERS:
        return None
    block = gather(rows, rows.together if sample.group_gates is None else rows.apart)
    times = block.rows
    whole = [times, block.weight / times] if sample.problem.family.has_trials else [times]
    if not all(np.allclose(values, values.round()) for values in whole):
        return None
    # Rows and groups get an order of their own, so that the draws do not depend on how they were sorted.
    eta = (block.predictors(sample.pooled.coefs[0]) / sample.scale).round(9)
    unit, size = block.unit_of_row(), len(block.units)
    keys = [np.bincount(unit, values * times) for values in (block.y, eta, np.ones(len(eta)))]
    ranked = np.lexsort([key.astype(np.float32) for key in keys])
    place = np.argsort(ranked)[unit]
    order = np.lexsort((block.weight / times, block.y, eta, place))
    picks = np.repeat(order, times[order].round().astype(np.intp))
    block = block.take(picks, np.arange(size), np.searchsorted(place[picks], np.arange(size + 1)))
    block = replace(block, weight=block.weight / times[picks], count=block.count / times[picks])
    gates = None if sample.group_gates is None else sample.group_gates[:, ranked]
    return replace(sample, group_gates=gates), block


def bootstrap_pvalue(
    sample: MixtureProblem,
    block: Block,
    objective: Objective,
    null: Mixture,
    gain: float,
    most: int,
    rng: np.random.Generator,
    tick: Callable[[], object],
) -> tuple[float, int]:
    """The share of samples from ``null`` whose `split_gain` is as large, and the number of samples drawn."""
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
        exceeded += not split_gain(replicate, objective, null, gain - 1e-6) < gain - 1e-6
        tick()
        if exceeded == ENOUGH_EXCEEDANCES:
            return exceeded / drawn, drawn
    return (exceeded + 1) / (most + 1), most
