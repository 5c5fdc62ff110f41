"""The result for one model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.display.document import Summary
from mmstats.encoding import Encoded
from mmstats.engine.likelihood import null_statistics
from mmstats.errors import UnavailableError
from mmstats.results import terms, troubles
from mmstats.results.adapter.families import statsmodels_family
from mmstats.results.context import Training, needs_rows
from mmstats.results.glm_rows import RowMethods
from mmstats.results.glm_spellings import Spellings, refuse
from mmstats.results.glm_tests import TestMethods
from mmstats.results.inference import Inference
from mmstats.results.model_record import ModelRecord
from mmstats.results.prediction import Band, band_of
from mmstats.results.summary_model import summarise_model
from mmstats.results.summary_parts import COVARIANCES
from mmstats.single import unpruned_models


class ModelResult(Spellings, TestMethods, RowMethods):
    """One generalised linear model: a statsmodels ``GLMResults`` with evidence-based selection.

    ``params`` are the estimates that predict: shrunken, and exactly 0 for a dropped term. ``bse``,
    ``pvalues``, ``conf_int`` and all tests are those of ``unpruned``, the maximum-likelihood fit, because
    intervals computed after selection are too short. ``df_model`` and the information criteria use
    effective degrees of freedom.

    Attributes
    ----------
    params
        The coefficients that predict, by column of the design.
    nobs, scale, converged
        The number of lines of data used, the dispersion, and whether the fit converged.
    log_evidence
        The log marginal likelihood.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age + dependents", credit)
    >>> result.selected
    ['duration_months', 'age']
    >>> float(result.params["dependents"]), float(result.pvalues["dependents"].round(2))
    (0.0, 0.7)
    """

    def __init__(self, record: ModelRecord, training: Training | None = None) -> None:
        # GLMResults.__init__ wants the design matrix, which is built here only if a method needs it.
        self.record, self.training = record, training
        context, fit = record.context, record.fit
        self.params = pd.Series(context.basis.user_coefs(fit.coefs), context.design.columns)
        self.family = statsmodels_family(context.family)
        self.scale = fit.dispersion
        self.nobs = int(record.total(context.totals.lines))
        self.df_model = float(fit.edf.sum().round(9)) - 1
        self.df_resid = record.total(context.totals.rows) - self.df_model - 1
        self.k_constant = int(context.basis.has_constant)
        self.cov_type = context.options.cov_type or "nonrobust"
        if record.estimate is not None:
            self.cov_type = record.estimate.cov_type
        self.converged = fit.converged
        self.log_evidence = fit.log_evidence
        self.method = "Newton" if record.is_unpruned else "ARD"
        self.fit_history = {"iteration": fit.passes}
        self._use_t = record.estimate is not None and record.estimate.df_tests is not None
        self.cov_kwds = {
            "use_t": self._use_t,
            "description": f"Standard errors are {COVARIANCES[self.cov_type]}.",
        }

    def __repr__(self) -> str:
        return f"<ModelResult {self.design.formula!r}: {self.context.family.name}, {self.nobs:,} rows>"

    @cached_property
    def inference(self) -> Inference:
        if self.record.estimate is None:
            raise UnavailableError(
                f"There are more columns ({len(self.params):,}) than rows, so there is no unpruned fit, and "
                "no standard error, interval or p-value would be true. "
                "Refit the selected terms on other rows."
            )
        return Inference(self.context.basis, self.record.estimate, self.design.columns)

    @cached_property
    def unpruned(self) -> "ModelResult":
        """The maximum-likelihood fit of all the terms; under separation, the fit with a weak prior."""
        estimate, record = self.inference.estimate, self.record
        if record.is_unpruned:
            return self
        fit = record.unpruned
        if fit is None:
            problem = self._training("The unpruned likelihood").problem
            (fit,) = unpruned_models(problem, record.units, [estimate])
        # The null model's likelihood depends on the dispersion, which differs between the two fits.
        null = None if self.context.family.has_dispersion else record.null
        return ModelResult(replace(record, fit=fit, unpruned=None, null=null), self.training)

    @property
    def relevance(self) -> pd.DataFrame:
        """A row a term: its prior ``precision`` (for the term standardised), effective degrees of freedom
        ``edf``, the log evidence lost by dropping it (``log_bayes_factor``), and whether it is ``kept``."""
        return terms.relevance_table(self.context, self.record.fit)

    @property
    def selected(self) -> list[str]:
        """The terms that were kept, the intercept aside."""
        return terms.selected(self.relevance)

    @property
    def combinations(self) -> pd.DataFrame:
        """A row for each combined feature: its ``set``, ``weight`` and ``sign``, the set's least
        ``correlation``, and whether the combination alone was ``enough``."""
        return terms.combination_table(self.context, self.record.fit.variances)

    def collinearity(self) -> terms.Collinearity:
        """Variance inflation factors, the condition number, and the columns that others determine."""
        return terms.collinearity(self.context)

    @property
    def warnings(self) -> list[str]:
        return troubles.of_model(self.record)

    @property
    def llf(self) -> float:
        """The log-likelihood at ``params``."""
        return self.record.fit.llf

    @property
    def deviance(self) -> float:
        return self.record.fit.deviance

    @property
    def pearson_chi2(self) -> float:
        return self.record.fit.pearson

    @property
    def llnull(self) -> float:
        return self._null[1]

    @property
    def null_deviance(self) -> float:
        return self._null[2]

    @property
    def bic_deviance(self) -> float:
        return self.deviance - self.df_resid * np.log(self.record.total(self.context.totals.rows))

    def info_criteria(self, crit: str, scale: float | None = None, dk_params: float = 0) -> float:
        """One of "aic", "bic" or "qaic". An estimated negative binomial alpha counts as a parameter."""
        estimated_shape = self.context.family.shape != self.design.family.shape
        return super().info_criteria(crit, scale, dk_params + estimated_shape)

    def pseudo_rsquared(self, kind: str = "cs") -> float:
        """McFadden's ("mcf") or Cox and Snell's ("cs") measure. Frequency weights count as repeated rows."""
        value = super().pseudo_rsquared(kind)
        if kind.lower().startswith("mcf"):
            return value
        return -np.expm1(2 * (self.llnull - self.llf) / self.record.total(self.context.totals.rows))

    def complete(self) -> ModelRecord:
        if self.training is None:
            return self.record
        separate = self.record.estimate is not None and not self.record.is_unpruned
        return replace(self.record, null=self._null, unpruned=self.unpruned.record.fit if separate else None)

    def summary(self, alpha: float | None = None, *, title: str | None = None, **unsupported: Any) -> Summary:
        """A report in the manner of R. With ``alpha``, it also shows intervals at that level.

        Names come from the formula, so statsmodels' ``yname`` and ``xname`` are refused.
        """
        refuse(**unsupported)
        summary = self._summary(alpha)
        return summary if title is None else replace(summary, title=str(title))

    summary2 = summary

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row a coefficient. The standard error, test and interval are about the ``unpruned`` estimate."""
        table = pd.DataFrame({"term": self.params.index, "estimate": self.params.to_numpy()})
        names = ["unpruned", "std_error", "statistic", "pvalue", "conf_low", "conf_high"]
        table[names] = np.nan
        if self.record.estimate is not None:
            known = self.inference
            values = [
                known.params,
                known.bse,
                known.tvalues,
                np.exp(known.log_pvalues),
                known.conf_int(alpha),
            ]
            table[names] = np.column_stack(values)
        return table.assign(status=terms.per_column(self.context, self.relevance["status"]))

    def glance(self) -> pd.DataFrame:
        names = (
            "nobs",
            "df_model",
            "df_resid",
            "llf",
            "deviance",
            "aic",
            "bic",
            "scale",
            "log_evidence",
            "converged",
        )
        return pd.DataFrame([{"n_models": 1, **{name: getattr(self, name) for name in names}}])

    def _summary(self, alpha: float | None) -> Summary:
        inference = None if self.record.estimate is None else self.inference
        known = self.record.null is not None or self.training is not None
        return summarise_model(self.record, inference, self.null_deviance if known else None, self.aic, alpha)

    @cached_property
    def _null(self) -> tuple[float, float, float]:
        if self.record.null is not None:
            return self.record.null
        problem = self._training("The null model").problem
        return null_statistics(problem, self.record.units, np.array([self.scale]))[0]

    def _training(self, what: str) -> Training:
        if self.training is None:
            raise needs_rows(what)
        return self.training

    def _own_rows(self) -> Ints | None:
        if self.record.groups is None:
            return None
        codes: Any = self._sample("Finding a model's rows").groups
        return np.flatnonzero(self.record.units[codes] == 0)

    def _predictor(self, encoded: Encoded) -> Floats:
        return encoded.x @ self.params.to_numpy()

    def _band(self, encoded: Encoded) -> Band:
        return band_of(self.inference.estimate, self.context.basis.columns(encoded.x))
