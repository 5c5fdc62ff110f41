"""The methods of a result that R's users reach for next."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.checks import require_probability
from mmstats.display.document import Summary
from mmstats.display.numbers import list_names
from mmstats.encoding import caller_namespace
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.records.record import Record
from mmstats.results.everyday.journal import journal_table
from mmstats.results.everyday.margins import Margins, Subset
from mmstats.results.everyday.relativities import relativities, with_groups
from mmstats.results.everyday.source import Inferred
from mmstats.results.everyday.terms import term_tests
from mmstats.scoring.rows import ScoredRows

MAX_SUBSETS = 1000


class Everyday(ABC):
    record: Any

    @abstractmethod
    def _inferred(self, what: str) -> Inferred:
        """``what`` names the caller, for the error if there is no such estimate."""

    @abstractmethod
    def _each_inferred(self, what: str) -> Mapping[str, Inferred]:
        """That of each model, by its label."""

    @abstractmethod
    def _scored_rows(self, data: Any, what: str) -> ScoredRows: ...

    @abstractmethod
    def _level_totals(self) -> Mapping[str, pd.DataFrame]: ...

    def anova(self) -> pd.DataFrame:
        """A row a term, with its type II test: given the other terms, but not the interactions that contain
        it.

        ``statistic`` is a χ² on ``df`` degrees of freedom or, where ``df_resid`` is finite, an F ratio. With
        ``select=False`` the ``test`` is R's "LR" or "F", from the rise in ``deviance``. Otherwise it is the
        summary's kind: "Wald", "penalised LR" or "whole term". With groups it is about the term's common
        effect.
        """
        return term_tests(self._inferred("anova()"), marginal=True)

    def drop1(self) -> pd.DataFrame:
        """The rows of `anova` for the terms that are in no interaction, and so could be dropped alone."""
        return term_tests(self._inferred("drop1()"), marginal=False)

    def update(self, formula: str | None = None, data: Any = None, **changes: Any) -> Any:
        """Fit again with a changed call. In ``formula``, a "." stands for that side of the old one, as in
        ``"~ . + x - z"``. ``changes`` are any arguments of `fit`. What ``keep``, ``precision``, ``signs``
        and ``vary`` said of a term goes with it."""
        from mmstats.refitting import update  # noqa: PLC0415

        return update(self, formula, data, caller_namespace(1), changes)  # type: ignore[arg-type]

    def refit(self, data: Any = None) -> Any:
        """The final model to document: one plain fit of the kept terms, with their knots and bins frozen.

        Segments become a factor: each model has its intercept, and each slope set its slopes where they
        differ. On other ``data`` the p-values are true. On the same rows, selection flatters them.
        """
        from mmstats.refitting import refit  # noqa: PLC0415

        return refit(self, data)  # type: ignore[arg-type]

    def margins(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | None = None,
        data: Any = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Average marginal effects on the mean, over the rows used or ``data``, through every term that reads
        a variable.

        A number's ``contrast`` is its "slope". A factor, bins or a number with two values has a row for each
        level against the reference. The other columns are as in `tidy`. ``by`` names a column, such as the
        groups', to average within. Each row stays in its own group.
        """
        record, source = self.record, self._inferred("margins()")
        known = list(dict.fromkeys(name for term in record.design.terms for name in term.variables))
        wanted = (
            known if variables is None else [variables] if isinstance(variables, str) else list(variables)
        )
        if unknown := [name for name in wanted if name not in known]:
            raise OptionError(f"margins() takes some of {list_names(known)}, not {unknown[0]!r}.")
        rows = self._scored_rows(data, "margins() without data=")
        subsets = _subsets(record, rows, by, source, self._each_inferred("margins()") if by else {})
        own = None
        with suppress(UnavailableError):
            own = (rows if data is None else self._scored_rows(None, "margins()")).frame
        table = Margins(
            record.scoring, rows.frame, own, rows.encoded, subsets, require_probability("alpha", alpha)
        ).table(wanted)
        return (
            table.drop(columns="by")
            if by is None
            else table.rename(columns={"by": f"by_{by}" if by in table else by})
        )

    def relativities(self, base: Any = "largest", alpha: float = 0.05) -> pd.DataFrame:
        """The rating table: a base rate, and a row for each level or bin with its ``rows``, ``exposure`` and
        ``events``, and the ``estimate`` by which it multiplies that rate. A number has a row for one unit,
        and a curve for each knot.

        ``base`` is each factor's "largest" level by exposure, its "first", or a dict from factor to level.
        The other columns are as in `tidy`. With groups each model has its rows, and the totals are of all the
        groups. Under ``intercepts="own"`` each group has a row too.
        """
        sources, totals = self._each_inferred("relativities()"), self._level_totals()
        tables = {
            label: relativities(each, totals, base, require_probability("alpha", alpha))
            for label, each in sources.items()
        }
        if self.record.scoring.is_single:
            return next(iter(tables.values()))
        tables = {
            label: with_groups(table, self.record, model)
            for model, (label, table) in enumerate(tables.items())
        }
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    def _with_ratios(self, summary: Summary, alpha: float | None) -> Summary:
        """The summary with a table of ratios after that of its coefficients."""
        record, blocks = self.record, list(summary.blocks)
        title = record.family.ratio_names.get(record.family.link, "Exponentiated coefficient") + "s"
        table = replace(
            journal_table({"": self._inferred("A summary of ratios")}, True, alpha or 0.05, {}), title=title
        )
        after = [
            place
            for place, block in enumerate(blocks)
            if getattr(block, "name", "") in ("models", "coefficients")
        ]
        blocks.insert(after[-1] + 1, table)
        return replace(summary, blocks=blocks)


def _subsets(
    record: Record, rows: ScoredRows, by: str | None, whole: Inferred, models: Mapping[str, Inferred]
) -> list[Subset]:
    """Rows that all belong to one model take its estimate, and any others the common one."""
    scoring = record.scoring
    common = scoring.coefs[0] if scoring.pooled is None else scoring.pooled
    if by is None:
        return [Subset(None, slice(None), whole, common)]
    values, found = rows.column(by, "by"), []
    if (count := values.nunique()) > MAX_SUBSETS:
        raise LimitError(
            f"{by} has {count:,} values, and by= takes at most {MAX_SUBSETS:,}. Cut it into bands, as "
            "with pd.qcut."
        )
    model_of = np.zeros(len(values), np.intp) if scoring.pooled is None else scoring.model_of(rows.encoded)
    for label, own in values.groupby(values, observed=True).indices.items():
        model = np.unique(model_of[own])
        if len(model) == 1 and model[0] < len(scoring.coefs):
            found.append(Subset(label, own, models[scoring.labels[model[0]]], scoring.coefs[model[0]]))
        else:
            found.append(Subset(label, own, whole, common))
    return found
