"""Linear algebra on stacks of symmetric matrices that may be singular."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Floats, Ints

# Sorting so few numbers is quicker than making a sparse matrix.
_FEW_VALUES = 5000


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


def quick_root(matrices: Floats, least: Floats | float = 1e-280) -> Root:
    """The same for those who need no eigenvectors. Of a tall stack, all that are clearly regular are factored
    together by Cholesky's method, in a tenth of the time."""
    if matrices.ndim != 3 or not 0 < (width := matrices.shape[1]) < len(matrices):
        return inverse_root(matrices, least=least)
    rest, root = np.moveaxis(matrices, 0, 2).copy(), np.zeros((width, width, len(matrices)))
    with np.errstate(all="ignore"):
        for j in range(width):
            root[j, j], pull = 1, rest[j + 1 :, j] / rest[j, j]
            rest[j + 1 :, j + 1 :] -= pull[:, None] * rest[j + 1 :, j]
            root[: j + 1, j + 1 :] -= root[: j + 1, j, None] * pull
            root[: j + 1, j] /= np.sqrt(rest[j, j])
        # No eigenvalue is below one over the inverse's trace.
        doubtful = ~(np.einsum("jkg,jkg->g", root, root) * np.maximum(1e-13 * trace(matrices), least) < 1)
    found = Root(np.moveaxis(root, 2, 0).copy(), np.zeros(matrices.shape), np.full(len(matrices), width))
    if doubtful.any():
        exact = inverse_root(matrices[doubtful], least=np.broadcast_to(least, len(matrices))[doubtful])
        for whole, part in zip(found, exact, strict=True):
            whole[doubtful] = part
    return found


def stays_below(matrices: Floats, radius: float, limit: float) -> bool:
    """Whether xᵀAx is at most the limit for each matrix A and any x within the radius."""
    most = limit / radius**2
    return bool(np.einsum("gjj->gj", matrices).max() <= most and np.linalg.eigvalsh(matrices).max() <= most)


def trace(first: Floats, second: Floats | None = None) -> Floats:
    """The trace of each matrix, or of each product of two."""
    return np.einsum("...jj", first) if second is None else np.einsum("...jk,...kj", first, second)


def solve(matrices: Floats, vectors: Floats) -> Floats:
    """The shortest solution of each system."""
    root = quick_root(matrices).inverse
    return np.matvec(root, np.vecmat(vectors, root))


def with_ridge(matrices: Floats) -> Floats:
    """A trace of ridge on each matrix, which settles the directions in which it is singular."""
    ridge = 1e-9 * np.einsum("gjj->g", matrices)[:, None, None] + 1e-100
    return matrices + ridge * np.eye(matrices.shape[1])


def add_by(owner: Ints, values: Floats, size: int) -> Floats:
    """The sum of the rows of ``values`` for each owner in ``range(size)``."""
    if values.ndim == 1:
        return np.bincount(owner, values, size).astype(float, copy=False)
    if values.size > _FEW_VALUES:
        adder = sparse.csc_array((np.ones(len(owner)), owner, np.arange(len(owner) + 1)), (size, len(owner)))
        return (adder @ values.reshape(len(owner), -1)).reshape(size, *values.shape[1:])
    total = np.zeros((size, *values.shape[1:]))
    if len(owner):
        order = np.argsort(owner, kind="stable")
        starts = np.flatnonzero(np.diff(owner[order], prepend=-1))
        total[owner[order[starts]]] = np.add.reduceat(values[order], starts)
    return total
