"""The records. An array has an entry for each of the formula's terms, columns or groups, as its name says."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.design.design import Design
from mmstats.design.sample import Encoded
from mmstats.display.numbers import format_group, list_names
from mmstats.engine.basis import CollinearSet
from mmstats.families import Family
from mmstats.inference.estimate import Directions, Estimate
from mmstats.inference.outcomes import Comparison
from mmstats.inference.ratio import Groups
from mmstats.inference.wald import Wald
from mmstats.options import Options
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.snapshot import Development
from mmstats.similarity import model_count_bounds


@dataclass(frozen=True, eq=False)
class ColumnRecord:
    """The design's columns, whose span has the dimension ``rank``.

    ``aliases`` has, for the ``aliased`` columns, the changes of the coefficients that change no prediction.
    ``lone`` has the columns whose moments would give a lone row away. The last three are filled in on demand.
    """

    mean: Floats
    sd: Floats
    is_indicator: Bools
    rank: int
    has_constant: bool
    sets: tuple[CollinearSet, ...] = ()
    aliased: tuple[int, ...] = ()
    aliases: Directions | None = None
    vif: Floats | None = None
    condition_number: float | None = None
    lone: tuple[int, ...] = ()

    @property
    def sizes(self) -> Floats:
        """Each column's root mean square, or 1 if it is all zero."""
        sizes = np.hypot(self.mean, self.sd)
        return np.where(sizes > 0, sizes, 1)


@dataclass(frozen=True, eq=False)
class GroupTotals:
    """By group, or of all rows as one. ``mean`` is the response's, under the weights that add up to
    ``weight``."""

    lines: Floats
    rows: Floats
    count: Floats
    events: Floats
    weight: Floats
    mean: Floats
    exposure: Floats
    sampled: bool = False

    @property
    def is_one_row(self) -> Bools:
        """The groups that are one line, and not of several trials."""
        return (self.lines == 1) & ((self.count == self.rows) | self.sampled)

    def typical(self, sums: Floats) -> Floats:
        """Sums by group, with those of a group of one row made up from the other groups' average row."""
        single, typical = self.is_one_row, sums.copy()
        others = ~single | single.all()
        typical[single] = np.multiply.outer(
            self.count[single], sums[others].sum(axis=0) / self.count[others].sum()
        )
        return typical


@dataclass(frozen=True, eq=False)
class Relevance:
    """By term. ``status`` is "kept", "dropped" or "aliased".

    ``enough`` says, of each collinear set, that it was combined and that the evidence dropped its remainder.
    ``alike`` says that most terms share one precision, as when they are too many to choose among.
    """

    status: tuple[str, ...]
    precision: Floats
    edf: Floats
    log_bayes_factor: Floats
    enough: tuple[bool, ...] = ()
    alike: bool = False

    @property
    def kept(self) -> Bools:
        return np.array([status == "kept" for status in self.status])


@dataclass(frozen=True, eq=False)
class Measures:
    """How one set of coefficients fits a model's rows. A ``perfect`` fit leaves only rounding.
    ``multiplicity_penalised`` is as in `ModelFit`."""

    relevance: Relevance
    dispersion: float
    llf: float
    deviance: float
    pearson: float
    log_evidence: float
    passes: int = 1
    converged: bool = True
    perfect: bool = False
    multiplicity_penalised: bool = False

    @property
    def edf(self) -> float:
        return float(self.relevance.edf.sum())


@dataclass(frozen=True)
class NullModel:
    """The model without features."""

    intercept: float
    llf: float
    deviance: float


@dataclass(frozen=True, eq=False)
class ModelRecord:
    """One model, with the totals of its own rows. ``measures`` are those of the coefficients that predict.

    ``estimate`` is the unpruned fit, or None with more columns than rows. If it ``is_unpruned``, the model
    predicts with that. If it is pooled, ``alone`` is the fit of the model's own rows. That, its measures
    ``unpruned``, and ``null`` are filled in on demand.
    """

    lines: float
    rows: float
    count: float
    events: float
    mean: float
    measures: Measures
    estimate: Estimate | None = None
    is_unpruned: bool = False
    unpruned: Measures | None = None
    null: NullModel | None = None
    alone: Estimate | None = None


@dataclass(frozen=True, eq=False)
class ShapeRecord:
    """A curve, bins or a factor with many levels, by its ``name``, over all the rows.

    ``edf``, ``log_bayes_factor`` and ``precision`` are given where the columns' relevance does not hold them.
    ``rows`` has an entry for each level or bin, and so have ``cases``, ``response`` and ``at_risk`` for bins,
    as in `Tally`. A coded factor's effects have standard ``errors``, the last being a new level's. A curve's
    band comes from the root of a ``prior`` covariance of its coefficients. If a fit took the shape as it was,
    ``frozen`` is the root of the covariance that this leaves out.
    """

    name: str
    edf: float | None = None
    log_bayes_factor: float | None = None
    precision: float | None = None
    rows: Floats | None = None
    cases: Floats | None = None
    response: Floats | None = None
    at_risk: Floats | None = None
    errors: Floats | None = None
    prior: Floats | None = None
    frozen: Floats | None = None


