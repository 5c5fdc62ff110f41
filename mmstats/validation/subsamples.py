"""Random subsamples that respect groups, clusters and frequency weights."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.caching import cached_property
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
        keys, sizes = self.stratum + rng.random(len(self.stratum)), self._sizes

        def first(wanted: Ints | int) -> Bools:
            """So many pieces of each stratum, by their keys. To sort values is far quicker than to rank
            them."""
            ends = np.cumsum(sizes) - sizes + np.clip(wanted, 1, sizes)
            return keys <= np.sort(keys)[ends - 1].take(self.stratum)

        if self.rows is not None:
            weights = rng.binomial(self.rows, self.fraction)
            weights += first(1) & (np.bincount(self.stratum, weights) == 0)[self.stratum]
            return np.flatnonzero(weights), weights[weights > 0]
        # Rounding at random keeps the share right in small strata.
        wanted = (self.fraction * sizes + rng.random(len(sizes))).astype(np.intp)
        return np.flatnonzero(first(wanted).take(self.piece)), None

    @cached_property
    def _sizes(self) -> Ints:
        return np.bincount(self.stratum)
