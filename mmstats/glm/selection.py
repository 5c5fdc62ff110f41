"""Choosing the prior variances, and so the terms, on the sums alone."""

from dataclasses import dataclass

import numpy as np

from mmstats.glm.arrays import Bools, Floats
from mmstats.glm.ascent import ascend
from mmstats.glm.collinear import REMAINDER
from mmstats.glm.evidence import Evidence, Posterior
from mmstats.glm.terms import Term

# With nothing demanded, chance alone would keep the remainder of two sets of true copies in five.
_REMAINDER_DEMAND = 1.0


@dataclass(frozen=True)
class Prior:
    """``precision`` has one entry a working term: NaN to learn it, 0 for no penalty, or a fixed value.
    A learned term must earn ``min_log_bayes_factor`` to stay. ``method`` is as `fit`'s ``select``."""

    precision: Floats
    method: str = "laplace"
    min_log_bayes_factor: float = 0.0

    @classmethod
    def free(cls, n_terms: int, has_constant: bool, method: str = "laplace") -> "Prior":
        """Learn every precision but the intercept's."""
        return cls(np.where(np.arange(n_terms) < has_constant, 0, np.nan), method)

    @property
    def learned(self) -> Bools:
        return np.isnan(self.precision)

    def demands(self, terms: tuple[Term, ...]) -> Floats:
        """The log Bayes factor that each term must earn."""
        least = [_REMAINDER_DEMAND * (term.name == REMAINDER) for term in terms]
        return np.maximum(least, self.min_log_bayes_factor)

    def pin(self, variances: Floats, dispersion: float) -> Floats:
        """These variances, with those that are not learned put in place."""
        pinned, fixed = variances.copy(), np.flatnonzero(~self.learned)
        with np.errstate(divide="ignore"):
            pinned[fixed] = 1 / (self.precision[fixed] * dispersion)
        return pinned


def generous_variances(evidence: Evidence, dispersion: float) -> Floats:
    """A start from which every term can show what it is worth: wide enough to hold the present estimates."""
    sums = evidence.sums
    information = np.einsum("gjj->j", sums.information)
    sampling = len(sums.at) / np.maximum(information, 1e-8 * information.max() + 1e-100)
    signal = (sums.at**2).mean(axis=0) / dispersion
    common, spread = evidence.by_term(signal + sampling / len(sums.at)), evidence.by_term(sampling)
    return np.append(common, spread)[: len(evidence.sizes)] / evidence.sizes


def select(evidence: Evidence, prior: Prior, start: Floats) -> Posterior:
    """The posterior at the variances with the highest evidence, searching from ``start``.

    A term stays while one of its interactions does. The search finds a local maximum; a term that is worth
    less there than the prior demands is then dropped, the weakest first.
    """
    n_terms, demands = len(evidence.terms), prior.demands(evidence.terms)
    variances = prior.pin(start, evidence.noise.dispersion)
    free = np.append(prior.learned, np.ones(len(start) - n_terms, dtype=bool))
    held = np.zeros(n_terms, dtype=bool)
    # The least variance that counts as staying: a tenth of the term's sampling variance.
    least = 0.1 / np.maximum(mean_information(evidence), 1e-100)
    while True:
        if prior.method == "diagonal":
            point = _diagonal(evidence, variances, free, least)
        else:
            point = ascend(evidence, variances, np.append(least * held, np.zeros(len(start) - n_terms)), free)
        variances = point.variances.copy()
        needed = needed_terms(evidence.terms, variances) & prior.learned
        if (needed & ~held & (variances[:n_terms] < least)).any():
            held |= needed
            continue
        # For one column the evidence has one peak, so only several columns can hide a better drop.
        doubtful = free[:n_terms] & ~needed & (variances[:n_terms] > 0)
        doubtful &= held | (evidence.sizes[:n_terms] > 1)
        judged = prior.learned & ~needed & _present(variances, n_terms) & (demands > 0)
        if not (doubtful | judged).any():
            return point
        margin = np.where(doubtful | judged, worth(evidence, point, judged) - demands, np.inf)
        weakest = int(np.argmin(margin))
        if margin[weakest] >= 0:
            return point
        dropped = slice(weakest, None, n_terms) if judged[weakest] else weakest
        variances[dropped], free[dropped] = 0, False


def worth(evidence: Evidence, point: Posterior, whole: Bools | bool = True) -> Floats:
    """The log evidence lost by dropping each term. Under pooling, the terms marked ``whole`` lose their
    spread over the groups too."""
    n_terms, lost = len(evidence.terms), evidence.log_bayes_factors(point)
    spread = point.variances.reshape(-1, n_terms)[1:].any(axis=0)
    for term in np.flatnonzero(spread & whole & ~np.isnan(lost)):
        without = point.variances.copy()
        without[term::n_terms] = 0
        lost[term] = point.value - evidence.at(without).value
    return lost


def needed_terms(terms: tuple[Term, ...], variances: Floats) -> Bools:
    """Whether each term is marginal to one that is in the model."""
    needed = np.zeros(len(terms), dtype=bool)
    needed[
        [parent for t in np.flatnonzero(_present(variances, len(terms))) for parent in terms[t].parents]
    ] = True
    return needed


def term_means(evidence: Evidence, values: Floats) -> Floats:
    """Average one number a column into one a term."""
    return evidence.by_term(values) / evidence.sizes[: len(evidence.terms)]


def mean_information(evidence: Evidence) -> Floats:
    """The information that all the rows hold about a typical column of each term."""
    return term_means(evidence, np.einsum("gjj->j", evidence.sums.information))


def _present(variances: Floats, n_terms: int) -> Bools:
    return variances.reshape(-1, n_terms).max(axis=0) > 0


def _diagonal(evidence: Evidence, variances: Floats, free: Bools, least: Floats) -> Posterior:
    """The note's update, α = ½λ(√(1 + 4/(w²λ)) − 1), which takes the information for diagonal.

    The update only creeps towards α = ∞. Its limit is known, though: there is no finite fixed point when
    q² ≤ λ, where q is the term's score with its own coefficients at zero.
    """
    information = evidence.sums.information[0]
    strength = np.maximum(mean_information(evidence), 1e-100)
    for _ in range(2000):
        point = evidence.at(variances)
        mean = point.common.mean
        alone = point.common.residual() + np.diag(information) * mean
        ratio = term_means(evidence, alone**2) / point.dispersion / strength
        signal = term_means(evidence, mean**2) / point.dispersion
        update = (signal + np.sqrt(signal**2 + 4 * signal / strength)) / 2
        update = np.where(variances > 0, update, (ratio - 1) / strength) * (ratio > 1)
        update = np.where(free, np.maximum(update, least * needed_terms(evidence.terms, update)), variances)
        if np.allclose(update[free], variances[free], rtol=1e-8, atol=0):
            break
        variances = update
    return point
