"""Maximising a mixture's objective from one start, by EM that speeds up into Newton's method.

The objective is the log-likelihood, or its variational bound, plus the log priors. In coordinates where the
complete information is the identity, the observed information has eigenvalues e ≤ 1: the share of the
information that survives the unknown labels. EM steps by the gradient, and so crawls where e is small; Newton
steps by gradient/e. We step by gradient/(λ + (1 − λ)|e|), and lower the damping λ from 1 while steps succeed.
A step is kept only if the objective rises.

The climb ends when Newton's step promises almost nothing *and* no e is negative. On a plateau e is near 0 and
the promise stays large; at a saddle point, such as identical components, some e is negative.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats
from mmstats.inference.unpruned import WEAK_PRECISION
from mmstats.models.mixture.expectation import Expectation, Request, block_diagonal, expect, log_likelihood
from mmstats.models.mixture.parameters import Mixture, MixtureProblem, normalise

# The observed information costs rows × parameters². Beyond this many parameters, EM steps are the better buy.
MOST_NEWTON_PARAMETERS = 400
# While searching, each component holds half a row with the others' dispersion, so none can shrink to nothing.
_TIE = 0.5
# An eigenvalue e within the first of 0 counts as flat, and one below the second marks a saddle point.
_FLAT, _SADDLE = 1e-6, -1e-4
# The furthest that one step moves a component: in η over the sample's scale, log dispersion and log odds.
_LONGEST_STEP = 3.0
# A start may give a component few rows at first, so it has some steps in which to gain more.
_GRACE = 5


@dataclass(frozen=True)
class Objective:
    """The priors. ``precision`` is the coefficients', for all components or a row for each, and infinity
    prunes a coefficient. ``gate_precision`` is that of the gates' slopes.

    ``concentration`` is the Dirichlet's on the shares, and ``tie`` the weight of Σ cosh(ln φⱼ − ln φₖ), which
    holds the dispersions together. ``bounded`` asks for Jaakkola and Jordan's bound on the logistic
    likelihood. ``shift`` is the part of a variational bound that the means do not change.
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


@dataclass(frozen=True)
class Climb:
    """Where a climb ended. ``trace`` has the objective after each kept step and each removal."""

    point: Point
    converged: bool
    steps: int
    trace: tuple[float, ...]

    @property
    def mixture(self) -> Mixture:
        return self.point.mixture


class Spectrum(NamedTuple):
    """The eigenvalues e, ascending, and their directions in the flattened table. Each direction is one
    standard error long under the complete information."""

    retained: Floats
    directions: Floats


class _Priors(NamedTuple):
    """The log priors of all but the shares. They couple only the same parameter of different components, so
    their curvature is diag(``ridge``) less a components × components matrix for each column of the table that
    is in ``coupled``."""

    value: float
    gradient: Floats
    ridge: Floats
    coupled: dict[int, Floats]
    pruned: Bools


def climb(
    sample: MixtureProblem,
    objective: Objective,
    start: Mixture | Point,
    tolerance: float,
    max_steps: int,
    drop: bool = True,
    damping: float = 1.0,
) -> Climb:
    """Maximise the objective. With ``drop``, components that empty on the way are removed. A start near a
    mode can do with less ``damping``."""
    point = start if isinstance(start, Point) else evaluate(sample, objective, start)
    trace, steps = [point.value], 0
    converged, moved, spectrum = False, True, None
    while point.is_finite and damping < 1e6:
        if moved:
            spectrum = None if point.observed is None else decompose(point.observed, point.metric)
            saddle = spectrum is not None and spectrum.retained[0] < _SADDLE
            promise = np.vdot(_step(point, spectrum, _FLAT if spectrum else 0.01), point.gradient)
            stalled = promise <= tolerance
            converged = bool(stalled and not saddle)
            past_grace = converged or steps >= min(_GRACE, max_steps)
            if drop and past_grace and not (alive := survivors(sample, point)).all():
                point, converged = evaluate(sample, objective, point.mixture.take(alive)), False
                trace.append(point.value)
                continue
        if converged or steps == max_steps:
            break
        step = _step(point, spectrum, damping)
        if stalled and spectrum is not None:
            # The gradient vanishes at a saddle point, so leave it along the most negative curvature.
            step += spectrum.directions[:, 0].reshape(step.shape) / max(damping, 0.1)
        trial = evaluate(sample, objective, point.mixture.moved(_shortened(sample, step)))
        steps += 1
        moved = trial.is_finite and trial.value >= point.value
        if moved:
            point, damping = trial, max(damping / (3 if spectrum else 1.3), _FLAT)
            trace.append(point.value)
        elif abs(trial.value - point.value) <= 1e-13 * abs(point.value):
            converged = True
            break
        else:
            least = 0.5
            if spectrum is not None:
                least = np.abs(spectrum.retained[spectrum.retained**2 > _FLAT**2]).min()
            damping = max(5 * damping, min(float(least), 1.0))
    return Climb(point, converged, steps, tuple(trace))


