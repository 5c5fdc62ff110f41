"""The steps between a user's arguments and the numeric code.

Let the response choose the bins of a draft design.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmstats.design.design import Design
from mmstats.design.sample import Sample
from mmstats.engine.blocks import Block, make_blocks
from mmstats.engine.linalg import sorting
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MemoryRows, Rows
from mmstats.errors import DataError
from mmstats.fitting.problem import build_problem, coded_factors, multilevel_plan, sign_of
from mmstats.fitting.search import fit_searched
from mmstats.formula.shaping import Shaping
from mmstats.inference.unpruned import UnprunedFit
from mmstats.models.mixture.fit import MixturePlan, check_mixture_limits, fit_mixture
from mmstats.models.multilevel.fit import fit_multilevel
from mmstats.models.multilevel.structure import check_group_limits
from mmstats.models.single import estimate_alpha_given_levels, fit_coded, fit_single
from mmstats.options import Control, Options
from mmstats.records.building import mixture_record, multilevel_record, single_record
from mmstats.records.training import ModelTraining, MultilevelTraining, Training, mark_lone_rows, total_offset
from mmstats.results.adapter import ModelResult
from mmstats.results.loading import AnyResult
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.runtime.progress import progress_bar
from mmstats.runtime.resources import ONE_THREAD, keeping_threads, thread_count, threaded_map, threads_for
from mmstats.selection.ard import Prior
from mmstats.selection.cuts import BinRule, choose_bins
from mmstats.terms.base import Factor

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
    problem, prior = build_problem(design, rows, options)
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
            if design.family.needs_alpha:
                problem = estimate_alpha_given_levels(problem, coded_factors(design), prior)
            problem, model, unpruned, levels = fit_coded(problem, coded_factors(design), prior, cov_type)
        else:
            model, unpruned, begun = fit_single(problem, prior, cov_type, problem.null_information)
    training = ModelTraining(
        problem, sample, units, model, unpruned, levels=levels, cov_type=cov_type, begun=begun
    )
    return ModelResult(single_record(design, options, problem, model, unpruned, levels), training)


_DIRECTIONS = {None: (0,), "up": (1,), "down": (-1,), "auto": (1, -1)}


def bins_of_sample(
    options: Options, sample: Sample, draft: Design, shapings: Mapping[str, Shaping]
) -> dict[str, Factor]:
    """`bins_of_rows` for rows in this process."""
    return bins_of_rows(options, memory_rows(draft, sample, options.control), draft, shapings)


def bins_of_rows(
    options: Options, rows: Rows, draft: Design, shapings: Mapping[str, Shaping]
) -> dict[str, Factor]:
    """The draft's leading coded factors, with their bins. Each group has its own intercept meanwhile."""
    rules, factors, fine = [], coded_factors(draft), {}
    for code, shaping in shapings.items():
        fine[code] = binning = draft.coded[code].binning
        assert binning is not None
        sign = sign_of(draft.coded[code], options)
        directions = (sign,) if sign else _DIRECTIONS[shaping.monotone if binning.ordered else None]
        rules.append(BinRule(binning.free, binning.ordered, shaping.min_share, directions, binning.chosen))
    plain = replace(options, combine=False, keep=(), precision={}, signs={}, vary=None)
    with blas_threads(draft), refusing_breakdown(draft):
        problem = build_problem(draft, rows, plain)[0]
        found = choose_bins(
            problem, factors.with_groups(rows.n_groups) if rows.n_groups > 1 else factors, rules
        )
    return {
        code: draft.coded[code].binned(binning.merged(*chosen))
        for (code, binning), chosen in zip(fine.items(), found, strict=True)
        if binning
    }
