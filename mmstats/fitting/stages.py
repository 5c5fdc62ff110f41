"""The stages of a fit.

1. `learn_design` finds the levels, knots and groups, and lets the response choose any bins.
2. `build_problem` resolves the weights, and moves the rows into working coordinates.
3. `estimate` fits one model, known groups or a mixture, on arrays.
4. `make_record` puts what it found into the user's terms.
5. `search_segments`, if the groups are to be found, starts from that one model and repeats stages 3 and 4.

`fit_table` runs them all. A refit, whose design is frozen, joins at the second through `fit_rows`.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmstats.design.design import Design
from mmstats.design.learning import InputTable, learn_table
from mmstats.design.sample import Sample, total_offset
from mmstats.engine.blocks import Block, make_blocks
from mmstats.engine.linalg import sorting
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MemoryRows, Rows
from mmstats.errors import DataError
from mmstats.fitting.problem import build_problem, coded_factors, mixture_plan, multilevel_plan, sign_of
from mmstats.fitting.search import search_segments
from mmstats.fitting.specification import FinishedFit, Specification, Training
from mmstats.models.mixture.fit import MixtureFit, check_mixture_limits, fit_mixture
from mmstats.models.multilevel.fit import MultilevelFit, fit_multilevel
from mmstats.models.multilevel.structure import check_group_limits
from mmstats.models.single import SingleFit, estimate_alpha_given_levels, fit_coded, fit_single
from mmstats.options import Control, Options
from mmstats.records.building import mixture_record, multilevel_record, single_record
from mmstats.records.record import Record, SingleRecord
from mmstats.runtime.progress import progress_bar
from mmstats.runtime.resources import ONE_THREAD, keeping_threads, thread_count, threaded_map, threads_for
from mmstats.scoring.snapshot import Development
from mmstats.selection.ard import Prior
from mmstats.selection.cuts import BinRule, choose_bins
from mmstats.terms.bins import Bins, BinsCall, RecodedFactor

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


def fit_table(specification: Specification, table: InputTable) -> FinishedFit:
    """Carry out a specification on rows in memory."""
    options = specification.options
    design, sample = learn_design(specification, table)
    check_limits(design, options)
    stored = replace(specification, plan=specification.plan.with_functions({}))
    return fit_rows(design, memory_rows(design, sample, options.control), options, sample, stored)


def learn_design(specification: Specification, table: InputTable) -> tuple[Design, Sample]:
    return learn_table(specification.plan, table, partial(_bins_of_sample, specification.options))


def fit_rows(
    design: Design,
    rows: Rows,
    options: Options,
    sample: Sample | None,
    specification: Specification | None = None,
) -> FinishedFit:
    """Fit rows that are already encoded, wherever they are held."""
    with blas_threads(design), keeping_threads(thread_count(options.control)), refusing_breakdown(design):
        problem, prior = build_problem(design, rows, options)
        fit = estimate(design, options, problem, prior)
        record = make_record(design, options, fit)
        if design.search:
            assert isinstance(record, SingleRecord) and isinstance(fit, SingleFit)
            record, fit, sample = search_segments(record, fit, prior, sample)
        if not np.isfinite([record.diagnostics.llf, record.diagnostics.log_evidence]).all():
            raise FloatingPointError("the likelihood is not finite")
    if sample is not None:
        record = replace(record, development=Development.of(record.scoring, sample))
    return FinishedFit(record, Training(fit, sample, specification))


def estimate(
    design: Design, options: Options, problem: Problem, prior: Prior
) -> SingleFit | MultilevelFit | MixtureFit:
    if options.components is not None:
        return fit_mixture(problem, prior, mixture_plan(design, options))
    factors = coded_factors(design)
    if design.group_labels is not None:
        return fit_multilevel(problem, prior, multilevel_plan(design, options, problem.is_sampled), factors)
    cov_type = options.covariance(problem.is_sampled)
    with progress_bar(options.control, "Fitting") as bar, problem.rows.reporting(bar.update):
        if not design.coded:
            return fit_single(problem, prior, cov_type, problem.null_information)
        if design.family.needs_alpha:
            problem = estimate_alpha_given_levels(problem, factors, prior)
        return fit_coded(problem, factors, prior, cov_type)


def make_record(design: Design, options: Options, fit: SingleFit | MultilevelFit | MixtureFit) -> Record:
    if isinstance(fit, MixtureFit):
        return mixture_record(design, options, fit)
    if isinstance(fit, MultilevelFit):
        return multilevel_record(design, options, fit)
    return single_record(design, options, fit)


_DIRECTIONS = {None: (0,), "up": (1,), "down": (-1,), "auto": (1, -1)}


def _bins_of_sample(
    options: Options, sample: Sample, draft: Design, calls: Mapping[str, BinsCall]
) -> dict[str, RecodedFactor]:
    """`bins_of_rows` for rows in this process."""
    return bins_of_rows(options, memory_rows(draft, sample, options.control), draft, calls)


def bins_of_rows(
    options: Options, rows: Rows, draft: Design, calls: Mapping[str, BinsCall]
) -> dict[str, RecodedFactor]:
    """The draft's leading coded factors, with their bins. Each group has its own intercept meanwhile."""
    rules, factors = [], coded_factors(draft)
    fine = {code: term for code, term in draft.coded.items() if isinstance(term, Bins)}
    for code, term in fine.items():
        call, binning, sign = calls[code], term.binning, sign_of(term, options)
        directions = (sign,) if sign else _DIRECTIONS[call.monotone if binning.ordered else None]
        rules.append(BinRule(binning.free, binning.ordered, call.min_share, directions, binning.chosen))
    plain = replace(options, combine=False, keep=(), precision={}, signs={}, vary=None)
    with blas_threads(draft), refusing_breakdown(draft):
        problem = build_problem(draft, rows, plain)[0]
        found = choose_bins(
            problem, factors.with_groups(rows.n_groups) if rows.n_groups > 1 else factors, rules
        )
    return {code: term.merged(*chosen) for (code, term), chosen in zip(fine.items(), found, strict=True)}
