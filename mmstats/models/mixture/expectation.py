"""Each row's log density under each component, with its derivatives. Arrays are components × rows.

The E step: responsibilities are formed inside a pass, and only their weighted sums leave it.

If u is a member's score given its component, the observed information is the information of the labelled data
less the variance of u over the labels (Louis's identity). That variance is what the unknown labels cost.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.rows import add_parts
from mmstats.families import Family, logistic_bound
from mmstats.models.mixture.parameters import Gating, Mixture, MixtureProblem, normalise


class Densities(NamedTuple):
    """For one row of each line: a line's rows choose their components apart, but a row's trials share one.

    A family without dispersion leaves out a constant that all components share.

    ``score`` and ``weight`` are the slope and the curvature in η. ``spread`` is the curvature that sets a
    posterior's covariance. The last two are the slope and the expected curvature in the log dispersion.
    """

    log: Floats
    score: Floats
    weight: Floats
    spread: Floats
    dispersion_score: Floats | None = None
    dispersion_weight: Floats | float = 0.0


def densities(family: Family, mixture: Mixture, block: Block, bounded: bool = False) -> Densities:
    """The log densities, or their expectations if the mixture holds posteriors.

    ``bounded`` asks for Jaakkola and Jordan's bound on the logistic expectation.
    """
    y, eta, spread = block.y, block.predictors(mixture.coefs), None
    if mixture.covs is None:
        terms = family.row_terms(eta, y)
    elif bounded:
        terms, spread = logistic_bound(eta, block.quadratics(mixture.covs), y)
    else:
        terms = family.expected_terms(eta, np.maximum(block.quadratics(mixture.covs), 0), y)
    # One precision for all the lines spares its logarithm.
    precision = np.ones(1) if block.is_unweighted else block.weight / block.rows
    if family.has_dispersion:
        precision = precision / mixture.dispersion[:, None]
    log, slope, curvature = family.dispersion_terms(precision * terms.loss, y, precision)
    weight = precision * terms.weight
    return Densities(
        log,
        precision * terms.score,
        weight,
        weight if spread is None else precision * spread,
        slope,
        curvature,
    )


# The most numbers in one components × parameters × rows array, which should stay in the cache.
_PIECE_CELLS = 2**17


class Request(NamedTuple):
    """What a pass is to compute. ``louis`` asks for the observed information, ``spread`` for the curvature
    that sets the posteriors' covariances, and ``bounded`` for the bound on the logistic likelihood."""

    louis: bool = True
    spread: bool = False
    bounded: bool = False


@dataclass(frozen=True)
class Expectation:
    """The log-likelihood and its derivatives in `Mixture.table`.

    ``members`` and ``rows`` are each component's expected numbers of them. ``complete`` holds each
    component's information if the labels were known. ``observed`` covers the flattened table, and may be
    None. Beside it, ``squares`` has each component's sum of its members' squared scores.
    """

    llf: float
    members: Floats
    rows: Floats
    gradient: Floats
    complete: Floats
    observed: Floats | None
    squares: Floats


def expect(sample: MixtureProblem, mixture: Mixture, request: Request) -> Expectation:
    """One pass, or two if the members are groups, because a group may span blocks."""
    rows, family = sample.problem.rows, sample.problem.family
    if sample.group_gates is None:
        visit = in_pieces(partial(_row_sums, family, sample.gating, mixture, request), mixture)
        parts = [part[0] for part in rows.total(visit, rows.together)]
    else:
        visit = in_pieces(partial(_group_scores, family, mixture, request.bounded), mixture)
        log, scores = rows.total(visit, rows.apart)
        with np.errstate(all="ignore"):
            shares, sums = _mix(
                log.T, scores.transpose(1, 2, 0), sample.group_gates, np.ones(len(log)), mixture, request
            )
        by_block = rows.collect(partial(_group_curvature, family, mixture, request, shares), rows.apart)
        parts = [*sums, *add_up(by_block)]
    llf, members, gradient, gate_information, missing, squares, count, information, dispersion_information = (
        parts
    )

    width, first_gate = mixture.coefs.shape[1], mixture.first_gate
    complete = np.zeros((*gradient.shape, gradient.shape[1]))
    complete[:, :width, :width], complete[:, first_gate:, first_gate:] = information, gate_information
    if family.has_dispersion:
        # The larger of the expected and the observed curvature keeps a step from overshooting either way.
        complete[:, width, width] = dispersion_information + np.maximum(gradient[:, width], 0)
    observed = block_diagonal(complete) - missing if request.louis else None
    return Expectation(float(llf) + sample.constant, members, count, gradient, complete, observed, squares)


