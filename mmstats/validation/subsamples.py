"""Random subsamples that respect groups, clusters and frequency weights."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.errors import DataError


@dataclass(frozen=True)
class Subsampler:
    """Draws whole *pieces*, which are clusters or else rows, from within each stratum.

    ``piece`` is each row's piece, and ``stratum`` each piece's stratum. ``rows`` has whole frequency
    weights, if there are any: the rows that they stand for are then drawn one by one.
    """

    fraction: float
    piece: Ints
    stratum: Ints
    rows: Ints | None

    @classmethod
    def of(
        cls,
        size: int,
        fraction: float,
        groups: Ints | None,
        clusters: Ints | None,
        freq_weights: Floats | None,
    ) -> "Subsampler":
        """Groups are the strata, unless clusters run across them or each group is one cluster."""
        piece = np.arange(size) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        stratum = np.zeros(piece.max() + 1, dtype=np.intp)
        rows = None
        if clusters is None and freq_weights is not None and (freq_weights % 1 == 0).all():
            rows = freq_weights.astype(np.intp) if freq_weights.max() > 1 else None
        if groups is not None:
            stratum[piece] = groups
            if (stratum[piece] != groups).any() or (rows is None and np.bincount(stratum).max() == 1):
                stratum[:] = 0
        if len(stratum) == 1 and rows is None:
            raise DataError("There is a single row or cluster, so every subsample would be the same.")
        return cls(fraction, piece, stratum, rows)

    def draw(self, rng: np.random.Generator) -> tuple[Ints, Ints | None]:
        """The positions of the rows drawn, and their new frequency weights if those change.
        Every stratum keeps something."""
        sizes, order = np.bincount(self.stratum), np.argsort(rng.random(len(self.stratum)))
        # NumPy sorts the narrowest integers by radix.
        order = order[np.argsort(self.stratum.astype(np.min_scalar_type(len(sizes)))[order], kind="stable")]
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if self.rows is not None:
            weights = rng.binomial(self.rows, self.fraction)
            weights += (rank == 0) & (np.bincount(self.stratum, weights) == 0)[self.stratum]
            return np.flatnonzero(weights), weights[weights > 0]
        # Rounding at random keeps the share right in small strata.
        wanted = np.maximum(np.floor(self.fraction * sizes + rng.random(len(sizes))), 1)
        return np.flatnonzero((rank < wanted[self.stratum])[self.piece]), None
