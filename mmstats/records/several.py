"""The record of a fit with groups.

Do a mixture's components differ in their slopes?

Components that differ only in intercept or dispersion cannot be told from one model with skewed or
heavy-tailed errors. Such errors do not part the slopes, so Wald's test of those is close to its level.

The record of a mixture.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.design.sample import Encoded
from mmstats.engine.linalg import inverse_root
from mmstats.inference.equality import units_of
from mmstats.inference.estimate import Band, Estimate
from mmstats.inference.outcomes import UNTESTED, Comparison, HypothesisTest
from mmstats.inference.ratio import Groups
from mmstats.models.mixture.adequacy import Merge, SizeTest
from mmstats.models.mixture.fit import Identification
from mmstats.models.mixture.search import Start
from mmstats.models.multilevel.merging import MergeStep, Tree
from mmstats.models.multilevel.power import GroupInformation, PowerStudy
from mmstats.models.multilevel.search import Candidate
from mmstats.records.record import SeveralRecord
from mmstats.runtime.lazy import EMPTY, Lazy, cached_property
from mmstats.scoring.model import ScoringModel
from mmstats.similarity import chi2_logsf, holm


@dataclass(frozen=True, eq=False, kw_only=True)
class MultilevelRecord(SeveralRecord):
    """Known groups. ``overall`` tests them all at once, and ``shown`` has the pairs that the summary shows.

    ``posteriors`` give each group's prediction intervals, unless its model's estimate does and they are
    empty. ``unseen`` serves any other group. ``not_estimable`` has, for each term, the groups of fair size
    that cannot estimate it alone, and ``separated`` the groups whose features predict their outcomes
    perfectly.

    ``sets`` has each model's slope set. ``roots`` are the tests of the intercepts and of the slopes, and
    ``terms`` those of each term. ``common`` estimates the average effects. Files of
    format 1 have none of these three. ``merging_cost`` is as in `Models`. Curves of the columns
    ``missed_curves`` would explain the groups' differences. ``search`` has the candidates that were tried,
    the best first.
    """

    kind = "multilevel"

    edf: float
    steps: tuple[MergeStep, ...]
    tree: Tree | None
    exact: bool
    overall: HypothesisTest | None
    posteriors: tuple[Estimate, ...]
    unseen: Estimate
    information: GroupInformation
    not_estimable: tuple[tuple[int, ...], ...]
    separated: tuple[int, ...]
    sets: Ints
    shown: Lazy[tuple[Comparison, ...]] = EMPTY
    roots: tuple[HypothesisTest, ...] = ()
    terms: Lazy[tuple[HypothesisTest, ...]] = EMPTY
    common: Estimate | None = None
    ordered: bool = False
    merging_cost: float = 0.0
    missed_curves: tuple[int, ...] = ()
    search: tuple[Candidate, ...] = ()

    @property
    def slopes_first(self) -> bool:
        """Whether slope sets were found before the models."""
        return bool(self.roots) and self.options.merge == "tree" and self.options.shrink

    @property
    def own_rank(self) -> int:
        return self.information.slopes + self.columns.has_constant

    @property
    def has_own_intercepts(self) -> bool:
        return self.scoring.shifts is not None

    @property
    def n_slope_sets(self) -> int:
        return int(self.sets.max()) + 1

    @property
    def set_labels(self) -> list[str]:
        """That of each model's slope set."""
        return [f"S{number + 1}" for number in self.sets.tolist()]

    @property
    def deciding_test(self) -> HypothesisTest:
        """The test that says whether the groups differ."""
        if self.slopes_first:
            return min(self.roots, key=lambda test: np.nan_to_num(test.log_p, nan=1))
        overall = self.overall or UNTESTED
        return overall.adjusted(overall.log_p)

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
        found, typical = self.information, self.totals.typical
        return replace(
            found,
            own=typical(found.own),
            among_all=typical(found.among_all),
            in_model=typical(found.in_model),
        )

    @property
    def power(self) -> PowerStudy:
        totals, columns = self.totals, self.columns
        mean = np.where(
            totals.is_one_row, np.array([model.mean for model in self.models])[self.assignment], totals.mean
        )
        return PowerStudy(
            family=self.family,
            alpha=self.options.alpha,
            merge=self.options.merge,
            slopes_first=self.slopes_first,
            has_constant=columns.has_constant,
            information=self.typical_information,
            assignment=self.assignment,
            sets=self.sets[self.assignment],
            differ=self.deciding_test.rejects(self.options.alpha),
            count=totals.count,
            weight=totals.typical(totals.weight),
            mean=mean,
        )

    def band(self, encoded: Encoded) -> Band:
        """Each row's band, from its group's estimate."""
        band = np.empty((4, len(encoded.x)))
        for group, rows in pd.Series(encoded.groups).groupby(encoded.groups).indices.items():
            x, own = encoded.x[rows], self.models[self.assignment[group]].estimate()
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


def equal_log_p(joint: Estimate, size: int, members: list[int], rows: Floats) -> float:
    """ln p of "these of the ``size`` components agree on these combinations of their coefficients"."""
    if joint.cov is None or len(members) < 2 or not len(rows):
        return np.nan
    rows = np.pad(rows, [(0, 0), (0, len(joint.coefs) // size - rows.shape[1])])
    contrasts = np.kron(linalg.helmert(len(members)) @ np.eye(size)[members], rows)
    contrasts = contrasts[joint.is_estimable(contrasts)]
    cov = joint.cov.between(contrasts)
    sd = np.sqrt(np.maximum(np.diag(cov), 1e-300))
    root = inverse_root(cov / np.outer(sd, sd), 1e-10)
    return chi2_logsf(float(((contrasts @ joint.coefs / sd @ root.inverse) ** 2).sum()), float(root.rank))


def slope_sets(joint: Estimate, size: int, slopes: Floats, alpha: float) -> Ints:
    """Each component's set. If they differ as a whole, the two sets that are most alike merge until all
    differ. Components that cannot be tested stay apart."""
    parts = [[k] for k in range(size)]
    if not len(slopes) or equal_log_p(joint, size, list(range(size)), slopes) > np.log(alpha):
        return np.zeros(size, dtype=np.intp)
    while len(parts) > 2:
        pairs = list(combinations(parts, 2))
        log_p = np.nan_to_num([equal_log_p(joint, size, a + b, slopes) for a, b in pairs], nan=-np.inf)
        if log_p.max() <= np.log(alpha):
            break
        first, second = pairs[int(log_p.argmax())]
        first += second
        parts.remove(second)
    return units_of([tuple(part) for part in parts], size)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureRecord(SeveralRecord):
    """A mixture. ``joint`` is the unpruned estimate of all coefficients and gates, a model after a model.

    ``emptied`` counts the components that ran out of rows, as against those in ``merges``.
    """

    kind = "mixture"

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
        factor = next((term for term in self.design.spans if not term.numeric), None)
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
            for term in self.design.spans
        ]
        log_p = holm([equal_log_p(self.joint, size, list(range(size)), own) for own in rows])
        allowed = [term.name == "Intercept" or self.n_slope_sets > 1 for term in self.design.spans]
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
