"""What the residuals show of the coefficients' variance, on axes where the family's variance is the
identity."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.caching import cached_property
from mmstats.engine.blocks import Block
from mmstats.families.base import RowTerms

# From this leverage on, a row or cluster leaves no residual that is more than rounding.
_LONE = 1 - 1e-7


@dataclass(frozen=True, eq=False)
class Frame:
    """For each unit: its coefficients, and a root of its inverse information. The rows of ``contrasts`` are
    the user's coefficients.

    With a ``step``, the residuals are those that the expansion gives that far from ``coefs``. With ``own``,
    the contrasts rest on that many leading axes alone.
    """

    coefs: Floats
    root: Floats
    contrasts: Floats
    step: Floats | None = None
    own: int | None = None

    def scores(self, terms: RowTerms, block: Block) -> Floats:
        """The score of one trial in each line."""
        if self.step is None:
            return terms.score
        return terms.score - terms.weight * block.along(self.step[:, :, None])[0]

    @cached_property
    def inverse(self) -> Floats:
        return self.root @ self.root.mT

    @cached_property
    def axes(self) -> Floats:
        """Each contrast as a whitened unit vector u (units × width × contrasts)."""
        axes = (self.contrasts @ self.root).mT
        axes[:, axes.shape[1] if self.own is None else self.own :] = 0
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        return axes / np.where(lengths > 0, lengths, 1)

    @cached_property
    def reach(self) -> Floats:
        """The same for rows that are not whitened."""
        return self.root @ self.axes


class Meat(NamedTuple):
    """By unit. ``squares`` is the sum of the squared scores, and ``lone`` the information of the rows or
    clusters that have no residual.

    For each contrast, ``unmeasured`` is their share, and ``noise`` is one over the degrees of freedom of the
    rest. ``joint`` is the sum of the variances of the meat's entries.
    """

    squares: Floats
    lone: Floats
    unmeasured: Floats
    noise: Floats
    joint: Floats


def enlargement(leverage: Floats) -> Floats:
    """1/(1 − h), or 0 where no residual is left to enlarge."""
    return (leverage < _LONE) / np.maximum(1 - leverage, 1 - _LONE)
