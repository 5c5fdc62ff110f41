"""The result of a fit with groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of
from mmstats.encoding import Encoded
from mmstats.engine.likelihood import null_statistics
from mmstats.inference.equality import EqualityTests, Outcome
from mmstats.multilevel.fit import MultilevelFit
from mmstats.multilevel.merging import MergeStep
from mmstats.results import comparisons, terms, troubles
from mmstats.results.base import Result
from mmstats.results.comparisons import Comparison
from mmstats.results.context import Context, Training, needs_rows
from mmstats.results.detectable import detectable_table
from mmstats.results.differences import compare_on, difference_table
from mmstats.results.model import ModelResult
from mmstats.results.model_record import ModelRecord, model_records
from mmstats.results.prediction import Band, band_of
from mmstats.results.spread import count_bounds, heterogeneity_table
from mmstats.results.summary_multilevel import summarise_multilevel
from mmstats.single import unpruned_models

# A result that leaves its rows keeps the tests of all pairs up to this many models.
_MOST_MODELS_KEPT_IN_FULL = 30


@dataclass(frozen=True)
class MultilevelRecord:
    """The last three are computed from the rows on demand: the pairs in the summary, all pairs, and each
    model's completed record."""

    context: Context
    fit: MultilevelFit
    shown: list[Comparison] | None = None
    pairs: list[Comparison] | None = None
    models: list[ModelRecord] | None = None


