"""Linear algebra on stacks of symmetric matrices that may be singular."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from mmstats.arrays import Bools, Floats, Ints
from mmstats.runtime.resources import by_entries

# From this width, LAPACK factors the matrices one by one sooner than NumPy does all at once.
_WIDE = 16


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
    values, vectors = by_entries(np.linalg.eigh, matrices) if matrices.ndim > 2 else np.linalg.eigh(matrices)
    seen = values > np.maximum(tolerance * values[..., -1:], np.asarray(least)[..., None])
    scale = seen / np.sqrt(np.where(seen, values, 1))
    return Root(vectors * scale[..., None, :], vectors * ~seen[..., None, :], seen.sum(axis=-1))


def quick_root(matrices: Floats, least: Floats | float = 1e-280) -> Root:
    """The same for those who need no eigenvectors. Of a stack, all that are clearly regular are factored by
    Cholesky's method, in a fraction of the time."""
    if matrices.ndim != 3 or not matrices.size:
        return inverse_root(matrices, least=least)
    size, width, _ = matrices.shape
    with np.errstate(all="ignore"):
        root = (
            _inverse_factors(matrices)
            if width < min(size, _WIDE)
            else np.array(list(map(inverse_factor, matrices)))
        )
        # No eigenvalue is below one over the inverse's trace.
        doubtful = ~(np.einsum("gjk,gjk->g", root, root) * np.maximum(1e-13 * trace(matrices), least) < 1)
    found = Root(root, np.zeros(matrices.shape), np.full(size, width))
    if doubtful.any():
        exact = inverse_root(matrices[doubtful], least=np.broadcast_to(least, size)[doubtful])
        for whole, part in zip(found, exact, strict=True):
            whole[doubtful] = part
    return found


def inverse_factor(matrix: Floats) -> Floats:
    """The inverse of the upper Cholesky factor, or NaN if there is none."""
    factor, failed = lapack.dpotrf(matrix)
    return matrix * np.nan if failed else lapack.dtrtri(factor)[0]


def any_root(matrices: Floats) -> Floats:
    """For each matrix, an R of which it is RRᵀ, whatever its columns' units. Negative eigenvalues count as
    0."""
    sd = np.sqrt(np.maximum(np.einsum("...jj->...j", matrices), 1e-300))[..., None]
    scaled = matrices / sd / sd.mT
    with suppress(np.linalg.LinAlgError):
        return sd * np.linalg.cholesky(scaled)
    values, axes = np.linalg.eigh(scaled)
    return sd * axes * np.sqrt(np.maximum(values, 0))[..., None, :]


def times(stack: Floats, matrix: Floats) -> Floats:
    """``stack @ matrix`` as one product, and not one for each of the stack."""
    return (stack.reshape(np.prod(stack.shape[:-1]), len(matrix)) @ matrix).reshape(
        *stack.shape[:-1], matrix.shape[1]
    )


def picked(stack: Floats, chosen: Ints, axis: int) -> Floats:
    """These sorted rows or columns of each matrix, laid out so that products of them are quick."""
    return stack if len(chosen) == stack.shape[axis] else stack.take(chosen, axis)


def _inverse_factors(matrices: Floats) -> Floats:
    """The same for many small matrices, a column of all of them at a time."""
    rest = np.moveaxis(matrices, 0, 2).copy()
    root = np.zeros(rest.shape)
    for j in range(len(rest)):
        root[j, j], pull = 1, rest[j + 1 :, j] / rest[j, j]
        rest[j + 1 :, j + 1 :] -= pull[:, None] * rest[j + 1 :, j]
        root[: j + 1, j + 1 :] -= root[: j + 1, j, None] * pull
        root[: j + 1, j] /= np.sqrt(rest[j, j])
    return np.moveaxis(root, 2, 0).copy()


def stays_below(matrices: Floats, radius: float, limit: float) -> Bools:
    """For each matrix A, whether xᵀAx is at most the limit for any x within the radius."""
    most = limit / radius**2
    below = np.einsum("gjj->gj", matrices).max(axis=1) <= most
    below[below] = np.linalg.eigvalsh(matrices[below]).max(axis=1) <= most
    return below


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


def centring(information: Floats) -> Floats:
    """For each group, the change of columns that centres them on its rows, and so removes its intercept."""
    lift = np.tile(np.eye(information.shape[1]), (len(information), 1, 1))
    lift[:, 0] -= information[:, 0] / (information[:, :1, 0] + 1e-300)
    return lift


def add_by(owner: Ints, values: Floats, size: int) -> Floats:
    """The sum of the rows of ``values`` for each owner in ``range(size)``."""
    if values.ndim == 1:
        return np.bincount(owner, values, size).astype(float, copy=False)
    adder = sparse.csc_array((np.ones(len(owner)), owner, np.arange(len(owner) + 1)), (size, len(owner)))
    flat = values.reshape(len(owner), math.prod(values.shape[1:]))
    return (adder @ flat).reshape(size, *values.shape[1:])


def sorting(*keys: Ints) -> Ints:
    """The stable order by the first key, and then by the next. NumPy sorts the narrowest integers by radix,
    which is several times as fast."""
    return np.lexsort(
        [
            key if key.min(initial=0) < 0 else key.astype(np.min_scalar_type(key.max(initial=0)))
            for key in keys[::-1]
        ]
    )
