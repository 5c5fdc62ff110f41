"""Integrate the effects of coded factors out of the sums, under independent normal priors.

With their information G, prior precisions Λ and cross information C, the columns keep H − Cᵀ(G + Λ)⁻¹C. One
factor's G is diagonal. Several are solved by conjugate gradients, and eliminated, the largest first, on their
diagonals alone: that is exact for one nested in another, and close for crossed ones.

One model with coded factors: the evidence chooses their variances, and the columns' beside them.

Each pass expands the likelihood in the columns and the levels together. On those sums, Fisher scoring moves
the factors' variances, and the usual search those of the columns.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.engine.blocks import Block
from mmstats.engine.coded import CodedFactors, CodedSums, expand_coded
from mmstats.engine.linalg import inverse_root, solve
from mmstats.engine.newton import require_valid_start
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows, ShiftedRows
from mmstats.engine.sums import Sums
from mmstats.runtime.lazy import cached_property
from mmstats.selection.ard import ArdFit, Prior, first_noise, overdispersion, select
from mmstats.selection.evidence import Noise, Posterior, SingleEvidence

# The share of a squared residual that a solution may leave, and the most steps towards that.
_LEFT, _MOST_SOLVER_STEPS = 1e-16, 500


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The cells' best effects are ``best`` at the sums' coefficients, and fall by ``pull`` (cells × columns)
    times a rise in those. ``sums`` follow them, and include their prior's penalty.

    Given the coefficients, the effects have ``variances``. ``log_det`` is ln|I + GΛ⁻¹|.
    """

    sums: Sums
    precision: Floats
    best: Floats
    pull: Floats
    variances: Floats
    log_det: float

    def effects(self, coefs: Floats) -> Floats:
        return self.best - self.pull @ (coefs - self.sums.at[0])

    def whole_variances(self, cov: Floats) -> Floats:
        """Those of the effects, if the coefficients have this covariance."""
        return self.variances + np.vecdot(self.pull @ cov, self.pull)


@dataclass(frozen=True, eq=False)
class Absorber:
    """Absorbs the cells of these sums, under any variances."""

    factors: CodedFactors
    sums: CodedSums

    def at(self, variances: Floats, start: Absorbed | None = None) -> Absorbed:
        """``variances`` has one for each factor, over the dispersion. ``start`` is a solution nearby."""
        sums, dense, precision = self.sums, self.sums.dense, np.repeat(1 / variances, self.factors.sizes)
        pivots, own = self._eliminated(precision)
        wanted = np.column_stack([sums.cross, sums.score - precision * sums.at])
        guess = None if start is None else np.column_stack([start.pull, start.best - sums.at])
        solved = self._solve(precision, wanted, guess)
        pull, step = solved[:, :-1], solved[:, -1]
        change = precision @ sums.at**2 - step @ wanted[:, -1]
        information = dense.information - sums.cross.T @ pull
        reduced = Sums(
            *(dense.at, dense.loss + change / 2, dense.score - step @ sums.cross),
            *((information + information.mT) / 2, dense.pearson + change),
        )
        return Absorbed(
            reduced, precision, sums.at + step, pull, own, float(np.log(pivots / precision).sum())
        )

    @cached_property
    def diagonal(self) -> Floats:
        return self.sums.information.diagonal()

    @cached_property
    def _links(self) -> list[tuple[slice, slice, Any]]:
        """For each pair of factors, the larger first, their squared information."""
        spans = sorted(self.factors.spans, key=lambda span: span.start - span.stop)
        return [
            (one, other, self.sums.information[one, other].power(2)) for one, other in combinations(spans, 2)
        ]

    def _eliminated(self, precision: Floats) -> tuple[Floats, Floats]:
        """The pivots of G + Λ, and the diagonal of its inverse."""
        pivots = self.diagonal + precision
        for one, other, squares in self._links:
            # Two earlier factors can claim the same information.
            pivots[other] = np.maximum(pivots[other] - 1 / pivots[one] @ squares, precision[other])
        variances = 1 / pivots
        for one, other, squares in reversed(self._links):
            variances[one] += squares @ variances[other] / pivots[one] ** 2
        return pivots, np.minimum(variances, 1 / precision)

    def _solve(self, precision: Floats, wanted: Floats, guess: Floats | None) -> Floats:
        """SciPy's conjugate gradients take one column at a time, which reads G once for each."""
        scale = 1 / (self.diagonal + precision)[:, None]
        if len(self.factors.sizes) == 1:
            return scale * wanted

        def times(values: Floats) -> Floats:
            return self.sums.information @ values + precision[:, None] * values

        found = scale * wanted if guess is None else guess
        left, enough = wanted - times(found), _LEFT * (scale * wanted**2).sum(axis=0)
        direction, size = scale * left, (scale * left**2).sum(axis=0)
        for _ in range(_MOST_SOLVER_STEPS):
            if (size <= enough + 1e-280).all():
                break
            pushed = times(direction)
            length = size / ((direction * pushed).sum(axis=0) + 1e-300)
            found, left = found + length * direction, left - length * pushed
            last, size = size, (scale * left**2).sum(axis=0)
            direction = scale * left + size / (last + 1e-300) * direction
        return found


