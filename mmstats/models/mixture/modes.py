"""The search for a mixture's modes, and the two fits that are made from the best of them.

`ModeSearch` climbs from many starts under a weak prior, and keeps the best mode of each size. Random
responsibilities would give every component the pooled fit, a saddle point, so the starts place the
coefficients apart instead. They see the rows only through sums, so the rows' order does not matter.

The unpruned fit takes the prior away from a mode. It gives the tests and intervals, with a covariance that
allows for the unknown labels. The variational fit selects each component's terms, and so gives the
coefficients that predict.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.sums import Sums
from mmstats.models.mixture.climb import (
    Climb,
    Objective,
    Point,
    climb,
    collapsed,
    decompose,
    evaluate,
    survivors,
)
from mmstats.models.mixture.expectation import log_likelihood
from mmstats.models.mixture.parameters import Mixture, MixtureProblem, normalise
from mmstats.runtime.parallel import on_cluster, requested_client
from mmstats.selection.ard import Prior, select
from mmstats.selection.evidence import Noise, Posterior, SingleEvidence, Variances

# Successive styles spread the components by these multiples of a row's noise.
_SPREADS = (1.0, 0.5, 1.0, 0.25)
# A component with fewer rows than this for each parameter keeps its dispersion tied to the others'.
_ROWS_FOR_A_FREE_DISPERSION = 10
# Standard errors, over the sample's scale or in log odds, that mean "no finite maximum" and "vague".
_DIVERGED_ERROR, _VAGUE_ERROR = 10.0, 0.25
# A mixture with vague errors is weakly identified if a direction retains less than this share of information.
_LITTLE_RETAINED = 0.1
# The steps of a climb in each round of variational EM.
_STEPS_A_ROUND = 8
# Where the objective is not a true bound, a term on the edge of being dropped can make the rounds circle.
_MOST_FALLS = 3
# The default number of starts of each size, and that under a sparse concentration.
_STARTS, _SPARSE_STARTS = 12, 2
# Below this concentration the variational weight, exp E[ln π], is less than a component's share of the
# rows, so that small components empty.
_SPARSE = 0.5
# The gradient for each row, if a tenth of a component's rows are fitted exactly.
_COLLAPSING_GRADIENT = 0.05


@dataclass(frozen=True)
class Start:
    """One start: how many components it began and ended with, and the objective after each step."""

    components: int
    kept: int
    objective: float
    llf: float
    steps: int
    converged: bool
    trace: Floats


@dataclass(frozen=True)
class Identification:
    """How well the data pin a mixture down.

    ``retained`` is the least share of the information, in any direction, that survives the unknown labels.
    ``held`` says that maximum likelihood failed, so that the weak prior holds the estimate finite. ``weak``
    says that little is retained and the standard errors are large.
    """

    retained: float
    held: bool
    weak: bool


@dataclass(frozen=True)
class Unpruned:
    """The maximum likelihood fit or, if there is none, the mode under the weak prior.

    ``cov`` covers the flattened table. ``highest_llf`` is the higher log-likelihood of the two.
    """

    climb: Climb
    objective: Objective
    cov: Floats
    identification: Identification
    highest_llf: float


@dataclass(frozen=True)
class Variational:
    """The last climb, whose trace covers every round, with each component's evidence and posterior."""

    climb: Climb
    evidences: list[SingleEvidence]
    posteriors: list[Posterior]


class _Mode(NamedTuple):
    """Where a start led, and whether a component had to be removed on the way for collapsing."""

    climb: Climb
    met_collapse: bool


