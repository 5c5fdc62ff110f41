"""The result of a fit with groups."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mmstats.checks import require_positive, require_probability
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of
from mmstats.display.plots.choosing import Plots
from mmstats.encoding import Encoded
from mmstats.encoding.coding import chosen_columns, layout_coding
from mmstats.errors import LimitError, OptionError
from mmstats.inference.estimate import Band
from mmstats.inference.outcomes import Comparison, Outcome
from mmstats.multilevel.comparisons import all_pairs, compare_pairs, pairs_to_show
from mmstats.multilevel.differences import compare_columns
from mmstats.multilevel.merging import MergeStep
from mmstats.records.record import MultilevelRecord
from mmstats.records.training import MultilevelTraining
from mmstats.results import troubles
from mmstats.results.adapter.result import ModelResult
from mmstats.results.base import Result
from mmstats.results.multilevel.plots import heat_map_plot, null_plot, tree_plot
from mmstats.results.multilevel.summary import summarise_multilevel
from mmstats.results.several import SeveralModels
from mmstats.results.tables import comparison_table, outcome_columns

# A result that leaves its rows keeps the tests of all pairs up to this many models.
_MOST_MODELS_KEPT_IN_FULL = 30
MAX_TERM_TESTS = 50_000


class MultilevelResult(SeveralModels[MultilevelRecord, MultilevelTraining]):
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

    kind, record_type = "multilevel", MultilevelRecord
    _plots: ClassVar[Plots] = {
        "tree": tree_plot,
        "heatmap": heat_map_plot,
        "null": null_plot,
        **Result._plots,
    }
    plot_kinds = tuple(_plots)

    def __init__(self, record: MultilevelRecord, training: MultilevelTraining | None = None) -> None:
        super().__init__(record, training)
        self.deviance = sum(model.measures.deviance for model in record.models)

    def __repr__(self) -> str:
        groups = count_of(len(self.record.assignment), "group")
        return f"<MultilevelResult {self.design.formula!r}: {groups}, {count_of(self.n_models, 'model')}>"

    @property
    def assignment(self) -> pd.Series:
        """The label of each group's model."""
        return pd.Series(
            np.array(self.labels)[self.record.assignment], self.design.group_labels, name="model"
        )

    @property
    def pooled_params(self) -> pd.Series:
        """The coefficients for a group that the fit never saw."""
        return pd.Series(self.record.scoring.pooled, self.design.columns, copy=True)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """A row for each pair of models, tested when first asked for.

        After merging, a pair's own ``pvalue`` is optimistic, since its groups were chosen to differ: report
        ``pvalue_adjusted``. Both are NaN where there is too little data to judge.
        """
        return comparison_table(self._pairs, self.labels)

    def compare(self, terms: Any = None) -> pd.DataFrame:
        """Like ``comparisons``, for some terms or columns alone, while the others are free to differ.

        "Intercept" stands for the linear predictor of the average row.
        """
        if terms is None:
            return self.comparisons.copy()
        coding = layout_coding(self.design.layout)
        chosen = chosen_columns([coding], terms)
        return self._compare_columns({"": [j for j, key in enumerate(coding.keys) if key in chosen]}).drop(
            columns="term"
        )

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each pair of models and each term. ``pvalue_adjusted`` allows for the whole table, and
        for the merging."""
        return self._compare_columns(
            {term.name: list(range(term.start, term.stop)) for term in self.design.terms}
        )

    def power(self, difference: float | None = None, power: float = 0.8) -> pd.DataFrame:
        """A row for each group that was not told from others: how far it alone would have had to differ from
        them to be seen with this power, on the scale of the linear predictor.

        ``level`` is a shift of all its rows, in the direction that is harder to see, and ``slopes`` a
        change in the slope of a standardised feature. Given a ``difference`` in intercept, ``power`` is the
        chance of seeing it, and ``rows_needed`` the rows that the group would need if all groups grew
        alike.
        """
        require_probability("power", power)
        if power <= (alpha := self.options.alpha):
            raise OptionError(
                f"power={power} is reached with no difference at all. Ask for more than {alpha}."
            )
        if difference is not None:
            require_positive("difference", difference)
        listed, values = self.record.power.detectable(power, difference)
        table = self.assignment.to_frame().assign(rows=self.record.totals.count)
        names = ["level", "slopes"] + ["power", "rows_needed"] * (difference is not None)
        return table.assign(**dict(zip(names, values.T, strict=False)))[listed]

    @property
    def overall(self) -> pd.Series:
        """The test of "all the groups share one model"."""
        outcome = self.record.overall or Outcome(0.0, 0, np.nan)
        columns = outcome_columns([outcome], [outcome.log_p])
        return pd.Series({name: values[0] for name, values in columns.items() if "adjusted" not in name})

    @property
    def history(self) -> pd.DataFrame:
        """A row a step, with the ``parts`` (tuples of groups) that it concerns.

        The tree first "join"s groups by s-score, untested, then tests nodes from the root down, to "split" or
        "keep" each. A "merge" unites models that cannot be told apart, and a "confirm" tests all the groups
        of two models that stay apart.
        """
        steps, labels = list(self.record.steps), self.assignment.index
        if (tree := self.record.tree) is not None:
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
        tests = outcome_columns([step.outcome for step in steps], [step.log_p_adjusted for step in steps])
        return pd.DataFrame(columns | tests, pd.RangeIndex(1, len(steps) + 1, name="step"))

    @property
    def warnings(self) -> list[str]:
        return troubles.of_multilevel(self.record)

    def complete(self) -> MultilevelRecord:
        if self.training is None:
            return self.record
        in_full = self.n_models <= _MOST_MODELS_KEPT_IN_FULL or "_pairs" in self.__dict__
        return replace(
            self.training.complete(self.record), shown=self._shown, pairs=self._pairs if in_full else None
        )

    def _summary(self) -> Summary:
        return summarise_multilevel(self.record, self._shown)

    def _model(self, m: int) -> ModelResult:
        return ModelResult(
            self.record.single(m, self.record.parts[m]), self.training.of_model(m) if self.training else None
        )

    def glance(self) -> pd.DataFrame:
        """One row. ``statistic``, ``df`` and ``pvalue`` test "all the groups share one model"."""
        row = {"n_models": self.n_models, "n_groups": len(self.record.assignment)}
        row |= {
            name: getattr(self, name) for name in ("nobs", "llf", "deviance", "log_evidence", "converged")
        }
        row["edf"] = np.sum([model.measures.edf for model in self.record.models])
        return pd.DataFrame([row | self.overall[["statistic", "df", "pvalue"]].to_dict()])

    @cached_property
    def _pairs(self) -> tuple[Comparison, ...]:
        if self.record.pairs is not None:
            return self.record.pairs
        rows = self._training(f"Testing all pairs of {self.n_models} models")
        return tuple(compare_pairs(rows.fit, rows.tests, all_pairs(rows.fit), bool(self.options.merge)))

    @cached_property
    def _shown(self) -> tuple[Comparison, ...]:
        if self.training is None:
            return self.record.shown
        fit, tests, merged = self.training.fit, self.training.tests, bool(self.options.merge)
        return tuple(compare_pairs(fit, tests, pairs_to_show(fit, tests, merged), merged))

    def _compare_columns(self, terms: dict[str, list[int]]) -> pd.DataFrame:
        """A row for each pair of models and each of these named lists of columns."""
        n_pairs, names, found = math.comb(self.n_models, 2), self.design.columns, []
        if n_pairs * len(terms) > MAX_TERM_TESTS:
            raise LimitError(
                f"{self.n_models:,} models make {n_pairs * len(terms):,} tests of terms, and the limit is "
                f"{MAX_TERM_TESTS:,}. See heterogeneity, or pass the models that matter to mmstats.compare."
            )
        if n_pairs:
            rows, intercept = (
                self._training("Testing terms"),
                names.index("Intercept") if "Intercept" in names else None,
            )
            found = compare_columns(
                rows.fit, rows.tests, list(terms.values()), intercept, bool(self.options.merge)
            )
        table = comparison_table(found, self.labels)
        table.insert(2, "term", list(terms) * n_pairs)
        return table

    def _band(self, encoded: Encoded) -> Band:
        return self.record.band(encoded)

    def _row_labels(self, encoded: Encoded) -> dict[str, Any]:
        labels = np.array([*self.labels, "pooled"], dtype=object)[self.record.scoring.model_of(encoded)]
        return {".model": np.where(encoded.complete, labels, np.nan)}
