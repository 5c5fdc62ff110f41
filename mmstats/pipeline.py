"""The steps between a user's arguments and the numeric code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from mmstats.blas import ONE_THREAD
from mmstats.control import Control
from mmstats.encoding import Design, Sample
from mmstats.engine.blocks import Block, make_blocks
from mmstats.engine.linalg import sorting
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MemoryRows, Rows
from mmstats.errors import DataError
from mmstats.inference.unpruned import UnprunedFit
from mmstats.mixture.fit import MixturePlan, check_mixture_limits, fit_mixture
from mmstats.multilevel.fit import fit_multilevel
from mmstats.multilevel.plan import check_group_limits
from mmstats.options import Options
from mmstats.posing import coded_factors, multilevel_plan, pose
from mmstats.progress import progress_bar
from mmstats.records.building import mixture_record, multilevel_record, single_record
from mmstats.records.group_training import MultilevelTraining
from mmstats.records.training import ModelTraining, Training, mark_lone_rows, total_offset
from mmstats.results.adapter.result import ModelResult
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.searching import fit_searched
from mmstats.selection.variances import Prior
from mmstats.single import fit_coded, fit_single, with_shape_beside
from mmstats.threads import keeping_threads, thread_count, threaded_map, threads_for

# Below this many columns, BLAS's own threads cost more than they save: NumPy and SciPy each have a set, which
# spins while the other works.
_FEWEST_COLUMNS_FOR_BLAS_THREADS = 1000


def sample_blocks(sample: Sample, threads: int = 1) -> list[Block]:
    """The rows used, sorted by group and cluster, and cut into blocks."""
    # The passes that add up by cluster are quicker on sorted rows.
    keys = [key for key in (sample.groups, sample.clusters) if key is not None]
    order = sorting(*keys) if keys else None
    names = ("y", "groups", "freq_weights", "trials", "clusters", "cells")
    vectors = {name: getattr(sample, name) for name in names} | {
        "offset": total_offset(sample),
        "var_weights": sample.precision,
    }
    given: dict[str, Any] = {name: value for name, value in vectors.items() if value is not None}
    if order is not None:
        given = dict(
            zip(
                given,
                threaded_map(partial(np.take, indices=order, axis=0), [*given.values()], threads),
                strict=True,
            )
        )
    return make_blocks(
        sample.matrix(order, threads), gating=sample.gating_matrix(order), position=order, **given
    )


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
    return MemoryRows(
        sample_blocks(sample, threads_for(len(sample.y), control)), n_groups, thread_count(control)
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
    """A pass that shares its blocks among our threads keeps BLAS to one in any case."""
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


def fit_rows(design: Design, rows: Rows, options: Options, sample: Sample | None) -> AnyResult:
    """Fit rows that are already encoded, wherever they are held."""
    with blas_threads(design), keeping_threads(thread_count(options.control)), refusing_breakdown(design):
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
        one = _fit_one(design, options, problem, prior, sample)
        assert one.training is not None
        return fit_searched(one.record, one.training, prior) if design.search else one
    plan = multilevel_plan(design, options, problem.is_sampled)
    found, tests = fit_multilevel(problem, prior, plan, coded_factors(design))
    return MultilevelResult(
        multilevel_record(design, options, found, tests),
        MultilevelTraining(found.problem, sample, found, tests, plan.cov_type),
    )


def _fit_one(
    design: Design, options: Options, problem: Problem, prior: Prior, sample: Sample | None
) -> ModelResult:
    units, cov_type = problem.rows.together, options.covariance(problem.is_sampled)
    levels = begun = None
    unpruned: UnprunedFit | None
    with progress_bar(options.control, "Fitting") as bar, problem.rows.reporting(bar.update):
        if design.coded:
            if design.family.needs_shape:
                problem = with_shape_beside(problem, coded_factors(design), prior)
            problem, model, unpruned, levels = fit_coded(problem, coded_factors(design), prior, cov_type)
        else:
            model, unpruned, begun = fit_single(problem, prior, cov_type, problem.null_information)
    training = ModelTraining(
        problem, sample, units, model, unpruned, levels=levels, cov_type=cov_type, begun=begun
    )
    return ModelResult(single_record(design, options, problem, model, unpruned, levels), training)
