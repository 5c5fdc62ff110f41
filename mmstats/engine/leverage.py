"""Lone rows: those that alone determine a direction of the coefficients, as does the one row of a rare level.

Such a row has a leverage of 1, and a covariance of the coefficients gives it away. A line of several trials
describes several cases, and so is never lone.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, inverse_root, stays_below
from mmstats.engine.rows import Rows

# The leverage from which a row counts as lone. In a nearly singular design, rounding can take this much off
# 1.
_LONE = 1 - 1e-4


def lone_directions(rows: Rows, partitions: Sequence[Ints], radius: float = np.inf) -> list[list[Floats]]:
    """For each unit of each partition of the groups, the directions (width × any number) that its other rows
    could not estimate; none if it has no lone row. It takes two passes, however many partitions there are, or
    one if no row within the ``radius`` could be lone."""
    (grams,) = rows.total(_gram, rows.apart)
    roots = [inverse_root(add_by(units, grams, int(units.max()) + 1)) for units in partitions]
    inverses = [root.pseudo_inverse[units] for root, units in zip(roots, partitions, strict=True)]
    if all(stays_below(root.pseudo_inverse, radius, _LONE).all() for root in roots):
        return [[np.zeros((grams.shape[1], 0))] * len(root.rank) for root in roots]
    found = []
    for units, root, lone in zip(
        partitions, roots, rows.total(partial(_lone_grams, inverses), rows.apart), strict=True
    ):
        lone = add_by(units, lone, len(root.rank))
        directions = [np.zeros((lone.shape[1], 0))] * len(lone)
        for u in np.flatnonzero(lone.any(axis=(1, 2))):
            # In the whitened gram, the lone rows hold all of some directions and none of the others.
            shares, axes = np.linalg.eigh(root.inverse[u].T @ lone[u] @ root.inverse[u])
            null = root.null[u][:, : lone.shape[1] - root.rank[u]]
            directions[u] = np.hstack([root.inverse[u] @ axes[:, shares > 0.5], null])
        found.append(directions)
    return found


def _gram(block: Block) -> Parts:
    return (block.gram(block.count / block.repeats),)


def _lone_grams(inverses: list[Floats], block: Block) -> Parts:
    return tuple(block.gram((block.quadratic(inverse) > _LONE).astype(float)) for inverse in inverses)
