"""The E step of a mixture: its log-likelihood, gradient and information.

Responsibilities are formed inside a pass, and only their weighted sums leave it. If u is a member's score
given its component, the observed information is the information of the labelled data less the variance of u
over the labels (Louis's identity). That variance is what the unknown labels cost.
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

# The most numbers in one components × parameters × rows array, which should stay in the cache.
_PIECE_ENTRIES = 2**17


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
    component's information if the labels were known. Only if the request asked for Louis's identity,
    ``observed`` is the information of the flattened table, and ``squares`` has each component's sum of outer
    products of its members' scores.
    """

    llf: float
    members: Floats
    rows: Floats
    gradient: Floats
    complete: Floats
    observed: Floats | None
    squares: Floats


class _Densities(NamedTuple):
    """Log densities and their derivatives (components × lines), for one row of each line. A line's rows may
    belong to different components, but a row's trials share one. A family without dispersion leaves out of
    ``log`` a constant that all components share.

    ``score`` and ``weight`` are the slope and the curvature in η. ``spread`` is the curvature that sets a
    posterior's covariance. The last two are the slope and the expected curvature in the log dispersion.
    """

    log: Floats
    score: Floats
    weight: Floats
    spread: Floats
    dispersion_score: Floats | None = None
    dispersion_weight: Floats | float = 0.0


def expect(sample: MixtureProblem, mixture: Mixture, request: Request) -> Expectation:
    """One pass, or two if the members are groups, because a group may span blocks."""
    rows, family = sample.problem.rows, sample.problem.family
    if sample.group_gates is None:
        totals = _total(sample, mixture, partial(_row_sums, family, sample.gating, mixture, request))
        parts = [part[0] for part in totals]
    else:
        log, scores = _total(sample, mixture, partial(_group_scores, family, mixture, request.bounded))
        with np.errstate(all="ignore"):
            shares, sums = _mix(
                log.T, scores.transpose(1, 2, 0), sample.group_gates, np.ones(len(log)), mixture, request
            )
        by_block = rows.collect(partial(_group_curvature, family, mixture, request, shares), rows.apart)
        parts = [*sums, *add_up(by_block)]
    llf, members, gradient, gate_information, missing, squares = parts[:6]
    count, information, dispersion_information = parts[6:]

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
    if sample.group_gates is None:
        (llf,) = _total(sample, mixture, partial(_row_llf, sample.problem.family, sample.gating, mixture))
        return float(llf[0]) + sample.constant
    return float(group_membership(sample, mixture)[1].sum()) + sample.constant


def group_membership(sample: MixtureProblem, mixture: Mixture) -> tuple[Floats, Floats]:
    """Responsibilities (components × groups), and each group's log-likelihood less the constant."""
    assert sample.group_gates is not None
    (log,) = _total(sample, mixture, partial(_group_densities, sample.problem.family, mixture))
    with np.errstate(all="ignore"):
        return normalise(log.T + log_chances(mixture, sample.group_gates))


def row_membership(family: Family, gating: Gating, mixture: Mixture, block: Block) -> tuple[Floats, Floats]:
    """Responsibilities (components × rows), and each row's log-likelihood less the constant."""
    z = gating.columns(block.gating, len(block.y))
    return normalise(_densities(family, mixture, block).log + log_chances(mixture, z))


def log_chances(mixture: Mixture, z: Floats) -> Floats:
    """ln P(component) before the response is seen (components × members), given the working gating columns
    ``z``. Without gating terms, one column serves every member."""
    logits = mixture.gate if len(z) == 1 else mixture.gate @ z
    return logits - normalise(logits)[1]


def block_diagonal(blocks: Floats) -> Floats:
    """The block-diagonal matrix of a stack of square blocks."""
    size, width, _ = blocks.shape
    matrix = np.zeros((size, width, size, width))
    matrix[np.arange(size), :, np.arange(size)] = blocks
    return matrix.reshape(size * width, -1)


def add_up(parts: Iterable[Parts]) -> Parts:
    """The sum over blocks of each of their parts, which are not split by unit."""
    return tuple(np.sum(arrays, axis=0) for arrays in zip(*parts, strict=True))


