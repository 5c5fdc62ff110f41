"""EM, accelerated into Newton's method.

In coordinates where the complete information is the identity, the observed information has eigenvalues e ≤ 1:
the share of the information that survives the unknown labels. EM steps by the gradient, and so crawls where e
is small; Newton steps by gradient/e. We step by gradient/(λ + (1 − λ)|e|), and lower λ from 1 while steps
succeed. A step is kept only if the objective rises.

The climb ends when Newton's step promises almost nothing *and* no e is negative. On a plateau e is near 0 and
the promise stays large; at a saddle point, such as identical components, some e is negative.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.mixture.expectation import block_diagonal
from mmstats.mixture.objective import Objective, Point, evaluate
from mmstats.mixture.parameters import Mixture
from mmstats.mixture.sample import MixtureProblem

_FLAT = 1e-6
_SADDLE = -1e-4
# The furthest that one step moves a component: in η over the sample's scale, log dispersion and log odds.
_LONGEST_STEP = 3.0
# A start may give a component few rows at first, so it has some steps in which to gain more.
_GRACE = 5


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
    """The shares e, ascending, and their directions in the flattened table, each one standard error long."""

    retained: Floats
    directions: Floats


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
            stalled = (
                np.vdot(_step(point, spectrum, _FLAT if spectrum else 0.01), point.gradient) <= tolerance
            )
            converged = bool(stalled and not saddle)
            ripe = converged or steps >= min(_GRACE, max_steps)
            if drop and ripe and not (alive := survivors(sample, point)).all():
                point, converged = evaluate(sample, objective, point.mixture.take(alive)), False
                trace.append(point.value)
                continue
        if converged or steps == max_steps:
            break
        step = _step(point, spectrum, damping)
        if stalled and spectrum is not None:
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
            least = (
                0.5 if spectrum is None else np.abs(spectrum.retained[spectrum.retained**2 > _FLAT**2]).min()
            )
            damping = max(5 * damping, min(float(least), 1.0))
    return Climb(point, converged, steps, tuple(trace))


def decompose(observed: Floats, metric: Floats) -> Spectrum:
    """The eigenvalues of the observed information, relative to the blocks of the complete."""
    root = block_diagonal(_inverse_roots(metric))
    retained, vectors = np.linalg.eigh(root.T @ observed @ root)
    return Spectrum(retained, root @ vectors)


def survivors(sample: MixtureProblem, point: Point) -> Bools:
    """The components that have neither emptied nor collapsed, and the larger half of those short of rows."""
    found = point.expectation
    alive = (found.members >= 0.5) & ~collapsed(point.mixture)
    # When many are short at once, the rows of some may be enough to save the others.
    short = np.flatnonzero(alive & (found.rows < sample.fewest_rows))
    alive[short[np.argsort(found.rows[short])[: (len(short) + 1) // 2]]] = False
    if not alive.any():
        alive[np.argmax(found.rows)] = True
    return alive


def collapsed(mixture: Mixture) -> Bools:
    """The components that fit their rows exactly, so that the likelihood has no maximum."""
    return mixture.dispersion < 1e-9 * mixture.dispersion.max()


def _inverse_roots(metric: Floats) -> Floats:
    """R with RRᵀ = metric⁻¹. The parameters have different units, so each is scaled first."""
    scale = 1 / np.sqrt(np.maximum(np.einsum("kjj->kj", metric), 1e-200))
    scaled = metric * scale[:, None] * scale[:, :, None] + 1e-10 * np.eye(metric.shape[1])
    return scale[:, :, None] * np.linalg.inv(np.linalg.cholesky(scaled)).mT


def _step(point: Point, spectrum: Spectrum | None, damping: float) -> Floats:
    if spectrum is None:
        roots = _inverse_roots(point.metric)
        return np.matvec(roots, np.vecmat(point.gradient, roots)) / damping
    curvature = damping + max(1 - damping, 0) * np.abs(spectrum.retained)
    along = point.gradient.ravel() @ spectrum.directions / curvature
    return (spectrum.directions @ along).reshape(point.gradient.shape)


def _shortened(sample: MixtureProblem, step: Floats) -> Floats:
    width = sample.problem.basis.width
    length = np.sqrt(
        (step[:, :width] ** 2).sum(axis=1) / sample.scale**2 + (step[:, width:] ** 2).sum(axis=1)
    )
    return step / np.maximum(length / _LONGEST_STEP, 1)[:, None]
