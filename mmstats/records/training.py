"""The rows of a fit, and the parts of its record that are computed from them on demand."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.blas import ONE_THREAD
from mmstats.caching import cached_property
from mmstats.encoding import Design, Encoded, Sample
from mmstats.engine.leverage import lone_directions
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import Sums
from mmstats.errors import UnavailableError
from mmstats.inference.estimate import Estimate, Profile, touched, user_directions
from mmstats.inference.profiles import find_profiles
from mmstats.inference.unpruned import UnprunedFit, fit_unpruned
from mmstats.mixture.parameters import Gating
from mmstats.records.mixture import MixtureRecord
from mmstats.records.record import (
    ColumnRecord,
    Measures,
    ModelRecord,
    NullModel,
    Record,
    SingleRecord,
    TermTest,
)
from mmstats.records.term_tests import whole_term_tests
from mmstats.records.translation import Translation
from mmstats.scoring.development import Development, level_totals, thinned
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.rows import ScoredRows
from mmstats.scoring.snapshot import Snapshot
from mmstats.selection.collinear import variance_inflation
from mmstats.selection.credibility import Credibility
from mmstats.single import Baselines, ModelFit, as_estimated

R = TypeVar("R", bound=Record)


@dataclass(frozen=True, eq=False)
class Training:
    """The rows as blocks for passes and, if they are in this process, as the user gave them.
    ``levels`` is the fit of any coded factors."""

    problem: Problem
    sample: Sample | None
    levels: Credibility | None = field(default=None, kw_only=True)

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
                ~record.per_column([term.numeric for term in record.design.terms])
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
