"""The fit that intervals and tests come from, with a covariance that allows for the unknown labels."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats
from mmstats.mixture.climb import Climb, Spectrum, climb, decompose, survivors
from mmstats.mixture.objective import Objective, Point
from mmstats.mixture.sample import MixtureProblem

# A component with fewer rows than this for each parameter keeps its dispersion tied to the others'.
_ROWS_FOR_A_FREE_DISPERSION = 10
# Standard errors, over the sample's scale or in log odds, that mean "no finite maximum" and "vague".
_DIVERGED_ERROR, _VAGUE_ERROR = 10.0, 0.25
_LITTLE_RETAINED = 0.1


@dataclass(frozen=True)
class Unpruned:
    """Maximum likelihood or, if that is ``held`` to have no finite maximum, the mode under the weak prior.

    ``cov`` covers the flattened table. ``retained`` is the least share of the information, in any direction,
    that survives the unknown labels. ``highest`` is the highest log-likelihood that was seen.
    """

    climb: Climb
    objective: Objective
    cov: Floats
    retained: float
    held: bool
    weakly_identified: bool
    highest: float


def fit_unpruned_mixture(sample: MixtureProblem, weak: Objective, found: Climb) -> Unpruned:
    """Take the priors away from a mode that was found under them."""
    control, mixture = sample.problem.control, found.mixture
    tolerance = np.sqrt(control.tolerance) / 100 * max(sample.n_rows / 1000, 1)
    few = found.point.expectation.rows.min() < _ROWS_FOR_A_FREE_DISPERSION * mixture.first_gate
    objective = Objective(np.zeros_like(weak.precision), 0.0, 0.0, weak.tie * few)
    reached = climb(sample, objective, mixture, tolerance, control.max_iterations, drop=False)
    highest = reached.point.expectation.llf
    cov, retained, errors = _uncertainty(sample, reached.point)
    # A mixture too large for its Hessian has no errors to judge by.
    diverged = reached.point.observed is not None and not errors.max() < _DIVERGED_ERROR
    held = diverged or not (
        reached.converged and reached.point.is_finite and survivors(sample, reached.point).all()
    )
    if held:
        objective = weak
        reached = climb(sample, objective, mixture, tolerance, 5 * control.max_iterations, drop=False)
        cov, retained, errors = _uncertainty(sample, reached.point)
    # A sharp gate has large errors, yet leaves no doubt about the components.
    error = errors[:, : mixture.first_gate + (mixture.gate.shape[1] == 1)].max()
    vague = bool(mixture.size > 1 and retained < _LITTLE_RETAINED and error > _VAGUE_ERROR)
    highest = float(np.fmax(highest, reached.point.expectation.llf))
    return Unpruned(reached, objective, cov, retained, held, vague, highest)


def _uncertainty(sample: MixtureProblem, point: Point) -> tuple[Floats, float, Floats]:
    """The covariance, the least share of information retained, and the standard errors without units."""
    mixture = point.mixture
    size, width = point.gradient.shape
    if point.observed is None or not point.is_finite:
        return np.full((size * width, size * width), np.nan), np.nan, np.full((size, width), np.inf)
    spectrum = _identified(point.observed, point)
    root = spectrum.directions / np.sqrt(np.maximum(spectrum.retained, 1e-9))
    # Only differences between the gates mean anything, so report those from their mean.
    table = root.reshape(size, width, -1)
    table[:, mixture.first_gate :] -= table[:, mixture.first_gate :].mean(axis=0)
    errors = np.linalg.norm(table, axis=2)
    errors[:, : mixture.coefs.shape[1]] /= sample.scale
    root = table.reshape(size * width, -1)
    return root @ root.T, float(np.clip(spectrum.retained[0], 0, 1)), errors


def _identified(observed: Floats, point: Point) -> Spectrum:
    """The spectrum, with the directions that add one number to every gate counted as fully known."""
    size, width = point.gradient.shape
    shifts = np.tile(np.eye(width)[point.mixture.first_gate :], size)
    pushed = np.matvec(point.metric, shifts.reshape(-1, size, width)).reshape(len(shifts), -1)
    return decompose(observed + pushed.T @ np.linalg.pinv(pushed @ shifts.T) @ pushed, point.metric)
