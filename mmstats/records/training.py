"""The rows of a fit, and the parts of its record that are computed from them on demand.

The rows of a fit with groups, and the parts of its record that are computed from them on demand.

The one test of each curve, each term with bins, each factor with many levels, and each combination.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.design.design import Design
from mmstats.design.sample import Encoded, Sample
from mmstats.engine.coded import CodedFactors
from mmstats.engine.diagnostics import lone_directions
from mmstats.engine.linalg import solve
from mmstats.engine.moments import Tally, tally
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import Sums, expand
from mmstats.errors import UnavailableError
from mmstats.inference.equality import compare_cells, lumped
from mmstats.inference.estimate import Estimate, Profile, touched, user_directions
from mmstats.inference.outcomes import UNTESTED, Adjusted
from mmstats.inference.profiles import find_profiles
from mmstats.inference.unpruned import UnprunedFit, fit_unpruned
from mmstats.models.mixture.parameters import Gating
from mmstats.models.multilevel.fit import MultilevelFit
from mmstats.models.multilevel.questions import GroupTests, term_tests
from mmstats.models.single import Baselines, ModelFit, as_estimated
from mmstats.records.record import (
    ColumnRecord,
    Measures,
    ModelRecord,
    NullModel,
    Record,
    SingleRecord,
    TermTest,
)
from mmstats.records.several import MixtureRecord, MultilevelRecord
from mmstats.records.translation import Translation
from mmstats.runtime.lazy import cached_property
from mmstats.runtime.resources import ONE_THREAD
from mmstats.scoring.model import ScoredRows, ScoringModel
from mmstats.scoring.snapshot import Development, Snapshot, level_totals, thinned
from mmstats.selection.collinear import variance_inflation
from mmstats.selection.random_intercepts import RandomInterceptFit
from mmstats.similarity import holm
from mmstats.terms.base import Factor


def whole_term_tests(
    record: Record, problem: Problem, estimate: Estimate, coefs: Floats, levels: RandomInterceptFit | None
) -> tuple[TermTest, ...]:
    """``estimate`` is the unpruned fit of ``problem``, with the working ``coefs``. No test reads anything
    that the response has chosen for its term."""
    design, wald, cov = record.design, record.wald(estimate), problem.moments.cov
    found = {(name,): [log_p] for name, log_p in _CellTests(record, problem, coefs, levels).run().items()}

    def add(columns: Ints, *contrasts: Floats) -> None:
        names = tuple(dict.fromkeys(record.per_column(record.term_names)[columns].tolist()))
        found.setdefault(names, []).extend(wald.log_p_of(columns, each) for each in contrasts)

    # Many cells or columns would dilute a line or a combination, where an effect is likeliest.
    for t, (factor, _) in design.layout.main_effects().items():
        if factor.curve and (parts := factor.curve.prior_roots()):
            columns = np.arange(design.spans[t].start, design.spans[t].stop)
            add(columns, parts[0].T @ cov[columns[:, None], columns])
    for each in (each for each in record.columns.sets if each.combined):
        columns = np.array(each.columns)
        combination = each.weights / record.columns.sd[columns] @ cov[columns[:, None], columns]
        add(columns, np.eye(len(columns)), combination[None])
    return tuple(TermTest(names, float(np.fmin.reduce(holm(log_p)))) for names, log_p in found.items())


@dataclass(frozen=True, eq=False)
class _CellTests:
    record: Record
    problem: Problem
    coefs: Floats
    levels: RandomInterceptFit | None

    def run(self) -> dict[str, float]:
        design, found = self.record.design, {}
        if not design.tallied:
            return {}
        factors = CodedFactors(tuple(factor.n_cells for factor in design.tallied))
        sizes = np.array(tally(self.problem.rows, factors.sizes))
        for place, (factor, span) in enumerate(zip(design.tallied, factors.spans, strict=True)):
            ordered = bool(factor.curve or (factor.binning and factor.binning.ordered))
            given, null, others = self._without(place, factor)
            groups = lumped(self.problem, Tally(*sizes[:, span]), ordered)
            found[factor.expression.name] = compare_cells(given, place, groups, null, others).log_p
        return found

    def _without(self, place: int, factor: Factor) -> tuple[Problem, Floats, Bools]:
        """One step to the fit without a factor: its problem, its coefficients, and the columns to fit
        again."""
        design, problem, basis, levels = self.record.design, self.problem, self.problem.basis, self.levels
        if levels and place < len(design.coded):
            null, effects = levels.unpruned(without=place)
            return levels.given(effects), null, ~levels.problem.basis.shared_columns
        codes = {code for code, each in design.layout.factors.items() if each is factor}
        others = np.ones(basis.width, dtype=bool)
        for source in set(
            self.record.per_column(range(len(design.spans)))[list(design.layout.columns_of(codes))]
        ):
            others[basis.columns_of(source)] = False
        null, information = np.zeros(basis.width), self._information
        null[others] = solve(information[np.ix_(others, others)], (information @ self.coefs)[others])
        if levels:
            # The levels take up what they can of the term, as those of a factor nested in it do.
            whole = levels.with_columns or levels
            start = whole.ard.posterior.coefs[0] if levels is whole else self.coefs
            problem = replace(
                problem, rows=whole.factors.in_offset(problem.rows, whole.absorbed.pull @ (start - null))
            )
        return problem, null, others & ~basis.shared_columns

    @cached_property
    def _information(self) -> Floats:
        if self.levels:
            return (self.levels.with_columns or self.levels).absorbed.sums.information[0]
        rows = self.problem.rows
        return expand(rows, self.problem.family, rows.together, self.coefs[None]).information[0]


R = TypeVar("R", bound=Record)


@dataclass(frozen=True, eq=False)
class Training:
    """The rows as blocks for passes and, if they are in this process, as the user gave them.
    ``levels`` is the fit of any coded factors."""

    problem: Problem
    sample: Sample | None
    levels: RandomInterceptFit | None = field(default=None, kw_only=True)

    def with_collinearity(self, columns: ColumnRecord) -> ColumnRecord:
        """The columns with their variance inflation factors, which are NaN for those that do not vary."""
        varies = columns.sd > 0
        corr = self.problem.moments.cov[np.ix_(varies, varies)] / np.outer(
            columns.sd[varies], columns.sd[varies]
        )
        values = np.linalg.eigvalsh(corr) if varies.any() else np.ones(1)
        vif = np.full(len(varies), np.nan)
        vif[varies] = variance_inflation(corr)
        condition = float(np.sqrt(values[-1] / values[0])) if values[0] > 1e-13 * values[-1] else np.inf
        return replace(columns, vif=vif, condition_number=condition)

    def marked(self, record: R, models: Iterable[ModelRecord], own: Iterable[Floats], whole: Floats) -> R:
        """The record with these models, each with its lone directions. ``whole`` has those of all the
        rows."""
        columns, to_user = self.with_collinearity(record.columns), self.problem.basis.to_user
        lone = np.flatnonzero(touched(user_directions(to_user, whole), len(to_user)))
        marked = (
            replace(
                model,
                estimate=model.estimate and self._with_lone(model.estimate, directions),
                alone=model.alone and self._with_lone(model.alone, directions),
            )
            for model, directions in zip(models, own, strict=False)
        )
        return replace(record, columns=replace(columns, lone=tuple(lone.tolist())), models=tuple(marked))

    def _with_lone(self, estimate: Estimate, directions: Floats) -> Estimate:
        return replace(estimate, lone=user_directions(self.problem.basis.to_user, directions))


@dataclass(frozen=True, eq=False)
class ModelTraining(Training):
    """The rows of one model, which are unit 0 of ``units``, and its fits in working coordinates."""

    units: Ints
    fit: ModelFit
    unpruned: UnprunedFit | None
    cov_type: str = field(default="nonrobust", kw_only=True)
    begun: Baselines | None = field(default=None, kw_only=True)

    @cached_property
    def finished(self) -> UnprunedFit:
        """The unpruned fit, made now if it was pending."""
        assert self.unpruned is not None
        if not self.unpruned.pending:
            return self.unpruned
        with ONE_THREAD:
            return fit_unpruned(self.problem, self.units, self.unpruned.coefs[None], self.cov_type)[0][0]

    @cached_property
    def baselines(self) -> Baselines:
        """The lone rows are those of the model, and then of all the rows if those are more."""
        partitions = [-self.units] + [self.problem.rows.together] * bool(self.units.any())
        return self.begun or Baselines.of(self.problem, self.units, self._estimated, partitions)

    def _estimated(self) -> tuple[list[UnprunedFit], Sums]:
        return as_estimated(self.problem, self.units, [self.finished])

    @cached_property
    def as_unpruned(self) -> "ModelTraining":
        """The same with the unpruned fit as the model."""
        return replace(self, fit=self.baselines.unpruned()[0][0], unpruned=self.finished)

    def alone(self, design: Design) -> Estimate | None:
        """The unpruned fit of the model's rows alone, if its estimate is another."""
        return None

    def null(self) -> NullModel:
        return NullModel(*self.baselines.nulls()[0])

    @cached_property
    def profiles(self) -> tuple[Profile, ...]:
        return () if self.unpruned is None else find_profiles(self.problem, self.units, self.finished)

    def profiled(self, model: ModelRecord, design: Design) -> ModelRecord:
        """The model with the parts of its estimate that are too slow to make for every fit."""
        if (estimate := self._made(model, design)) and estimate.is_firth:
            estimate = replace(estimate, profiles=self.profiles)
        return replace(model, estimate=estimate)

    def tested(self, record: SingleRecord) -> SingleRecord:
        """The record with the tests of whole terms. One of several models leaves those to the whole fit."""
        record = replace(record, models=(self.profiled(record.model, record.design),))
        if record.groups is not None or record.term_tests:
            return record
        return replace(record, term_tests=self.term_tests(record))

    def term_tests(self, record: SingleRecord) -> tuple[TermTest, ...]:
        if (estimate := self._made(record.model, record.design)) is None or self.unpruned is None:
            return ()
        return whole_term_tests(record, self.problem, estimate, self.finished.coefs, self.levels)

    def _made(self, model: ModelRecord, design: Design) -> Estimate | None:
        if model.estimate and model.estimate.pending:
            return Translation(design, self.problem).estimates([self.finished])[0]
        return model.estimate

    def plain_estimate(self, design: Design) -> Estimate:
        """The unpruned estimate with the family's own covariance."""
        return Translation(design, self.problem).estimates(fit_unpruned(self.problem, self.units)[0])[0]

    def measures(self, record: SingleRecord) -> Measures:
        return Translation(record.design, self.problem).measures(self.fit, record.groups)

    def complete(self, record: SingleRecord) -> SingleRecord:
        """The record with all that it lacks without the rows."""
        model = self.profiled(record.model, record.design)
        if model.estimate is None:
            model = replace(model, null=self.null())
            # There is no covariance to give rows away, but a level's own slope may have seen only one.
            within = (
                ~record.per_column([term.numeric for term in record.design.spans])
                & ~record.columns.is_indicator
            )
            lone = tuple(np.flatnonzero(within & (record.columns.sd > 0)).tolist())
            return replace(record, models=(model,), columns=replace(record.columns, lone=lone))
        if not model.is_unpruned:
            model = replace(
                model, unpruned=self.as_unpruned.measures(record), alone=self.alone(record.design)
            )
        directions = self.baselines.lone()
        return self.marked(record, [replace(model, null=self.null())], directions[0], directions[-1][0])


