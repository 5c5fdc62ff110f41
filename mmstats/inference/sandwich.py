"""The one covariance that does not trust the family's variance: HC2 for rows, and CR2 for clusters.

Each row is whitened to z, so that Σzzᵀ = I and its leverage is h = |z|². A fit leaves its residual only 1 − h
of the variance, so each score is enlarged to match. How unevenly the rows share a coefficient's information
gives the degrees of freedom of its variance (Bell and McCaffrey).
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.rows import Rows
from mmstats.families import Family
from mmstats.inference.scatter import Frame, Meat, enlargement

# The power of 1 − h by which a squared residual is divided.
POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
# Above this many degrees of freedom, a t quantile is the same with or without the cross terms.
_AMPLE_DF = 200
# The cross terms cost lines × columns³. Without them, the degrees of freedom are low by a share of about h.
_MOST_PRODUCTS = 4e9
_MOST_CELLS = 1e7


class _Probes(NamedTuple):
    """Directions whose products with a row give both its leverage and its reach.

    The first are the columns of the inverse information, over each unit's ``scale``. A contrast of one
    coordinate reaches along such a column, so only the others need their own. Each contrast's reach is the
    direction at its one of ``places``, times its one of ``lengths``.
    """

    directions: Floats
    scale: Floats
    places: Ints
    lengths: Floats

    @classmethod
    def of(cls, frame: Frame) -> "_Probes":
        mixed, places = np.count_nonzero(frame.contrasts, axis=1) != 1, np.abs(frame.contrasts).argmax(axis=1)
        errors = np.linalg.norm(frame.root, axis=2)
        scale = errors.max(axis=1) + 1e-300
        lengths = scale[:, None] / np.where(errors > 0, errors, np.inf)[:, places]
        places[mixed], lengths[:, mixed] = errors.shape[1] + np.arange(mixed.sum()), 1
        directions = np.dstack([frame.inverse / scale[:, None, None], frame.reach[:, :, mixed]])
        return cls(directions, scale, places, lengths)


def row_scatter(rows: Rows, family: Family, units: Ints, frame: Frame, cov_type: str, lines: float) -> Meat:
    """One pass, and another where some coefficient has few degrees of freedom."""
    root, axes = frame.root, frame.axes
    probes = _Probes.of(frame)
    meat, lone, fourths, joint, *spread = rows.total(
        partial(_sums, family, frame, probes, POWERS[cov_type]), units
    )
    noise = fourths[:, probes.places] * probes.lengths**4
    lone = root.mT @ lone @ root
    unmeasured = (axes * (lone @ axes)).sum(axis=1)
    few = noise.max(axis=0) * _AMPLE_DF > 1
    cells = few.sum() * root.shape[1] ** 2
    if spread:
        # A sampling weight makes a row count for more without making it any less variable.
        noise /= (frame.reach * (spread[0] @ frame.reach)).sum(axis=1) ** 2 + 1e-300
    elif cells and lines * cells <= _MOST_PRODUCTS and len(root) * cells <= _MOST_CELLS:
        own, *grams = rows.total(partial(_cross_terms, family, frame, few), units)
        noise[:, few] = own + np.column_stack(
            [((root.mT @ gram @ root) ** 2).sum(axis=(1, 2)) for gram in grams]
        )
    return Meat(root.mT @ meat @ root, lone, unmeasured, noise, joint)


def row_leverage(
    family: Family, frame: Frame, block: Block, variance: Floats | None = None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Of one of each line's rows: the score, the information, h, and 1/(1 − h), or 0 where h is 1.
    ``variance`` is that of each line's η, if it is at hand."""
    terms, each = family.row_terms(block.predictor(frame.coefs), block.y), block.weight / block.rows
    information = each * terms.weight
    leverage = information * (block.quadratic(frame.inverse) if variance is None else variance)
    return each * frame.scores(terms, block), information, leverage, enlargement(leverage)


def _sums(family: Family, frame: Frame, probes: _Probes, power: int, block: Block) -> Parts:
    along = block.along(probes.directions)
    variance = block.inner(along[: block.width]) * probes.scale[block.unit_of_row()]
    score, information, leverage, factor = row_leverage(family, frame, block, variance)
    rows, lone = block.rows, factor == 0
    weights = rows * information**2 * factor
    fourths = block.fourth_moments(along, weights * block.repeats**2 if block.sampled else weights)
    meat = block.gram(rows * score**2 * factor**power)
    alone = block.gram(information * lone) if lone.any() else np.zeros_like(meat)
    found = meat, alone, fourths, block.sum(2 * rows * leverage**2 * factor)
    return (*found, block.gram(information * block.repeats)) if block.sampled else found


def _cross_terms(family: Family, frame: Frame, columns: Bools, block: Block) -> Parts:
    """With g = zᵀu/√(1 − h), the noise is Σg⁴(1 − 2h) + ‖Σg²zzᵀ‖²."""
    _, information, leverage, factor = row_leverage(family, frame, block)
    squares = block.along(frame.reach[:, :, columns]) ** 2 * (information * factor)
    own = block.sum((squares**2 * (block.rows * (1 - 2 * leverage))).T)
    return own, *(block.gram(block.rows * information * square) for square in squares)
