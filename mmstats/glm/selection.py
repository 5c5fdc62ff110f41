"""Choosing the prior variances, and so the terms, on the sums alone."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.glm.arrays import Bools, Floats
from mmstats.glm.ascent import ascend
from mmstats.glm.evidence import Evidence, Posterior
from mmstats.glm.sums import Sums
from mmstats.glm.terms import Term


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
    n_terms = len(evidence.terms)
    variances = prior.pin(start, evidence.noise.dispersion)
    free = np.append(prior.learned, np.ones(len(start) - n_terms, dtype=bool))
    if prior.method == "diagonal":
        return _diagonal(evidence, variances, free)
    held = np.zeros(n_terms, dtype=bool)
    # The least variance that counts as staying: a tenth of the term's sampling variance.
    least = 0.1 / np.maximum(_mean_information(evidence), 1e-100)
    while True:
        floor = np.append(least * held, np.zeros(len(start) - n_terms))
        point = ascend(evidence, variances, floor, free)
        variances = point.variances.copy()
        needed = _needed(evidence.terms, variances) & prior.learned
        if (needed & ~held & (variances[:n_terms] < least)).any():
            held |= needed
            continue
        # For one column the evidence has one peak, so only several columns can hide a better drop.
        doubtful = free[:n_terms] & ~needed & (variances[:n_terms] > 0)
        doubtful &= held | (evidence.sizes[:n_terms] > 1) | (prior.min_log_bayes_factor > 0)
        if not doubtful.any():
            return point
        worth = np.where(doubtful, evidence.log_bayes_factors(point), np.inf)
        weakest = int(np.argmin(worth))
        if worth[weakest] >= prior.min_log_bayes_factor:
            return point
        variances[weakest], free[weakest] = 0, False


def select_forward(evidence: Evidence, prior: Prior, start: Floats) -> Posterior:
    """The same for more columns than rows: add the most promising term, and search among those in play."""
    terms, sums = evidence.terms, evidence.sums
    variances = prior.pin(start, evidence.noise.dispersion)
    tried = np.zeros(len(terms), dtype=bool)
    while True:
        chosen = (variances > 0) | _needed(terms, variances)
        if chosen.any():
            part = Evidence(*_restrict(sums, terms, chosen), evidence.noise)
            variances[chosen] = select(
                part, replace(prior, precision=prior.precision[chosen]), variances[chosen]
            ).variances
        point = evidence.at(variances)
        gain, best = _gains(evidence, point)
        gain[tried | (variances > 0) | ~prior.learned] = -np.inf
        term = int(np.argmax(gain))
        if gain[term] <= prior.min_log_bayes_factor:
            return point
        variances[term], tried[term] = best[term], True


def _needed(terms: tuple[Term, ...], variances: Floats) -> Bools:
    present = (variances.reshape(-1, len(terms)) > 0).any(axis=0)
    needed = np.zeros(len(terms), dtype=bool)
    needed[[parent for t in np.flatnonzero(present) for parent in terms[t].parents]] = True
    return needed


def _term_means(evidence: Evidence, values: Floats) -> Floats:
    return evidence.by_term(values) / evidence.sizes[: len(evidence.terms)]


def _mean_information(evidence: Evidence) -> Floats:
    return _term_means(evidence, np.einsum("gjj->j", evidence.sums.information))


def _restrict(sums: Sums, terms: tuple[Term, ...], chosen: Bools) -> tuple[Sums, tuple[Term, ...]]:
    """The expansion with the other terms' coefficients at zero."""
    sizes = np.array([term.stop - term.start for term in terms])
    columns = np.repeat(chosen, sizes)
    at = sums.at * columns
    rise, score = sums.rise(at), sums.score - np.matvec(sums.information, at - sums.at)
    information = sums.information[:, columns][:, :, columns]
    place, stops = np.cumsum(chosen) - 1, np.cumsum(sizes * chosen)
    kept = tuple(
        Term(
            terms[t].name,
            stops[t] - sizes[t],
            stops[t],
            tuple(place[p] for p in terms[t].parents if chosen[p]),
        )
        for t in np.flatnonzero(chosen)
    )
    return Sums(
        at[:, columns], sums.loss + rise, score[:, columns], information, sums.pearson + 2 * rise
    ), kept


def _gains(evidence: Evidence, point: Posterior) -> tuple[Floats, Floats]:
    """What adding each absent term would gain, and at which variance; exact for one column."""
    common = point.common
    cross = common.information[:, common.active]
    sparsity = _term_means(evidence, np.diag(common.information) - np.vecdot(cross @ common.cov, cross))
    sparsity = np.maximum(sparsity, 1e-12 * _mean_information(evidence) + 1e-100)
    ratio = np.maximum(_term_means(evidence, common.residual() ** 2) / point.dispersion / sparsity, 1)
    return evidence.sizes * (ratio - 1 - np.log(ratio)) / 2, (ratio - 1) / sparsity


def _diagonal(evidence: Evidence, variances: Floats, free: Bools) -> Posterior:
    """The note's update, α = ½λ(√(1 + 4/(w²λ)) − 1), which takes the information for diagonal.

    The update only creeps towards α = ∞. Its limit is known, though: there is no finite fixed point when
    q² ≤ λ, where q is the term's score with its own coefficients at zero.
    """
    information = evidence.sums.information[0]
    strength = np.maximum(_mean_information(evidence), 1e-100)
    least = 0.1 / strength
    for _ in range(2000):
        point = evidence.at(variances)
        mean = point.common.mean
        alone = point.common.residual() + np.diag(information) * mean
        ratio = _term_means(evidence, alone**2) / point.dispersion / strength
        signal = _term_means(evidence, mean**2) / point.dispersion
        update = (signal + np.sqrt(signal**2 + 4 * signal / strength)) / 2
        update = np.where(variances > 0, update, (ratio - 1) / strength) * (ratio > 1)
        update = np.where(free, np.maximum(update, least * _needed(evidence.terms, update)), variances)
        if np.allclose(update[free], variances[free], rtol=1e-8, atol=0):
            break
        variances = update
    return point