class ModeSearch:
    """Maximises the objective under the weak prior from many starts, and keeps the best mode of each size."""

    def __init__(
        self,
        sample: MixtureProblem,
        prior: Prior,
        concentration: float,
        seed: int,
        tick: Callable[[], object],
    ) -> None:
        self.sample, self.prior, self.concentration = sample, prior, concentration
        self.seed, self.tick = seed, tick
        self.objective = Objective.weak(sample, max(concentration, 1.0))
        self.tolerance = 1000 * float(np.sqrt(sample.problem.control.tolerance))
        self.best: dict[int, Climb] = {}
        self.starts: list[Start] = []
        self.met_collapse = False
        self._unpruned: dict[int, Unpruned] = {}
        self.offer(sample.pooled)

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that more starts do not change the tests' draws."""
        return np.random.default_rng([self.seed, *purpose])

    def __getstate__(self) -> dict[str, object]:
        # A progress bar cannot go to a cluster, and the starts that run there do not tick.
        return vars(self) | {"tick": None}

    def offer(self, start: Mixture) -> Climb:
        """Climb from here, and keep the mode if it is the best of its size."""
        return self._keep(self._settle(start))

    def restart(self, size: int) -> int:
        """Run the starts with this many components, and return how many the best of them kept."""
        problem, sparse = self.sample.problem, self.concentration < _SPARSE
        numbers = list(range(problem.control.restarts or (_SPARSE_STARTS if sparse else _STARTS)))
        # Rows that are not in this process spread each pass over the cluster instead.
        client = requested_client() if problem.rows.is_local else None
        run, results = partial(self._start, size), []
        for reached, mode in map(run, numbers) if client is None else on_cluster(client, run, numbers):
            kept, point, trace = self._keep(mode).mixture.size, reached.point, np.array(reached.trace)
            self.starts.append(
                Start(size, kept, point.value, point.expectation.llf, reached.steps, reached.converged, trace)
            )
            if point.is_finite and kept in self.best:
                results.append((point.value, kept))
        return max(results, default=(0.0, 1))[1]

    def unpruned(self, size: int) -> Unpruned:
        """The maximum likelihood fit from the best mode of this size."""
        if size not in self._unpruned:
            self._unpruned[size] = _fit_unpruned(self.sample, self.objective, self.best[size])
        return self._unpruned[size]

    def _start(self, size: int, number: int) -> tuple[Climb, _Mode]:
        """One start's climb, and the mode that it leads to. It changes nothing, so it can run anywhere."""
        sparse = self.concentration < _SPARSE
        # ARD would prune every slope of many small components that began nearly alike.
        start = _scattered(self.sample, size, 0 if sparse else number, self.rng(0, size, number))
        if not sparse:
            mode = self._settle(start)
            return mode.climb, mode
        objective = replace(self.objective, concentration=self.concentration)
        start = climb(self.sample, self.objective, start, self.tolerance, 3, drop=False).mixture
        reached = fit_variational(self.sample, objective, self.prior, start, self.tolerance).climb
        return reached, self._settle(replace(reached.mixture, covs=None))

    def _settle(self, start: Mixture) -> _Mode:
        """Climb to a mode, and remove any components that would collapse there."""
        steps = 3 * self.sample.problem.control.max_iterations
        reached = climb(self.sample, self.objective, start, self.tolerance, steps)
        if not reached.point.is_finite:
            return _Mode(reached, False)
        if (collapsing := self._would_collapse(reached)).any():
            return _Mode(self._settle(reached.mixture.take(~collapsing)).climb, True)
        # The largest component comes first, so that nothing later depends on the labels of a start.
        order = np.lexsort((reached.mixture.coefs[:, 0], -reached.point.expectation.members.round(6)))
        point = evaluate(self.sample, self.objective, reached.mixture.take(order))
        return _Mode(replace(reached, point=point), False)

    def _keep(self, mode: _Mode) -> Climb:
        """Record the mode if it beats the best of its size."""
        self.tick()
        self.met_collapse |= mode.met_collapse
        point, size = mode.climb.point, mode.climb.mixture.size
        best = self.best.get(size)
        if point.is_finite and (best is None or point.value > best.point.value + self.tolerance):
            self.best[size] = mode.climb
            self._unpruned.pop(size, None)
        return mode.climb

    def _would_collapse(self, reached: Climb) -> Bools:
        """The components that would collapse, say onto tied responses, but for the dispersions' prior."""
        mixture, expectation = reached.mixture, reached.point.expectation
        # Each row that is fitted exactly adds −½ to the gradient in its component's log dispersion.
        gradient = expectation.gradient[:, mixture.coefs.shape[1] : mixture.first_gate].sum(axis=1)
        if (gradient < -_COLLAPSING_GRADIENT * expectation.rows).any():
            free = replace(self.objective, tie=0.0)
            mixture = climb(self.sample, free, mixture, self.tolerance, 40, drop=False).mixture
        return collapsed(mixture)


def _scattered(sample: MixtureProblem, size: int, style: int, rng: np.random.Generator) -> Mixture:
    """Copies of the pooled model, moved apart at random. Style 1 moves only their intercepts."""
    centre = sample.pooled.take(np.zeros(size, dtype=np.intp))
    width = centre.coefs.shape[1]
    moves = rng.standard_normal((size, width)) / np.sqrt(width)
    if style == 1:
        moves = np.outer(special.ndtri((np.arange(size) + 0.5) / size), np.arange(width) == 0)
    step = np.zeros_like(centre.table)
    step[:, :width] = (moves - moves.mean(axis=0)) * sample.noise * _SPREADS[style % len(_SPREADS)]
    step[:, width : centre.first_gate] = -np.log(min(size, 2))
    # A link such as the identity can put a mean out of range.
    for _ in range(30):
        if np.isfinite(log_likelihood(sample, centre.moved(step))):
            break
        step /= 2
    return centre.moved(step)


def split(point: Point, component: int) -> Mixture:
    """A start with one more component: this one's halves, moved apart where the likelihood gains most. That
    is where its members' scores vary most beyond what its information explains."""
    halved, ungated = point.mixture.halved(component), slice(point.mixture.first_gate)
    if point.observed is None or not point.is_finite:
        return halved
    metric = point.metric[component, ungated, ungated]
    squares = point.expectation.squares[component, ungated, ungated]
    direction = decompose(metric - squares, metric[None]).directions[:, 0]
    step = np.zeros_like(halved.table)
    # That is one standard error. Half of one member's standard error leaves the saddle point well behind.
    step[component, ungated] = direction * np.sqrt(point.expectation.members[component]) / 2
    step[-1] = -step[component]
    return halved.moved(step)