def mark_lone_rows(record: MixtureRecord, training: Training, gating: Gating) -> MixtureRecord:
    """A mixture's complete record. Any component may hold a lone row, and so may the gate.

    It is made at once, since the components have no rows of their own to do it later.
    """
    problem, size = training.problem, len(record.models)
    sources = (problem.rows, MappedRows(problem.rows, gating.as_block))
    whole, of_gate = (lone_directions(rows, [rows.together])[0][0] for rows in sources)
    to_user = np.kron(np.eye(size), linalg.block_diag(problem.basis.to_user, gating.to_user))
    lone = user_directions(to_user, np.kron(np.eye(size), linalg.block_diag(whole, of_gate)))
    return training.marked(
        replace(record, joint=replace(record.joint, lone=lone)), record.models, [whole] * size, whole
    )


def needs_rows(what: str) -> UnavailableError:
    """The error for a question that only the training rows can answer."""
    return UnavailableError(
        f"{what} needs the training rows, and this result has none: it was loaded from a file, fitted on "
        "Dask, or had its data removed. Fit it again on a data frame."
    )


def total_offset(sample: Sample) -> Floats | None:
    """The offset plus the log of the exposure."""
    if sample.exposure is None:
        return sample.offset
    return np.log(sample.exposure) + (0 if sample.offset is None else sample.offset)