@dataclass(frozen=True)
class TermTest:
    """The test that a shape, or a combination of features, has no effect. ``terms`` are its names."""

    terms: tuple[str, ...]
    log_p: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """What every fit has. ``models`` has an entry for each row of the scoring model's coefficients.
    ``term_tests`` and ``development`` are filled in on demand."""

    scoring: ScoringModel
    options: Options
    columns: ColumnRecord
    totals: GroupTotals
    models: tuple[ModelRecord, ...]
    shapes: tuple[ShapeRecord, ...] = ()
    term_tests: tuple[TermTest, ...] = ()
    development: Development | None = None

    @property
    def design(self) -> Design:
        return self.scoring.design

    @property
    def family(self) -> Family:
        return self.scoring.family

    @property
    def term_names(self) -> pd.Index:
        return pd.Index([term.name for term in self.design.spans], name="term")

    @property
    def relevance(self) -> Relevance:
        """That of all the models together."""
        return self.models[0].measures.relevance

    @property
    def is_one_of_several(self) -> bool:
        """Whether it is one model of a fit with groups or components, and not the whole fit."""
        has_several = self.design.grouping is not None or self.options.components is not None
        return self.scoring.is_single and has_several

    @property
    def level_edf(self) -> float:
        """What the coded factors add to the columns' effective degrees of freedom."""
        return sum(shape.edf or 0.0 for shape in self.shapes if shape.errors is not None)

    def wald(self, estimate: Estimate) -> Wald:
        """The tests of an estimate of these columns. The response chose those of any term with bins, spikes
        or a frozen shape. Such a shape's own error is added."""
        layout = self.design.layout
        frozen = {shape.name: shape.frozen for shape in self.shapes if shape.frozen is not None}
        if frozen and estimate.cov is not None:
            roots = (frozen.get(term.name, np.zeros((term.width, 0))) for term in layout.spans)
            estimate = replace(estimate, cov=estimate.cov.plus(linalg.block_diag(*roots)))
        chosen = {
            code
            for code, factor in layout.factors.items()
            if (factor.binning and factor.binning.chosen)
            or (factor.curve and factor.curve.spikes)
            or factor.expression.name in frozen
        }
        return Wald(
            estimate,
            self.columns.aliased,
            layout.columns,
            layout.columns_of(() if self.design.refitted else chosen),
        )

    def held_variance(self, encoded: Encoded) -> Floats | float:
        """What coded levels and frozen shapes, which the estimates take as they are, add to each row's
        variance."""
        spans = {term.name: slice(term.start, term.stop) for term in self.design.spans}
        total = np.zeros(len(encoded.x))
        for place, shape in enumerate(self.shapes):
            if shape.errors is not None and encoded.codes is not None:
                total += shape.errors[encoded.codes[:, place]] ** 2
            if shape.frozen is not None:
                span = spans[shape.name]
                total += (((encoded.x[:, span] - self.columns.mean[span]) @ shape.frozen) ** 2).sum(axis=1)
        return total

    @property
    def too_small(self) -> Ints:
        """The groups that have no more rows than coefficients."""
        return np.flatnonzero(self.totals.count <= self.own_rank)

    @property
    def own_rank(self) -> int:
        """The number of coefficients in which groups may differ."""
        return self.columns.rank

    @property
    def dispersions(self) -> Floats:
        return np.array([model.measures.dispersion for model in self.models])

    def group_names(self, groups: Iterable[int]) -> list[str]:
        """Group values as text."""
        assert self.design.grouping is not None and self.design.group_labels is not None
        if self.design.grouping.searched:
            return [self.design.grouping.describe([group]) for group in groups]
        return list(map(format_group, self.design.group_labels[list(groups)]))

    def describe(self, groups: Iterable[int], most: int = 10) -> str:
        """Some groups in words: at most so many names or, if they were searched for, their rule."""
        grouping = self.design.grouping
        return (
            grouping.describe(groups)
            if grouping and grouping.searched
            else list_names(self.group_names(groups), most)
        )

    def per_column(self, values: Any) -> np.ndarray:
        """One value a term, repeated for each of its columns."""
        return np.repeat(np.asarray(values), [term.width for term in self.design.spans])

    def single(self, model: int, groups: Groups | None = None) -> "SingleRecord":
        """One of the models by itself."""
        return SingleRecord(
            scoring=self.scoring.with_one(self.scoring.coefs[model]),
            options=self.options,
            columns=self.columns,
            totals=self.totals,
            models=(self.models[model],),
            shapes=self.shapes,
            development=self.development,
            groups=groups,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SingleRecord(Record):
    """One model. ``groups`` are those that it was fitted on, if it is one of several."""

    groups: tuple[int, ...] | None = None

    @property
    def model(self) -> ModelRecord:
        return self.models[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class SeveralRecord(Record):
    """Several models. ``spread`` is the standard deviation, between them, of each term's part of η.

    ``length`` is that of the longest model's standardised coefficients, and ``precision`` the average of a
    coefficient's. ``pairs`` has the tests of all pairs of models, or None until they are made.
    """

    joint_relevance: Relevance
    spread: Floats
    length: float
    precision: float
    llf: float
    log_evidence: float
    converged: bool = True
    perfect: bool = False
    pairs: tuple[Comparison, ...] | None = None

    @property
    def relevance(self) -> Relevance:
        return self.joint_relevance

    def bounds(self, alpha: float | None = None) -> tuple[int, int]:
        """The thesis's bounds on the number of models, at this length and precision.

        They are for models of one length, so merged models, which were told apart, may be more.
        """
        level, found = self.options.alpha if alpha is None else alpha, (1, 1)
        if self.length > 0 and self.precision > 0:
            found = model_count_bounds(
                self.columns.rank, norm=self.length, variance=1 / self.precision, alpha=level
            )
        least = len(self.models) if self.options.merge and level >= self.options.alpha else 1
        return max(found[0], least), max(found[1], least)