@np.errstate(all="ignore")
def evaluate(sample: MixtureProblem, objective: Objective, mixture: Mixture, spread: bool = False) -> Point:
    """One E step, with the priors added. A trial step may overflow, which shows in `Point.is_finite`.

    With ``spread``, the information has the curvature that sets the posteriors' covariances.
    """
    size, first_gate, mu = mixture.size, mixture.first_gate, objective.concentration
    request = Request(mixture.table.size <= MOST_NEWTON_PARAMETERS and not spread, spread, objective.bounded)
    shares = normalise(mixture.gate[:, 0])[0]
    if mixture.covs is not None and mixture.gate.shape[1] == 1:
        # The shares π have a Dirichlet posterior with these counts, and the E step takes E ln π for logits.
        counts = shares * (sample.n_members + size * mu)
        expected = replace(mixture, gate=(special.digamma(counts) - special.digamma(counts.sum()))[:, None])
        expectation = expect(sample, expected, request)
        # The pass scales the chances to add up to 1, which exp E ln π do not.
        value = float(sample.n_members * normalise(expected.gate[:, 0])[1]) - _dirichlet_divergence(
            counts, mu
        )
        pull = special.zeta(2, counts) * counts * (expectation.members + mu - counts)
        gradient = expectation.gradient.copy()
        gradient[:, first_gate] = pull - shares * pull.sum()
    else:
        expectation = expect(sample, mixture, request)
        value = _share_prior(objective, mixture)
        gradient = expectation.gradient.copy()
        gradient[:, first_gate] += mu * (1 - size * shares)

    log_prior, slope, ridge, coupled, pruned = _priors(sample, objective, mixture)
    gradient += slope
    ridge[:, first_gate], coupled[first_gate] = mu * size * shares, mu * size * shares * shares[:, None]
    per_component = ridge.shape[1]
    metric, observed = expectation.complete + ridge[:, None] * np.eye(per_component), expectation.observed
    if observed is not None:
        observed = observed + np.diag(ridge.ravel())
        for column, matrix in coupled.items():
            observed[column::per_component, column::per_component] -= matrix
    if pruned.any():
        # The diagonal keeps its units, or rounding would move a pruned coefficient of a tiny response.
        diagonal = np.maximum(np.einsum("kjj->kj", metric), 1e-200)
        gradient[pruned], metric = 0, _decoupled(metric, pruned, diagonal)
        observed = None if observed is None else _decoupled(observed, pruned.ravel(), diagonal.ravel())
    return Point(mixture, float(value + expectation.llf + log_prior), expectation, gradient, metric, observed)


@np.errstate(all="ignore")
def value_at(sample: MixtureProblem, objective: Objective, mixture: Mixture) -> float:
    """The objective alone, which is much cheaper than its derivatives. The mixture must have no ``covs``."""
    priors = _share_prior(objective, mixture) + _priors(sample, objective, mixture).value
    return float(log_likelihood(sample, mixture) + priors)


def decompose(observed: Floats, metric: Floats) -> Spectrum:
    """The eigenvalues of the observed information, relative to the blocks of the complete."""
    root = block_diagonal(_inverse_roots(metric))
    retained, vectors = np.linalg.eigh(root.T @ observed @ root)
    return Spectrum(retained, root @ vectors)


