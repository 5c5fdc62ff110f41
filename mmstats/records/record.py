"""The records. An array has an entry for each of the formula's terms, columns or groups, as its name says."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.display.numbers import format_group
from mmstats.encoding import Design, Encoded
from mmstats.engine.basis import CollinearSet
from mmstats.families import Family
from mmstats.inference.equality import Groups
from mmstats.inference.estimate import Band, Directions, Estimate
from mmstats.inference.outcomes import Comparison, Outcome
from mmstats.mixture.adequacy import Merge, SizeTest
from mmstats.mixture.fit import Identification
from mmstats.mixture.search import Start
from mmstats.multilevel.information import GroupInformation
from mmstats.multilevel.merging import MergeStep
from mmstats.multilevel.power import PowerStudy
from mmstats.multilevel.tree import Tree
from mmstats.options import Options
from mmstats.scoring.model import ScoringModel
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
    """How one set of coefficients fits a model's rows. A ``perfect`` fit leaves only rounding. ``priced`` is
    as in `ModelFit`."""

    relevance: Relevance
    dispersion: float
    llf: float
    deviance: float
    pearson: float
    log_evidence: float
    passes: int
    converged: bool = True
    perfect: bool = False
    priced: bool = False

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
    predicts with that. ``unpruned`` and ``null`` are filled in on demand.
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """What every fit has. ``models`` has an entry for each row of the scoring model's coefficients."""

    scoring: ScoringModel
    options: Options
    columns: ColumnRecord
    totals: GroupTotals
    models: tuple[ModelRecord, ...]

    @property
    def design(self) -> Design:
        return self.scoring.design

    @property
    def family(self) -> Family:
        return self.scoring.family

    @property
    def term_names(self) -> pd.Index:
        return pd.Index([term.name for term in self.design.terms], name="term")

    @property
    def relevance(self) -> Relevance:
        """That of all the models together."""
        return self.models[0].measures.relevance

    @property
    def too_small(self) -> Ints:
        """The groups that have no more rows than coefficients."""
        return np.flatnonzero(self.totals.count <= self.columns.rank)

    @property
    def dispersions(self) -> Floats:
        return np.array([model.measures.dispersion for model in self.models])

    def group_names(self, groups: Iterable[int]) -> list[str]:
        """Group values as text."""
        assert self.design.group_labels is not None
        return list(map(format_group, self.design.group_labels[list(groups)]))

    def per_column(self, values: Any) -> np.ndarray:
        """One value a term, repeated for each of its columns."""
        return np.repeat(np.asarray(values), [term.width for term in self.design.terms])

    def single(self, model: int, groups: Groups | None = None) -> "SingleRecord":
        """One of the models by itself."""
        return SingleRecord(
            scoring=self.scoring.with_one(self.scoring.coefs[model]),
            options=self.options,
            columns=self.columns,
            totals=self.totals,
            models=(self.models[model],),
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
        """The thesis's bounds on the number of models, at this length and precision."""
        if not (self.length > 0 and self.precision > 0):
            return 1, 1
        level = self.options.alpha if alpha is None else alpha
        return model_count_bounds(
            self.columns.rank, norm=self.length, variance=1 / self.precision, alpha=level
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MultilevelRecord(SeveralRecord):
    """Known groups. ``overall`` tests them all at once, and ``shown`` has the pairs that the summary shows.

    ``posteriors`` give each group's prediction intervals, unless its model's estimate does and they are
    empty. ``unseen`` serves any other group. ``not_estimable`` has, for each term, the groups of fair size
    that cannot estimate it alone, and ``separated`` the groups whose features predict their outcomes
    perfectly.
    """

    steps: tuple[MergeStep, ...]
    tree: Tree | None
    exact: bool
    overall: Outcome | None
    posteriors: tuple[Estimate, ...]
    unseen: Estimate
    information: GroupInformation
    not_estimable: tuple[tuple[int, ...], ...]
    separated: tuple[int, ...]
    shown: tuple[Comparison, ...] = ()

    @property
    def assignment(self) -> Ints:
        assert self.scoring.assignment is not None
        return self.scoring.assignment

    @cached_property
    def parts(self) -> list[Groups]:
        """Each model's groups."""
        order, ends = np.argsort(self.assignment, kind="stable"), np.cumsum(np.bincount(self.assignment))
        return [tuple(part.tolist()) for part in np.split(order, ends[:-1])]

    @property
    def typical_information(self) -> GroupInformation:
        """One row says nothing of what its group's next rows would show, and must not be saved."""
        names = ("own", "among_all", "in_model")
        return replace(
            self.information, **{name: self.totals.typical(getattr(self.information, name)) for name in names}
        )

    @property
    def power(self) -> PowerStudy:
        clusters = np.array([model.estimate.df + 1 if model.estimate else 0 for model in self.models])
        totals, columns = self.totals, self.columns
        mean = np.where(
            totals.is_one_row, np.array([model.mean for model in self.models])[self.assignment], totals.mean
        )
        return PowerStudy(
            *(
                self.family,
                self.options,
                columns.rank,
                columns.has_constant,
                self.typical_information,
                self.assignment,
            ),
            *(self.overall, totals.count, totals.typical(totals.weight), mean, clusters),
        )

    def band(self, encoded: Encoded) -> Band:
        """Each row's band, from its group's estimate."""
        band = np.empty((4, len(encoded.x)))
        for group, rows in pd.Series(encoded.groups).groupby(encoded.groups).indices.items():
            x, own = encoded.x[rows], self.models[self.assignment[group]].estimate
            estimate = (
                self.unseen
                if group < 0 or own is None
                else self.posteriors[group]
                if self.posteriors
                else own
            )
            band[:, rows] = estimate.band(x)
            if self.posteriors and estimate.withheld:
                # Where saving withheld what the group's own rows say, it is like a group that was never seen.
                band[:, rows] = np.where(estimate.is_estimable(x), band[:, rows], self.unseen.band(x))
        return Band(*band)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureRecord(SeveralRecord):
    """A mixture. ``joint`` is the unpruned estimate of all coefficients and gates, a model after a model.

    ``emptied`` counts the components that ran out of rows, as against those in ``merges``.
    """

    proportions: Floats
    gate_rank: int
    joint: Estimate
    identification: Identification
    starts: tuple[Start, ...]
    merges: tuple[Merge, ...]
    tests: tuple[SizeTest, ...]
    emptied: int
    met_collapse: bool
    trace: Floats

    @property
    def unpruned(self) -> ScoringModel:
        """The mixture at the joint estimate."""
        coefs, gate = np.split(
            self.joint.coefs.reshape(len(self.models), -1), [len(self.design.columns)], axis=1
        )
        return replace(self.scoring, coefs=coefs, gate=gate)

    def gate_errors(self, model: int) -> Floats:
        """The standard errors of a model's log odds against the first, by gating column; NaN where
        unknown."""
        models = np.eye(len(self.models))
        gate = np.eye(len(self.joint.coefs) // len(models))[len(self.design.columns) :]
        errors = self.joint.errors(np.kron(models[model] - models[0], gate))
        return np.where(errors < np.inf, errors, np.nan)

    @property
    def deciding_test(self) -> SizeTest | None:
        """The test of this number of components against one fewer; None if there is one."""
        return next((test for test in self.tests if test.size == len(self.models)), None)
