"""The best merging of a row of cells into bins, by dynamic programming."""

import numpy as np

from mmstats.arrays import Floats, Ints


def best_bins(
    information: Floats,
    target: Floats,
    shares: Floats,
    least: float,
    price: float,
    ridge: float,
    direction: int,
) -> tuple[Ints, float]:
    """Each cell's bin, and the merit Σ h²/(H + ridge) less the ``price`` of each cut.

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
