"""The parameters of a mixture of GLMs, and the problem that they are fitted to.

Each component has coefficients, perhaps a dispersion, and a gate: its coefficients in the multinomial logit
that gives the chances of membership. The problem carries scales from the pooled model, which make the priors
and the starts free of units.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.diagnostics import fit_statistics
from mmstats.engine.linalg import inverse_root
from mmstats.engine.problem import Problem
from mmstats.engine.sums import expand
from mmstats.errors import DataError
from mmstats.inference.unpruned import fit_unpruned, weak_precision


@dataclass(frozen=True)
class Mixture:
    """The parameters, with a row for each component, in working coordinates.

    ``log_dispersion`` has one column, or none if the family has no dispersion. ``gate`` holds the
    coefficients of a multinomial logit, the intercept first. In a variational fit the coefficients are the
    means of posteriors, whose covariances are ``covs``.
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
        """The chosen components, with their gates centred on 0."""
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
        """The block with the working gating columns in place of the model's."""
        return block.with_columns(self.columns(block.gating, len(block.y)).T)

    def columns(self, raw: Floats | None, n: int) -> Floats:
        """The working gating columns × ``n`` rows, from the gating formula's ``raw`` columns, if it has
        any."""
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


@dataclass(frozen=True)
class MixtureProblem:
    """The rows as a mixture sees them. A *member* is what belongs to one component: a group if
    ``group_gates`` (working gating columns × groups) is given, and otherwise a row.

    ``pooled`` is the mixture of one component. ``scale`` is a large change in η, and ``noise`` the size of a
    row's residual in η. ``constant`` is what the densities leave out of the log-likelihood. ``least_squares``
    is a Pearson χ² as small as rounding, which keeps the dispersions above 0.
    """

    problem: Problem
    gating: Gating
    group_gates: Floats | None
    pooled: Mixture
    scale: float
    noise: float
    constant: float
    least_squares: float

    @property
    def n_rows(self) -> float:
        return float(self.problem.totals.rows.sum())

    @property
    def n_members(self) -> float:
        return self.n_rows if self.group_gates is None else self.group_gates.shape[1]

    @property
    def units(self) -> Ints:
        """The units of a pass: each group apart if groups are the members, and otherwise all together."""
        return self.problem.rows.together if self.group_gates is None else self.problem.rows.apart

    @property
    def weak_precision(self) -> Floats:
        """The weak prior's precision for each working column."""
        return weak_precision(self.problem) / self.scale**2

    @property
    def fewest_rows(self) -> float:
        """A component with fewer rows counts as empty. With a dispersion, it needs more rows than it could
        fit exactly."""
        width = self.problem.basis.width
        if self.problem.family.has_dispersion:
            return 2.0 * (width + 1)
        return max(width * self.n_rows / self.problem.totals.count.sum() / 2, 0.5)


def build_mixture_problem(problem: Problem, grouped: bool) -> MixtureProblem:
    """Fit the pooled model, and take the scales from it."""
    rows, family, totals = problem.rows, problem.family, problem.totals
    (estimate,), _ = fit_unpruned(problem, rows.together)
    coefs = estimate.coefs[None]
    sums = expand(rows, family, rows.together, coefs)
    least = float(problem.least_pearson(rows.together)[0])
    squares = sums.pearson[0] + least
    noise = float(np.sqrt(squares / np.diag(sums.information[0]).mean()))
    scale = float(np.hypot(noise, np.linalg.norm(coefs))) if family.link.has_units else 1.0
    constant = 0.0
    if not family.has_dispersion:
        constant = float(fit_statistics(problem, rows.together, coefs, np.ones(1)).llf[0] + sums.loss[0])
    gating = _learn_gating(problem)
    log_dispersion = np.full((1, int(family.has_dispersion)), np.log(squares / totals.count.sum()))
    pooled = Mixture(coefs, log_dispersion, np.zeros((1, gating.width)))
    group_gates = _group_gates(problem, gating) if grouped else None
    return MixtureProblem(problem, gating, group_gates, pooled, scale, min(noise, 3 * scale), constant, least)


def _learn_gating(problem: Problem) -> Gating:
    rows, n = problem.rows, problem.totals.rows.sum()
    (total,) = rows.total(_gating_total, rows.together)
    if not total.size:
        return Gating(np.zeros(0), np.zeros((0, 0)))
    centre = total[0] / n
    cov = rows.total(partial(_gating_scatter, centre), rows.together)[0][0] / n
    sd = np.sqrt(np.diag(cov))
    inverse_sd = np.where(sd > 1e-12 * np.abs(centre), 1 / np.maximum(sd, 1e-300), 0)
    root = inverse_root(cov * np.outer(inverse_sd, inverse_sd), 1e-10)
    return Gating(centre, inverse_sd[:, None] * root.inverse[:, len(cov) - root.rank :])


def _gating_total(block: Block) -> Parts:
    return (np.zeros((1, 0)) if block.gating is None else (block.rows @ block.gating)[None],)


def _gating_scatter(centre: Floats, block: Block) -> Parts:
    assert block.gating is not None
    centred = block.gating - centre
    return (((centred.T * block.rows) @ centred)[None],)


def _group_gates(problem: Problem, gating: Gating) -> Floats:
    """The working gating columns × groups. Each must be constant within every group."""
    total, squares = problem.rows.total(partial(_gate_sums_and_squares, gating), problem.rows.apart)
    mean = total / total[:, :1]
    if varying := np.count_nonzero((squares / total[:, :1] - mean**2 > 1e-9).any(axis=1)):
        raise DataError(
            f"The gating terms vary within {varying:,} of the groups, but a whole group belongs to one "
            "component. Gate on what describes a group, such as a group's mean, or leave out groups."
        )
    return mean.T


def _gate_sums_and_squares(gating: Gating, block: Block) -> Parts:
    z = gating.columns(block.gating, len(block.y)).T
    return block.sum(z), block.sum(z**2)
