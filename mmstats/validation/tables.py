"""What cross-validation found, as tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.caching import cached_property
from mmstats.errors import UnavailableError
from mmstats.families import Family
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.scoring.metrics import HeldOutRows, Score, measure
from mmstats.validation.origin import Origin
from mmstats.validation.uncertainty import Dependence
from mmstats.validation.verdict import Gain, Ladder, Verdict

# With fewer independent units or events than this, a group's interval would be too short.
_FEWEST_UNITS, _FEWEST_EVENTS = 10, 5

Scores = dict[str, dict[str, Score]]


@dataclass(frozen=True, eq=False)
class ScoredSplits:
    """Every row that was held out, once for each split that did so, with each method's prediction.

    ``positions`` are among the rows used, whose labels are ``index``. ``clusters`` has the fit's
    independent units, and ``units`` the blocks in which rows were held out. ``splits`` has a row for each
    split and method.
    """

    held: HeldOutRows
    index: pd.Index
    positions: Ints
    groups: Ints | None
    group_labels: pd.Index | None
    clusters: Ints
    units: Ints
    unseen: Bools
    predictors: dict[str, Floats]
    log_densities: dict[str, Floats]
    splits: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class ValidationTables:
    """All that a `CrossValidation` computes. Its summary and its plots are drawn from these."""

    formula: str
    scheme: str
    n_models: int
    alpha: float
    min_gain: float
    notes: tuple[str, ...]
    scored: ScoredSplits
    origin: Origin
    n_slope_sets: int = 1
    missed_curve: str = ""
    evaluation: Evaluation | None = None

    @property
    def methods(self) -> list[str]:
        """The baseline first, and the fit's own method last."""
        return list(self.scored.predictors)

    @property
    def family(self) -> Family:
        """The family whose deviance is the score."""
        return self.scored.held.family

    @property
    def overall(self) -> pd.DataFrame:
        """A row a method, and a column a measure. ``n_models`` is the mean over the splits."""
        table = _wide(self._overall, pd.Index([0])).droplevel(0)
        return table.assign(n_models=self.scored.splits.groupby("method")["n_models"].mean())

    @cached_property
    def by_fold(self) -> pd.DataFrame:
        """A row for each split and method, with the split's sizes and how many models it fitted."""
        splits, held = self.scored.splits, self.scored.held
        folds = splits.index.unique("fold")
        return splits.join(_wide(self._measure(replace(held, sets=held.fold, size=len(folds))), folds))

    @cached_property
    def by_group(self) -> pd.DataFrame:
        """A row for each group and method. ``rows`` counts the group's different rows that were held out."""
        dependence, scores, labels = self._by_group
        table = _wide(scores, labels)
        rows = pd.Series(self.scored.positions).groupby(dependence.held.sets).nunique()
        table.insert(0, "rows", np.repeat(rows.to_numpy(), len(self.methods)))
        return table

    def tidy(self, by_group: bool = False) -> pd.DataFrame:
        """A row for each method and measure, overall or in each group, with its interval."""
        scores = self._by_group[1] if by_group else self._overall
        named = {
            (method, name): (score, None) for method, own in scores.items() for name, score in own.items()
        }
        return self._long(named, ["method", "metric"], by_group)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each pair of methods and each measure: ``method`` less ``against``, on the same rows."""
        return self._long(_paired(self._overall), ["method", "against", "metric"], False)

    @cached_property
    def differences_by_group(self) -> pd.DataFrame:
        """The same in each group. The intervals are not adjusted for the number of groups."""
        return self._long(_paired(self._by_group[1]), ["method", "against", "metric"], True)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row for each time that a row was held out, under its own label: ``repeat``, ``fold``, ``group``,
        ``observed``, ``weight``, ``exposure`` under a log link, and a column of means for each method."""
        scored, held = self.scored, self.scored.held
        repeats = scored.splits["repeat"].groupby("fold").first().to_numpy()
        columns: dict[str, Any] = {"repeat": repeats[held.fold], "fold": held.fold + 1}
        if scored.groups is not None and scored.group_labels is not None:
            columns["group"] = scored.group_labels.to_flat_index()[scored.groups]
        columns |= {"observed": held.y, "weight": held.weight}
        if held.family.link.is_multiplicative and held.offset.any():
            columns["exposure"] = np.exp(held.offset)
        columns |= {name: held.family.mean(eta + held.offset) for name, eta in scored.predictors.items()}
        return pd.DataFrame(columns).set_axis(scored.index[self.scored.positions])

    @cached_property
    def gains(self) -> pd.DataFrame:
        """A row a method: the share of the baseline's deviance that it saves, with its interval.

        A mixture is judged by its log loss, as its mean may be no better than one model's though its density
        is. The gain is then the fall in deviance that would lower one model's log loss as much.
        """
        baseline, *others = self.methods
        rows = {method: self._gain(method, baseline) for method in others}
        return pd.DataFrame.from_dict(rows, "index", columns=["gain", "conf_low", "conf_high"]).rename_axis(
            "method"
        )

    @cached_property
    def verdict(self) -> Verdict:
        """One model, own intercepts or own slopes. A step is taken only if its gain over the one below is
        both beyond noise and at least ``min_gain``."""
        loss = "an equivalent deviance" if self.scored.log_densities else "a deviance"
        ladder = Ladder(self._gain, self.methods, self.min_gain, self.alpha, loss, self.missed_curve)
        return ladder.judge(self.n_models, self.n_slope_sets, bool(self.scored.unseen.all()))

    def _gain(self, method: str, against: str) -> Gain:
        base, held = self._overall[against], self.scored.held
        loss = "log_loss" if "log_loss" in base else "deviance"
        rise = self._dependence.interval(self._overall[method][loss], base[loss], self.alpha)
        values = 0 - np.concatenate([rise[name] for name in ("estimate", "conf_high", "conf_low")])
        with np.errstate(all="ignore"):
            if loss == "log_loss" and held.family.has_dispersion:
                values = -np.expm1(-2 * values)
            else:
                scale = 2 * held.count.sum() / held.weight.sum() if loss == "log_loss" else 1
                values = np.where(values == 0, 0, scale * values / base["deviance"].value)
        return Gain(*np.minimum(values, 1).tolist())

    def _measure(self, held: HeldOutRows) -> Scores:
        predictors, densities = self.scored.predictors, self.scored.log_densities
        return {name: measure(held, eta, densities.get(name)) for name, eta in predictors.items()}

    @cached_property
    def _overall(self) -> Scores:
        return self._measure(self.scored.held)

    @cached_property
    def _dependence(self) -> Dependence:
        scored, sizes = self.scored, self.scored.splits.groupby("fold").first()
        overlap = sizes["n_test"].sum() / sizes["n_train"].mean()
        return Dependence.of(scored.held, scored.positions, scored.clusters, scored.units, overlap)

    @cached_property
    def _by_group(self) -> tuple[Dependence, Scores, pd.Index]:
        scored = self.scored
        if scored.groups is None or scored.group_labels is None:
            raise UnavailableError("There are no groups to report by. Fit with groups=, or pass split_by=.")
        present, sets = np.unique(scored.groups, return_inverse=True)
        held = replace(scored.held, sets=sets, size=len(present))
        labels = scored.group_labels.to_flat_index()[present].rename("group")
        # A group's interval is about that group, even if it was held out whole.
        units, overlap = scored.clusters, self._dependence.overlap
        return Dependence.of(held, scored.positions, units, units, overlap), self._measure(held), labels

    def _long(
        self, scores: Mapping[Any, tuple[Score, Score | None]], names: list[str], by_group: bool
    ) -> pd.DataFrame:
        dependence = self._by_group[0] if by_group else self._dependence
        enough = self._enough(dependence) if by_group else True
        parts = [dependence.interval(*pair, self.alpha, enough) for pair in scores.values()]
        columns: dict[str, Any] = {"group": self._by_group[2].repeat(len(parts))} if by_group else {}
        for name, keys in zip(names, zip(*scores, strict=True), strict=True):
            columns[name] = keys * dependence.held.size
        columns |= {name: np.column_stack([part[name] for part in parts]).ravel() for name in parts[0]}
        return pd.DataFrame(columns)

    def _enough(self, dependence: Dependence) -> Bools:
        held = dependence.held
        sides = [held.y > 0] * (not held.family.is_unbounded) + [held.y < 1] * held.family.has_trials
        enough = dependence.units >= _FEWEST_UNITS
        for side in sides:
            with_any = np.bincount(dependence.codes, side) > 0
            enough &= np.bincount(dependence.owner, with_any, held.size) >= _FEWEST_EVENTS
        return enough


def _wide(scores: Scores, labels: pd.Index) -> pd.DataFrame:
    names = next(iter(scores.values()))
    columns = {name: np.column_stack([own[name].value for own in scores.values()]).ravel() for name in names}
    codes = [np.repeat(np.arange(len(labels)), len(scores)), np.tile(np.arange(len(scores)), len(labels))]
    return pd.DataFrame(columns, pd.MultiIndex([labels, list(scores)], codes, names=[labels.name, "method"]))


def _paired(scores: Scores) -> dict[tuple[str, str, str], tuple[Score, Score]]:
    pairs = sorted(combinations(scores, 2), key=lambda pair: -list(scores).index(pair[1]))
    return {
        (method, against, name): (score, scores[against][name])
        for against, method in pairs
        for name, score in scores[method].items()
    }
