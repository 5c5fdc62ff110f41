"""Variational EM with automatic relevance determination in every component.

The posterior is taken to factor into labels, proportions and each component's coefficients. A round chooses
each component's prior variances and covariance on its weighted sums, as for a single model, and then climbs
in the means, dispersions and proportions with those held.
"""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.sums import Sums
from mmstats.mixture.climb import Climb, climb, survivors
from mmstats.mixture.objective import Objective, Point, evaluate
from mmstats.mixture.parameters import Mixture
from mmstats.mixture.sample import MixtureProblem
from mmstats.selection.evidence import Noise, Posterior, SingleEvidence, Variances
from mmstats.selection.variances import Prior, select

_STEPS_A_ROUND = 8
# Outside the true bounds a term on the edge of being dropped can make the rounds circle.
_MOST_FALLS = 3


@dataclass(frozen=True)
class Variational:
    """The last climb, whose trace covers every round, with each component's evidence and posterior."""

    climb: Climb
    objective: Objective
    evidences: list[SingleEvidence]
    posteriors: list[Posterior]


def fit_variational(
    sample: MixtureProblem, objective: Objective, prior: Prior, start: Mixture, tolerance: float
) -> Variational:
    """Run rounds until the bound gains less than ``tolerance``. Components that empty are removed."""
    terms = sample.problem.basis.terms
    sizes = [term.width for term in terms]
    # A component can separate its rows where the whole sample does not, so no term is left without a prior.
    weak = sample.weak_precision[[term.start for term in terms]]
    prior = replace(prior, precision=np.where(prior.precision == 0, weak, prior.precision))
    objective = replace(objective, bounded=prior.method == "variational")
    mixture, variances = start, None
    trace: list[float] = []
    steps, falls, last = 0, 0, -np.inf
    for _ in range(5 * sample.problem.control.max_iterations):
        evidences = weighted_evidences(sample, evaluate(sample, objective, mixture, spread=True))
        posteriors = [
            select(
                evidence,
                prior,
                evidence.generous_variances(phi) if variances is None else Variances(variances[k] / phi),
            )
            for k, (evidence, phi) in enumerate(zip(evidences, mixture.dispersion, strict=True))
        ]
        variances = np.array([posterior.variances.shared * posterior.dispersion for posterior in posteriors])
        mixture = replace(
            mixture,
            coefs=np.array([posterior.common.mean for posterior in posteriors]),
            covs=np.array([posterior.common.full_cov() * posterior.dispersion for posterior in posteriors]),
        )
        with np.errstate(divide="ignore"):
            precision = np.repeat(1 / variances, sizes, axis=1)
        objective = replace(objective, precision=precision, shift=sum(map(_volume_term, posteriors)))
        reached = climb(sample, objective, mixture, tolerance / 10, _STEPS_A_ROUND, drop=False)
        trace += reached.trace
        steps += reached.steps + 1
        fit = Variational(Climb(reached.point, False, steps, tuple(trace)), objective, evidences, posteriors)
        mixture, gain, last = reached.mixture, reached.point.value - last, reached.point.value
        falls += gain < 0
        if not (alive := survivors(sample, reached.point)).all():
            mixture, variances, last, falls = mixture.take(alive), variances[alive], -np.inf, 0
            objective = replace(objective, precision=precision[alive])
        elif abs(gain) <= tolerance or falls == _MOST_FALLS or not reached.point.is_finite:
            return replace(fit, climb=replace(fit.climb, converged=reached.point.is_finite))
    return fit


def weighted_evidences(sample: MixtureProblem, point: Point) -> list[SingleEvidence]:
    """Each component as a single model whose rows are weighted by their responsibilities."""
    mixture, found, width = point.mixture, point.expectation, point.mixture.coefs.shape[1]
    phi, nothing = mixture.dispersion, np.zeros(mixture.size)
    score: Floats = found.gradient[:, :width] * phi[:, None]
    sums = Sums(
        mixture.coefs, nothing, score, found.complete[:, :width, :width] * phi[:, None, None], nothing
    )
    return [
        SingleEvidence(sums.take(slice(k, k + 1)), sample.problem.basis.terms, Noise(float(phi[k])))
        for k in range(mixture.size)
    ]


def _volume_term(posterior: Posterior) -> float:
    """−KL(posterior ‖ prior), less the part that depends on the mean."""
    common = posterior.common
    return float(len(common.active) - np.diag(common.cov) @ common.precision - posterior.log_det) / 2
