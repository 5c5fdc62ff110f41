"""Known groups from start to end: pool, test, merge, and give each merged model its coefficients."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Bools
from mmstats.caching import Once
from mmstats.engine.coded import CodedFactors
from mmstats.engine.likelihood import best_shape
from mmstats.engine.linalg import quick_root
from mmstats.engine.newton import newton, rough_tolerance
from mmstats.engine.problem import Problem
from mmstats.engine.starts import sample_start
from mmstats.engine.sums import expand
from mmstats.errors import DataError
from mmstats.families.links import LOG, LOGIT
from mmstats.inference.outcomes import Outcome
from mmstats.inference.shuffles import check_whole
from mmstats.inference.unpruned import UnprunedFit, estimable, fit_unpruned
from mmstats.multilevel.common import fit_common
from mmstats.multilevel.curves import missed_curves
from mmstats.multilevel.expansion import tested_sums
from mmstats.multilevel.heterogeneity import RootTests, root_tests, working_columns
from mmstats.multilevel.information import GroupInformation, group_information
from mmstats.multilevel.intervals import Posteriors
from mmstats.multilevel.merging import MergeStep
from mmstats.multilevel.models import Models, fit_each, fit_models
from mmstats.multilevel.outliers import outlying_variances
from mmstats.multilevel.plan import MultilevelPlan, check_group_limits
from mmstats.multilevel.pooling import Pooling, pool
from mmstats.multilevel.questions import GroupTests
from mmstats.multilevel.separation import separated_groups
from mmstats.multilevel.shapes import share_shapes
from mmstats.multilevel.structure import Structure, find_structure
from mmstats.multilevel.tree import Tree
from mmstats.progress import progress_bar
from mmstats.selection.credibility import Credibility, fit_credibility, refit_levels
from mmstats.selection.variances import Prior
from mmstats.single import Baselines, ModelFit, bounded

# After a step in η that is shorter than this, the pooled fit is near enough for the groups to start from.
_SHORT_STEP = 0.2


@dataclass(frozen=True, eq=False)
class MultilevelFit:
    """``overall`` tests all the coefficients of all the groups at once, and ``roots`` their intercepts and
    their slopes. ``tree`` and ``steps`` are the structure's history.

    ``not_estimable`` marks, for each group, the user's columns that may vary but that its rows alone cannot
    estimate, and ``separated`` the groups whose outcomes their features predict perfectly. ``information`` is
    what the power is worked out from. ``problem`` has the effects of ``levels`` in its offset, and ``shapes``
    is as in `share_shapes`. The ``baselines`` are the models', with the lone rows of the groups, the models
    and all the rows.
    """

    structure: Structure
    tree: Tree | None
    steps: list[MergeStep]
    merged: Models
    posteriors: Posteriors
    overall: Outcome | None
    roots: RootTests
    not_estimable: Bools
    separated: Bools
    information: GroupInformation
    problem: Problem
    levels: Credibility | None
    shapes: Credibility | None
    missed_curves: tuple[int, ...]
    baselines: Baselines

    @property
    def models(self) -> list[ModelFit]:
        return self.merged.fits

    @property
    def estimates(self) -> list[UnprunedFit]:
        return self.merged.estimates


def fit_multilevel(
    problem: Problem, prior: Prior, plan: MultilevelPlan, factors: CodedFactors
) -> tuple[MultilevelFit, GroupTests]:
    """Find which groups need their own model. The tests that come back can answer further questions.

    The levels of coded ``factors`` are fitted without the groups for the tests, which so ask what the groups
    add to them. For the models they are fitted again beside the groups.
    """
    _check_size(problem, plan)
    levels = shapes = None
    if plan.null == "permutation":
        check_whole(problem.rows)
    with progress_bar(problem.control, "Comparing groups") as bar, problem.rows.reporting(bar.update):
        if plan.shaped:
            problem, prior, shapes = share_shapes(problem, prior, factors, plan.shaped, plan.monotone)
        if factors.sizes:
            levels = fit_credibility(problem, factors, prior)
            problem = levels.given(levels.unpruned()[1])
        problem, pooling, separated = _pool(problem, prior, plan)
        evidence, spread = pooling.evidence, float(pooling.posterior.variances.between[0])
        tests = GroupTests(
            problem, tested_sums(problem, pooling), evidence.own, spread, plan.null, plan.seed, plan.searched
        )
        roots = root_tests(tests)
        if any(test.rejects(plan.alpha) for test in roots):
            pooling = _release_outliers(problem, _pooled_prior(problem, prior, separated), pooling)
        structure = find_structure(tests, roots, pooling, plan, bar.update)
        if levels:
            levels = refit_levels(levels, structure.pooling.posterior.coefs)
            problem = replace(
                problem, rows=factors.in_offset(problem.bare_rows or problem.rows, levels.effects)
            )
        # As in the tests, lines that the groups' own fits leave without residuals have the family's variance.
        scatter = tests.scatter(trusting=plan.cov_type == "nonrobust")
        scatter = tests.scatter(trusting=True) if np.isnan(scatter.pooled) else scatter
        saturated = plan.cov_type == "default" and scatter.kind == "known"
        cov_type = "nonrobust" if saturated else plan.cov_type
        posteriors = problem.rows.later(
            lambda: Posteriors.of(
                fit_common(problem, structure.pooling, separated, cov_type), structure.pooling, scatter
            )
        )
        rows, assignment = problem.rows, structure.assignment
        each = Once(partial(fit_each, problem, tests.sums, assignment, plan.cov_type))
        alone = None if plan.shrink else each()
        baselines = Baselines.of(problem, assignment, each, [rows.apart, assignment, rows.together])
        merged, pooled = fit_models(problem, prior, plan, structure, posteriors, alone), posteriors()
    own = scatter.fits.own
    directions = problem.basis.to_user[:, own]
    fit = MultilevelFit(
        structure,
        *structure.history(),
        merged=merged,
        posteriors=pooled,
        overall=tests.among_all(tests.whole) if problem.rows.n_groups > 1 else None,
        roots=roots,
        not_estimable=~estimable(directions, quick_root(scatter.fits.information).null),
        separated=separated_groups(problem, tests.sums),
        information=group_information(tests, structure.assignment, structure.sets),
        problem=problem,
        levels=levels,
        shapes=shapes,
        missed_curves=missed_curves(tests, roots, plan.straight, plan.alpha),
        baselines=baselines,
    )
    return fit, tests


def _check_size(problem: Problem, plan: MultilevelPlan) -> None:
    if problem.is_wide:
        raise DataError(
            f"The formula makes {len(problem.basis.centre):,} columns, more than there are rows, so groups "
            "cannot be compared. Fit it without groups to select features, then compare the groups on those."
        )
    check_group_limits(problem.rows.n_groups, problem.basis.width, plan)


def _pool(problem: Problem, prior: Prior, plan: MultilevelPlan) -> tuple[Problem, Pooling, bool]:
    """The partial pooling, and whether all the rows as one model are separated."""
    rows = problem.rows
    count = problem.count(rows.together)
    # Under these links, each step towards an infinite coefficient moves some row's η by about 1.
    shows_separation = problem.family.link in (LOGIT, LOG)
    rough = newton(
        rows,
        problem.family,
        rows.apart,
        sample_start(problem, rows.together)[0],
        count,
        owner=rows.together,
        tolerance=rough_tolerance(problem.control.tolerance, count),
        max_iterations=9,
        suffices=lambda step: shows_separation and problem.reach(step) < _SHORT_STEP,
    )
    start, sums, separated = rough.coefs[0], rough.sums, False
    # Only if the pooled fit is slow to settle is separation worth looking for.
    if not rough.converged[0] or rough.diverged[0]:
        estimate = fit_unpruned(problem, rows.together)[0][0]
        start, separated = estimate.coefs, estimate.separated
        sums = expand(rows, problem.family, rows.apart, np.tile(start, (rows.n_groups, 1)))
    prior, own = _pooled_prior(problem, prior, separated), working_columns(problem.basis, plan.vary)
    pooling = pool(problem, sums, prior, own)
    if plan.estimate_shape:
        # Differences between the groups were counted as overdispersion until now.
        shape = best_shape(problem, rows.apart, pooling.posterior.coefs)
        problem = replace(problem, family=replace(problem.family, shape=shape))
        sums = expand(rows, problem.family, rows.apart, pooling.posterior.coefs)
        pooling = pool(problem, sums, prior, own)
    return problem, pooling, separated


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
        pooling = pool(problem, pooling.evidence.sums, prior, pooling.evidence.own, extra)
    return pooling
