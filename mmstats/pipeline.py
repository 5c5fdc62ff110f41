"""The steps between a user's arguments and the numeric code."""

import difflib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmstats.blas import ONE_THREAD
from mmstats.control import Control
from mmstats.encoding import Design, Sample
from mmstats.engine.blocks import Block, make_blocks
from mmstats.engine.problem import Problem, prepare
from mmstats.engine.rows import MemoryRows, Rows
from mmstats.engine.weights import as_sample, find_fractions, without_trials
from mmstats.errors import DataError, OptionError
from mmstats.families import Family, make_family
from mmstats.mixture.fit import MixturePlan, check_mixture_limits, fit_mixture
from mmstats.multilevel.fit import fit_multilevel
from mmstats.multilevel.plan import MultilevelPlan, check_group_limits
from mmstats.options import Options
from mmstats.progress import progress_bar
from mmstats.records.building import mixture_record, multilevel_record, single_record
from mmstats.records.group_training import MultilevelTraining
from mmstats.records.training import ModelTraining, Training, mark_lone_rows, total_offset
from mmstats.results.adapter.result import ModelResult
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.selection.collinear import screened_sets
from mmstats.selection.variances import Prior
from mmstats.single import fit_single, with_shape

# Below this many columns, BLAS's own threads cost more than they save.
_FEWEST_COLUMNS_FOR_BLAS_THREADS = 200


def sample_blocks(sample: Sample) -> list[Block]:
    """The rows used, sorted by group and cut into blocks."""
    order = None
    if sample.groups is not None:
        # NumPy sorts small integers in linear time.
        order = np.argsort(
            sample.groups.astype(np.min_scalar_type(sample.groups.max(initial=0))), kind="stable"
        )
    names = ("y", "groups", "freq_weights", "trials", "clusters")
    vectors = {name: getattr(sample, name) for name in names} | {
        "offset": total_offset(sample),
        "var_weights": sample.precision,
    }
    given: dict[str, Any] = {
        name: value if order is None else value[order] for name, value in vectors.items() if value is not None
    }
    return make_blocks(sample.matrix(order), gating=sample.gating_matrix(order), position=order, **given)


def check_limits(design: Design, options: Options) -> None:
    """Refuse a fit that is too large before its matrix is built."""
    width = len(design.columns)
    if options.components is not None:
        each = width + design.family.has_dispersion + len(design.gating_columns or ["Intercept"])
        check_mixture_limits(each, mixture_plan(design, options))
    elif design.group_labels is not None:
        check_group_limits(len(design.group_labels), width, multilevel_plan(design, options))


def memory_rows(design: Design, sample: Sample, control: Control) -> MemoryRows:
    """Blocks for data that are in this process."""
    n_groups = 1 if design.group_labels is None else len(design.group_labels)
    return MemoryRows(sample_blocks(sample), n_groups, control.threads or min(os.cpu_count() or 1, 8))


def pose(design: Design, rows: Rows, options: Options) -> tuple[Problem, Prior]:
    """Move the rows into working coordinates, and say what is known of each term beforehand."""
    family, rows, sampled = _as_meant(design, rows, options)
    if options.select == "variational" and not family.is_logistic:
        raise OptionError(
            f"select='variational' is for logistic models, not {family.name} ones. Use 'laplace'."
        )
    given = dict.fromkeys(options.keep, 0.0) | dict(options.precision)
    if "Intercept" in given:
        raise OptionError("The intercept is never penalised or dropped. Leave it out of keep and precision.")
    fixed = {_find_term(design, name): value for name, value in given.items()}
    find_sets = None if options.threshold is None else partial(screened_sets, options.threshold)
    problem = prepare(
        rows,
        family,
        design.terms,
        options.control,
        find_sets,
        {*fixed, *(_varying(design, options) or ())},
        sampled,
    )
    if options.vary is not None and not problem.basis.has_constant:
        raise OptionError("vary leaves each group's intercept free, but the formula has none. Put it back.")
    problem = replace(problem, trusts_variance=options.trusts_variance)
    if problem.is_wide and not options.select:
        raise OptionError("There are more columns than rows, so select=False has no answer. Leave select on.")
    if family.needs_shape:
        problem = with_shape(problem)
    precision = np.array(
        [fixed.get(sources[0], np.nan) if options.select else 0 for sources in problem.basis.sources], float
    )
    precision[: problem.basis.has_constant] = 0
    return problem, Prior(precision, str(options.select or "laplace"), options.min_log_bayes_factor)