def log_likelihood(sample: MixtureProblem, mixture: Mixture) -> float:
    """The log-likelihood alone, which is much cheaper than its derivatives."""
    rows, family = sample.problem.rows, sample.problem.family
    if sample.group_gates is None:
        visit = in_pieces(partial(_row_llf, family, sample.gating, mixture), mixture)
        return float(rows.total(visit, rows.together)[0][0]) + sample.constant
    return float(group_membership(sample, mixture)[1].sum()) + sample.constant


def group_membership(sample: MixtureProblem, mixture: Mixture) -> tuple[Floats, Floats]:
    """Responsibilities (components × groups), and each group's log-likelihood less the constant."""
    assert sample.group_gates is not None
    rows = sample.problem.rows
    (log,) = rows.total(
        in_pieces(partial(group_densities, sample.problem.family, mixture), mixture), rows.apart
    )
    with np.errstate(all="ignore"):
        return normalise(log.T + log_chances(mixture, sample.group_gates))


def row_membership(family: Family, gating: Gating, mixture: Mixture, block: Block) -> tuple[Floats, Floats]:
    """Responsibilities (components × rows), and each row's log-likelihood less the constant."""
    z = gating.columns(block.gating, len(block.y))
    return normalise(densities(family, mixture, block).log + log_chances(mixture, z))


def group_densities(family: Family, mixture: Mixture, block: Block) -> Parts:
    """The log density of each unit's rows under each component."""
    return (block.sum((densities(family, mixture, block).log * block.rows).T),)


def log_chances(mixture: Mixture, z: Floats) -> Floats:
    """ln P(component) before the response is seen. Without gating terms, one column serves every member."""
    logits = mixture.gate if len(z) == 1 else mixture.gate @ z
    return logits - normalise(logits)[1]


def block_diagonal(blocks: Floats) -> Floats:
    """One matrix from a stack of equal blocks."""
    size, width, _ = blocks.shape
    matrix = np.zeros((size, width, size, width))
    matrix[np.arange(size), :, np.arange(size)] = blocks
    return matrix.reshape(size * width, -1)


def add_up(parts: Iterable[Parts]) -> Parts:
    """Add up sums that are not by unit."""
    return tuple(np.sum(arrays, axis=0) for arrays in zip(*parts, strict=True))


def in_pieces(function: Callable[[Block], Parts], mixture: Mixture) -> Callable[[Block], Parts]:
    """The same sums by unit, taken over a few rows at a time."""
    return partial(_in_pieces, function, mixture)


