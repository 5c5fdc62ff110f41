"""Choosing the prior variances, and so the terms, on the sums alone."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.engine.basis import REMAINDER
from mmstats.engine.terms import Term
from mmstats.selection.ascent import ascend
from mmstats.selection.evidence import Evidence, P, Variances

# With no threshold, chance alone would keep the remainder of two sets of true copies in five.
_REMAINDER_THRESHOLD = 1.0


@dataclass(frozen=True)
class Prior:
    """``precision`` has one entry a working term: NaN to learn it, 0 for no penalty, or a fixed value.
    A learned term must earn ``min_log_bayes_factor`` to stay. ``method`` is as `fit`'s ``select``."""

    precision: Floats
    method: str = "laplace"
    min_log_bayes_factor: float = 0.0

    @property
    def learned(self) -> Bools:
        return np.isnan(self.precision)

    def thresholds(self, terms: tuple[Term, ...]) -> Floats:
        """The log Bayes factor that each term must earn."""
        least = [_REMAINDER_THRESHOLD * (term.name == REMAINDER) for term in terms]
        return np.maximum(least, self.min_log_bayes_factor)

    def pin(self, variances: Floats, dispersion: float) -> Floats:
        """These shared variances, with those that are not learned put in place."""
        pinned, fixed = variances.copy(), np.flatnonzero(~self.learned)
        with np.errstate(divide="ignore"):
            pinned[fixed] = 1 / (self.precision[fixed] * dispersion)
        return pinned


def select(evidence: Evidence[P], prior: Prior, start: Variances) -> P:
    """The posterior at the variances with the highest evidence, searching from ``start``.

    A term stays while one of its interactions does. The search finds a local maximum; a term whose log Bayes
    factor there is below its threshold is then dropped, the weakest first.
    """
    n_terms, thresholds = len(evidence.terms), prior.thresholds(evidence.terms)
    variances = replace(start, shared=prior.pin(start.shared, evidence.noise.dispersion))
    free_shared, free_between = prior.learned, evidence.may_vary.copy()
    held = np.zeros(n_terms, dtype=bool)
    # The least variance that counts as staying: a tenth of the term's sampling variance.
    least = 0.1 / np.maximum(evidence.mean_information, 1e-100)

    def evaluate(vector: Floats) -> P:
        return evidence.at(Variances.from_vector(vector, n_terms))

    while True:
        if prior.method == "diagonal":
            point = _diagonal(evidence, variances.shared, free_shared, least)
        else:
            floor = Variances(least * held, np.zeros_like(start.between)).vector
            point = ascend(
                evaluate, evidence.slopes, variances.vector, floor, np.append(free_shared, free_between)
            )
        variances = point.variances
        needed = needed_terms(evidence.terms, variances.present) & prior.learned
        if (needed & ~held & (variances.shared < least)).any():
            held |= needed
            continue
        # For one column the evidence has one peak, so only several columns can hide a better drop.
        doubtful = free_shared & ~needed & (variances.shared > 0) & (held | (evidence.sizes > 1))
        judged = prior.learned & ~needed & variances.present & (thresholds > 0)
        if not (doubtful | judged).any():
            return point
        margin = np.where(
            doubtful | judged, whole_log_bayes_factors(evidence, point, judged) - thresholds, np.inf
        )
        weakest = int(np.argmin(margin))
        if margin[weakest] >= 0:
            return point
        dropped, free_shared[weakest] = variances.without(weakest), False
        if judged[weakest]:
            variances, free_between[weakest : weakest + 1] = dropped, False
        else:
            variances = replace(variances, shared=dropped.shared)


def whole_log_bayes_factors(evidence: Evidence[P], point: P, whole: Bools | bool = True) -> Floats:
    """The log evidence lost by dropping each term. Those marked ``whole`` lose their between-group variance
    too."""
    lost = evidence.log_bayes_factors(point)
    for term in np.flatnonzero(point.variances.varying & whole & ~np.isnan(lost)).tolist():
        lost[term] = point.value - evidence.at(point.variances.without(term)).value
    return lost


def needed_terms(terms: tuple[Term, ...], present: Bools) -> Bools:
    """Whether each term is marginal to one that is present."""
    needed = np.zeros(len(terms), dtype=bool)
    needed[[parent for t in np.flatnonzero(present) for parent in terms[t].parents]] = True
    return needed


def _diagonal(evidence: Evidence[P], variances: Floats, free: Bools, least: Floats) -> P:
    """The note's update, α = ½λ(√(1 + 4/(w²λ)) − 1), which takes the information for diagonal.

    The update only creeps towards α = ∞. Its limit is known, though: there is no finite fixed point when
    q² ≤ λ, where q is the term's score with its own coefficients at zero.
    """
    information = evidence.sums.information[0]
    strength = np.maximum(evidence.mean_information, 1e-100)
    for _ in range(2000):
        point = evidence.at(Variances(variances))
        mean = point.common.mean
        alone = point.common.residual() + np.diag(information) * mean
        ratio = evidence.term_means(alone**2) / point.dispersion / strength
        signal = evidence.term_means(mean**2) / point.dispersion
        update = (signal + np.sqrt(signal**2 + 4 * signal / strength)) / 2
        update = np.where(variances > 0, update, (ratio - 1) / strength) * (ratio > 1)
        update = np.where(
            free, np.maximum(update, least * needed_terms(evidence.terms, update > 0)), variances
        )
        if np.allclose(update[free], variances[free], rtol=1e-8, atol=0):
            break
        variances = update
    return point
