"""A fit whose groups are searched for: one model, a test of each candidate, and then the winner as known
groups."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.design.design import Design
from mmstats.design.groupings import Search, SearchedGroups
from mmstats.design.sample import Sample
from mmstats.engine.coded import CodedFactors
from mmstats.engine.problem import Problem
from mmstats.errors import OptionError
from mmstats.fitting.problem import multilevel_plan, varying_terms
from mmstats.models.multilevel.fit import MultilevelFit, fit_multilevel
from mmstats.models.multilevel.questions import working_columns
from mmstats.models.multilevel.search import (
    Candidate,
    by_candidate,
    candidate_groups,
    count_tried,
    ranked,
    survey_cells,
    try_candidate,
    with_own_intercepts,
)
from mmstats.models.multilevel.shared_shapes import freeze
from mmstats.models.multilevel.structure import MAX_GROUP_CELLS
from mmstats.models.single import SingleFit
from mmstats.options import LIMITS, Options
from mmstats.records.building import multilevel_record
from mmstats.records.record import SingleRecord
from mmstats.records.several import MultilevelRecord
from mmstats.records.terms import frozen_shapes
from mmstats.runtime.progress import progress_bar
from mmstats.selection.ard import Prior
from mmstats.terms.bins import RecodedFactor

_MOST_FITTED = 3


class _Offer(NamedTuple):
    """A candidate's groups as a ``factor``, whose cells are at this ``place`` in a block.
    ``shapes`` are the shaped terms of its column."""

    factor: RecodedFactor
    place: int
    shapes: tuple[int, ...]

    @property
    def groups(self) -> Ints:
        """The group of each fine bin."""
        return self.factor.cell_levels

    def build_problem(self, problem: Problem) -> Problem:
        """A column's own shape that differs along that column is another curve, and no segment: it is
        shared."""
        basis = problem.basis
        terms = (
            replace(term, shared=True) if own[0] in self.shapes else term
            for term, own in zip(basis.terms, basis.sources, strict=True)
        )
        return by_candidate(
            replace(problem, basis=replace(basis, terms=tuple(terms))), self.place, self.groups
        )


def search_segments(
    record: SingleRecord, first: SingleFit, prior: Prior, sample: Sample | None
) -> tuple[MultilevelRecord, MultilevelFit, Sample | None]:
    """``record`` and ``first`` are the one model of all the rows, whose shapes all the segments share. The
    sample comes back with each row's segment."""
    design, options = record.design, record.options
    names = {shape.name for shape in record.shapes}
    shaped = [t for t, term in enumerate(design.spans) if term.name in names and term.width > 1]
    frozen = partial(freeze, first.problem, prior, first.model, shaped, options.vary is not None)
    problem, held, coefs = frozen()
    candidates, offers = _try_all(design, options, problem, coefs)
    tried = max(count_tried(candidates), 1)
    limits = {name: getattr(options, name) or getattr(design.search, name) for name in LIMITS}

    def segmented(problem: Problem, prior: Prior, offer: _Offer | None) -> tuple[Design, MultilevelFit]:
        final = replace(
            design, grouping=SearchedGroups.of(offer.factor if offer else None), search=None, candidates={}
        )
        plan = multilevel_plan(final, options, problem.is_sampled)
        plan = replace(plan, shaped=(), searched=tried, **limits)
        grouped = offer.build_problem(problem) if offer else problem
        return final, fit_multilevel(grouped, prior, plan, CodedFactors(()))

    # The limits, or too faint a pattern, can leave a candidate's groups with one set of slopes after all.
    for place, candidate in enumerate(candidates[:_MOST_FITTED]):
        if not candidate.test.rejects(options.alpha):
            continue
        offer: _Offer | None = offers[candidate.name]
        final, found = segmented(problem, held, offer)
        slopes = found.roots.slopes
        candidates[place] = replace(candidate, test=slopes)
        if found.structure.sets.any() and slopes.rejects(options.alpha):
            candidates.insert(0, candidates.pop(place))
            break
    else:
        offer = None
        final, found = segmented(*frozen(-np.inf)[:2], None)
    if sample is not None:
        cells, groups = sample.cells, np.zeros(len(sample.y), np.intp)
        sample = replace(
            sample, groups=offer.groups[cells[:, offer.place]] if offer and cells is not None else groups
        )
    # The limits that were asked for are shown with the call.
    asked = {name: limit for name, limit in limits.items() if limit != getattr(Search, name)}
    whole = multilevel_record(final, replace(options, **asked), found, record)
    shapes = frozen_shapes(record, first.problem, first.model, shaped)
    return replace(whole, search=tuple(candidates), shapes=shapes), found, sample


def _try_all(
    design: Design, options: Options, problem: Problem, coefs: Floats
) -> tuple[list[Candidate], dict[str, _Offer]]:
    """The candidates, the best first, and the groups of each that has some."""
    vary, null = varying_terms(design, options) or None, "chi2" if options.null == "chi2" else "robust"
    shapes = {
        t: factor.expression.columns
        for t, (factor, _) in design.layout.main_effects.items()
        if factor.is_shaped
    }
    if len(working_columns(problem.basis, vary)) <= problem.basis.has_constant and not design.tallied:
        raise OptionError("Search looks for segments whose slopes differ, so the formula needs a feature.")
    found, offers = {name: Candidate(name, 0) for name in design.candidates}, dict[str, _Offer]()
    if not (usable := {name: factor for name, factor in design.candidates.items() if factor}):
        return ranked(found.values(), options.alpha), offers
    factors = CodedFactors(tuple(factor.n_cells for factor in (*design.tallied, *usable.values())))
    survey, starts = survey_cells(problem, factors, coefs), dict[str, Floats]()

    def tried(name: str) -> Candidate:
        outcome, gain = try_candidate(offers[name].build_problem(problem), starts[name], vary, null)
        bar.update()
        return replace(found[name], test=outcome, gain=gain)

    with progress_bar(options.control, "Searching", len(usable), "column") as bar:
        for place, (name, factor) in enumerate(usable.items(), len(design.tallied)):
            cells, binning = survey[factors.spans[place]], factor.binning
            merged = factor.merged(candidate_groups(cells[:, 0], binning.free, binning.ordered))
            offers[name] = offer = _Offer(
                merged, place, tuple(t for t, columns in shapes.items() if columns == (name,))
            )
            found[name] = Candidate(name, size := int(offer.groups.max()) + 1)
            if size > 1 and size * problem.basis.width**2 <= MAX_GROUP_CELLS:
                starts[name] = with_own_intercepts(problem, coefs, cells, offer.groups)
        for each in problem.rows.jointly(*(partial(tried, name) for name in starts)):
            found[each.name] = each
    return ranked(found.values(), options.alpha), offers