def pieces(block: Block, mixture: Mixture) -> Iterator[tuple[Ints, Block]]:
    """Runs of rows that are short enough for this mixture, each with the places of its units in the block."""
    length = max(_PIECE_CELLS // mixture.table.size, 256)
    for begin in range(0, len(block.y), length):
        edges = np.clip(block.edges, begin, begin + length)
        held = np.flatnonzero(np.diff(edges))
        inside = edges[held[0] : held[-1] + 2] - begin
        yield held, block.take(slice(begin, begin + length), block.units[held], inside)


def _in_pieces(function: Callable[[Block], Parts], mixture: Mixture, block: Block) -> Parts:
    if len(block.y) * mixture.size * (mixture.first_gate + 1) <= _PIECE_CELLS:
        return function(block)
    return add_parts(((held, function(piece)) for held, piece in pieces(block, mixture)), len(block.units))


def _mix(
    log: Floats, scores: Floats, z: Floats, times: Floats, mixture: Mixture, request: Request
) -> tuple[Floats, Parts]:
    """The members' responsibilities times their repeats, and the sums that need no more of the rows."""
    size, own = scores.shape[:2]
    log_prior = log_chances(mixture, z)
    shares, llf = normalise(log + log_prior)
    weights, prior = shares * times, np.exp(log_prior)
    if len(z) == 1:
        # Every member has the same chances, so one with all the repeats stands for them.
        gate_scores, root = prior[:, None] * np.sqrt(times.sum()), np.sqrt(times.sum(keepdims=True))[None]
    else:
        root = z * np.sqrt(times)
        gate_scores = prior[:, None] * root
    gate_information = gate_scores @ root.T
    gradient = np.hstack([np.matvec(scores, weights), weights @ z.T - gate_information[:, 0]])
    missing = squares = np.zeros(0)
    if request.louis:
        full = np.empty((size, own + len(z), len(times)))
        full[:, :own], full[:, own:] = scores, z
        if (times != 1).any():
            full *= np.sqrt(times)
        weighted = full * shares[:, None]
        missing = block_diagonal(squares := weighted @ full.mT)
        flat, gates = weighted.reshape(len(missing), -1), gate_scores.reshape(size * len(z), -1)
        missing -= flat @ flat.T
        # The components' chances compete, which the blocks of the complete information leave out.
        crossed = missing.reshape(size, own + len(z), size, -1)
        crossed[:, own:, :, own:] += (gates @ gates.T).reshape(size, len(z), size, -1)
    return weights, (llf @ times, weights.sum(axis=1), gradient, gate_information, missing, squares)


def _scores(each: Densities, block: Block) -> Floats:
    """Components × parameters × rows, for the coefficients and any dispersion."""
    width = block.width
    scores = np.empty((len(each.log), width + (each.dispersion_score is not None), len(block.y)))
    block.line_moments(each.score, out=scores[:, :width])
    if each.dispersion_score is not None:
        scores[:, width] = each.dispersion_score
    return scores


def _curvature(each: Densities, block: Block, weights: Floats, request: Request) -> Parts:
    curvature = weights * (each.spread if request.spread else each.weight)
    return weights.sum(axis=1), block.grams(curvature), (weights * each.dispersion_weight).sum(axis=1)


def _row_sums(family: Family, gating: Gating, mixture: Mixture, request: Request, block: Block) -> Parts:
    each, z = densities(family, mixture, block, request.bounded), gating.columns(block.gating, len(block.y))
    times = np.ascontiguousarray(block.rows)
    weights, sums = _mix(each.log, _scores(each, block), z, times, mixture, request)
    return tuple(part[None] for part in (*sums, *_curvature(each, block, weights, request)))


def _row_llf(family: Family, gating: Gating, mixture: Mixture, block: Block) -> Parts:
    return (block.sum(row_membership(family, gating, mixture, block)[1] * block.rows),)


def _group_scores(family: Family, mixture: Mixture, bounded: bool, block: Block) -> Parts:
    each, times = densities(family, mixture, block, bounded), block.rows
    scores = np.add.reduceat(_scores(each, block) * times, block.edges[:-1], axis=2)
    return block.sum((each.log * times).T), scores.transpose(2, 0, 1)


def _group_curvature(
    family: Family, mixture: Mixture, request: Request, shares: Floats, block: Block
) -> Parts:
    return add_up(
        _curvature(
            densities(family, mixture, piece, request.bounded),
            piece,
            shares[:, piece.unit_of_row()] * piece.rows,
            request,
        )
        for _, piece in pieces(block, mixture)
    )
