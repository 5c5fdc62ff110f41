"""What a climb maximises: the log-likelihood, or its variational bound, plus the log priors."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats
from mmstats.inference.unpruned import WEAK_PRECISION
from mmstats.mixture.expectation import Expectation, Request, expect
from mmstats.mixture.parameters import Mixture, normalise
from mmstats.mixture.sample import MixtureProblem

# The observed information costs rows × parameters². Beyond this many parameters, EM steps are the better buy.
MOST_NEWTON_PARAMETERS = 400
# While searching, each component holds half a row with the others' dispersion, so none can shrink to nothing.
_TIE = 0.5


@dataclass(frozen=True)
class Objective:
    """``precision`` is the coefficients' prior, for all components or a row for each; infinity prunes one.

    ``concentration`` is the Dirichlet's, and ``tie`` the weight of Σ cosh(ln φⱼ − ln φₖ), which holds the
    dispersions together. ``shift`` is the part of a variational bound that the means do not change.
    """

    precision: Floats
    gate_precision: float
    concentration: float
    tie: float
    bounded: bool = False
    shift: float = 0.0

    @classmethod
    def weak(cls, sample: MixtureProblem, concentration: float = 1.0) -> "Objective":
        """Priors that keep every parameter finite, and otherwise say little."""
        return cls(sample.weak_precision, WEAK_PRECISION, concentration, _TIE)


@dataclass(frozen=True)
class Point:
    """A mixture, the objective there, and its derivatives with the priors included.

    ``metric`` is the blocks of the complete information: a step of metric⁻¹·gradient is EM's, to first order.
    """

    mixture: Mixture
    value: float
    expectation: Expectation
    gradient: Floats
    metric: Floats
    observed: Floats | None

    @property
    def is_finite(self) -> bool:
        curvature = self.metric if self.observed is None else self.observed
        return bool(np.isfinite(self.value + self.gradient.sum() + curvature.sum()))


def evaluate(sample: MixtureProblem, objective: Objective, mixture: Mixture, spread: bool = False) -> Point:
    """One E step. A trial step may overflow, which shows in `Point.is_finite`."""
    with np.errstate(all="ignore"):
        return _evaluate(sample, objective, mixture, spread)


def expected_shares(sample: MixtureProblem, mixture: Mixture, concentration: float) -> tuple[Mixture, Floats]:
    """The mixture with E ln π for its logits, and the parameters of the Dirichlet posterior of π."""
    counts = normalise(mixture.gate[:, 0])[0] * (sample.n_members + mixture.size * concentration)
    return replace(mixture, gate=(special.digamma(counts) - special.digamma(counts.sum()))[:, None]), counts


def _evaluate(sample: MixtureProblem, objective: Objective, mixture: Mixture, spread: bool) -> Point:
    size, width, first_gate = mixture.size, mixture.coefs.shape[1], mixture.first_gate
    table, mu = mixture.table, objective.concentration
    request = Request(table.size <= MOST_NEWTON_PARAMETERS and not spread, spread, objective.bounded)
    shares, log_total = normalise(mixture.gate[:, 0])
    if mixture.covs is not None and mixture.gate.shape[1] == 1:
        seen, counts = expected_shares(sample, mixture, mu)
        expectation = expect(sample, seen, request)
        # The pass scales the chances to add up to 1, which exp E ln π do not.
        value = sample.n_members * normalise(seen.gate[:, 0])[1] - _dirichlet_divergence(counts, mu)
        pull = special.zeta(2, counts) * counts * (expectation.members + mu - counts)
        gradient = expectation.gradient.copy()
        gradient[:, first_gate] = pull - shares * pull.sum()
    else:
        expectation = expect(sample, mixture, request)
        value = mu * (mixture.gate[:, 0] - log_total + np.log(size)).sum()
        gradient = expectation.gradient.copy()
        gradient[:, first_gate] += mu * (1 - size * shares)

    ridge = np.zeros_like(table)
    ridge[:, :width], ridge[:, first_gate + 1 :] = objective.precision, objective.gate_precision
    pruned = np.isinf(ridge)
    ridge[pruned] = 0
    value += expectation.llf + objective.shift - np.vdot(ridge * table, table) / 2
    gradient -= ridge * table
    # The priors couple only the same parameter of different components: diag(ridge) less these matrices.
    coupled = {first_gate: mu * size * shares * shares[:, None]}
    ridge[:, first_gate] = mu * size * shares
    if first_gate > width:
        gaps = mixture.log_dispersion - mixture.log_dispersion.T
        floor, tie = sample.least_squares / mixture.dispersion / 2, objective.tie / size
        value -= floor.sum()
        gradient[:, width] += floor
        ridge[:, width] = floor
        if tie:
            coupled[width] = tie * np.cosh(gaps)
            value -= (coupled[width] - tie).sum() / 2
            gradient[:, width] -= tie * np.sinh(gaps).sum(axis=1)
            ridge[:, width] += coupled[width].sum(axis=1)

    metric, observed = expectation.complete + ridge[:, None] * np.eye(table.shape[1]), expectation.observed
    if observed is not None:
        observed = observed + np.diag(ridge.ravel())
        for column, matrix in coupled.items():
            observed[column :: table.shape[1], column :: table.shape[1]] -= matrix
    if pruned.any():
        # The diagonal keeps its units, or rounding would move a pruned coefficient of a tiny response.
        diagonal = np.maximum(np.einsum("kjj->kj", metric), 1e-200)
        gradient[pruned], metric = 0, _held(metric, pruned, diagonal)
        observed = None if observed is None else _held(observed, pruned.ravel(), diagonal.ravel())
    return Point(mixture, float(value), expectation, gradient, metric, observed)


def _held(matrices: Floats, fixed: Bools, diagonal: Floats) -> Floats:
    """The matrices with only this diagonal in the rows and columns of the fixed parameters."""
    alone = diagonal[..., None] * np.eye(fixed.shape[-1])
    return np.where(fixed[..., None] | fixed[..., None, :], alone, matrices)


def _dirichlet_divergence(counts: Floats, concentration: float) -> float:
    """KL(Dirichlet(counts) ‖ Dirichlet(concentration))."""
    size, total = len(counts), counts.sum()
    posterior = special.gammaln(total) - special.gammaln(counts).sum()
    prior = special.gammaln(size * concentration) - size * special.gammaln(concentration)
    return posterior - prior + (counts - concentration) @ (special.digamma(counts) - special.digamma(total))