def joined(point: Point, chosen: Ints) -> Mixture:
    """A start with the chosen components as one, at their information-weighted mean and with their shares
    added up."""
    mixture, width = point.mixture, point.mixture.coefs.shape[1]
    table, information = mixture.table[chosen], point.metric[chosen, :width, :width]
    shares, log_share = normalise(mixture.gate[chosen, 0])
    row = shares @ table
    target = np.matvec(information, table[:, :width]).sum(axis=0)
    row[:width] = np.linalg.lstsq(information.sum(axis=0), target)[0]
    row[mixture.first_gate] = log_share
    if mixture.log_dispersion.size:
        # The gaps between the components become noise.
        gaps = table[:, :width] - row[:width]
        excess = np.vecdot(gaps, np.matvec(information, gaps)) / np.maximum(point.expectation.rows[chosen], 1)
        row[width] = np.log(shares @ (mixture.dispersion[chosen] * (1 + excess)))
    step = np.zeros_like(mixture.table)
    step[chosen[0]] = row - table[0]
    return replace(mixture, covs=None).moved(step).take(~np.isin(np.arange(mixture.size), chosen[1:]))


def _fit_unpruned(sample: MixtureProblem, weak: Objective, mode: Climb) -> Unpruned:
    """Take the priors away from a mode that was found under them."""
    control, mixture = sample.problem.control, mode.mixture
    tolerance = np.sqrt(control.tolerance) / 100 * max(sample.n_rows / 1000, 1)
    has_few_rows = mode.point.expectation.rows.min() < _ROWS_FOR_A_FREE_DISPERSION * mixture.first_gate
    objective = Objective(np.zeros_like(weak.precision), 0.0, 0.0, weak.tie if has_few_rows else 0.0)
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
    error = (errors if mixture.gate.shape[1] == 1 else errors[:, : mixture.first_gate]).max()
    vague = bool(mixture.size > 1 and retained < _LITTLE_RETAINED and error > _VAGUE_ERROR)
    highest = float(np.fmax(highest, reached.point.expectation.llf))
    return Unpruned(reached, objective, cov, Identification(retained, held, vague), highest)


def _uncertainty(sample: MixtureProblem, point: Point) -> tuple[Floats, float, Floats]:
    """The covariance, the least share of information retained, and the standard errors without units."""
    mixture = point.mixture
    size, width = point.gradient.shape
    if point.observed is None or not point.is_finite:
        return np.full((size * width, size * width), np.nan), np.nan, np.full((size, width), np.inf)
    # Adding one number to every gate changes nothing, so count those directions as fully known.
    shifts = np.tile(np.eye(width)[mixture.first_gate :], size)
    pushed = np.matvec(point.metric, shifts.reshape(-1, size, width)).reshape(len(shifts), -1)
    spectrum = decompose(point.observed + pushed.T @ np.linalg.pinv(pushed @ shifts.T) @ pushed, point.metric)
    root = spectrum.directions / np.sqrt(np.maximum(spectrum.retained, 1e-9))
    # Only differences between the gates mean anything, so report those from their mean.
    table = root.reshape(size, width, -1)
    table[:, mixture.first_gate :] -= table[:, mixture.first_gate :].mean(axis=0)
    errors = np.linalg.norm(table, axis=2)
    errors[:, : mixture.coefs.shape[1]] /= sample.scale
    root = table.reshape(size * width, -1)
    return root @ root.T, float(np.clip(spectrum.retained[0], 0, 1)), errors


def fit_variational(
    sample: MixtureProblem, objective: Objective, prior: Prior, start: Mixture, tolerance: float
) -> Variational:
    """Variational EM, with automatic relevance determination in every component.

    The posterior is taken to factor into labels, proportions and each component's coefficients. A round
    chooses each component's prior variances and covariance on its weighted sums, as for a single model, and
    then climbs in the means, dispersions and proportions with those held. Rounds go on until the bound gains
    less than ``tolerance``. Components that empty are removed.
    """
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
        posteriors = []
        for k, (evidence, phi) in enumerate(zip(evidences, mixture.dispersion, strict=True)):
            initial = evidence.generous_variances(phi) if variances is None else Variances(variances[k] / phi)
            posteriors.append(select(evidence, prior, initial))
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
        fit = Variational(Climb(reached.point, False, steps, tuple(trace)), evidences, posteriors)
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
    mixture, expectation, width = point.mixture, point.expectation, point.mixture.coefs.shape[1]
    phi, zeros = mixture.dispersion, np.zeros(mixture.size)
    score: Floats = expectation.gradient[:, :width] * phi[:, None]
    information = expectation.complete[:, :width, :width] * phi[:, None, None]
    sums = Sums(mixture.coefs, zeros, score, information, zeros)
    return [
        SingleEvidence(sums.take(slice(k, k + 1)), sample.problem.basis.terms, Noise(float(phi[k])))
        for k in range(mixture.size)
    ]


def _volume_term(posterior: Posterior) -> float:
    """−KL(posterior ‖ prior), less the part that depends on the mean."""
    common = posterior.common
    return float(len(common.active) - np.diag(common.cov) @ common.precision - posterior.log_det) / 2