# A variance of this share of an average level's sampling variance stands for none.
_NONE = 1e-7
# The gain in log evidence below which the factors' variances are settled, and the most steps on one
# expansion.
_SETTLED, _MOST_STEPS = 1e-4, 4
# One step moves a level's η by no more than this, as the expansion holds no further.
_LONGEST = 2.0


@dataclass(frozen=True, eq=False)
class RandomInterceptFit:
    """A fit of ``problem`` with ``factors``. ``ard`` is that of its columns, on the sums of ``absorbed``.
    ``variances`` are the factors', over the dispersion. If the columns were held, ``with_columns`` is the fit
    in which they were not."""

    problem: Problem
    factors: CodedFactors
    absorber: Absorber
    absorbed: Absorbed
    variances: Floats
    ard: ArdFit[Posterior]
    with_columns: "RandomInterceptFit | None" = None

    @property
    def kept(self) -> Bools:
        """The floor moves a little with each expansion, and a damped step may stop just above it."""
        return self.variances > 1e3 * _least_variances(self.absorber)

    @cached_property
    def effects(self) -> Floats:
        return self.absorbed.effects(self.ard.posterior.coefs[0]) * np.repeat(self.kept, self.factors.sizes)

    @cached_property
    def effect_variances(self) -> Floats:
        """Over the dispersion."""
        return self.absorbed.whole_variances(self.ard.posterior.common.full_cov())

    @property
    def edf(self) -> Floats:
        """Of each factor."""
        return self.factors.by_factor(1 - self.absorbed.precision * self.effect_variances) * self.kept

    @property
    def occam(self) -> float:
        """What the levels add to `ArdFit.occam`."""
        penalty = self.absorbed.precision @ self.effects**2 / self.ard.posterior.dispersion
        return float(-(penalty + self.absorbed.log_det) / 2)

    def log_bayes_factor(self, factor: int) -> float:
        """The log evidence lost by dropping it, the other variances held."""
        without, point = self._without(factor), self.ard.posterior
        other = self.ard.evidence.refreshed(without.sums, self.ard.evidence.noise).at(point.variances)
        lost = point.value - other.value + (without.log_det - self.absorbed.log_det) / 2
        if self.ard.evidence.noise.count is None:
            lost += (without.sums.loss[0] - self.absorbed.sums.loss[0]) / point.dispersion
        return float(lost) * bool(self.kept[factor])

    def raised_variances(self, factor: int) -> Floats:
        """Those of its effects, and then of a new level's, once its variance is raised by a standard
        error."""
        span, variance = self.factors.spans[factor], self.variances[factor]
        known = np.minimum(self.effect_variances[span], variance)
        projector = (1 - known / variance) / variance
        raised = variance + np.sqrt(2 / ((projector**2).sum() + 1e-100))
        return np.append(1 / (1 / known - 1 / variance + 1 / raised), raised)

    def unpruned(self, without: int | None = None) -> tuple[Floats, Floats]:
        """The coefficients and the effects if no column had a prior, and perhaps one factor no effect."""
        absorbed = self.absorbed if without is None else self._without(without)
        coefs = (absorbed.sums.at + solve(absorbed.sums.information, absorbed.sums.score))[0]
        return coefs, absorbed.effects(coefs)

    def given(self, effects: Floats) -> Problem:
        """The problem with these effects in its offset."""
        problem, real = self.problem, slice(len(self.factors.sizes) - self.factors.grouped)
        inverses = inverse_root(
            np.vstack([self.absorbed.sums.information, self.absorber.sums.dense.information])
        )
        whole, known = inverses.pseudo_inverse
        return replace(
            problem,
            rows=self.factors.in_offset(problem.rows, effects),
            offset_edf=float(self.edf[real].sum()),
            bare_rows=problem.rows,
            offset_cov=whole - known,
        )

    def _without(self, factor: int) -> Absorbed:
        chosen = np.arange(len(self.variances)) == factor
        return self.absorber.at(np.where(chosen, _least_variances(self.absorber), self.variances))


