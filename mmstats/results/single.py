"""One model, as mmstats itself shows it. The adapter adds what statsmodels' users expect."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from mmstats.arrays import Ints
from mmstats.design.sample import Encoded
from mmstats.display.summary import Summary
from mmstats.errors import UnavailableError
from mmstats.inference.estimate import Band, Estimate
from mmstats.inference.profiles import Constrained
from mmstats.inference.wald import Wald, intervals, log_pvalues
from mmstats.records.record import NullModel, SingleRecord
from mmstats.records.training import ModelTraining
from mmstats.results.base import Result
from mmstats.runtime.lazy import cached_property
from mmstats.summaries import troubles
from mmstats.summaries.single import summarise_model
from mmstats.tables.anova import Inferred
from mmstats.tables.effects import effects_table, exponentiated


class SingleResult(Result[SingleRecord, ModelTraining]):
    """One generalised linear model."""

    kind, record_type = "model", SingleRecord

    def __init__(self, record: SingleRecord, training: ModelTraining | None = None) -> None:
        self.record, self.training = record, training
        model, measures = record.model, record.model.measures
        self.params = pd.Series(record.scoring.coefs[0], _as_index(record.design.columns).copy(), copy=True)
        self.scale, self.nobs = measures.dispersion, int(model.lines)
        self.df_model = round(measures.edf + record.level_edf * (record.groups is None), 9) - 1
        self.df_resid = model.rows - self.df_model - 1
        self.cov_type = model.estimate.cov_type if model.estimate else record.options.cov_type or "nonrobust"
        self.converged, self.log_evidence = measures.converged, measures.log_evidence

    def __repr__(self) -> str:
        return f"<ModelResult {self.design.formula!r}: {self.record.family.name}, {self.nobs:,} rows>"

    @cached_property
    def inference(self) -> Wald:
        model = self.record.model
        if (
            estimate := (self.training.profiled(model, self.design) if self.training else model).estimate
        ) is None:
            raise UnavailableError(
                f"There are more columns ({len(self.params):,}) than rows, so there is no unpruned fit, and "
                "no standard error, interval or p-value would be true. "
                "Refit the selected terms on other rows."
            )
        return self.record.wald(estimate)

    @cached_property
    def unpruned(self) -> Self:
        """The maximum-likelihood fit of all the terms or, where events are few, Firth's.

        For a model of some groups, it is the fit of their rows alone, and takes those groups as given.
        """
        estimate, record, model = self._own_estimate, self.record, self.record.model
        if model.is_unpruned:
            return self
        training = self.training and self.training.as_unpruned
        measures = model.unpruned or self._training("The unpruned likelihood").as_unpruned.measures(record)
        model = replace(
            model, measures=measures, estimate=estimate, is_unpruned=True, unpruned=None, alone=None
        )
        # The development's figures are those of the shrunken coefficients.
        scoring = record.scoring.with_one(estimate.coefs)
        return type(self)(replace(record, scoring=scoring, models=(model,), development=None), training)

    @cached_property
    def _own_estimate(self) -> Estimate:
        """The unpruned estimate of this model's rows alone."""
        alone = self.training.alone(self.design) if self.training else self.record.model.alone
        return alone or self.inference.estimate

    @property
    def warnings(self) -> list[str]:
        return troubles.of_model(self.record)

    @property
    def llf(self) -> float:
        """The log-likelihood at ``params``."""
        return self.record.model.measures.llf

    @property
    def deviance(self) -> float:
        """The deviance at ``params``."""
        return self.record.model.measures.deviance

    @property
    def aic(self) -> float:
        """Akaike's criterion, with effective degrees of freedom."""
        return 2 * (self._n_parameters - self.llf)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with effective degrees of freedom."""
        return float(self._n_parameters * np.log(self.record.model.rows) - 2 * self.llf)

    def complete(self) -> SingleRecord:
        return self.record if self.training is None else self.training.complete(self._tested)

    def summary(self, alpha: float | None = None, *, exponentiate: bool = False) -> Summary:
        null = self._null if self.training else self.record.model.null
        found = summarise_model(
            self._tested, self.inference if self.record.model.estimate else None, null, self.aic, alpha
        )
        return self._with_ratios(found, alpha) if exponentiate else found

    def tidy(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """A row a coefficient. The standard error, test and interval are about the ``unpruned`` estimate.
        With ``exponentiate``, the estimates and intervals are odds or rate ratios."""
        return tidy_models([self], alpha, exponentiate)

    def glance(self) -> pd.DataFrame:
        names = ("nobs", "df_model", "df_resid", "llf", "deviance", "aic", "bic", "scale", "log_evidence")
        return pd.DataFrame([{"n_models": 1} | {name: getattr(self, name) for name in (*names, "converged")}])

    @property
    def _n_parameters(self) -> float:
        return self.df_model + 1 + self.design.family.needs_alpha

    @cached_property
    def _tested(self) -> SingleRecord:
        return self.record if self.training is None else self.training.tested(self.record)

    @cached_property
    def _null(self) -> NullModel:
        return self.record.model.null or self._training("The null model").null()

    def _own_rows(self) -> Ints | None:
        if self.record.groups is None:
            return None
        codes = self._sample("Finding a model's rows").groups
        assert codes is not None
        return np.flatnonzero(np.isin(codes, self.record.groups))

    def _inferred(self, what: str) -> Inferred:
        wald, rows = self.inference, self.training
        refit = (
            Constrained(rows.problem, rows.units, rows.finished)
            if rows and not wald.estimate.is_pooled
            else None
        )
        return Inferred(self._tested, wald, refit)

    def _each_inferred(self, what: str) -> dict[str, Inferred]:
        return {"M1": Inferred(self.record, self.inference, None)}

    def _effects(self, alpha: float) -> pd.DataFrame:
        return effects_table(self.record, self.inference if self.record.model.estimate else None, alpha)

    def _band(self, encoded: Encoded) -> Band:
        return self.inference.estimate.band(encoded.x)


def tidy_models(models: Sequence[SingleResult], alpha: float, exponentiate: bool) -> pd.DataFrame:
    """The coefficients of models of one design, each after the other."""
    records = [model.record for model in models]
    names = ["unpruned", "std_error", "statistic", "pvalue", "conf_low", "conf_high"]
    columns = records[0].design.columns
    tested = np.array([record.model.estimate is not None for record in records])
    values = np.full((len(names), len(models) * len(columns)), np.nan)
    if tests := [model.inference for model in compress(models, tested)]:
        own = (
            np.concatenate([getattr(test, name) for test in tests]) for name in ("params", "bse", "tvalues")
        )
        values[:, np.repeat(tested, len(columns))] = [
            *own,
            np.exp(log_pvalues(tests)),
            *intervals(tests, alpha).T,
        ]
    table = pd.DataFrame(
        {
            "term": list(columns) * len(models),
            "estimate": np.concatenate([model.params.to_numpy() for model in models]),
            **dict(zip(names, values, strict=True)),
            "status": np.concatenate([record.per_column(record.relevance.status) for record in records]),
        }
    )
    return exponentiated(table) if exponentiate else table


@lru_cache(1)
def _as_index(columns: tuple[str, ...]) -> pd.Index:
    """Thousands of models may have the same columns, and converting them is most of a model's cost."""
    return pd.Index(columns)