class MultilevelResult(Result):
    """Groups sorted into the fewest models that the data can tell apart.

    The models are labelled M1, M2, ..., the largest first.

    Attributes
    ----------
    n_models, labels
        The number of models, and their labels.
    nobs, llf, deviance, converged
        As for one model, over all the models.
    log_evidence
        That of the partially pooled groups or, with ``shrink=False``, the sum of the models' own.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age", credit, groups="checking_status")
    >>> result.assignment.to_dict()
    {'0_to_200': 'M2', '200_or_more': 'M2', 'below_0': 'M3', 'no_account': 'M1'}
    """

    plot_kinds = ("tree", "heatmap", "null", *Result.plot_kinds)
    _reads_groups = True
    record: MultilevelRecord

    def __init__(
        self, record: MultilevelRecord, training: Training | None = None, tests: EqualityTests | None = None
    ) -> None:
        self.record, self.training, self._tests = record, training, tests
        fit = record.fit
        self.n_models = len(fit.models)
        self.labels = [f"M{number}" for number in range(1, self.n_models + 1)]
        self.nobs = int(record.context.totals.lines.sum())
        self.llf = sum(model.llf for model in fit.models)
        self.deviance = sum(model.deviance for model in fit.models)
        self.log_evidence = fit.log_evidence
        self.converged = all(model.converged for model in fit.models)

    def __repr__(self) -> str:
        groups = count_of(len(self.record.fit.assignment), "group")
        return f"<MultilevelResult {self.design.formula!r}: {groups}, {count_of(self.n_models, 'model')}>"

    @cached_property
    def models(self) -> dict[str, ModelResult]:
        """Each model as a result of its own, by label."""
        records = self.record.models or model_records(self.context, self.record.fit)
        return {
            label: ModelResult(record, self.training)
            for label, record in zip(self.labels, records, strict=True)
        }

    @property
    def assignment(self) -> pd.Series:
        """The label of each group's model."""
        return pd.Series(
            np.array(self.labels)[self.record.fit.assignment], self.design.group_labels, name="model"
        )

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients that predict: a row a column of the design, and a column a model."""
        return pd.DataFrame(self._coefs[:-1].T, self.design.columns, self.labels)

    @property
    def pooled_params(self) -> pd.Series:
        """The coefficients for a group that the fit never saw."""
        return pd.Series(self._coefs[-1], self.design.columns)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """A row for each pair of models, tested when first asked for.

        After merging, a pair's own ``pvalue`` is optimistic, since its groups were chosen to differ: report
        ``pvalue_adjusted``. Both are NaN where there is too little data to judge.
        """
        return comparisons.comparison_table(self._pairs, self.labels)

    def compare(self, terms: Any = None) -> pd.DataFrame:
        """Like ``comparisons``, for some terms or columns alone, while the others are free to differ.

        "Intercept" stands for the level: the linear predictor of the average row.
        """
        if terms is None:
            return self.comparisons.copy()
        return compare_on(self.context, self.record.fit, self._tests, self.labels, terms)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each pair of models and each term. ``pvalue_adjusted`` allows for the whole table, and
        for the merging."""
        return difference_table(self.context, self.record.fit, self._tests, self.labels)

    def power(self, difference: float | None = None, power: float = 0.8) -> pd.DataFrame:
        """A row for each group that was not told from others: how far it alone would have had to differ from
        them to be seen with this power, on the scale of the linear predictor.

        ``level`` is a shift of all its rows, in the direction that is harder to see, and ``slopes`` a
        change in the slope of a standardised feature. Given a ``difference`` in level, ``power`` is the
        chance of seeing it, and ``rows_needed`` the rows that the group would need if all groups grew
        alike.
        """
        return detectable_table(self.context, self.record.fit, self.labels, power, difference)

    @property
    def overall(self) -> pd.Series:
        """The test of "all the groups share one model"."""
        outcome = self.record.fit.overall or Outcome(0.0, 0, np.nan)
        columns = comparisons.outcome_columns([outcome], [outcome.log_p])
        return pd.Series({name: values[0] for name, values in columns.items() if "adjusted" not in name})

    @property
    def history(self) -> pd.DataFrame:
        """A row a step, with the ``parts`` (tuples of groups) that it concerns.

        The tree first "join"s groups by s-score, untested, then tests nodes from the root down, to "split" or
        "keep" each. A "merge" unites models that cannot be told apart, and a "confirm" tests all the groups
        of two models that stay apart.
        """
        partition, labels = self.record.fit.partition, self.assignment.index
        steps = partition.steps
        if (tree := partition.tree) is not None:
            joins = zip(tree.children.tolist(), tree.heights, strict=True)
            steps = [
                MergeStep("join", tuple(map(tree.leaves, pair)), Outcome(q, 0, np.nan)) for pair, q in joins
            ] + steps
        values = labels.tolist()
        columns = {
            "action": [step.action for step in steps],
            "parts": [tuple(tuple(values[group] for group in part) for part in step.parts) for step in steps],
            "n_groups": [sum(map(len, step.parts)) for step in steps],
        }
        tests = comparisons.outcome_columns(
            [step.outcome for step in steps], [step.log_p_adjusted for step in steps]
        )
        return pd.DataFrame(columns | tests, pd.RangeIndex(1, len(steps) + 1, name="step"))

    @property
    def heterogeneity(self) -> pd.DataFrame:
        """A row a term. ``status`` says whether its coefficients are "shared" by all models, "varies" between
        them, or is "dropped". ``sd`` is how much its part of the linear predictor varies between groups."""
        return heterogeneity_table(self.context, self._coefs[:-1], self._variances, self.record.fit.spread)

    @property
    def relevance(self) -> pd.DataFrame:
        """A row a term, as for one model. ``precision`` is that of one group's coefficients, ``edf`` is
        summed over the models, and ``log_bayes_factor`` is what dropping the term from all would lose."""
        return terms.joint_relevance(self.context, self.record.fit.models, self.options.shrink)

    @property
    def selected(self) -> list[str]:
        """The terms that any model keeps, the intercept aside."""
        return terms.selected(self.relevance)

    @property
    def combinations(self) -> pd.DataFrame:
        """The collinear sets, which are the same for all models."""
        return terms.combination_table(self.context, self._variances)

    def collinearity(self) -> terms.Collinearity:
        """Variance inflation factors, the condition number, and the columns that others determine."""
        return terms.collinearity(self.context)

    @property
    def warnings(self) -> list[str]:
        return troubles.of_multilevel(self.context, self.record.fit, self.labels)

    def bounds(self, alpha: float | None = None) -> tuple[int, int]:
        """Lower and upper bounds on how many models of this size and precision could all be told apart.

        The thesis's bounds are for coefficients of one length with one variance. So this is an approximation:
        it takes the longest model's standardised coefficients, and the models' average precision.
        """
        return count_bounds(self.context, self.record.fit.models, self.record.fit.estimates, alpha)

    def complete(self) -> MultilevelRecord:
        if self.training is None:
            return self.record
        pairs = (
            self._pairs if self.n_models <= _MOST_MODELS_KEPT_IN_FULL or "_pairs" in self.__dict__ else None
        )
        # The models share these passes, since on Dask each pass reads every partition.
        problem, fit = self.training.problem, self.record.fit
        nulls = null_statistics(problem, fit.assignment, np.array([model.dispersion for model in fit.models]))
        unpruned = unpruned_models(problem, fit.assignment, fit.estimates)
        models = [
            replace(model.record, null=null, unpruned=None if model.record.is_unpruned else alone)
            for model, null, alone in zip(self.models.values(), nulls, unpruned, strict=True)
        ]
        return replace(self.record, shown=self._shown, pairs=pairs, models=models)

    def summary(self, alpha: float | None = None) -> Summary:
        self._refuse_summary_alpha(alpha)
        return summarise_multilevel(
            self.context,
            self.record.fit,
            self.params,
            self.heterogeneity,
            self.combinations,
            self._shown,
            self.bounds(),
        )

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each coefficient of each model. The tests take the models' groups as given."""
        tables = pd.concat(
            {label: model.tidy(alpha) for label, model in self.models.items()}, names=["model"]
        )
        return tables.reset_index("model").reset_index(drop=True)

    def glance(self) -> pd.DataFrame:
        """One row. ``statistic``, ``df`` and ``pvalue`` test "all the groups share one model"."""
        row = {"n_models": self.n_models, "n_groups": len(self.record.fit.assignment)}
        row |= {
            name: getattr(self, name) for name in ("nobs", "llf", "deviance", "log_evidence", "converged")
        }
        row["edf"] = sum(model.edf.sum() for model in self.record.fit.models)
        return pd.DataFrame([row | self.overall[["statistic", "df", "pvalue"]].to_dict()])

    @cached_property
    def _coefs(self) -> Floats:
        """A row a model, then one for unseen groups. One product a row keeps shared values exactly equal."""
        fit = self.record.fit
        return np.array(
            [self.context.basis.user_coefs(w) for w in (*(model.coefs for model in fit.models), fit.unseen)]
        )

    @property
    def _variances(self) -> Floats:
        return np.max([model.variances for model in self.record.fit.models], axis=0)

    @cached_property
    def _pairs(self) -> list[Comparison]:
        if self.record.pairs is not None:
            return self.record.pairs
        if self._tests is None:
            raise needs_rows(f"Testing all pairs of {self.n_models} models")
        fit = self.record.fit
        return comparisons.compare_pairs(
            fit, self._tests, comparisons.all_pairs(fit), bool(self.options.merge)
        )

    @cached_property
    def _shown(self) -> list[Comparison]:
        if self._tests is None:
            return self.record.shown or []
        fit, merged = self.record.fit, bool(self.options.merge)
        return comparisons.compare_pairs(
            fit, self._tests, comparisons.pairs_to_show(fit, self._tests, merged), merged
        )

    def _model_of(self, encoded: Encoded) -> Ints:
        """Each row's model. An unseen group has the code −1, and so gets the entry after the last model."""
        return np.append(self.record.fit.assignment, self.n_models)[encoded.groups]

    def _predictor(self, encoded: Encoded) -> Floats:
        model, eta = self._model_of(encoded), np.zeros(len(encoded.x))
        for column, coefs in zip(encoded.x.T, self._coefs.T, strict=True):
            eta += column * coefs[model]
        return eta

    def _band(self, encoded: Encoded) -> Band:
        fit, options, totals = self.record.fit, self.options, self.context.totals
        z, band = self.context.basis.columns(encoded.x), np.empty((4, len(encoded.x)))
        df_resid = (
            max(totals.count.sum() - z.shape[1] * self.n_models, 1)
            if self.context.family.has_dispersion
            else None
        )
        for group, rows in pd.Series(encoded.groups).groupby(encoded.groups).indices.items():
            estimate = fit.estimates[fit.assignment[group]]
            # The pooled posterior trusts the family's variance, so a sandwich fit keeps its own estimate.
            if group < 0 or (options.shrink and not options.asks_sandwich):
                estimate = replace(
                    estimate,
                    coefs=fit.intervals.means[group],
                    cov=fit.intervals.covs[group],
                    null=estimate.null[:, :0],
                    dispersion=fit.intervals.dispersions[group],
                    df_tests=df_resid if group >= 0 else max(len(fit.assignment) - 1, 1),
                )
            band[:, rows] = band_of(estimate, z[rows])
        return Band(*band)

    def _row_labels(self, encoded: Encoded) -> dict[str, Any]:
        labels = np.array([*self.labels, "pooled"], dtype=object)[self._model_of(encoded)]
        return {".model": np.where(encoded.complete, labels, np.nan)}