def pieces(block: Block, mixture: Mixture) -> Iterator[tuple[Ints, Block]]:
    """Runs of rows that are short enough for this mixture, each with the places of its units in the block."""
    length = max(_PIECE_ENTRIES // mixture.table.size, 256)
    for begin in range(0, len(block.y), length):
        edges = np.clip(block.edges, begin, begin + length)
        present = np.flatnonzero(np.diff(edges))
        inside = edges[present[0] : present[-1] + 2] - begin
        yield present, block.take(slice(begin, begin + length), block.units[present], inside)


def _total(sample: MixtureProblem, mixture: Mixture, function: Callable[[Block], Parts]) -> Parts:
    """One pass that adds up ``function`` by unit, over a few rows at a time."""
    return sample.problem.rows.total(partial(_in_pieces, function, mixture), sample.units)


def _in_pieces(function: Callable[[Block], Parts], mixture: Mixture, block: Block) -> Parts:
    if len(block.y) * mixture.size * (mixture.first_gate + 1) <= _PIECE_ENTRIES:
        return function(block)
    return add_parts(
        ((present, function(piece)) for present, piece in pieces(block, mixture)), len(block.units)
    )


def _densities(family: Family, mixture: Mixture, block: Block, bounded: bool = False) -> _Densities:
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
    spread = weight if spread is None else precision * spread
    return _Densities(log, precision * terms.score, weight, spread, slope, curvature)


def _mix(
    log: Floats, scores: Floats, z: Floats, repeats: Floats, mixture: Mixture, request: Request
) -> tuple[Floats, Parts]:
    """Weigh the members' log densities and ``scores`` by their responsibilities. A member stands for
    ``repeats`` identical ones, and ``z`` has its gating columns.

    Returns responsibilities × repeats, and these sums: the log-likelihood, expected members, gradient,
    information of the gates, information lost with the labels, and outer products of the scores.
    """
    size, first_gate = scores.shape[:2]
    log_prior = log_chances(mixture, z)
    shares, llf = normalise(log + log_prior)
    weights, prior = shares * repeats, np.exp(log_prior)
    if len(z) == 1:
        # Every member has the same chances, so one with all the repeats stands for them.
        gate_scores, root = prior[:, None] * np.sqrt(repeats.sum()), np.sqrt(repeats.sum(keepdims=True))[None]
    else:
        root = z * np.sqrt(repeats)
        gate_scores = prior[:, None] * root
    gate_information = gate_scores @ root.T
    gradient = np.hstack([np.matvec(scores, weights), weights @ z.T - gate_information[:, 0]])
    missing = squares = np.zeros(0)
    if request.louis:
        full = np.empty((size, first_gate + len(z), len(repeats)))
        full[:, :first_gate], full[:, first_gate:] = scores, z
        if (repeats != 1).any():
            full *= np.sqrt(repeats)
        weighted = full * shares[:, None]
        missing = block_diagonal(squares := weighted @ full.mT)
        flat, gates = weighted.reshape(len(missing), -1), gate_scores.reshape(size * len(z), -1)
        missing -= flat @ flat.T
        # The components' chances compete, which the blocks of the complete information leave out.
        crossed = missing.reshape(size, first_gate + len(z), size, -1)
        crossed[:, first_gate:, :, first_gate:] += (gates @ gates.T).reshape(size, len(z), size, -1)
    return weights, (llf @ repeats, weights.sum(axis=1), gradient, gate_information, missing, squares)


def _scores(densities: _Densities, block: Block) -> Floats:
    """Each line's score (components × parameters × lines), for the coefficients and any dispersion."""
    width = block.width
    scores = np.empty((len(densities.log), width + (densities.dispersion_score is not None), len(block.y)))
    block.line_moments(densities.score, out=scores[:, :width])
    if densities.dispersion_score is not None:
        scores[:, width] = densities.dispersion_score
    return scores


def _curvature(densities: _Densities, block: Block, weights: Floats, request: Request) -> Parts:
    """Each component's expected rows, and the complete information of its coefficients and of its log
    dispersion. ``weights`` are responsibilities × repeats."""
    curvature = weights * (densities.spread if request.spread else densities.weight)
    return weights.sum(axis=1), block.grams(curvature), (weights * densities.dispersion_weight).sum(axis=1)


def _group_densities(family: Family, mixture: Mixture, block: Block) -> Parts:
    """The log density of each unit's rows under each component."""
    return (block.sum((_densities(family, mixture, block).log * block.rows).T),)


def _row_sums(family: Family, gating: Gating, mixture: Mixture, request: Request, block: Block) -> Parts:
    densities = _densities(family, mixture, block, request.bounded)
    z, repeats = gating.columns(block.gating, len(block.y)), np.ascontiguousarray(block.rows)
    weights, sums = _mix(densities.log, _scores(densities, block), z, repeats, mixture, request)
    return tuple(part[None] for part in (*sums, *_curvature(densities, block, weights, request)))


def _row_llf(family: Family, gating: Gating, mixture: Mixture, block: Block) -> Parts:
    return (block.sum(row_membership(family, gating, mixture, block)[1] * block.rows),)


def _group_scores(family: Family, mixture: Mixture, bounded: bool, block: Block) -> Parts:
    """Each group's log density and score under each component."""
    densities, repeats = _densities(family, mixture, block, bounded), block.rows
    scores = np.add.reduceat(_scores(densities, block) * repeats, block.edges[:-1], axis=2)
    return block.sum((densities.log * repeats).T), scores.transpose(2, 0, 1)


def _group_curvature(
    family: Family, mixture: Mixture, request: Request, shares: Floats, block: Block
) -> Parts:
    parts = []
    for _, piece in pieces(block, mixture):
        weights = shares[:, piece.unit_of_row()] * piece.rows
        parts.append(_curvature(_densities(family, mixture, piece, request.bounded), piece, weights, request))
    return add_up(parts)
