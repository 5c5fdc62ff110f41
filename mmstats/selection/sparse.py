"""Selection among so many terms that noise alone could fit the rows.

The evidence keeps about one useless column in three. With 190 of them and 200 rows, those spoil every
prediction. So here a model also pays for its number of terms: the next one must beat the odds against a term
mattering, which are learned from how many are in. If most terms matter, they had better share one
precision, and that model competes too.
"""

import numpy as np
from scipy import optimize

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.sums import Sums
from mmstats.engine.terms import Term
from mmstats.selection.evidence import Evidence, Posterior, SingleEvidence, Variances
from mmstats.selection.variances import Prior, needed_terms, select, whole_log_bayes_factors

_LARGEST_OVERSHOOT = 150
# Noise competes with the signal once there are more than so many terms, and fewer rows than so many a column.
_FEW_TERMS, _VERY_FEW_ROWS = 8, 1.5
_MANY_TERMS, _FEW_ROWS = 25, 4


def is_high_dimensional(problem: Problem, units: Ints) -> bool:
    """Whether the columns outnumber the rows, or there are many terms and few rows for each column.
    A binomial response has twice its rarer outcome's count in place of the rows."""
    count = rows = problem.count(units).sum()
    if problem.family.has_trials:
        events = by_unit(problem.totals.response, units).sum()
        rows = 2 * min(events, count - events)
    # The later parts of a curve are smooth, and seldom take more than a degree of freedom between them.
    widths = [term.width for term in problem.basis.terms if not term.shared]
    n_terms, width = len(widths), sum(widths) + len(problem.basis.terms) - len(widths)
    return (
        problem.basis.width > count
        or (n_terms > _FEW_TERMS and _VERY_FEW_ROWS * width > count)
        or (n_terms > _MANY_TERMS and _FEW_ROWS * width > rows)
    )


def size_cost(prior: Prior, variances: Floats, count: float) -> float:
    """What a model with these variances has paid for its terms."""
    return sum(_threshold(prior, size, count) for size in range(_size(prior, variances)))