def _as_meant(design: Design, rows: Rows, options: Options) -> tuple[Family, Rows, bool]:
    """The family and the rows, and whether those have sampling weights.

    Weights that cannot be numbers of rows or trials are sampling weights, and a Poisson response that cannot
    be a count is an amount.
    """
    family, roles = design.family, design.roles
    sampled, from_precision = "sampling_weights" in roles, False
    if sampled and options.components is not None:
        raise OptionError("A mixture cannot allow for sampling_weights. Leave out one of the two.")
    is_poisson = family.name == "poisson"
    if not options.trusts_variance and (is_poisson or {"freq_weights", "var_weights"} & set(roles)):
        found = find_fractions(rows)
        from_precision = found.precision and design.response_levels is not None
        sampled = sampled or found.rows or from_precision
        if is_poisson and found.events and found.response:
            family = make_family("quasipoisson", family.link.name)
    if sampled:
        rows = as_sample(rows, family, from_precision)
    if family.has_trials and family.has_dispersion:
        rows = rows.transform(without_trials)
    return family, rows, sampled


def multilevel_plan(design: Design, options: Options, sampled: bool = False) -> MultilevelPlan:
    """The options that concern groups."""
    if options.intercepts == "own" and "Intercept" not in design.columns:
        raise OptionError("intercepts='own' needs a formula with an intercept. Put it back.")
    return MultilevelPlan(
        merge=str(options.merge) if options.merge else None,
        shrink=options.shrink,
        vary=_varying(design, options),
        own_intercepts=options.intercepts == "own",
        ordered=design.grouping is not None and design.grouping.ordered,
        alpha=options.alpha,
        null=options.null,
        cov_type=options.covariance(sampled),
        estimate_shape=design.family.needs_shape,
        seed=options.random_state,
    )


def mixture_plan(design: Design, options: Options) -> MixturePlan:
    """The options that concern components."""
    return MixturePlan(
        components=options.components if isinstance(options.components, int) else None,
        merge=str(options.merge) if options.merge else None,
        alpha=options.alpha,
        concentration=options.concentration,
        grouped=design.group_labels is not None,
        seed=options.random_state,
    )


def blas_threads(design: Design) -> AbstractContextManager:
    """Keep BLAS to one thread while the passes share the blocks among ours."""
    return ONE_THREAD if len(design.columns) < _FEWEST_COLUMNS_FOR_BLAS_THREADS else nullcontext()


@contextmanager
def refusing_breakdown(design: Design) -> Iterator[None]:
    """Steps that expect an overflow allow for it. After any other, no number could be trusted."""
    try:
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            yield
    except (FloatingPointError, np.linalg.LinAlgError) as error:
        family = design.family
        remedy = (
            "Look for extreme values in the response, features, weights and offset, and keep the intercept."
        )
        if family.is_restricted:
            remedy = f"The {family.link} link can put a mean out of range: use the family's default link."
        raise DataError(f"This {family.name} fit broke down numerically ({error}). {remedy}") from error


def require_finite(*measures: float) -> None:
    """Inside `refusing_breakdown`, refuse a fit that has no likelihood."""
    if not np.isfinite(measures).all():
        raise FloatingPointError("the likelihood is not finite")


def _varying(design: Design, options: Options) -> frozenset[int] | None:
    if options.vary is None:
        return None
    return frozenset(_find_term(design, name) for name in options.vary if name != "Intercept")


def _find_term(design: Design, name: object) -> int:
    names = [term.name for term in design.terms]
    *spelt, wanted = (sorted("".join(str(each).split()).split(":")) for each in (*names, name))
    if wanted not in spelt:
        close = difflib.get_close_matches(str(name), names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(names[:10])}."
        raise OptionError(f"The formula has no term {name!r}. {hint}")
    return spelt.index(wanted)


def fit_rows(design: Design, rows: Rows, options: Options, sample: Sample | None) -> AnyResult:
    """Fit rows that are already encoded, wherever they are held."""
    with blas_threads(design), refusing_breakdown(design):
        result = _fit_kind(design, rows, options, sample)
        require_finite(result.llf, result.log_evidence)
    return result


def _fit_kind(design: Design, rows: Rows, options: Options, sample: Sample | None) -> AnyResult:
    problem, prior = pose(design, rows, options)
    if options.components is not None:
        mixture = fit_mixture(problem, prior, mixture_plan(design, options))
        record, kept = mixture_record(design, options, problem, mixture), Training(problem, sample)
        return MixtureResult(mark_lone_rows(record, kept, mixture.gating), kept)
    if design.group_labels is None:
        units, cov_type = problem.rows.together, options.covariance(problem.is_sampled)
        with progress_bar(options.control, "Fitting") as bar, problem.rows.reporting(bar.update):
            model, unpruned = fit_single(problem, units, prior, cov_type)
        training = ModelTraining(problem, sample, units, model, unpruned)
        return ModelResult(single_record(design, options, problem, model, unpruned), training)
    plan = multilevel_plan(design, options, problem.is_sampled)
    found, tests = fit_multilevel(problem, prior, plan)
    return MultilevelResult(
        multilevel_record(design, options, found, tests),
        MultilevelTraining(tests.problem, sample, found, tests, plan.cov_type),
    )