def fit_random_intercepts(problem: Problem, factors: CodedFactors, prior: Prior) -> RandomInterceptFit:
    """It stops as `fit_ard` does."""
    rows, width = problem.rows, problem.basis.width
    count = float(problem.totals.count.sum())
    limit = problem.settled_change(count)
    sums = first_coded_sums(problem, factors)
    noise = first_noise(problem, rows.together, sums.dense, prior)
    absorber, absorbed, shared, damping = Absorber(factors, sums), None, None, np.ones(len(factors.sizes))
    variances, last = _least_variances(absorber) / _NONE, np.zeros(len(factors.sizes))
    for passes in range(problem.control.max_iterations):
        for turn in range(_MOST_STEPS):
            absorbed = absorber.at(variances, absorbed)
            evidence = SingleEvidence(absorbed.sums, problem.basis.terms, noise)
            shared = shared or evidence.generous_variances(noise.dispersion)
            point = evidence.at(shared) if turn or passes > 40 else select(evidence, prior, shared)
            fit = RandomInterceptFit(
                problem, factors, absorber, absorbed, variances, ArdFit(point, evidence, False, passes)
            )
            shared, (step, gain) = point.variances, _scoring_step(fit)
            if gain < _SETTLED:
                break
            damping = np.where(step * last < -(last**2) / 2, damping / 2, np.minimum(1.2 * damping, 1))
            variances, last = np.maximum(variances + damping * step, _least_variances(absorber)), step
        moves = point.coefs[0] - sums.dense.at[0], fit.absorbed.effects(point.coefs[0]) - sums.at
        updated = _updated_noise(fit)
        change = (
            squared_length(sums, *moves) / point.dispersion
            + 1e3 * limit * np.log(updated.dispersion / noise.dispersion) ** 2
        )
        if change <= limit * (1 + fit.edf.sum() / width) and (gain < _SETTLED or passes > 40):
            return replace(fit, ard=replace(fit.ard, converged=True))
        sums, noise = advance(problem, factors, sums, *moves), updated
        absorber = Absorber(factors, sums)
    return fit


def refit_levels(fit: RandomInterceptFit, coefs: Floats) -> RandomInterceptFit:
    """The levels' effects beside these coefficients of each group, which are held."""
    problem, basis = fit.problem, fit.problem.basis
    constant = replace(basis, matrix=basis.matrix[:, :1], to_user=basis.to_user[:, :1], terms=basis.terms[:1])
    rows = MappedRows(ShiftedRows(problem.rows, coefs), Block.featureless)
    found = fit_random_intercepts(
        replace(problem, rows=rows, basis=constant), fit.factors, Prior(np.array([np.inf]))
    )
    return replace(found, with_columns=fit)