def encode_sample(sample: Sample, rows: Ints | None = None) -> Encoded:
    """The rows used, or those at some positions among them, in the form that new rows take."""
    chosen = slice(None) if rows is None else rows
    x, offset = sample.matrix(rows), total_offset(sample)
    given = {name: getattr(sample, name) for name in ("groups", "y", "trials", "freq_weights")}
    vectors: dict[str, Any] = {
        name: value[chosen]
        for name, value in (given | {"var_weights": sample.precision}).items()
        if value is not None
    }
    return Encoded(
        index=sample.index[chosen],
        x=x,
        complete=np.ones(len(x), dtype=bool),
        offset=np.zeros(len(x)) if offset is None else offset[chosen],
        gating=sample.gating_matrix(rows),
        codes=sample.cells[chosen, : sample.n_coded] if sample.cells is not None and sample.n_coded else None,
        **vectors,
    )


def development_of(scoring: ScoringModel, sample: Sample) -> Development:
    """Array arguments become columns, as they are in any rows that a fit is repeated on."""
    chosen = thinned(len(sample.frame), len(sample.kept))
    own = np.flatnonzero(chosen[sample.kept])
    whole = sample.frame[[name for name in scoring.design.columns_read if name in sample.frame]]
    whole = whole.assign(**{name: values.array for name, values in sample.arrays.items()})[chosen]
    rows = ScoredRows(whole, (np.cumsum(chosen) - 1)[sample.kept[own]], encode_sample(sample, own))
    return Development(Snapshot.of(scoring, rows), level_totals(scoring.design, sample))


