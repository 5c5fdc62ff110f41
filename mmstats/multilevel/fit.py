"""Known groups from start to end: pool, test, merge, and give each merged model its coefficients."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.likelihood import best_shape, reported_statistics
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.newton import newton, rough_tolerance
from mmstats.engine.problem import Problem
from mmstats.engine.sums import expand
from mmstats.errors import DataError, LimitError
from mmstats.inference.equality import EqualityTests, each_alone, units_of
from mmstats.inference.outcomes import Outcome
from mmstats.inference.shuffles import check_whole
from mmstats.inference.unpruned import UnprunedFit, estimable, fit_unpruned
from mmstats.multilevel.information import GroupInformation, group_information
from mmstats.multilevel.intervals import GroupIntervals, group_intervals
from mmstats.multilevel.merging import Partition, merge_by_tree, merge_cliques, merge_pairwise
from mmstats.multilevel.outliers import outlying_variances
from mmstats.multilevel.pooling import Pooling, pool, project
from mmstats.multilevel.separation import separated_groups
from mmstats.multilevel.tree import grow_tree
from mmstats.progress import progress_bar
from mmstats.selection.variances import Prior, whole_log_bayes_factors
from mmstats.single import ModelFit, bounded, fit_selected, fit_single

# Each group has several matrices of columns × columns.
MAX_GROUP_CELLS = 50_000_000
# The thesis's methods test every pair.
MAX_PAIRWISE_GROUPS = 500


@dataclass(frozen=True)
class MultilevelPlan:
    """The options of `fit` that concern groups."""

    merge: str | None = "tree"
    shrink: bool = True
    alpha: float = 0.05
    null: str = "robust"
    cov_type: str = "nonrobust"
    estimate_shape: bool = False
    seed: int = 0


@dataclass(frozen=True)
class MultilevelFit:
    """``assignment`` gives each group's model, the largest first, and ``estimates`` their unpruned fits.

    ``overall`` tests all groups at once. ``spread`` is each working term's variance between groups, and
    ``unseen`` serves a new group. ``not_estimable`` marks, for each group, the user's columns that its rows
    alone cannot estimate, and ``separated`` the groups whose outcomes their features predict perfectly.
    ``information`` is what the power is worked out from.
    """

    partition: Partition
    assignment: Ints
    models: list[ModelFit]
    estimates: list[UnprunedFit]
    overall: Outcome | None
    spread: Floats
    unseen: Floats
    intervals: GroupIntervals
    not_estimable: Bools
    separated: Bools
    information: GroupInformation
    log_evidence: float


def fit_multilevel(
    problem: Problem, prior: Prior, plan: MultilevelPlan
) -> tuple[MultilevelFit, EqualityTests]:
    """Find which groups need their own model. The tests that come back can compare further pairs."""
    _check_size(problem, plan)
    if plan.null == "permutation":
        check_whole(problem.rows)
    with progress_bar(problem.control, "Comparing groups") as bar, problem.rows.reporting(bar.update):
        problem, pooling, whole = _pool(problem, prior, plan)
        tests = EqualityTests(problem, pooling.evidence.sums, plan.null, plan.seed)
        if whole is not None:
            tests.fitted[frozenset(range(problem.rows.n_groups))] = whole
        groups = each_alone(range(problem.rows.n_groups))
        overall = tests.run([groups])[0] if len(groups) > 1 else None
        if overall is not None and overall.rejects(plan.alpha):
            pooling = _release_outliers(problem, _pooled_prior(problem, prior, whole is None), pooling)
        partition = Partition(groups)
        if plan.merge == "tree":
            partition = merge_by_tree(tests, grow_tree(pooling), plan.alpha, bar.update)
        elif plan.merge is not None:
            merge = merge_pairwise if plan.merge == "pairwise" else merge_cliques
            partition = merge(tests, groups, plan.alpha, bar.update)
    partition, assignment = _largest_first(problem, partition)

    point = pooling.posterior
    start = tests.pooled_guess(partition.parts)
    estimates, sums = fit_unpruned(problem, assignment, start, plan.cov_type)
    # One model learns no noise from a partition, so it is the plain fit that there would be without groups.
    if plan.shrink and len(estimates) > 1:
        models, unseen = _projected(problem, pooling, assignment), point.common.mean
        statistics = reported_statistics(problem, problem.rows.apart, point.coefs, shared=True)
        log_evidence = pooling.log_evidence(problem, problem.rows.apart, statistics)
    else:
        models = [
            fit_selected(
                problem, np.where(assignment == m, 0, -1), prior, sums.take(slice(m, m + 1)), estimate
            )
            for m, estimate in enumerate(estimates)
        ]
        log_evidence = sum(model.log_evidence for model in models)
        unseen = (
            models[0] if len(models) == 1 else fit_single(problem, problem.rows.together, prior)[0]
        ).coefs
    intervals = group_intervals(problem, pooling, separated=whole is None)
    fit = MultilevelFit(
        partition=partition,
        assignment=assignment,
        models=models,
        estimates=estimates,
        overall=overall,
        spread=_spread(pooling),
        unseen=unseen,
        intervals=intervals,
        not_estimable=~estimable(problem.basis.to_user, inverse_root(pooling.evidence.sums.information).null),
        separated=separated_groups(problem, tests.sums),
        information=group_information(
            pooling.evidence.sums.information,
            assignment,
            estimates,
            intervals.dispersions,
            problem.basis.has_constant,
        ),
        log_evidence=log_evidence,
    )
    return fit, tests


def _check_size(problem: Problem, plan: MultilevelPlan) -> None:
    if problem.is_wide:
        raise DataError(
            f"The formula makes {len(problem.basis.centre):,} columns, more than there are rows, so groups "
            "cannot be compared. Fit it without groups to select features, then compare the groups on those."
        )
    check_group_limits(problem.rows.n_groups, problem.basis.width, plan)


def check_group_limits(n_groups: int, width: int, plan: MultilevelPlan) -> None:
    """Refuse so many groups and columns that the fit would exhaust the memory, or never end."""
    if n_groups * width**2 > MAX_GROUP_CELLS:
        raise LimitError(
            f"{n_groups:,} groups with {width:,} columns are too many: groups × columns² may be at most "
            f"{MAX_GROUP_CELLS:,}. Use fewer terms or coarser groups."
        )
    if plan.merge in ("pairwise", "clique") and n_groups > MAX_PAIRWISE_GROUPS:
        raise LimitError(
            f"merge={plan.merge!r} tests every pair, and takes at most {MAX_PAIRWISE_GROUPS} groups, not "
            f"{n_groups:,}. Use merge='tree'."
        )


def _pool(problem: Problem, prior: Prior, plan: MultilevelPlan) -> tuple[Problem, Pooling, Floats | None]:
    """The partial pooling, and the fit of all rows as one model, which is None if they are separated."""
    rows, zeros = problem.rows, np.zeros((1, problem.basis.width))
    count = problem.count(rows.together)
    tolerance = rough_tolerance(problem.control.tolerance, count)
    rough = newton(
        rows,
        problem.family,
        rows.apart,
        zeros,
        count,
        owner=rows.together,
        tolerance=tolerance,
        max_iterations=9,
    )
    start, sums, separated = rough.coefs[0], rough.sums, False
    # Only if the pooled fit is slow to settle is separation worth looking for.
    if not rough.converged[0] or rough.diverged[0]:
        estimate = fit_unpruned(problem, rows.together)[0][0]
        start, separated = estimate.coefs, estimate.separated
        sums = expand(rows, problem.family, rows.apart, np.tile(start, (rows.n_groups, 1)))
    prior = _pooled_prior(problem, prior, separated)
    pooling = pool(problem, sums, prior)
    if plan.estimate_shape:
        # Differences between the groups were counted as overdispersion until now.
        shape = best_shape(problem, rows.apart, pooling.posterior.coefs)
        problem = replace(problem, family=replace(problem.family, shape=shape))
        sums = expand(rows, problem.family, rows.apart, pooling.posterior.coefs)
        pooling = pool(problem, sums, prior)
    return problem, pooling, None if separated else start


def _pooled_prior(problem: Problem, prior: Prior, separated: bool) -> Prior:
    prior = bounded(problem, problem.rows.together, prior, separated)
    return replace(prior, method="laplace") if prior.method == "diagonal" else prior


def _release_outliers(problem: Problem, prior: Prior, pooling: Pooling) -> Pooling:
    """Pool again, with a wider prior for outlying groups. One outlier can hide another, so look again."""
    extra = np.zeros_like(pooling.posterior.coefs)
    for _ in range(3):
        found = outlying_variances(problem, pooling) * (extra == 0)
        if not found.any():
            break
        extra = extra + found
        pooling = pool(problem, pooling.evidence.sums, prior, extra)
    return pooling


def _largest_first(problem: Problem, partition: Partition) -> tuple[Partition, Ints]:
    count, response = problem.totals.count, problem.totals.response
    parts = sorted(
        partition.parts, key=lambda p: (-count[list(p)].sum(), float(f"{response[list(p)].sum():.9g}"), p)
    )
    return replace(partition, parts=parts), units_of(parts, problem.rows.n_groups)


def _projected(problem: Problem, pooling: Pooling, assignment: Ints) -> list[ModelFit]:
    point, evidence = pooling.posterior, pooling.evidence
    coefs, hats = project(pooling, assignment)
    leverage = hats @ inverse_root(add_by(assignment, evidence.sums.information, len(coefs))).pseudo_inverse
    statistics = reported_statistics(problem, assignment, coefs, shared=True)
    variances = point.variances.shared * point.dispersion + _spread(pooling)
    factors = whole_log_bayes_factors(evidence, point)
    return [
        ModelFit(
            coefs=coefs[m],
            variances=variances,
            edf=evidence.by_term(np.diag(hats[m])),
            log_bayes_factors=factors,
            leverage=leverage[m],
            dispersion=float(point.dispersion) if problem.family.has_dispersion else 1.0,
            llf=float(statistics.llf[m]),
            deviance=float(statistics.deviance[m]),
            pearson=float(statistics.pearson[m]),
            log_evidence=np.nan,
            converged=pooling.converged,
            passes=pooling.passes,
        )
        for m in range(len(coefs))
    ]


def _spread(pooling: Pooling) -> Floats:
    """Each working term's variance between groups, outliers included."""
    point = pooling.posterior
    return point.spread.mean(axis=0)[[term.start for term in pooling.evidence.terms]] * point.dispersion
