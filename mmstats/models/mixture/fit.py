"""A mixture of GLMs, from start to end.

1. Search for the best mode of each number of components.
2. Merge similar components, and test how many the data support.
3. Select each component's terms by variational EM. If that empties a component, go on with fewer.
4. Describe each component as a single model whose rows are weighted by their responsibilities.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
from scipy import special

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.diagnostics import Diagnostics, FitStatistics, line_statistics
from mmstats.engine.linalg import solve
from mmstats.engine.problem import Problem
from mmstats.errors import DataError, LimitError, OptionError
from mmstats.families import FAMILIES, Family
from mmstats.inference.outcomes import Comparison
from mmstats.inference.unpruned import UnprunedFit
from mmstats.models.mixture.adequacy import Merge, SizeTest, count_up, log_marginal, merge_down
from mmstats.models.mixture.expectation import (
    add_up,
    group_membership,
    log_likelihood,
    pieces,
    row_membership,
)
from mmstats.models.mixture.modes import (
    Identification,
    ModeSearch,
    Start,
    Unpruned,
    Variational,
    fit_variational,
    weighted_evidences,
)
from mmstats.models.mixture.parameters import (
    Gating,
    Mixture,
    MixtureProblem,
    build_mixture_problem,
    normalise,
)
from mmstats.models.single import ModelFit
from mmstats.runtime.progress import progress_bar
from mmstats.selection.ard import Prior
from mmstats.selection.evidence import Variances

_MAX_COMPONENTS = 500
# The most components that "auto" tries.
_MOST_AUTOMATIC = 10
# The covariance of all the components' parameters is one matrix.
_MAX_PARAMETERS = 6000


@dataclass(frozen=True)
class MixturePlan:
    """The options of `fit` that concern mixtures. ``components`` is None for "auto".

    ``merge`` is "clique", None, or anything else for pairwise. With ``grouped``, a group has one component.
    """

    components: int | None
    merge: str | None = "pairwise"
    alpha: float = 0.05
    concentration: float = 1.0
    grouped: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Component:
    """``model`` predicts. ``estimate`` gives the intervals, and ``unpruned`` is that estimate as a model of
    its own. ``proportion`` is the component's share of the members, and ``rows`` its expected number of
    rows."""

    model: ModelFit
    estimate: UnprunedFit
    unpruned: ModelFit
    proportion: float
    rows: float


@dataclass(frozen=True)
class MixtureFit:
    """The largest component comes first. ``mixture`` predicts, and ``cov`` is that of ``unpruned.table``.

    ``of_groups`` has the responsibilities (components × groups) if whole groups are the members. ``emptied``
    counts the components that ran out of rows, as against those in ``merges``. ``trace`` is the last
    objective after each step: the variational bound or, if no terms are selected, the log-likelihood.
    """

    problem: Problem
    components: list[Component]
    gating: Gating
    mixture: Mixture
    unpruned: Mixture
    cov: Floats
    identification: Identification
    of_groups: Floats | None
    diagnostics: Diagnostics
    starts: list[Start]
    merges: list[Merge]
    tests: list[SizeTest]
    emptied: int
    met_collapse: bool
    trace: Floats

    @property
    def pairs(self) -> list[Comparison]:
        """Each pair of components, with its Wald statistic. If any two were the same, one component fewer
        would do, so the test of that gives every pair its p-value."""
        pairs = []
        for (i, first), (j, second) in combinations(enumerate(part.estimate for part in self.components), 2):
            test = next(step.test for step in self.tests if step.size == len(self.components))
            gap, cov = first.coefs - second.coefs, first.cov + second.cov
            statistic = float(gap @ solve(cov, gap)) if np.isfinite(cov).all() else np.nan
            pairs.append(Comparison(i, j, replace(test, statistic=statistic, df=len(gap))))
        return pairs


def fit_mixture(problem: Problem, prior: Prior, plan: MixturePlan) -> MixtureFit:
    """Fit a mixture of at most ``plan.components`` models."""
    _check_problem(problem, plan)
    sample = build_mixture_problem(problem, plan.grouped)
    check_mixture_limits(sample.pooled.table.size, plan)
    with progress_bar(problem.control, "Fitting the mixture", unit="fit") as bar:
        search = ModeSearch(sample, prior, plan.concentration, plan.seed, bar.update)
        size, emptied, merges, tests = _choose_size(search, plan)
        final: Variational | Unpruned = search.unpruned(size)
        while not (prior.precision == 0).all():
            final = _select_terms(search, size)
            if final.climb.mixture.size == size:
                break
            kept = search.offer(replace(final.climb.mixture, covs=None)).mixture.size
            size, emptied = kept, emptied + size - kept

    merges = [merge for merge in merges if merge.size > size]
    return _assemble(search, final, merges, tests, emptied)


def check_mixture_limits(per_component: int, plan: MixturePlan) -> None:
    """Refuse too many components, or too many parameters in all."""
    if (plan.components or 0) > _MAX_COMPONENTS:
        raise LimitError(f"components may be at most {_MAX_COMPONENTS}, not {plan.components:,}.")
    parameters = (plan.components or 2) * per_component
    if parameters > _MAX_PARAMETERS:
        raise LimitError(
            f"This mixture has {parameters:,} parameters, and the most is {_MAX_PARAMETERS:,}. Use fewer "
            "components or terms."
        )


def _check_problem(problem: Problem, plan: MixturePlan) -> None:
    if not problem.family.is_mixable:
        choices = ", ".join(name for name, kind in FAMILIES.items() if kind.is_mixable)
        raise OptionError(f"A mixture cannot have the {problem.family.name} family. Choose from {choices}.")
    if problem.basis.width >= problem.totals.count.sum():
        raise DataError(
            f"The formula makes {len(problem.basis.centre):,} columns, too many for so few rows. "
            "Fit one model to select features, then fit the mixture on those."
        )


def _choose_size(search: ModeSearch, plan: MixturePlan) -> tuple[int, int, list[Merge], list[SizeTest]]:
    """How many components stay and how many emptied, with the merges and tests that decided it."""
    sample = search.sample
    room = max(int(min(sample.n_members, sample.n_rows / sample.fewest_rows)), 1)
    if plan.components is None:
        tests = count_up(search, min(_MOST_AUTOMATIC, room), plan.alpha, restart=True, complete=False)
        return _supported_size(tests, plan.alpha), 0, [], tests
    kept = search.restart(plan.components) if plan.components > 1 else 1
    merges = merge_down(search, kept, plan.merge == "clique", plan.alpha)
    if plan.merge is None:
        tests = count_up(search, kept, plan.alpha, restart=False, complete=True)
        return kept, plan.components - kept, [], tests
    # A weak component can empty by bad luck, so the tests may go on past the number that the starts kept.
    tests = count_up(search, min(plan.components, max(room, kept)), plan.alpha, restart=False, complete=False)
    size = _supported_size(tests, plan.alpha)
    return size, plan.components - max(kept, size), merges, tests


def _supported_size(tests: list[SizeTest], alpha: float) -> int:
    return 1 + sum(step.test.rejects(alpha) for step in tests)


def _select_terms(search: ModeSearch, size: int) -> Variational:
    sample, unpruned = search.sample, search.unpruned(size)
    objective = replace(search.objective, concentration=search.concentration, tie=unpruned.objective.tie)
    tolerance = np.sqrt(sample.problem.control.tolerance) * max(sample.n_rows / 1000, 1)
    return fit_variational(sample, objective, search.prior, unpruned.climb.mixture, tolerance)


def _assemble(
    search: ModeSearch,
    final: Variational | Unpruned,
    merges: list[Merge],
    tests: list[SizeTest],
    emptied: int,
) -> MixtureFit:
    """The record of the ``final`` fit, with its components sorted by their shares."""
    sample, mixture = search.sample, replace(final.climb.mixture, covs=None)
    unpruned, expectation = search.unpruned(mixture.size), final.climb.point.expectation
    evidence = final.climb.point.value
    if final is unpruned:
        evidence = log_marginal(sample, unpruned.climb.point, search.rng(1, mixture.size))
    is_gated = sample.gating.width > 1
    shares = expectation.members / sample.n_members if is_gated else normalise(mixture.gate[:, 0])[0]
    models, estimates, plain = _models(sample, final), _estimates(sample, unpruned), _models(sample, unpruned)
    components = list(map(Component, models, estimates, plain, shares.tolist(), expectation.rows.tolist()))

    perfect = sample.problem.family.has_dispersion and bool(
        mixture.dispersion @ expectation.rows < 10 * sample.least_squares
    )
    order = np.lexsort((mixture.coefs[:, 0], -shares.round(6)))
    places = np.arange(mixture.table.size).reshape(mixture.size, -1)[order].ravel()
    diagnostics = Diagnostics(
        llf=log_likelihood(sample, mixture),
        # Each order of the components is a mode of its own.
        log_evidence=evidence + float(special.gammaln(mixture.size + 1)),
        converged=final.climb.converged and unpruned.climb.converged,
        perfect=perfect,
    )
    return MixtureFit(
        problem=sample.problem,
        components=[components[k] for k in order],
        gating=sample.gating,
        mixture=mixture.take(order),
        unpruned=unpruned.climb.mixture.take(order),
        cov=unpruned.cov[np.ix_(places, places)],
        identification=unpruned.identification,
        of_groups=None if sample.group_gates is None else group_membership(sample, mixture)[0][order],
        diagnostics=diagnostics,
        starts=search.starts,
        merges=merges,
        tests=tests,
        emptied=emptied,
        met_collapse=search.met_collapse,
        trace=np.array(final.climb.trace),
    )


def _estimates(sample: MixtureProblem, unpruned: Unpruned) -> list[UnprunedFit]:
    """The unpruned coefficients, each with its marginal covariance in the whole mixture."""
    reached, has_dispersion = unpruned.climb, sample.problem.family.has_dispersion
    size, width = reached.mixture.coefs.shape
    cov = unpruned.cov.reshape(size, -1, size, len(unpruned.cov) // size)
    rows = reached.point.expectation.rows
    # As in least squares, the fitted coefficients have made the residuals too small.
    df_resid = np.maximum(rows - width, 1)
    inflation = rows / df_resid if has_dispersion else np.ones(size)
    return [
        UnprunedFit(
            coefs=reached.mixture.coefs[k],
            cov=cov[k, :width, k, :width] * inflation[k],
            null=np.zeros((width, 0)),
            dispersion=float(reached.mixture.dispersion[k] * inflation[k]),
            df=float(df_resid[k]) if has_dispersion else np.inf,
            separating_direction=np.zeros(width) if unpruned.identification.held else None,
            converged=reached.converged,
            passes=reached.steps,
        )
        for k in range(size)
    ]


def _models(sample: MixtureProblem, fit: Variational | Unpruned) -> list[ModelFit]:
    """The components of this fit. Their measures of fit weight each row by its responsibility."""
    if isinstance(fit, Variational):
        evidences, posteriors = fit.evidences, fit.posteriors
    else:
        evidences = weighted_evidences(sample, fit.climb.point)
        posteriors = [evidence.at(Variances(np.full(len(evidence.terms), np.inf))) for evidence in evidences]
    mixture = replace(fit.climb.mixture, covs=None)
    of_groups = None if sample.group_gates is None else group_membership(sample, mixture)[0]
    visit = partial(_statistics, sample.problem.family, sample.gating, mixture, of_groups)
    statistics = FitStatistics(*add_up(sample.problem.rows.collect(visit, sample.units))[0].T)
    return [
        ModelFit(
            coefs=mixture.coefs[k],
            variances=posterior.variances.shared * posterior.dispersion,
            edf=evidence.degrees_of_freedom(posterior),
            log_bayes_factors=evidence.log_bayes_factors(posterior),
            leverage=posterior.common.full_cov(),
            diagnostics=statistics.diagnostics(
                k,
                dispersion=float(mixture.dispersion[k]),
                converged=fit.climb.converged,
                passes=fit.climb.steps,
            ),
        )
        for k, (evidence, posterior) in enumerate(zip(evidences, posteriors, strict=True))
    ]


def _statistics(
    family: Family, gating: Gating, mixture: Mixture, of_groups: Floats | None, block: Block
) -> Parts:
    """Each component's measures of fit, weighted by responsibility. ``of_groups`` has the responsibilities
    (components × groups) if groups are the members."""
    if of_groups is None:
        shares = np.hstack(
            [row_membership(family, gating, mixture, piece)[0] for _, piece in pieces(block, mixture)]
        )
    else:
        shares = of_groups[:, block.unit_of_row()]
    sums = [
        np.where(share > 0, line_statistics(family, block, eta, dispersion), 0) @ share
        for eta, dispersion, share in zip(
            block.predictors(mixture.coefs), mixture.dispersion, shares, strict=True
        )
    ]
    return (np.array(sums),)
