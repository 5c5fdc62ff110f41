"""The rows of a fit with groups, and the parts of its record that are computed from them on demand."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.caching import cached_property
from mmstats.encoding import Design
from mmstats.inference.estimate import Estimate, Profile
from mmstats.inference.outcomes import UNTESTED, Adjusted
from mmstats.inference.profiles import find_profiles
from mmstats.inference.unpruned import UnprunedFit
from mmstats.multilevel.fit import MultilevelFit
from mmstats.multilevel.heterogeneity import term_tests
from mmstats.multilevel.questions import GroupTests
from mmstats.records.multilevel import MultilevelRecord
from mmstats.records.record import NullModel, SingleRecord
from mmstats.records.term_tests import whole_term_tests
from mmstats.records.training import ModelTraining, Training
from mmstats.records.translation import Translation
from mmstats.single import ModelFit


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
        terms = tuple(found.get(t, Adjusted(UNTESTED, np.nan)) for t in range(len(record.design.terms)))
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
