"""Linear algebra on stacks of symmetric matrices that may be singular."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mmstats.arrays import Bools, Floats, Ints
from mmstats.runtime.resources import split_among_threads

# From this width, LAPACK factors the matrices one by one sooner than NumPy does all at once.
_WIDE = 16


class Root(NamedTuple):
    """``inverse @ inverse.mT`` is the pseudo-inverse. The columns of ``null`` span the null space."""

    inverse: Floats
    null: Floats
    rank: Ints

    @property
    def pseudo_inverse(self) -> Floats:
        return self.inverse @ self.inverse.mT


def inverse_root(matrices: Floats, tolerance: float = 1e-13, least: Floats | float = 1e-280) -> Root:
    """Factor each matrix by its eigenvalues. One below ``tolerance`` times the largest, or below ``least``,
    counts as zero."""
    values, vectors = (
        split_among_threads(np.linalg.eigh, matrices) if matrices.ndim > 2 else np.linalg.eigh(matrices)
    )
    nonzero = values > np.maximum(tolerance * values[..., -1:], np.asarray(least)[..., None])
    scale = nonzero / np.sqrt(np.where(nonzero, values, 1))
    return Root(vectors * scale[..., None, :], vectors * ~nonzero[..., None, :], nonzero.sum(axis=-1))


def quick_root(matrices: Floats, least: Floats | float = 1e-280) -> Root:
    """A root of each pseudo-inverse, whose columns need not be eigenvectors. The matrices of a stack that are
    clearly regular are factored by Cholesky's method, in a fraction of the time of `inverse_root`."""
    if matrices.ndim != 3 or not matrices.size:
        return inverse_root(matrices, least=least)
    size, width, _ = matrices.shape
    with np.errstate(all="ignore"):
        if width < min(size, _WIDE):
            root = _inverse_factors(matrices)
        else:
            root = np.array(list(map(inverse_factor, matrices)))
        # No eigenvalue is below one over the inverse's trace.
        doubtful = ~(np.einsum("gjk,gjk->g", root, root) * np.maximum(1e-13 * trace(matrices), least) < 1)
    roots = Root(root, np.zeros(matrices.shape), np.full(size, width))
    if doubtful.any():
        exact = inverse_root(matrices[doubtful], least=np.broadcast_to(least, size)[doubtful])
        for whole, part in zip(roots, exact, strict=True):
            whole[doubtful] = part
    return roots


def inverse_factor(matrix: Floats) -> Floats:
    """The inverse of the upper Cholesky factor, or NaN if there is none."""
    factor, failed = lapack.dpotrf(matrix)
    return matrix * np.nan if failed else lapack.dtrtri(factor)[0]


def _inverse_factors(matrices: Floats) -> Floats:
    """The inverse upper Cholesky factors of many small matrices, a column of all of them at a time."""
    rest = np.moveaxis(matrices, 0, 2).copy()
    root = np.zeros(rest.shape)
    for j in range(len(rest)):
        root[j, j], multipliers = 1, rest[j + 1 :, j] / rest[j, j]
        rest[j + 1 :, j + 1 :] -= multipliers[:, None] * rest[j + 1 :, j]
        root[: j + 1, j + 1 :] -= root[: j + 1, j, None] * multipliers
        root[: j + 1, j] /= np.sqrt(rest[j, j])
    return np.moveaxis(root, 2, 0).copy()


def any_root(matrices: Floats) -> Floats:
    """For each matrix A, an R with RRᵀ = A, accurate in any units. Negative eigenvalues count as 0."""
    sd = np.sqrt(np.maximum(np.einsum("...jj->...j", matrices), 1e-300))[..., None]
    scaled = matrices / sd / sd.mT
    with suppress(np.linalg.LinAlgError):
        return sd * np.linalg.cholesky(scaled)
    values, axes = np.linalg.eigh(scaled)
    return sd * axes * np.sqrt(np.maximum(values, 0))[..., None, :]


def times(stack: Floats, matrix: Floats) -> Floats:
    """``stack @ matrix`` as one product, and not one for each of the stack."""
    flat = stack.reshape(np.prod(stack.shape[:-1]), len(matrix))
    return (flat @ matrix).reshape(*stack.shape[:-1], matrix.shape[1])


def take_sorted(stack: Floats, chosen: Ints, axis: int) -> Floats:
    """These sorted rows or columns of each matrix, laid out so that products of them are quick."""
    return stack if len(chosen) == stack.shape[axis] else stack.take(chosen, axis)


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
    """The solution of each system, or the shortest one if its matrix is singular."""
    root = quick_root(matrices).inverse
    return np.matvec(root, np.vecmat(vectors, root))


def with_ridge(matrices: Floats) -> Floats:
    """Add a tiny ridge to each matrix, which settles the directions in which it is singular."""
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
    width = math.prod(values.shape[1:])
    entries = np.add.outer(owner.astype(np.intp) * width, np.arange(width))
    return add_by(entries.ravel(), values.ravel(), size * width).reshape(size, *values.shape[1:])


def sorting(*keys: Ints) -> Ints:
    """The stable order by the first key, and then by the next. NumPy sorts the narrowest integers by radix,
    which is several times as fast."""
    narrowed = [
        key if key.min(initial=0) < 0 else key.astype(np.min_scalar_type(key.max(initial=0))) for key in keys
    ]
    return np.lexsort(narrowed[::-1])
