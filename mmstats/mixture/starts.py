"""Starting points.

Random responsibilities would give every component the pooled fit, a saddle point, so these place the
coefficients apart instead. They see the rows only through sums, so the rows' order does not matter.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from mmstats.arrays import Ints
from mmstats.mixture.climb import decompose
from mmstats.mixture.expectation import log_likelihood
from mmstats.mixture.objective import Point
from mmstats.mixture.parameters import Mixture, normalise
from mmstats.mixture.sample import MixtureProblem

# Successive styles spread the components by these multiples of a row's noise.
_SPREADS = (1.0, 0.5, 1.0, 0.25)


def scattered(sample: MixtureProblem, size: int, style: int, rng: np.random.Generator) -> Mixture:
    """Copies of the pooled model, moved apart at random. Style 1 moves only their intercepts."""
    centre = sample.pooled.take(np.zeros(size, dtype=np.intp))
    width = centre.coefs.shape[1]
    moves = rng.standard_normal((size, width)) / np.sqrt(width)
    if style == 1:
        moves = np.outer(special.ndtri((np.arange(size) + 0.5) / size), np.arange(width) == 0)
    step = np.zeros_like(centre.table)
    step[:, :width] = (moves - moves.mean(axis=0)) * sample.noise * _SPREADS[style % len(_SPREADS)]
    step[:, width : centre.first_gate] = -np.log(min(size, 2))
    # A link such as the identity can put a mean out of range.
    for _ in range(30):
        if np.isfinite(log_likelihood(sample, centre.moved(step))):
            break
        step /= 2
    return centre.moved(step)


def split(point: Point, component: int) -> Mixture:
    """One more component: this one's halves, moved apart where the likelihood gains most. That is where its
    members' scores vary most beyond what its information explains."""
    halved, own = point.mixture.halved(component), slice(point.mixture.first_gate)
    if point.observed is None or not point.is_finite:
        return halved
    metric = point.metric[component, own, own]
    direction = decompose(metric - point.expectation.squares[component, own, own], metric[None]).directions[
        :, 0
    ]
    step = np.zeros_like(halved.table)
    # That is one standard error. Half of one member's standard error leaves the saddle point well behind.
    step[component, own] = direction * np.sqrt(point.expectation.members[component]) / 2
    step[-1] = -step[component]
    return halved.moved(step)


def joined(point: Point, chosen: Ints) -> Mixture:
    """The chosen components as one, at their mean by information, with their shares added up."""
    mixture, width = point.mixture, point.mixture.coefs.shape[1]
    table, information = mixture.table[chosen], point.metric[chosen, :width, :width]
    shares, log_share = normalise(mixture.gate[chosen, 0])
    row = shares @ table
    row[:width] = np.linalg.lstsq(
        information.sum(axis=0), np.matvec(information, table[:, :width]).sum(axis=0)
    )[0]
    row[mixture.first_gate] = log_share
    if mixture.log_dispersion.size:
        # The gaps between the components become noise.
        gaps = table[:, :width] - row[:width]
        excess = np.vecdot(gaps, np.matvec(information, gaps)) / np.maximum(point.expectation.rows[chosen], 1)
        row[width] = np.log(shares @ (mixture.dispersion[chosen] * (1 + excess)))
    step = np.zeros_like(mixture.table)
    step[chosen[0]] = row - table[0]
    return replace(mixture, covs=None).moved(step).take(~np.isin(np.arange(mixture.size), chosen[1:]))