@dataclass(frozen=True, eq=False)
class MultilevelTraining(Training):
    """The rows, and the tests that can answer further questions. ``cov_type`` is as for `fit_unpruned`. If
    the groups were searched for, ``first`` is the model that the shapes come from."""

    fit: MultilevelFit
    tests: GroupTests
    cov_type: str
    first: tuple[SingleRecord, ModelTraining] | None = None

    def of_model(self, m: int) -> ModelTraining:
        fit, units = self.fit, np.where(self.fit.structure.assignment == m, 0, -1)
        given = (self.problem, self.sample, units, fit.models[m], fit.estimates[m])
        return PooledTraining(*given, self, m) if fit.estimates[m].is_pooled else ModelTraining(*given)

    @cached_property
    def profiles(self) -> tuple[Profile, ...]:
        """Those of the common estimate."""
        common = self.fit.posteriors.common
        return find_profiles(common.problem, common.problem.rows.together, common.estimate)

    def tested(self, record: MultilevelRecord) -> MultilevelRecord:
        """The record with the test of each term, and the common estimate's profiles."""
        assert record.common is not None
        found, basis = self.fit.structure.terms or term_tests(self.tests, self.fit.roots), self.problem.basis
        found = dict.fromkeys(basis.sources[0] * basis.has_constant, self.fit.roots.intercepts) | found
        terms = tuple(found.get(t, Adjusted(UNTESTED, np.nan)) for t in range(len(record.design.spans)))
        common = self.fit.posteriors.common
        if self.first:
            whole = self.first[1].term_tests(self.first[0])
        else:
            whole = whole_term_tests(
                record, common.problem, record.common, common.estimate.coefs, self.fit.levels
            )
        return replace(
            record, terms=terms, term_tests=whole, common=replace(record.common, profiles=self.profiles)
        )

    def complete(self, record: MultilevelRecord) -> MultilevelRecord:
        """The record with all that its models lack without the rows."""
        design, baselines, models = record.design, self.fit.baselines, []
        translation = Translation(design, self.problem)
        nulls, alone, (of_groups, of_models, (whole,)) = (
            baselines.nulls(),
            baselines.unpruned(),
            baselines.lone(),
        )
        for m, (model, null, part) in enumerate(zip(record.models, nulls, record.parts, strict=True)):
            own, unpruned = self.of_model(m), translation.measures(alone[m][0], part)
            filled = replace(own.profiled(model, design), null=NullModel(*null), alone=own.alone(design))
            models.append(filled if model.is_unpruned else replace(filled, unpruned=unpruned))
        record = replace(
            record,
            posteriors=tuple(map(self._with_lone, record.posteriors, of_groups)),
            common=record.common and self._with_lone(record.common, whole),
            unseen=self._with_lone(record.unseen, whole),
        )
        return self.marked(record, models, of_models, whole)


@dataclass(frozen=True, eq=False)
class PooledTraining(ModelTraining):
    """Model ``number`` of a fit with groups, whose estimate comes from their partial pooling."""

    whole: MultilevelTraining
    number: int

    @property
    def _own_fit(self) -> tuple[ModelFit, UnprunedFit]:
        return self.whole.fit.baselines.unpruned()[self.number]

    @cached_property
    def as_unpruned(self) -> ModelTraining:
        return ModelTraining(self.problem, self.sample, self.units, *self._own_fit)

    def alone(self, design: Design) -> Estimate:
        (estimate,) = Translation(design, self.problem).estimates([self._own_fit[1]])
        return replace(estimate, profiles=self.as_unpruned.profiles)

    @cached_property
    def profiles(self) -> tuple[Profile, ...]:
        """Those of the common estimate, for the coefficients that the model takes from it."""
        assert self.unpruned is not None
        moved = self.problem.basis.to_user @ (
            self.unpruned.coefs - self.whole.fit.posteriors.common.estimate.coefs
        )
        return tuple(profile for profile in self.whole.profiles if not moved[profile.column])
