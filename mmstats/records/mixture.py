"""The record of a mixture."""

from dataclasses import dataclass, replace

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.caching import cached_property
from mmstats.inference.estimate import Estimate
from mmstats.mixture.adequacy import Merge, SizeTest
from mmstats.mixture.fit import Identification
from mmstats.mixture.search import Start
from mmstats.mixture.slopes import equal_log_p, slope_sets
from mmstats.records.record import SeveralRecord
from mmstats.scoring.model import ScoringModel
from mmstats.similarity import holm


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

    @cached_property
    def n_slope_sets(self) -> int:
        """As with groups, the slopes get half of α. Where a factor stands for the intercept, its slopes are
        the differences of its levels."""
        slopes = np.eye(len(self.design.columns))
        factor = next((term for term in self.design.terms if not term.numeric), None)
        if self.columns.has_constant and factor and "Intercept" not in self.design.columns:
            slopes[factor.start : factor.stop, factor.start] -= 1
        slopes = slopes[self.columns.sd > 0]
        return int(slope_sets(self.joint, len(self.models), slopes, self.options.alpha / 2).max()) + 1

    @property
    def varying_terms(self) -> Bools:
        """The terms that are shown to differ between the models; the intercept, at the average row."""
        size, columns = len(self.models), np.eye(len(self.design.columns))
        rows = [
            self.columns.mean[None] if term.name == "Intercept" else columns[term.start : term.stop]
            for term in self.design.terms
        ]
        log_p = holm([equal_log_p(self.joint, size, list(range(size)), own) for own in rows])
        allowed = [term.name == "Intercept" or self.n_slope_sets > 1 for term in self.design.terms]
        return (log_p <= np.log(self.options.alpha)) & allowed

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