def survivors(sample: MixtureProblem, point: Point) -> Bools:
    """Which components to keep: all but those that have emptied or collapsed, and the smaller half of those
    that are short of rows."""
    expectation = point.expectation
    alive = (expectation.members >= 0.5) & ~collapsed(point.mixture)
    # When many are short at once, the rows of some may be enough to save the others.
    short = np.flatnonzero(alive & (expectation.rows < sample.fewest_rows))
    alive[short[np.argsort(expectation.rows[short])[: (len(short) + 1) // 2]]] = False
    if not alive.any():
        alive[np.argmax(expectation.rows)] = True
    return alive


def collapsed(mixture: Mixture) -> Bools:
    """The components that fit their rows exactly, so that the likelihood has no maximum."""
    return mixture.dispersion < 1e-9 * mixture.dispersion.max()


def _share_prior(objective: Objective, mixture: Mixture) -> float:
    logits = mixture.gate[:, 0]
    return objective.concentration * (logits - normalise(logits)[1] + np.log(mixture.size)).sum()


def _priors(sample: MixtureProblem, objective: Objective, mixture: Mixture) -> _Priors:
    table, width, first_gate = mixture.table, mixture.coefs.shape[1], mixture.first_gate
    ridge, coupled = np.zeros_like(table), {}
    ridge[:, :width], ridge[:, first_gate + 1 :] = objective.precision, objective.gate_precision
    pruned = np.isinf(ridge)
    ridge[pruned] = 0
    value, gradient = objective.shift - np.vdot(ridge * table, table) / 2, -ridge * table
    if first_gate > width:
        gaps = mixture.log_dispersion - mixture.log_dispersion.T
        floor, tie = sample.least_squares / mixture.dispersion / 2, objective.tie / mixture.size
        value -= floor.sum()
        gradient[:, width] += floor
        ridge[:, width] = floor
        if tie:
            coupled[width] = tie * np.cosh(gaps)
            value -= (coupled[width] - tie).sum() / 2
            gradient[:, width] -= tie * np.sinh(gaps).sum(axis=1)
            ridge[:, width] += coupled[width].sum(axis=1)
    return _Priors(value, gradient, ridge, coupled, pruned)


def _decoupled(matrices: Floats, fixed: Bools, diagonal: Floats) -> Floats:
    """The matrices with only this diagonal in the rows and columns of the fixed parameters."""
    alone = diagonal[..., None] * np.eye(fixed.shape[-1])
    return np.where(fixed[..., None] | fixed[..., None, :], alone, matrices)


def _dirichlet_divergence(counts: Floats, concentration: float) -> float:
    """KL(Dirichlet(counts) ‖ Dirichlet(concentration))."""
    size, total = len(counts), counts.sum()
    posterior = special.gammaln(total) - special.gammaln(counts).sum()
    prior = special.gammaln(size * concentration) - size * special.gammaln(concentration)
    return posterior - prior + (counts - concentration) @ (special.digamma(counts) - special.digamma(total))


def _inverse_roots(metric: Floats) -> Floats:
    """R with RRᵀ = metric⁻¹. The parameters have different units, so each is scaled first."""
    scale = 1 / np.sqrt(np.maximum(np.einsum("kjj->kj", metric), 1e-200))
    scaled = metric * scale[:, None] * scale[:, :, None] + 1e-10 * np.eye(metric.shape[1])
    return scale[:, :, None] * np.linalg.inv(np.linalg.cholesky(scaled)).mT


def _step(point: Point, spectrum: Spectrum | None, damping: float) -> Floats:
    """The damped Newton step or, without a spectrum, EM's step divided by the damping."""
    if spectrum is None:
        roots = _inverse_roots(point.metric)
        return np.matvec(roots, np.vecmat(point.gradient, roots)) / damping
    curvature = damping + max(1 - damping, 0) * np.abs(spectrum.retained)
    along = point.gradient.ravel() @ spectrum.directions / curvature
    return (spectrum.directions @ along).reshape(point.gradient.shape)


def _shortened(sample: MixtureProblem, step: Floats) -> Floats:
    """The step, with each component's move cut to `_LONGEST_STEP`."""
    width = sample.problem.basis.width
    length = np.sqrt(
        (step[:, :width] ** 2).sum(axis=1) / sample.scale**2 + (step[:, width:] ** 2).sum(axis=1)
    )
    return step / np.maximum(length / _LONGEST_STEP, 1)[:, None]
