"""The parameters of a mixture, and how they give each row its chances of membership."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block


@dataclass(frozen=True)
class Mixture:
    """A row for each component, in working coordinates.

    ``log_dispersion`` has one column, or none if the family has no dispersion. ``gate`` holds the
    coefficients of a multinomial logit, the intercept first. With ``covs``, the coefficients are the means of
    posteriors.
    """

    coefs: Floats
    log_dispersion: Floats
    gate: Floats
    covs: Floats | None = None

    @property
    def size(self) -> int:
        return len(self.coefs)

    @property
    def dispersion(self) -> Floats:
        return np.exp(self.log_dispersion.sum(axis=1))

    @property
    def first_gate(self) -> int:
        """The column of `table` that holds the gate's intercept."""
        return self.coefs.shape[1] + self.log_dispersion.shape[1]

    @property
    def table(self) -> Floats:
        """Each component's parameters side by side. Gradients and informations follow this order."""
        return np.concatenate([self.coefs, self.log_dispersion, self.gate], axis=1)

    def moved(self, step: Floats) -> "Mixture":
        """The mixture at ``table + step``."""
        table, width = self.table + step, self.coefs.shape[1]
        return Mixture(
            table[:, :width], table[:, width : self.first_gate], table[:, self.first_gate :], self.covs
        )

    def take(self, chosen: Ints | Bools) -> "Mixture":
        """Some of the components."""
        gate = self.gate[chosen]
        covs = None if self.covs is None else self.covs[chosen]
        return Mixture(self.coefs[chosen], self.log_dispersion[chosen], gate - gate.mean(axis=0), covs)

    def halved(self, component: int) -> "Mixture":
        """The same distribution, with half of one component's share given to a copy that comes last."""
        doubled = self.take(np.append(np.arange(self.size), component))
        gate = doubled.gate.copy()
        gate[[component, -1], 0] -= np.log(2)
        return replace(doubled, gate=gate)


@dataclass(frozen=True)
class Gating:
    """Working gating columns are the constant, then ``(z − centre) @ matrix``, which is whitened."""

    centre: Floats
    matrix: Floats

    @property
    def width(self) -> int:
        return 1 + self.matrix.shape[1]

    @property
    def to_user(self) -> Floats:
        """From working coefficients to those of a constant and the gating formula's columns."""
        matrix = linalg.block_diag(1.0, self.matrix)
        matrix[0, 1:] = -self.centre @ self.matrix
        return matrix

    def as_block(self, block: Block) -> Block:
        """The block with the working gating columns as its own."""
        return block.with_columns(self.columns(block.gating, len(block.y)).T)

    def columns(self, raw: Floats | None, n: int) -> Floats:
        """The working columns of ``n`` rows, transposed."""
        if raw is None:
            return np.ones((1, n))
        return np.vstack([np.ones(n), self.matrix.T @ (raw - self.centre).T])


def normalise(logits: Floats) -> tuple[Floats, Floats]:
    """The softmax over the first axis, and ln of its denominator. SciPy's checks would double a pass."""
    top = logits.max(axis=0)
    shares = np.exp(logits - top)
    total = shares.sum(axis=0)
    shares /= total
    return shares, top + np.log(total)