def select_forward(evidence: Evidence[Posterior], prior: Prior, start: Floats, count: float) -> Floats:
    """Variances for a sparse model: add the most promising terms, search among those in play, and repeat.
    ``count`` is the number of rows.

    Only the terms in play are ever factorised, so the cost hardly depends on the others.
    """
    variances = prior.pin(start, evidence.noise.dispersion)
    tried = np.zeros(len(variances), dtype=bool)
    while True:
        variances, threshold = _prune(evidence, prior, variances, count)
        gain, best = _gains(evidence, evidence.at(Variances(variances)))
        gain[tried | (variances > 0) | ~prior.learned] = -np.inf
        # A large model grows by several terms at once, which keeps the rounds few.
        added = np.argsort(-gain, kind="stable")[: 1 + np.count_nonzero(variances) // 8]
        added = added[gain[added] > threshold]
        if not len(added):
            return variances
        variances = variances.copy()
        variances[added], tried[added] = best[added], True


def select_shared(evidence: Evidence[Posterior], prior: Prior, start: Variances) -> Posterior:
    """The best posterior in which all the learned terms have one variance: ridge regression."""
    pinned = prior.pin(start.shared, evidence.noise.dispersion)
    sampling = 1 / evidence.mean_information.mean()

    def at(log_ratio: float) -> Posterior:
        return evidence.at(Variances(np.where(prior.learned, sampling * np.exp(log_ratio), pinned)))

    return at(optimize.minimize_scalar(lambda t: -at(t).value, bounds=(-8, 25), options={"xatol": 1e-4}).x)


def overshoot(evidence: Evidence[Posterior], prior: Prior, count: float) -> Floats:
    """Variances for a start with too many terms, added greedily whatever they earn.

    Where many terms matter, each hides in the variance that the others leave, and none meets the threshold
    until most are in.
    """
    variances = prior.pin(np.zeros(len(evidence.terms)), evidence.noise.dispersion)
    while evidence.sizes @ (variances > 0) < min(count / 4, _LARGEST_OVERSHOOT):
        gain, best = _gains(evidence, evidence.at(Variances(variances)))
        gain[(variances > 0) | ~prior.learned] = 0
        if not (gain.max() > 0 and best[gain.argmax()] > 0):
            break
        variances[gain.argmax()] = best[gain.argmax()]
    return variances


def restrict_terms(terms: tuple[Term, ...], chosen: Bools) -> tuple[Term, ...]:
    """The chosen terms, renumbered as if the others' columns were not there."""
    sizes = np.array([term.width for term in terms])
    place, stops = np.cumsum(chosen) - 1, np.cumsum(sizes * chosen)
    return tuple(
        Term(
            terms[t].name,
            stops[t] - sizes[t],
            stops[t],
            tuple(place[p] for p in terms[t].parents if chosen[p]),
        )
        for t in np.flatnonzero(chosen)
    )


def _size(prior: Prior, variances: Floats) -> int:
    return int(np.count_nonzero(variances[prior.learned]))


def _threshold(prior: Prior, kept: int, count: float) -> float:
    """The log odds against one more term. However few are in, about √rows are expected to matter."""
    odds = (np.count_nonzero(prior.learned) - kept) / max(kept, np.sqrt(count))
    return float(max(np.log(max(odds, 1)), prior.min_log_bayes_factor))


def _prune(
    evidence: Evidence[Posterior], prior: Prior, variances: Floats, count: float
) -> tuple[Floats, float]:
    """The best variances for the terms in play, less those that do not meet the threshold; and that
    threshold."""
    terms, variances = evidence.terms, variances.copy()
    while (chosen := (variances > 0) | needed_terms(terms, variances > 0)).any():
        part = _restrict(evidence, chosen)
        point = select(part, Prior(prior.precision[chosen], prior.method), Variances(variances[chosen]))
        variances[chosen] = point.variances.shared
        threshold = _threshold(prior, _size(prior, variances) - 1, count)
        judged = (
            prior.learned[chosen]
            & (point.variances.shared > 0)
            & ~needed_terms(part.terms, point.variances.present)
        )
        earned = np.where(judged, whole_log_bayes_factors(part, point), np.inf)
        if not (failing := np.count_nonzero(earned < threshold)):
            break
        variances[np.flatnonzero(chosen)[np.argsort(earned, kind="stable")[: 1 + failing // 3]]] = 0
    return variances, _threshold(prior, _size(prior, variances), count)


def _restrict(evidence: Evidence[Posterior], chosen: Bools) -> Evidence[Posterior]:
    """The evidence with the other terms' coefficients at zero."""
    sums, columns = evidence.sums, np.repeat(chosen, evidence.sizes)
    at, rise, score = sums.at * columns, np.zeros(1), sums.score
    if (at != sums.at).any():
        rise, score = sums.rise(at), score - np.matvec(sums.information, at - sums.at)
    information = sums.information[:, columns][:, :, columns]
    part = Sums(at[:, columns], sums.loss + rise, score[:, columns], information, sums.pearson + 2 * rise)
    return SingleEvidence(part, restrict_terms(evidence.terms, chosen), evidence.noise)


def _gains(evidence: Evidence[Posterior], point: Posterior) -> tuple[Floats, Floats]:
    """What adding each absent term would gain, and at which variance; exact for one column."""
    common = point.common
    cross = common.information[:, common.active]
    sparsity = evidence.term_means(np.diag(common.information) - np.vecdot(cross @ common.cov, cross))
    sparsity = np.maximum(sparsity, 1e-12 * evidence.mean_information + 1e-100)
    ratio = np.maximum(evidence.term_means(common.residual() ** 2) / point.dispersion / sparsity, 1)
    return evidence.sizes * (ratio - 1 - np.log(ratio)) / 2, (ratio - 1) / sparsity
