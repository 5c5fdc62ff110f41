"""The best fit found for each number of components, and a record of how each start fared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.mixture.climb import Climb, climb, collapsed
from mmstats.mixture.objective import Objective, evaluate
from mmstats.mixture.parameters import Mixture
from mmstats.mixture.sample import MixtureProblem
from mmstats.mixture.starts import scattered
from mmstats.mixture.unpruned import Unpruned, fit_unpruned_mixture
from mmstats.mixture.variational import fit_variational
from mmstats.parallel import on_cluster, requested_client
from mmstats.selection.variances import Prior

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


class _Mode(NamedTuple):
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
        for found, mode in map(run, numbers) if client is None else on_cluster(client, run, numbers):
            kept, point, trace = self._keep(mode).mixture.size, found.point, np.array(found.trace)
            self.starts.append(
                Start(size, kept, point.value, point.expectation.llf, found.steps, found.converged, trace)
            )
            if point.is_finite and kept in self.best:
                results.append((point.value, kept))
        return max(results, default=(0.0, 1))[1]

    def unpruned(self, size: int) -> Unpruned:
        """The maximum likelihood fit from the best mode of this size."""
        if size not in self._unpruned:
            self._unpruned[size] = fit_unpruned_mixture(self.sample, self.objective, self.best[size])
        return self._unpruned[size]

    def _start(self, size: int, number: int) -> tuple[Climb, _Mode]:
        """One start's climb, and the mode that it leads to. It changes nothing, so it can run anywhere."""
        sparse = self.concentration < _SPARSE
        # ARD would prune every slope of many small components that began nearly alike.
        start = scattered(self.sample, size, 0 if sparse else number, self.rng(0, size, number))
        if not sparse:
            mode = self._settle(start)
            return mode.climb, mode
        objective = replace(self.objective, concentration=self.concentration)
        start = climb(self.sample, self.objective, start, self.tolerance, 3, drop=False).mixture
        found = fit_variational(self.sample, objective, self.prior, start, self.tolerance).climb
        return found, self._settle(replace(found.mixture, covs=None))

    def _settle(self, start: Mixture) -> _Mode:
        steps = 3 * self.sample.problem.control.max_iterations
        found = climb(self.sample, self.objective, start, self.tolerance, steps)
        if not found.point.is_finite:
            return _Mode(found, False)
        if (collapsing := self._would_collapse(found)).any():
            return _Mode(self._settle(found.mixture.take(~collapsing)).climb, True)
        return _Mode(_in_order(self.sample, self.objective, found), False)

    def _keep(self, mode: _Mode) -> Climb:
        self.tick()
        self.met_collapse |= mode.met_collapse
        found = mode.climb
        known = self.best.get(size := found.mixture.size)
        if found.point.is_finite and (
            known is None or found.point.value > known.point.value + self.tolerance
        ):
            self.best[size] = found
            self._unpruned.pop(size, None)
        return found

    def _would_collapse(self, found: Climb) -> Bools:
        """The components that would collapse, say onto tied responses, but for the dispersions' prior."""
        mixture, expectation = found.mixture, found.point.expectation
        # Each row that is fitted exactly adds −½ to the gradient in its component's log dispersion.
        gradient = expectation.gradient[:, mixture.coefs.shape[1] : mixture.first_gate].sum(axis=1)
        if (gradient < -_COLLAPSING_GRADIENT * expectation.rows).any():
            free = replace(self.objective, tie=0.0)
            mixture = climb(self.sample, free, mixture, self.tolerance, 40, drop=False).mixture
        return collapsed(mixture)


def _in_order(sample: MixtureProblem, objective: Objective, found: Climb) -> Climb:
    """The largest component first, so that nothing later depends on the labels of a start."""
    order = np.lexsort((found.mixture.coefs[:, 0], -found.point.expectation.members.round(6)))
    return replace(found, point=evaluate(sample, objective, found.mixture.take(order)))
