"""Linear algebra on stacks of symmetric matrices that may be singular."""

from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints


class Root(NamedTuple):
    """``inverse @ inverse.mT`` is the pseudo-inverse. The columns of ``null`` span what it misses."""

    inverse: Floats
    null: Floats
    rank: Ints

    @property
    def pseudo_inverse(self) -> Floats:
        return self.inverse @ self.inverse.mT


def inverse_root(matrices: Floats, tolerance: float = 1e-13, least: Floats | float = 1e-280) -> Root:
    """Factor each matrix. An eigenvalue below ``tolerance`` times the largest, or below ``least``, is
    zero."""
    values, vectors = np.linalg.eigh(matrices)
    seen = values > np.maximum(tolerance * values[..., -1:], np.asarray(least)[..., None])
    scale = seen / np.sqrt(np.where(seen, values, 1))
    return Root(vectors * scale[..., None, :], vectors * ~seen[..., None, :], seen.sum(axis=-1))


def trace(first: Floats, second: Floats | None = None) -> Floats:
    """The trace of each matrix, or of each product of two."""
    return np.einsum("...jj", first) if second is None else np.einsum("...jk,...kj", first, second)


def solve(matrices: Floats, vectors: Floats) -> Floats:
    """The shortest solution of each system."""
    root = inverse_root(matrices).inverse
    return np.matvec(root, np.vecmat(vectors, root))


def with_ridge(matrices: Floats) -> Floats:
    """A trace of ridge on each matrix, which settles the directions in which it is singular."""
    ridge = 1e-9 * np.einsum("gjj->g", matrices)[:, None, None] + 1e-100
    return matrices + ridge * np.eye(matrices.shape[1])


def add_by(owner: Ints, values: Floats, size: int) -> Floats:
    """The sum of the rows of ``values`` for each owner in ``range(size)``."""
    if values.ndim == 1:
        return np.bincount(owner, values, size).astype(float, copy=False)
    total = np.zeros((size, *values.shape[1:]))
    if len(owner):
        order = np.argsort(owner, kind="stable")
        starts = np.flatnonzero(np.diff(owner[order], prepend=-1))
        total[owner[order[starts]]] = np.add.reduceat(values[order], starts)
    return total