def first_coded_sums(problem: Problem, factors: CodedFactors) -> CodedSums:
    """The sums at the null model."""
    sums = expand_coded(
        problem.rows, problem.family, factors, np.zeros(problem.basis.width), np.zeros(sum(factors.sizes))
    )
    require_valid_start(problem.family, sums.dense)
    return sums


def advance(
    problem: Problem, factors: CodedFactors, sums: CodedSums, coefs: Floats, effects: Floats
) -> CodedSums:
    """Move the expansion by these steps, but only as far as it holds."""
    family, dense = problem.family, sums.dense
    if not family.link.has_units and np.ptp(effects) > 2 * _LONGEST:
        effects = np.clip(effects, -_LONGEST, _LONGEST)
    scale = dense.pearson[0] / problem.totals.count.sum() if family.has_dispersion else 1
    for length in 3.0 ** -np.arange(20):
        tried = expand_coded(
            problem.rows, family, factors, dense.at[0] + length * coefs, sums.at + length * effects
        )
        curve = length**2 * squared_length(sums, coefs, effects) / 2
        expected = dense.loss[0] + curve - length * (dense.score[0] @ coefs + sums.score @ effects)
        allowed = expected + curve + 0.01 * scale + 1e-12 * abs(dense.loss[0])
        if tried.dense.loss[0] <= allowed and np.isfinite(tried.dense.information).all():
            return tried
    return sums


def squared_length(sums: CodedSums, coefs: Floats, effects: Floats) -> float:
    own = coefs @ sums.dense.information[0] @ coefs
    return float(own + effects @ (2 * sums.cross @ coefs + sums.information @ effects))


def _least_variances(absorber: Absorber) -> Floats:
    return _NONE * np.array(absorber.factors.sizes) / (absorber.factors.by_factor(absorber.diagonal) + 1e-100)


def _scoring_step(fit: RandomInterceptFit) -> tuple[Floats, float]:
    """The step in each factor's variance, and the gain that they promise. The slope is as for a column."""
    absorbed, point, total = fit.absorbed, fit.ard.posterior, fit.factors.by_factor
    residual = absorbed.precision * absorbed.effects(point.coefs[0])
    projector = absorbed.precision * (1 - absorbed.precision * fit.effect_variances)
    slope = total(residual**2 / point.dispersion - projector)
    step = np.maximum(slope / (total(projector**2) + 1e-100), _least_variances(fit.absorber) - fit.variances)
    # Where the columns already give each level its effect, the slope is only rounding.
    informed = total(projector) > 1e-9 * total(fit.absorber.diagonal)
    step = np.where(informed, step, _least_variances(fit.absorber) - fit.variances)
    return step, float(np.abs(step * slope).sum() / 2)


def _updated_noise(fit: RandomInterceptFit) -> Noise:
    """A dispersion that is not maximised out follows Pearson's χ²."""
    problem, evidence, point = fit.problem, fit.ard.evidence, fit.ard.posterior
    if evidence.noise.count is not None or not (problem.may_overdisperse or problem.family.has_dispersion):
        return evidence.noise
    squares = (evidence.sums.pearson + 2 * evidence.sums.rise(point.coefs))[
        0
    ] - fit.absorbed.precision @ fit.effects**2
    edf = fit.edf.sum() + evidence.degrees_of_freedom(point).sum()
    if problem.may_overdisperse:
        return Noise(overdispersion(problem, problem.rows.together, squares, edf))
    return replace(
        evidence.noise,
        dispersion=(max(squares, 0) + evidence.noise.least) / max(problem.totals.count.sum() - edf, 1),
    )
