"""The record of a fit with groups."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mmstats.arrays import Ints
from mmstats.caching import cached_property
from mmstats.encoding import Encoded
from mmstats.inference.estimate import Band, Estimate
from mmstats.inference.outcomes import UNTESTED, Adjusted, Comparison, Outcome
from mmstats.inference.ratio import Groups
from mmstats.multilevel.information import GroupInformation
from mmstats.multilevel.merging import MergeStep
from mmstats.multilevel.power import PowerStudy
from mmstats.multilevel.search import Candidate
from mmstats.multilevel.tree import Tree
from mmstats.records.record import SeveralRecord


@dataclass(frozen=True)
class OwnFit:
    """How all the rows are fitted where each group keeps its own intercept."""

    deviance: float
    edf: float


@dataclass(frozen=True, eq=False, kw_only=True)
class MultilevelRecord(SeveralRecord):
    """Known groups. ``overall`` tests them all at once, and ``shown`` has the pairs that the summary shows.

    ``posteriors`` give each group's prediction intervals, unless its model's estimate does and they are
    empty. ``unseen`` serves any other group. ``not_estimable`` has, for each term, the groups of fair size
    that cannot estimate it alone, and ``separated`` the groups whose features predict their outcomes
    perfectly.

    ``sets`` has each model's slope set. ``roots`` are the tests of the intercepts and of the slopes, and
    ``terms`` those of each term, filled in on demand. ``common`` estimates the average effects. Files of
    format 1 have none of these three. ``merging_cost`` is as in `Models`. Curves of the columns
    ``missed_curves`` would explain the groups' differences. ``search`` has the candidates that were tried,
    the best first.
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
    sets: Ints
    shown: tuple[Comparison, ...] = ()
    roots: tuple[Adjusted, ...] = ()
    terms: tuple[Adjusted, ...] = ()
    common: Estimate | None = None
    ordered: bool = False
    merging_cost: float = 0.0
    own: OwnFit | None = None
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
    def n_slope_sets(self) -> int:
        return int(self.sets.max()) + 1

    @property
    def set_labels(self) -> list[str]:
        """That of each model's slope set."""
        return [f"S{number + 1}" for number in self.sets.tolist()]

    @property
    def deciding_test(self) -> Adjusted:
        """The test that says whether the groups differ."""
        if self.slopes_first:
            return min(self.roots, key=lambda test: np.nan_to_num(test.outcome.log_p, nan=1))
        return Adjusted(overall := self.overall or UNTESTED, overall.log_p)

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
